"""Loads a standalone folder or, where model-modifier is installed, a SavedModel or a frozen graph."""

import importlib
import importlib.util
from collections.abc import Sequence
from pathlib import Path

from model_modifier_runtime.errors import ModelError
from model_modifier_runtime.folder import MANIFEST, is_standalone
from model_modifier_runtime.model import Model
from model_modifier_runtime.standalone import load


def is_model(path: Path) -> bool:
    return is_standalone(path) or path.is_file() or any(path.glob("saved_model.pb*"))


def load_any(path: Path, threads: int | None = None, outputs: Sequence[str] = ()) -> Model:
    """`outputs` keeps only those, of the default signature. In a frozen graph they may be any tensors."""
    if is_standalone(path):
        return load(path, threads).narrowed(outputs=outputs) if outputs else load(path, threads)
    if not is_model(path):
        raise ModelError(
            f"{path} has neither {MANIFEST} nor saved_model.pb." if path.exists() else f"{path} does not exist."
        )
    if importlib.util.find_spec("model_modifier") is None:
        raise ModelError(f"{path} needs TensorFlow. Install model-modifier, or write it with `replace --standalone`.")
    model: Model = importlib.import_module("model_modifier.evaluate.servable").load_servable(path, threads, outputs)
    return model
