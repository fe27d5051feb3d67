"""The models that can be timed, and their files for each engine, which are made once and kept in the cache."""

import hashlib
import json
import os
import pickle
import shutil
import sys
import tempfile
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

import numpy as np

import model_modifier
from benchmarks import environment
from benchmarks.engines import COMPACT, FUSED, OURS, STANDALONE, Contestant, Engine
from benchmarks.environment import Peers
from benchmarks.made_up import deberta_v3_base
from benchmarks.protocol import Batch, Conversion, Head, Precision
from benchmarks.stretch import stretched
from benchmarks.workloads import DEFAULT_WORKLOADS
from model_modifier import hub
from model_modifier.errors import RefusalError
from model_modifier.export.cache import cache_folder
from model_modifier.export.pytorch import PYTHON_VARIABLE, has_pytorch
from model_modifier.model import entry_points, read_model
from model_modifier.replace import replace


@dataclass(frozen=True)
class Model:
    source: str
    head: Head
    exported_head: str | None = None
    """The head to ask the exporter for, where it is not the checkpoint's own."""
    stretched_to: int | None = None
    made_up: Callable[[], Path] | None = None
    """Makes a checkpoint with random weights to stand for `source`."""
    route: str | None = None
    workloads: tuple[str, ...] = DEFAULT_WORKLOADS
    unable: tuple[str, ...] = ()
    """The engines that cannot run it, each by its name or as "NAME PRECISION"."""

    @property
    def checkpoint(self) -> str:
        if self.made_up:
            return str(self.made_up())
        return str(stretched(self.source, self.stretched_to)) if self.stretched_to else self.source

    def export(self, frozen: bool = False) -> Path:
        pooling = "mean" if self.head == "mean" else None
        variant = hub.Variant(self.exported_head, pooling, frozen, route=self.route)
        try:
            return hub.export(self.checkpoint, variant=variant).resolve()
        except RefusalError as error:
            if has_pytorch() or PYTHON_VARIABLE not in str(error):
                raise
        os.environ[PYTHON_VARIABLE] = str(environment.peers_python(environment.TRACING))
        return self.export(frozen)


_NO_CT2 = ("ctranslate2",)
MODELS = {
    "bert-base": Model("google-bert/bert-base-uncased", "classifier", "classification"),
    "distilbert": Model("distilbert/distilbert-base-uncased-finetuned-sst-2-english", "classifier"),
    "minilm": Model("sentence-transformers/all-MiniLM-L6-v2", "mean"),
    "minilm-long": Model("sentence-transformers/all-MiniLM-L6-v2", "mean", stretched_to=4096),
    "roberta": Model("FacebookAI/roberta-base", "classifier", "classification"),
    "bert-large": Model("google-bert/bert-large-uncased-whole-word-masking-finetuned-squad", "answers"),
    "bert-ner": Model("dslim/bert-base-NER", "tokens"),
    "modernbert": Model(
        "answerdotai/ModernBERT-base",
        "mean",
        workloads=("mrpc-8x128", "1x16", "1x128", "1x512", "1x2048"),
        unable=_NO_CT2,
    ),
    "deberta-v3": Model(
        "DeBERTa-v3-base",
        "mean",
        made_up=deberta_v3_base,
        route="pytorch",
        workloads=("1x128", "1x512"),
        unable=(*_NO_CT2, "openvino int8"),
    ),
    "t5": Model("google/flan-t5-base", "mean", workloads=("1x128", "1x512"), unable=_NO_CT2),
}


class ModelFiles:
    def __init__(self, model: Model, frozen: bool = False, skip_padding: bool = False) -> None:
        self.model = model
        self.skip_padding = skip_padding
        self.export = model.export()
        self.stock = model.export(frozen=True) if frozen else self.export
        self.config = json.loads((self.export / "config.json").read_bytes())
        self.folder = cache_folder().resolve() / "benchmark" / self.export.name
        self._graph = read_model(self.export).graphs[0]
        self.signature = entry_points(self._graph)[0]

    def for_contestant(self, contestant: Contestant, samples: list[Batch]) -> Path:
        if contestant.engine.name in OURS:
            return self._fused(contestant.engine, contestant.precision)
        if contestant.engine.is_peer:
            # The peers make bfloat16 from their fp32 files when they load them.
            precision: Precision = "int8" if contestant.precision == "int8" else "fp32"
            return self.converted(contestant.engine.runtime, precision, samples)
        return self.stock

    def standalone(self, precision: Precision) -> Path:
        return self._fused(STANDALONE, precision)

    def _fused(self, engine: Engine, precision: Precision) -> Path:
        is_frozen, standalone = self.stock.is_file(), engine == STANDALONE
        name = f"{engine.name}-{precision}{'-frozen' * is_frozen}{'-skip-padding' * self.skip_padding}"
        model = "model.pb" if is_frozen and not standalone else "model"

        def fuse(folder: Path) -> None:
            print(f"Fusing {self.stock.name} in {precision}", file=sys.stderr)
            replace(
                self.stock,
                folder / model,
                quantization=precision == "int8",
                bfloat16=precision == "bfloat16",
                skip_padding=self.skip_padding,
                compact=engine == COMPACT,
                standalone=standalone,
            )

        package = Path(model_modifier.__file__).parent
        patterns = ["*.py", "*.textproto", *["libbert_op.so"] * (engine != FUSED)]  # The op's code packs the weights.
        return self.cached(name, [file for pattern in patterns for file in package.rglob(pattern)], fuse) / model

    def converted(
        self, runtime: str, precision: Precision, samples: list[Batch], peers: Peers = environment.ENGINE_PEERS
    ) -> Path:
        def convert(folder: Path) -> None:
            source, head = self.model.checkpoint, self.model.head
            conversion = Conversion(runtime, precision, source, head, self._head_weights(), samples, folder)
            title = f"Converting {source} to {runtime}-{precision}"
            command: list[str | Path] = [environment.peers_python(peers), "-m", "benchmarks.convert"]
            environment.run_step(title, command, pickle.dumps(conversion))

        converter = [Path(__file__).with_name("convert") / f"{module}.py" for module in (runtime, "source")]
        # Only OpenVINO's int8 is calibrated on the samples.
        text = (
            b"".join(batch["input_ids"].tobytes() for batch in samples)
            if (runtime, precision) == ("ov", "int8")
            else b""
        )
        return self.cached(f"{runtime}-{precision}", [*converter, peers.requirements], convert, text)

    def _head_weights(self) -> dict[str, np.ndarray]:
        return {
            variable.name: self._graph.checkpoint.value(variable)
            for variable in self.signature.variables.values()
            if "classifier/" in variable.name or "pooler/" in variable.name
        }

    def cached(self, name: str, makers: list[Path], make: Callable[[Path], None], data: bytes = b"") -> Path:
        """The folder that `make` fills. It is made again when the export, `data` or one of the `makers` has changed."""
        sources = [self.export / hub.RECORD, *sorted(makers)]
        digest = hashlib.sha256(b"".join(file.read_bytes() for file in sources) + data).hexdigest()[:12]
        folder = self.folder / f"{name}.{digest}"
        if not folder.exists():
            self.folder.mkdir(parents=True, exist_ok=True)
            with tempfile.TemporaryDirectory(dir=self.folder) as scratch:
                staged = Path(scratch, name)
                staged.mkdir()
                make(staged)
                for stale in self.folder.glob(f"{name}.*"):
                    shutil.rmtree(stale)
                staged.rename(folder)
        return folder
