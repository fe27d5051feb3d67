"""Installs the last commit as users do, outside the checkout. Each test compiles the op once."""

import json
import os
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
import tensorflow as tf

from tests.fixtures.archives import unpack
from tests.runtime.servers import serving

pytestmark = pytest.mark.slow

ROOT = Path(__file__).resolve().parents[2]
STANDALONE = ROOT / "tests/formats/standalone_1"
RUN_BOTH = """
import sys
import numpy as np
import tensorflow as tf
import model_modifier
from model_modifier import ops

assert model_modifier.__file__.startswith(sys.prefix) and model_modifier.op_library_path().startswith(sys.prefix)
random = np.random.default_rng(0)
models = [tf.saved_model.load(folder) for folder in sys.argv[1:]]
stock, fused = (model.signatures["serving_default"] for model in models)
specs = stock.structured_input_signature[1]
inputs = {name: tf.cast(random.integers(0, 2, (3, 16)) | ("mask" in name), specs[name].dtype) for name in specs}
expected, found = stock(**inputs), fused(**inputs)
for name in expected:
    np.testing.assert_allclose(found[name], expected[name], atol=2e-4)
print(tf.__version__, ops.pack_count())
"""


class Environment:
    def __init__(self, folder):
        self.folder = folder
        subprocess.run([sys.executable, "-m", "venv", folder / "venv"], check=True)

    def python(self, *arguments, **variables):
        inherited = {name: value for name, value in os.environ.items() if not name.startswith(("PYTHON", "MODEL_MOD"))}
        command = [self.folder / "venv/bin/python", *arguments]
        return subprocess.check_output(command, cwd=self.folder, env=inherited | variables, text=True)

    def install(self, *arguments, **variables):
        self.python("-m", "pip", "uninstall", "--yes", "model-modifier")
        self.python("-m", "pip", "install", "--no-compile", *arguments, **variables)

    def assert_fuses_and_runs(self, scratch, tensorflow):
        stock = unpack("garden_bert", scratch)
        self.python("-m", "model_modifier.replace", stock, "-o", scratch / "fused")
        standalone = ("-o", scratch / "standalone", "--standalone", "--outputs", "bert_encoder_3")
        self.python("venv/bin/model-modifier", "replace", stock, *standalone)
        version, layers_packed = self.python("-c", RUN_BOTH, stock, scratch / "fused").split()
        assert version.startswith(f"{tensorflow}.")
        assert layers_packed == "2"

    def assert_serves_without_tensorflow(self):
        assert "tensorflow" not in self.python("-m", "pip", "list")
        python, model = self.folder / "venv/bin/python", STANDALONE / "model"
        with serving(self.folder, model, python=python, variables={}) as server:
            (classes,) = server.answer("/v1/classify", {"input": "the cat sat on the mat", "raw_scores": True})["data"]
        expected = json.loads((STANDALONE / "logits.json").read_text())[0]
        np.testing.assert_allclose([item["score"] for item in classes], sorted(expected, reverse=True), atol=2e-4)


@pytest.fixture(scope="module")
def environment(tmp_path_factory):
    return Environment(tmp_path_factory.mktemp("installed"))


@pytest.fixture
def clone(tmp_path):
    subprocess.run(["git", "clone", "--quiet", ROOT, tmp_path / "clone"], check=True)
    return tmp_path / "clone"


def test_an_sdist_installs(environment, clone, tmp_path):
    subprocess.run([sys.executable, "-m", "build", "--sdist", "--no-isolation", "-o", tmp_path, clone], check=True)
    environment.install(*tmp_path.glob("*.tar.gz"))
    environment.assert_fuses_and_runs(tmp_path, "2.21")


def test_a_wheel_built_from_a_git_url_installs(environment, tmp_path):
    environment.python("-m", "pip", "wheel", "--no-deps", "--wheel-dir", tmp_path, f"git+{ROOT.as_uri()}")
    environment.install(*tmp_path.glob("*.whl"))
    environment.assert_fuses_and_runs(tmp_path, "2.21")


def test_the_runtime_installs_from_a_git_url(tmp_path):
    environment = Environment(tmp_path)
    environment.install(f"model-modifier-runtime[serve] @ git+file://localhost{ROOT}#subdirectory=runtime")
    environment.assert_serves_without_tensorflow()


def test_the_runtimes_wheel_is_small_passes_auditwheel_and_installs(clone, tmp_path):
    tools = os.environ | {"PATH": f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}"}
    build = ["pip", "wheel", "--no-deps", "--no-build-isolation", "--wheel-dir", tmp_path, clone / "runtime"]
    subprocess.run(build, check=True, env=tools)
    subprocess.run(["auditwheel", "repair", "-w", tmp_path / "dist", *tmp_path.glob("*.whl")], check=True, env=tools)
    (wheel,) = tmp_path.glob("dist/*manylinux*.whl")
    assert wheel.stat().st_size < 10_000_000
    environment = Environment(tmp_path)
    environment.install(f"{wheel}[serve]")
    environment.assert_serves_without_tensorflow()


def test_it_builds_against_an_installed_tensorflow_2_20(clone, tmp_path):
    environment = Environment(tmp_path)
    tools = ["setuptools>=77", "cmake", "ninja", "nlohmann-json", "pybind11", "grpcio-tools"]
    environment.install("tensorflow==2.20.*", *tools)
    highway = Path(tf.sysconfig.get_include()) / "external" / "com_google_highway"
    environment.install("--no-build-isolation", clone, HIGHWAY_INCLUDE_DIR=str(highway))
    environment.assert_fuses_and_runs(tmp_path, "2.20")
