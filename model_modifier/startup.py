"""Imports TensorFlow: quickly and quietly in this project's own commands, and as usual in any other program.

Importing the package registers the op, so TensorFlow loads before any code of a command runs. Only the command line can
tell at that point whose program this is.
"""

import gc
import importlib
import os
import sys
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from pathlib import Path
from types import ModuleType

_SCRIPT_FOLDERS = [Path(__file__).resolve().parent.parent / name for name in ("examples", "util")]


def import_tensorflow() -> ModuleType:
    """Setting `TF_CPP_MIN_LOG_LEVEL` brings TensorFlow's own messages back."""
    if "tensorflow" in sys.modules or not _is_own_command():
        return importlib.import_module("tensorflow")
    with _uncollected(), _without_keras(), nullcontext() if "TF_CPP_MIN_LOG_LEVEL" in os.environ else _silenced():
        return importlib.import_module("tensorflow")


def _is_own_command() -> bool:
    """`model-modifier`, `python -m model_modifier.…`, the server, or one of the scripts beside this package."""
    program = Path(sys.argv[0] if sys.argv else "")
    if program.name == "-m":  # Python is still importing the packages above the module.
        return sys.orig_argv[-len(sys.argv)].removeprefix("-m").partition(".")[0] == __package__
    if program.name == "model-modifier" or program.match("model_modifier_runtime/serve/__main__.py"):
        return True
    return program.suffix == ".py" and program.resolve().parent in _SCRIPT_FOLDERS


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
