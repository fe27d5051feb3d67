import re
import subprocess
from pathlib import Path

import numpy as np
import pytest
import tensorflow as tf

import model_modifier
from model_modifier.model import read_model

SOURCE = Path(__file__).resolve().parents[2] / "examples" / "run_fused.c"
INPUTS = {"input_ids": [2, 11, 14, 3, 0], "attention_mask": [1, 1, 1, 1, 0], "token_type_ids": [0, 0, 1, 1, 0]}
ARGUMENTS = [f"serving_default_{name}:0={','.join(map(str, ids))}" for name, ids in INPUTS.items()]


@pytest.fixture(scope="module")
def program(tmp_path_factory):
    path = tmp_path_factory.mktemp("c") / "run_fused"
    root = tf.sysconfig.get_lib()
    libraries = [f"-L{root}", "-l:libtensorflow_cc.so.2", "-l:libtensorflow_framework.so.2", f"-Wl,-rpath,{root}"]
    subprocess.run(
        ["cc", "-Wall", "-Wextra", "-Werror", f"-I{root}/include", SOURCE, *libraries, "-o", path], check=True
    )
    return path


def run(program, model, *arguments):
    command = [program, model_modifier.op_library_path(), model, *arguments]
    return subprocess.run(command, env={}, capture_output=True, text=True)


def test_a_c_program_gets_the_originals_logits_from_a_fused_model(program, tiny_classifier):
    signature = read_model(tiny_classifier.fused).graphs[0].signatures["serving_default"]
    done = run(program, tiny_classifier.fused, signature.outputs["logits"].name, *ARGUMENTS)
    assert done.returncode == 0, done.stderr

    stock = tf.saved_model.load(tiny_classifier.stock)
    expected = stock.signatures["serving_default"](**{name: tf.constant([ids]) for name, ids in INPUTS.items()})
    np.testing.assert_allclose(np.array(done.stdout.split(), float), expected["logits"][0], atol=2e-4)


def test_neither_the_program_nor_the_op_links_to_python(program):
    needed = subprocess.check_output(["readelf", "--dynamic", program, model_modifier.op_library_path()], text=True)
    libraries = re.findall(r"Shared library: \[(.*)\]", needed)
    assert "libtensorflow_framework.so.2" in libraries
    assert not [name for name in libraries if "python" in name]


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["StatefulPartitionedCall:7", *ARGUMENTS], "StatefulPartitionedCall: the model has no such tensor"),
        (["StatefulPartitionedCall:0", "serving_default_input_ids:0=2,,3"], "2,,3: expected integers between commas"),
    ],
)
def test_a_wrong_argument_is_named(program, tiny_classifier, arguments, message):
    done = run(program, tiny_classifier.fused, *arguments)
    assert done.returncode == 1
    assert done.stderr.endswith(f"error: {message}\n")
