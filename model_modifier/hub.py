"""Exports a `transformers` model, from the Hugging Face Hub or a folder, as a stock SavedModel or a frozen graph."""

import hashlib
import json
import logging
import os
import sys
import tempfile
from dataclasses import asdict, dataclass
from pathlib import Path
from types import ModuleType
from typing import Any

import huggingface_hub
import tensorflow as tf
from tensorflow.python.framework.convert_to_constants import convert_variables_to_constants_v2

from model_modifier.errors import RefusalError
from model_modifier.export.cache import cache_folder
from model_modifier.model.destination import check_writable
from model_modifier.model.staging import staged
from model_modifier.model.stored import FINGERPRINT_FILE, GRAPH_FILES

FROZEN_GRAPH = "frozen_graph.pb"
RECORD = "export.json"

# For each head, how the names of `transformers`' classes end.
HEADS = {
    "classification": "ForSequenceClassification",
    "question-answering": "ForQuestionAnswering",
    "token-classification": "ForTokenClassification",
    "masked-lm": "ForMaskedLM",
    "none": "",
}
# What an export holds: graphs, weights, and the files of any kind of tokenizer.
_PARTS = ("*.pb", "variables", "assets", RECORD, "config.json", "*token*.json", "vocab.*", "merges.txt", "*.model")
_TASK_HEADS = ("classification", "question-answering", "token-classification")


@dataclass(frozen=True)
class Variant:
    """How a model is exported. With no `head`, it gets the task head that it was fine-tuned with, if any."""

    head: str | None = None
    pooling: str | None = None
    frozen: bool = False

    def __post_init__(self) -> None:
        if self.pooling and self.head not in (None, "none"):
            raise RefusalError(f"pooling takes the place of a task head: leave out the head {self.head!r}")

    @property
    def suffix(self) -> str:
        parts = ["encoder" if self.head == "none" else self.head, self.pooling, "frozen" if self.frozen else None]
        return "".join(f"-{part}" for part in parts if part)


@dataclass(frozen=True)
class Source:
    """One state of a pretrained model: a Hub name with its commit, or a folder with a digest of its files' dates."""

    name: str
    revision: str

    @classmethod
    def find(cls, name: str | Path) -> "Source":
        folder = Path(name)
        if not folder.exists():
            return cls(str(name), _hub_revision(str(name)))
        if not (folder / "config.json").is_file():
            raise RefusalError(f"{folder} has no config.json: give a Hub name or a folder written by save_pretrained")
        files = sorted((file.name, file.stat().st_size, file.stat().st_mtime_ns) for file in folder.glob("*.*"))
        return cls(str(folder.resolve()), hashlib.sha1(repr((str(folder.resolve()), files)).encode()).hexdigest())


def export(
    name: str | Path | Source, output: Path | None = None, variant: Variant | None = None, force: bool = False
) -> Path:
    """Exports the model with its tokenizer and configuration, and returns the SavedModel's folder or the frozen graph.

    `output` defaults to a folder in the cache. The same export, if it is there already, is reused; another one is
    replaced only in the cache or with `force`.
    """
    variant = variant or Variant()
    source = name if isinstance(name, Source) else Source.find(name)
    folder = output or cache_folder() / "exports" / (Path(source.name).name + variant.suffix)
    record = json.dumps(asdict(source) | asdict(variant), indent=2) + "\n"
    model_path = folder / FROZEN_GRAPH if variant.frozen else folder
    if _holds(folder, record, variant):
        return model_path
    check_folder(folder, force or output is None)
    print(f"Exporting {source.name} to {folder}", file=sys.stderr)
    model, tokenizer = load_pretrained(source, "none" if variant.pooling else variant.head)
    save(model, tokenizer, folder, variant, record)
    return model_path


def check_folder(folder: Path, force: bool) -> None:
    """Refuses to write where something would be lost: `force` replaces nothing but an export."""
    if (folder / RECORD).is_file():
        if not force:
            raise RefusalError(f"{folder} holds another model already: choose a new folder, or pass --force")
        if stray := next((each for each in sorted(folder.iterdir()) if not any(map(each.match, _PARTS))), None):
            raise RefusalError(f"{folder} also holds {stray.name}, which would be lost: move that, or export elsewhere")
    elif folder.exists() and (folder.is_file() or any(folder.iterdir())):
        raise RefusalError(f"{folder} exists and is not an export: choose a new folder")
    check_writable(folder)


def load_pretrained(source: Source, head: str | None, seed: int = 0, **config_changes: Any) -> tuple[Any, Any]:
    """The Keras model and its tokenizer. Weights that the source lacks, such as a new head's, are drawn from `seed`."""
    transformers, keras = import_transformers()
    keras.utils.set_random_seed(seed)
    where = {"pretrained_model_name_or_path": source.name, "revision": source.revision}
    try:
        config = transformers.AutoConfig.from_pretrained(**where, **config_changes)
        model_class = getattr(transformers, "TFAutoModel" + HEADS[head or _task_head(config.architectures or [])])
        model, loaded = model_class.from_pretrained(**where, config=config, output_loading_info=True)
        tokenizer = transformers.AutoTokenizer.from_pretrained(**where)
    except (OSError, TypeError, ValueError, ImportError) as error:
        raise RefusalError(f"cannot load {source.name} and its tokenizer: {_first_line(error)}") from error
    if loaded["missing_keys"]:
        print(f"warning: random values stand in for {', '.join(loaded['missing_keys'])}", file=sys.stderr)
    return model, tokenizer


def save(model: Any, tokenizer: Any, folder: Path, variant: Variant, record: str) -> None:
    """Writes the export, which appears whole or not at all, in place of whatever `folder` holds."""
    signature = _mean_pooled(model) if variant.pooling else None
    with staged(folder) as new:
        if variant.frozen:
            new.mkdir()
            graph = _freeze(signature or model.serving.get_concrete_function(model.input_signature))
            (new / FROZEN_GRAPH).write_bytes(graph.SerializeToString())
        else:
            with tempfile.TemporaryDirectory(dir=new.parent) as scratch:
                model.save_pretrained(scratch, saved_model=True, signatures=signature)
                Path(scratch, "saved_model", "1").rename(new)
        model.config.save_pretrained(new)
        tokenizer.save_pretrained(new)
        (new / RECORD).write_text(record, encoding="utf-8")


def import_transformers() -> tuple[ModuleType, ModuleType]:
    """`transformers` and `tf_keras`, which are optional and take seconds to import."""
    os.environ.setdefault("TRANSFORMERS_VERBOSITY", "error")
    # Keras warns about each dropout layer and each function that it saves.
    for logger in ("tensorflow", "absl"):
        logging.getLogger(logger).setLevel(logging.ERROR)
    try:
        import tf_keras
        import transformers
    except ImportError as error:
        raise RefusalError(f"{error}: run `pip install '.[hub]'` in model-modifier's folder") from error
    return transformers, tf_keras


def _holds(folder: Path, record: str, variant: Variant) -> bool:
    """Whether the export is there and still stock: a rewritten SavedModel has no fingerprint, or a linked graph."""
    marks = [FROZEN_GRAPH] if variant.frozen else [GRAPH_FILES[0], FINGERPRINT_FILE]
    is_whole = all((folder / name).is_file() and not (folder / name).is_symlink() for name in (RECORD, *marks))
    return is_whole and (folder / RECORD).read_text(encoding="utf-8") == record


def _hub_revision(name: str) -> str:
    """The newest commit or, when the Hub is out of reach, the one downloaded last."""
    try:
        return Path(huggingface_hub.hf_hub_download(name, "config.json")).parent.name
    except (OSError, ValueError, huggingface_hub.errors.EntryNotFoundError) as error:
        raise RefusalError(f"{name} is neither a path nor a model on the Hub: {_first_line(error)}") from error


def _task_head(architectures: list[str]) -> str:
    return next((head for head in _TASK_HEADS for name in architectures if name.endswith(HEADS[head])), "none")


def _mean_pooled(model: Any) -> Any:
    @tf.function
    def embed(inputs: dict[str, tf.Tensor]) -> dict[str, tf.Tensor]:
        hidden = model(inputs).last_hidden_state
        mask = tf.cast(inputs["attention_mask"], hidden.dtype)[:, :, None]
        total, count = tf.reduce_sum(hidden * mask, axis=1), tf.reduce_sum(mask, axis=1)
        return {"sentence_embedding": total / tf.maximum(count, 1e-9)}

    return embed.get_concrete_function(model.input_signature)


def _freeze(function: Any) -> tf.compat.v1.GraphDef:
    """The function as a graph of constants, whose last nodes have the names of its outputs."""
    frozen = convert_variables_to_constants_v2(function)
    graph = frozen.graph.as_graph_def()
    outputs = tf.nest.pack_sequence_as(function.structured_outputs, frozen.outputs)
    names = {tensor.op.name: name for name, tensor in outputs.items()}
    for node in graph.node:
        node.name = names.get(node.name, node.name)
    return graph


def _first_line(error: Exception) -> str:
    return str(error).strip().partition("\n")[0]
