"""Imports TensorFlow: quietly when one of this project's commands is running, and as usual in any other program."""

import importlib
import os
import sys
from pathlib import Path
from types import ModuleType


def import_tensorflow() -> ModuleType:
    """Setting `TF_CPP_MIN_LOG_LEVEL` brings TensorFlow's own messages back."""
    if "tensorflow" in sys.modules or "TF_CPP_MIN_LOG_LEVEL" in os.environ or not _is_own_command():
        return importlib.import_module("tensorflow")
    os.environ["TF_CPP_MIN_LOG_LEVEL"] = "3"
    # Some messages are written before that variable is read.
    stderr = os.dup(2)
    with open(os.devnull, "wb") as noise:
        os.dup2(noise.fileno(), 2)
        try:
            tensorflow = importlib.import_module("tensorflow")
        finally:
            os.dup2(stderr, 2)
            os.close(stderr)
    tensorflow.get_logger().setLevel("ERROR")
    importlib.import_module("absl.logging").set_verbosity("error")
    return tensorflow


def _is_own_command() -> bool:
    """Whether this is `python -m model_modifier.…`, or a script in a folder of a checkout, such as `examples`."""
    program = sys.argv[0] if sys.argv else ""
    if program == "-m":
        return any(word.removeprefix("-m").startswith("model_modifier.") for word in sys.orig_argv)
    return program.endswith(".py") and (Path(program).resolve().parent.parent / "model_modifier" / "ops.py").is_file()
