"""Loads the op library, and tells which kernels it runs."""

import importlib
import os
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from types import ModuleType

import tensorflow as tf

from model_modifier.errors import RefusalError

_PACKAGE = Path(__file__).parents[1]
_REBUILD = "Rebuild it from its source folder with `pip install --no-build-isolation --force-reinstall --no-deps .`"
_NO_GRADIENT = (
    "BertOp is for inference and has no gradient. To train a head on it, pass its output through tf.stop_gradient. "
    "To train the encoder, train the original model and fuse it afterwards."
)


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
raw_ops = tf.load_op_library(op_library_path())


@tf.RegisterGradient("BertOp")
def _gradients_that_fail(op: tf.Operation, *_: tf.Tensor) -> list[tf.Tensor | None]:
    """A tape builds a function's whole backward pass when it is called, so these fail only if that pass is run."""
    with tf.control_dependencies([tf.debugging.Assert(False, [_NO_GRADIENT])]):
        return [_zeros_for(tensor) for tensor in op.inputs]


def _zeros_for(tensor: tf.Tensor) -> tf.Tensor | None:
    if tensor.dtype == tf.resource:
        return tf.zeros(tf.raw_ops.VariableShape(input=tensor))
    return tf.zeros(tf.shape(tensor), tensor.dtype) if tensor.dtype.is_floating else None


@contextmanager
def native() -> Iterator[ModuleType]:
    """The op's own code, which holds every rule about descriptions. What it rejects is refused."""
    module = importlib.import_module("model_modifier._native")
    try:
        yield module
    except ValueError as error:
        raise RefusalError(str(error)) from error


def kernel_path(precision: str = "fp32") -> str:
    """Which kernels this process runs for "fp32", "bfloat16" or "int8", as in "avx2 (multiply-add)"."""
    with native() as module:
        return str(module.kernel_path(precision))


def pack_count() -> int:
    """How many layers this process has packed. Layers with equal weights and precision are packed once."""
    with native() as module:
        return int(module.layers_packed())


def row_count() -> int:
    """How many token positions this process has computed. Padding that was dropped does not count."""
    with native() as module:
        return int(module.rows_computed())
