"""Goes from a Hub name or a path to a model that is ready to run. What comes from the Hub is kept in the cache."""

import dataclasses
import sys
import tempfile
from dataclasses import dataclass
from pathlib import Path

from model_modifier.bert.replacing import replace
from model_modifier.errors import RefusalError
from model_modifier.evaluate.predictor import Predictor, Wiring, precisions_of, read_any
from model_modifier.evaluate.text_model import TextModel
from model_modifier.evaluate.tokens import Tokenizer
from model_modifier.export.cache import cache_folder
from model_modifier.export.exporter import export
from model_modifier.export.folder import FROZEN_GRAPH
from model_modifier.export.plan import Plan
from model_modifier.export.source import Source
from model_modifier.export.variant import Variant
from model_modifier.model import Model, read_model
from model_modifier.model.stored import graph_file_in
from model_modifier.op.changes import Changes, apply_changes
from model_modifier.op.node import bert_ops
from model_modifier.op.settings import Settings
from model_modifier_runtime import Model as Servable


@dataclass(frozen=True)
class Conversion:
    """A Hub model is fused unless `original`. A model on disk runs as it is, with these settings added if it is
    fused; if it is not, a precision or `always_fuse` fuses it. The files on disk never change.
    """

    original: bool = False
    quantization: bool = False
    bfloat16: bool = False
    skip_padding: bool = False
    static_shape: tuple[int, int] | None = None
    always_fuse: bool = False

    def __post_init__(self) -> None:
        if self.original and self.is_reduced:
            raise RefusalError("the original model runs in fp32 only: leave out --original or the precision")

    @property
    def is_reduced(self) -> bool:
        return self.quantization or self.bfloat16

    @property
    def settings(self) -> Settings:
        """What is not asked for stays as the model has it."""
        return Settings(self.quantization or None, self.bfloat16 or None, self.skip_padding or None)

    @property
    def suffix(self) -> str:
        shape = f"-{self.static_shape[0]}x{self.static_shape[1]}" if self.static_shape else ""
        return "".join(f"-{name}" for name, is_on in vars(self.settings).items() if is_on) + shape


def open_model(
    name: str | Path,
    conversion: Conversion | None = None,
    wiring: Wiring | None = None,
    tokenizer: Path | None = None,
    lower_case: bool | None = None,
    variant: Variant | None = None,
) -> TextModel:
    """`name` is a Hub name, a `transformers` folder, a SavedModel, a frozen graph or a standalone folder."""
    conversion = conversion or Conversion()
    path = locate(name, conversion, variant)
    model = read_any(path)
    vocabulary = Tokenizer.load(tokenizer or path, lower_case)
    model = _unchanged(model, conversion) if isinstance(model, Servable) else _adjusted(model, conversion)
    predictor = Predictor(model, wiring, vocabulary.pad_id, vocabulary.pads_left)
    return TextModel(predictor, vocabulary, path if path.is_dir() else path.parent, _describe(model))


def locate(name: str | Path, conversion: Conversion, variant: Variant | None = None) -> Path:
    """The path itself, if it holds a TensorFlow model; else the cached conversion of a `transformers` model."""
    path, variant = Path(name), variant or Variant()
    if is_tensorflow_model(path):
        return path / FROZEN_GRAPH if (path / FROZEN_GRAPH).is_file() else path
    source = Source.find(name)
    if conversion.original:
        return export(source, variant=variant)
    plan = Plan(source, variant)
    key = f"{plan.name}-{source.revision[:12]}{plan.suffix}{conversion.suffix}"
    fused = cache_folder() / "fused" / key
    if not graph_file_in(fused):
        stock = export(source, variant=variant)
        print(f"Fusing it into {fused}", file=sys.stderr)
        _fuse(stock, fused, conversion)
    return fused


def is_tensorflow_model(path: Path) -> bool:
    """Whether the path exists and is anything but a folder of `transformers` weights."""
    is_pretrained = (path / "config.json").is_file() and not (graph_file_in(path) or (path / FROZEN_GRAPH).exists())
    return path.exists() and not is_pretrained


def _unchanged(model: Servable, conversion: Conversion) -> Servable:
    asked = "int8" if conversion.quantization else "bfloat16" if conversion.bfloat16 else model.precision
    if conversion.original or asked not in model.precisions:
        raise RefusalError(f"{model.path} is standalone, so its settings are fixed: name the original model instead")
    return model


def _adjusted(model: Model, conversion: Conversion) -> Model:
    """The model with the settings that were asked for, in memory only."""
    if bert_ops(model):
        if conversion.original:
            raise RefusalError(f"{model.path} is fused already: name the original model itself")
        apply_changes(model, Changes(conversion.settings))
    elif conversion.is_reduced or conversion.always_fuse:
        with tempfile.TemporaryDirectory() as folder:
            graph_file = Path(folder, "fused.pb")
            _fuse(model.path, graph_file, conversion)
            return dataclasses.replace(read_model(graph_file), path=model.path, graph_file=model.graph_file)
    return model


def _describe(model: Model | Servable) -> str:
    used = sorted(precisions_of(model), reverse=True)
    kind = "standalone" if isinstance(model, Servable) else "fused"
    return f"{kind} {'+'.join(used)}" if used else "original"


def _fuse(model: Path, output: Path, conversion: Conversion) -> None:
    replace(
        model,
        output,
        quantization=conversion.quantization,
        bfloat16=conversion.bfloat16,
        skip_padding=conversion.skip_padding,
        static_shape=conversion.static_shape,
    )
