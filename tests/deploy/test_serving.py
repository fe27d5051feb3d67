"""Serving itself takes hours to build. These tests read the Bazel files, whose language is a subset of Python."""

import re
import runpy
import subprocess
from pathlib import Path

import pytest

ROOT = Path(__file__).resolve().parents[2]
SCRIPT = ROOT / "serving" / "add_to_serving.sh"
PACKAGE = "tensorflow_serving/custom_ops/model_modifier"


def bazel_targets(build_file):
    def glob(patterns, exclude=()):
        found, excluded = ({file for each in group for file in ROOT.glob(each)} for group in (patterns, exclude))
        return [str(file.relative_to(ROOT)) for file in found - excluded]

    targets = {}
    rules = {
        "cc_library": lambda name, **attributes: targets.update({name: attributes}),
        "glob": glob,
        "package_name": lambda: PACKAGE,
        "select": lambda choices: choices["@platforms//cpu:x86_64"],
    }
    runpy.run_path(str(build_file), rules)
    return targets


def cmake_paths():
    """The options that each kernel path of the op is compiled with, by the name of its Bazel target."""
    text = (ROOT / "CMakeLists.txt").read_text().partition("if(MM_OP)")[0]
    for name in re.findall(r"^ +set\((\w+) ", text, re.MULTILINE):
        text = text.replace(f"${{{name}}}", re.search(rf"set\({name} (.*)\)", text)[1])
    definitions = re.search(r"target_compile_definitions\(path_\S+ PRIVATE([^)]*)\)", text)[1].split()
    options = re.search(r"target_compile_options\(path_\S+ PRIVATE(.*) \$\{ARGN\}\)", text)[1].split()
    return {
        f"path_{cpu}_{name}": {
            *flags.split(),
            *options,
            *(f"-D{each}".replace("${name}", name) for each in definitions),
        }
        for cpu, branch in zip(["x86_64", "aarch64"], text.split("\nelse()"), strict=True)
        for name, flags in re.findall(r"^ +add_path\((\w+) (.*)\)", branch, re.MULTILINE)
    }


def test_bazel_compiles_the_same_kernel_paths_as_cmake():
    targets = bazel_targets(ROOT / "serving" / "BUILD")
    op = targets.pop("bert_op")
    assert {name: set(target["copts"]) - set(op["copts"]) for name, target in targets.items()} == cmake_paths()
    assert {f":{name}" for name in targets if "x86_64" in name} <= set(op["deps"])


def test_bazel_has_every_source_of_the_op():
    targets = bazel_targets(ROOT / "serving" / "BUILD").values()
    listed = {ROOT / file for target in targets for file in target["srcs"] + target.get("textual_hdrs", [])}
    sources = {file for file in ROOT.glob("csrc/**/*") if file.suffix in (".cc", ".h")}
    assert listed == {file for file in sources if file.parent.name not in ("python", "tests")}


@pytest.fixture
def checkout(tmp_path):
    folder = tmp_path / "tensorflow serving"
    (folder / "tensorflow_serving/model_servers").mkdir(parents=True)
    (folder / "tensorflow_serving/model_servers/BUILD").write_text('SUPPORTED_TENSORFLOW_OPS = [\n    "other",\n]\n')
    (folder / "WORKSPACE").write_text('workspace(name = "tf_serving")')
    return folder


def test_the_script_adds_the_op_once_however_often_it_runs(checkout):
    subprocess.run([SCRIPT, checkout], check=True)
    (checkout / PACKAGE / "csrc/kernels/stale.cc").touch()
    subprocess.run([SCRIPT, checkout], check=True)

    server = runpy.run_path(str(checkout / "tensorflow_serving/model_servers/BUILD"))
    assert server["SUPPORTED_TENSORFLOW_OPS"] == [f"//{PACKAGE}:bert_op", "other"]
    assert (checkout / "WORKSPACE").read_text().splitlines().count("model_modifier_highway()") == 1
    assert (checkout / PACKAGE / "csrc/kernels/path.cc").exists()
    assert not (checkout / PACKAGE / "csrc/kernels/stale.cc").exists()


def test_the_script_leaves_another_folder_alone(tmp_path):
    done = subprocess.run([SCRIPT, tmp_path], capture_output=True, text=True)
    assert done.returncode == 1
    assert "is not a checkout of TensorFlow Serving" in done.stderr
    assert not list(tmp_path.iterdir())
