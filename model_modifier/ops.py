"""Loads the op library, and tells which kernels it runs. docs/op.md describes the ops."""

import importlib
import json
import os
from collections.abc import Sequence
from pathlib import Path
from types import ModuleType
from typing import Any, NoReturn

from model_modifier.startup import import_tensorflow

tf = import_tensorflow()
_PACKAGE = Path(__file__).parent
_REBUILD = "Rebuild it from its source folder with `pip install --no-build-isolation --force-reinstall --no-deps .`"


def op_library_path() -> str:
    """The shared library that holds BertOp. It loads without Python. `MODEL_MODIFIER_OP_LIBRARY` names another."""
    return os.environ.get("MODEL_MODIFIER_OP_LIBRARY") or str(_PACKAGE / "libbert_op.so")


def check_tensorflow_version(running: str) -> None:
    """The op uses TensorFlow's C++ API, which changes with each minor version."""
    stamp = _PACKAGE / "tensorflow_version.txt"
    if not stamp.exists():
        raise ImportError(f"{_PACKAGE} has not been built. Run `make` in the checkout, or start Python outside of it.")
    built_for = stamp.read_text()
    if running.split(".")[:2] != built_for.split("."):
        raise ImportError(
            f"model-modifier was built for TensorFlow {built_for}, but this is TensorFlow {running}. {_REBUILD} "
            f"(see docs/deployment.md), or install tensorflow=={built_for}.*"
        )


check_tensorflow_version(tf.__version__)
_library = tf.load_op_library(op_library_path())
compact_bert_weights = _library.compact_bert_weights


def bert_op(input: Any, masks: Any, row_masks: Any, weights: Any, *attributes: Any, **named_attributes: Any) -> Any:
    """A BertOp node of format 1, with its one output."""
    hidden = tf.convert_to_tensor(input, tf.float32)
    return _library.bert_op([hidden], masks, row_masks, weights, *attributes, **named_attributes)[0]


def described_bert_op(inputs: Sequence[Any], weights: Sequence[Any], description: str, name: str | None = None) -> Any:
    """A BertOp node of format 2, with its list of outputs."""
    more = len(json.loads(description)["outputs"]) - 1
    tensors = [tf.convert_to_tensor(value) for value in inputs]
    first, others = _library.bert_op(
        tensors, [], [], weights, format_version=2, description=description, num_more_outputs=more, name=name
    )
    return [first, *others]


@tf.RegisterGradient("BertOp")
def _refuse_gradient(*_: object) -> NoReturn:
    raise LookupError("BertOp is for inference and has no gradient. Train the original model, and fuse it afterwards.")


def _native() -> ModuleType:
    return importlib.import_module("model_modifier._native")


def kernel_path(precision: str = "fp32") -> str:
    """Which kernels this process runs for "fp32", "bfloat16" or "int8", as in "avx2 (multiply-add)"."""
    return f"{_native().chosen_path()} ({_native().instructions(precision)})"


def pack_count() -> int:
    """How many layers this process has packed. Layers with equal weights and precision are packed once."""
    return int(_native().layers_packed())


def row_count() -> int:
    """How many token positions this process has computed. Padding that was dropped does not count."""
    return int(_native().rows_computed())
