"""Runs a script with PyTorch and a current `transformers`, which cannot be installed beside the one for TensorFlow."""

import importlib.metadata
import importlib.util
import os
import subprocess
import sys
from pathlib import Path

from model_modifier.errors import RefusalError
from model_modifier.export.cache import cache_folder
from model_modifier.model.staging import staged

PYTHON_VARIABLE = "MODEL_MODIFIER_TORCH_PYTHON"
REQUIREMENTS = ("transformers>=5", "onnxscript")


def has_pytorch() -> bool:
    return bool(os.environ.get(PYTHON_VARIABLE) or importlib.util.find_spec("torch"))


def run_with_pytorch(script: Path, *arguments: str | Path) -> None:
    """A script that fails ends its standard error with the cause."""
    python, environment = os.environ.get(PYTHON_VARIABLE), {"ORT_DISABLE_TELEMETRY": "1", **os.environ}
    if not has_pytorch():
        raise RefusalError(f"PyTorch is not installed: run `pip install torch`, or set {PYTHON_VARIABLE}")
    if python:
        environment.pop("PYTHONPATH", None)
    elif not _is_current():
        paths = [str(_libraries()), environment.get("PYTHONPATH")]
        environment["PYTHONPATH"] = os.pathsep.join(filter(None, paths))
    _run([python or sys.executable, script, *arguments], environment)


def _is_current() -> bool:
    major = int(importlib.metadata.version("transformers").partition(".")[0])
    return major >= 5 and importlib.util.find_spec("onnxscript") is not None


def _libraries() -> Path:
    """They lie in the cache, and only the script's process sees them."""
    folder = cache_folder() / "environments" / f"tracing-{sys.implementation.cache_tag}"
    if not folder.is_dir():
        print(f"Installing {' and '.join(REQUIREMENTS)} into {folder}, once", file=sys.stderr)
        with staged(folder) as new:
            _run([sys.executable, "-m", "pip", "install", "--quiet", "--no-compile", "--target", new, *REQUIREMENTS])
    return folder


def _run(command: list[str | Path], environment: dict[str, str] | None = None) -> None:
    try:
        ran = subprocess.run(
            command, env=environment, stdin=subprocess.DEVNULL, capture_output=True, text=True, errors="replace"
        )
    except OSError as error:
        raise RefusalError(f"cannot run {command[0]}: {error.strerror}") from error
    if ran.returncode:
        killed = f"{command[0]} was ended by signal {-ran.returncode}, perhaps for lack of memory"
        raise RefusalError(killed if ran.returncode < 0 else ran.stderr.strip().rpartition("\n")[2])
