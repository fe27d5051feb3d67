"""Imports TensorFlow: quickly and quietly in this project's own commands, and as usual in any other program."""

import gc
import importlib
import os
import sys
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from pathlib import Path
from types import ModuleType


def import_tensorflow() -> ModuleType:
    """Setting `TF_CPP_MIN_LOG_LEVEL` brings TensorFlow's own messages back."""
    if "tensorflow" in sys.modules or not _is_own_command():
        return importlib.import_module("tensorflow")
    with _uncollected(), _without_keras(), nullcontext() if "TF_CPP_MIN_LOG_LEVEL" in os.environ else _silenced():
        return importlib.import_module("tensorflow")


def _is_own_command() -> bool:
    """Whether this is `python -m model_modifier.…`, or a script in a folder of a checkout, such as `examples`."""
    program = sys.argv[0] if sys.argv else ""
    if program == "-m":  # Python is still importing the packages above the module.
        return sys.orig_argv[-len(sys.argv)].removeprefix("-m").startswith("model_modifier.")
    # The op's source tells a checkout from site-packages, where other programs lie beside this package.
    return program.endswith(".py") and (Path(program).resolve().parent.parent / "csrc/op/bert_op.cc").is_file()


@contextmanager
def _uncollected() -> Iterator[None]:
    """Keeps the garbage collector from walking TensorFlow's modules, now and at each later collection."""
    gc.disable()
    try:
        yield
    finally:
        gc.freeze()
        gc.enable()


@contextmanager
def _without_keras() -> Iterator[None]:
    """TensorFlow imports all of Keras 3 ahead of need, by this name, and goes on if that fails."""
    name = "keras.src.optimizers"
    sys.modules[name] = None  # type: ignore[assignment]
    try:
        yield
    finally:
        del sys.modules[name]


@contextmanager
def _silenced() -> Iterator[None]:
    os.environ["TF_CPP_MIN_LOG_LEVEL"] = "3"
    # Some messages are written before that variable is read.
    stderr = os.dup(2)
    with open(os.devnull, "wb") as noise:
        os.dup2(noise.fileno(), 2)
        try:
            yield
        finally:
            os.dup2(stderr, 2)
            os.close(stderr)
    importlib.import_module("tensorflow").get_logger().setLevel("ERROR")
    importlib.import_module("absl.logging").set_verbosity("error")
