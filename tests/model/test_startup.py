"""Only this project's own commands change how TensorFlow is imported."""

import os
import subprocess
import sys
from pathlib import Path

import pytest

from model_modifier import startup

CHECKOUT = Path(__file__).parents[2]


@pytest.mark.parametrize(
    ("typed", "arguments", "is_own"),
    [
        ("python -u -m model_modifier.replace a -o b", "-m a -o b", True),
        ("python -mmodel_modifier.replace", "-m", True),
        ("python -m server --log model_modifier.log", "-m --log model_modifier.log", False),
        ("python accuracy.py", "{checkout}/examples/accuracy.py", True),
        ("python -m flask", "{packages}/flask/__main__.py", False),
        ("model-modifier replace", "{packages}/bin/model-modifier replace", True),
        ("python -m model_modifier_runtime.serve", "-m", False),
        ("python examples/mine.py", "{packages}/examples/mine.py", False),
        ("python", "", False),
    ],
)
def test_a_command_is_told_from_other_programs(typed, arguments, is_own, tmp_path, monkeypatch):
    monkeypatch.setattr(sys, "orig_argv", typed.split())
    monkeypatch.setattr(sys, "argv", [word.format(checkout=CHECKOUT, packages=tmp_path) for word in arguments.split()])
    assert startup._is_own_command() == is_own


def test_a_command_starts_in_silence_and_leaves_keras_until_it_is_needed():
    program = f"""
import gc, sys
sys.argv = [{str(CHECKOUT / "examples" / "accuracy.py")!r}]
import model_modifier
print("keras" in sys.modules, gc.isenabled())
from tensorflow.keras.optimizers import Adam
"""
    environment = {name: value for name, value in os.environ.items() if not name.startswith("TF_")}
    ran = subprocess.run([sys.executable, "-c", program], capture_output=True, text=True, cwd=CHECKOUT, env=environment)
    assert (ran.returncode, ran.stdout, ran.stderr) == (0, "False True\n", "")
