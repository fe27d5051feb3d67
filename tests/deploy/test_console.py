import json
from pathlib import Path

import pytest
from setuptools.config.pyprojecttoml import load_file

import model_modifier
from model_modifier import cli

ROOT = Path(__file__).resolve().parents[2]


def printed(capsys, *arguments):
    with pytest.raises(SystemExit) as ended:
        cli.main(arguments)
    assert ended.value.code == 0
    return capsys.readouterr().out


@pytest.mark.parametrize("command", cli.COMMANDS)
def test_each_command_is_listed_and_has_its_own_help(command, capsys):
    assert command in printed(capsys, "--help")
    assert printed(capsys, command, "--help").startswith(f"usage: model-modifier {command} ")


def test_the_version(capsys):
    assert printed(capsys, "--version") == f"model-modifier {model_modifier.__version__}\n"


def test_configure_prints_the_precision_and_the_kernels_as_json(tiny_classifier, tmp_path, capsys):
    cli.main(["configure", str(tiny_classifier.fused), "-b", "-o", str(tmp_path / "out"), "--json"])
    found = json.loads(capsys.readouterr().out)[0]
    assert (found["precisions"], found["settings"]["bfloat16"]) == (["bfloat16"], True)
    assert found["kernels"] == {"bfloat16": model_modifier.kernel_path("bfloat16")}


def test_both_distributions_give_the_server_the_same_packages():
    whole, runtime = (load_file(folder / "pyproject.toml")["project"] for folder in (ROOT, ROOT / "runtime"))
    assert whole["optional-dependencies"]["serve"] == runtime["optional-dependencies"]["serve"]
