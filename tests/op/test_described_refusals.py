"""A wrong description, weight or input gets an error that names it, never a crash."""

import copy
import functools
import json
import operator
import os
import random
import subprocess
import sys

import numpy as np
import pytest
import tensorflow as tf

from model_modifier import _native, ops
from tests.op.described import IDS, KEEP, Described, mean_pooling, op


def example():
    model = Described()
    bias = op("lookup", op("abs", {"position": "distance"}), table=model.view(9, 3), rows=9)
    model.description["masks"].append({"kind": "add", "value": 1, "formula": bias})
    model.description["layers"][1]["attention"] |= {"masks": [0, 1], "row_factor": KEEP}
    model.description["masks"][0]["window"] = {"before": 2, "after": 3, "outside": 1}
    attention, feed_forward = model.description["layers"][0].values()
    attention |= {
        "key_value_heads": 1,
        "key_norm": model.norm(3, 5) | {"kind": "rms", "scale_offset": 1},
        "rotary": {"layout": "halves", "size": 4, "frequencies": model.view(2)},
        "relative": {"rows": 70, "queries": {"table": model.view(70, 3, 5), "index": bias["of"][0], "scale": 1}},
    }
    feed_forward |= {"gate": model.dense([20], [70]), "output_norm": model.norm(), "layer_scale": model.view(20)}
    model.description |= {
        "checks": [{"holds": op("not_equal", IDS, 77), "message": "no 77, please"}],
        "head": [
            mean_pooling(),
            {"from": 1, **model.dense_step(20, 3)},
            {"from": 0, "op": "pool", "kind": "last", "position": 2},
        ],
        "outputs": [2, 3],
        "rows": {"masks": [KEEP]},
    }
    return model


MODEL = example()
INPUTS = MODEL.inputs()


def changed(text, path, value):
    root = json.loads(text)
    parent = functools.reduce(operator.getitem, path[:-1], root)
    if value is None:
        del parent[path[-1]]
    else:
        parent[path[-1]] = copy.deepcopy(value)
    return json.dumps(root)


def paths_in(value, path=()):
    children = value.items() if isinstance(value, dict) else enumerate(value) if isinstance(value, list) else ()
    for key, child in children:
        yield (*path, key)
        yield from paths_in(child, (*path, key))


@pytest.mark.parametrize(
    ("path", "value", "message"),
    [
        (["format_version"], 3, "upgrade model-modifier"),
        (["layers", 1, "attention", "experts"], 2, r"layers\[1\].attention.experts is an unknown key"),
        (["layers", 1, "attention", "key_value_heads"], 2, "key_value_heads that divide"),
        (["layers", 1, "attention", "rotary"], {"layout": "halves", "size": 3}, "rotary.size must be even"),
        (["layers", 1, "attention", "rotary"], {"layout": "halves", "size": 6}, "rotary.size is 6"),
        (["layers", 1, "attention", "rotary"], {"layout": "halves", "size": 4}, "either frequencies, or cos"),
        (["layers", 1, "attention", "relative"], {"rows": 4, "keys": {"index": KEEP}}, "formula of the distance"),
        (["layers", 1, "attention", "key_norm"], {"epsilon": 0, "scale_offset": 1}, "scale_offset but no scale"),
        (["masks", 0, "window"], {"before": -1, "outside": 1}, "window.before is -1"),
        (["layers", 0, "attention", "heads"], "3", r"layers\[0\].attention.heads must be an integer"),
        (["layers", 0, "attention", "key"], None, r"layers\[0\].attention.key is missing"),
        (
            ["layers", 1, "attention", "query", "kernel", "offset"],
            1,
            r"layers\[1\].attention.query.kernel reaches outside",
        ),
        (["layers"], [], "layers must not be empty"),
        (["input"], 0, "either an input or embeddings"),
        (["embeddings", "steps", 0], {"op": "pool", "kind": "first"}, "cannot pool"),
        (["embeddings", "lookups", 0, "index"], 1, "needs a lookup by an input"),
        (["rows", "masks", 0], {"position": "query"}, "only masks have"),
        (["masks", 0, "formula"], op("add", KEEP, {"position": "distance"}), "no axis but head"),
        (["masks", 0, "formula"], op("less", 1), "wrong number of operands"),
        (["masks", 0, "formula"], functools.reduce(lambda x, _: op("not", x), range(150), 1), "nested too deeply"),
        (["head", 0, "divisor"], KEEP, "one value for each sequence"),
        (["head", 1, "from"], 2, r"head\[1\].from is 2, which is not there"),
        (["head", 2, "from"], 1, "pooled already"),
        (["calibration"], {"means": "*"}, "calibration.means must be base64"),
    ],
    ids=lambda value: value[:20] if isinstance(value, str) else "",
)
def test_a_wrong_description_is_refused_with_its_path(path, value, message):
    with pytest.raises(ValueError, match=message):
        _native.check(changed(MODEL.json(), path, value))


@pytest.mark.parametrize("text", ["", "[]", '{"format_version": 2', "[" * 10**6 + "]" * 10**6, b'{"\xff": 1}'], ids=len)
def test_what_is_no_description_is_refused(text):
    with pytest.raises(ValueError, match="the description"):
        _native.check(text)


def with_id(value):
    ids = np.int64(INPUTS[0])
    ids[1, 6] = value  # a padded position
    return [ids, INPUTS[1]]


@pytest.mark.parametrize(
    ("inputs", "message"),
    [
        (with_id(2**40), r"indices\[1,6\] = 1099511627776 is not in \[0, 50\)"),
        (with_id(-1), r"indices\[1,6\] = -1 is not in \[0, 50\)"),
        (with_id(77), "no 77, please"),
        (MODEL.inputs([65]), r"indices\[64\] = 64 is not in \[0, 64\)"),
        (MODEL.inputs([10]), r"index 9 is not in \[0, 9\)"),
        (MODEL.inputs([2]), r"position 2 of sequence 0 is not in \[0, 2\)"),
        ([INPUTS[0], INPUTS[1][:, :5]], r"input 1 of shape \[3,5\] cannot be broadcast to \[3,7\]"),
        ([INPUTS[0][None], INPUTS[1]], "cannot be broadcast"),
        (INPUTS[:1], "reads 2 inputs"),
    ],
    ids=lambda value: value[:20] if isinstance(value, str) else "",
)
def test_a_wrong_input_is_named(inputs, message):
    with pytest.raises(ValueError, match=message):
        MODEL(inputs)
    with pytest.raises(tf.errors.InvalidArgumentError, match=message):
        ops.described_bert_op(inputs, MODEL.weights, MODEL.json())


def test_a_compact_model_keeps_its_precision_and_cannot_record():
    description, weights = _native.compact(MODEL.json(), MODEL.weights)
    with pytest.raises(ValueError, match="holds its weights only in fp32, not in int8"):
        _native.check(changed(description, ["settings", "quantization"], True))
    with pytest.raises(ValueError, match="no longer holds the fp32 weights"):
        _native.check(changed(description, ["calibration"], {"record_into": "file"}))
    with pytest.raises(ValueError, match="compact already"):
        _native.compact(description, weights)


@pytest.mark.parametrize("compact", [False, True])
def test_a_mutated_description_runs_or_gives_a_clear_error(compact):
    text, weights = _native.compact(MODEL.json(), MODEL.weights) if compact else (MODEL.json(), MODEL.weights)
    draw, root = random.Random(0), json.loads(text)
    paths = [path for path in paths_in(root) if path[0] != "weights" or draw.random() < 0.1]
    values = [None, -1, 0, 1, 2, 3, 19, 21, 2**31, 2**64, 0.5, 1e300, "inf", "head", "", True, [], {}]
    ran = 0
    for _ in range(1500):
        transplant = functools.reduce(operator.getitem, draw.choice(paths), root)
        mutant = changed(text, draw.choice(paths), transplant if draw.random() < 0.3 else draw.choice(values))
        try:
            outputs = _native.Model(mutant, weights, 1).run(INPUTS)
        except ValueError as error:
            assert "json.exception" not in str(error) and len(str(error).split()) >= 3
        else:
            ran += 1
            assert all(len(output) == 3 for output in outputs)
    assert 100 < ran < 600


def test_xla_is_refused_with_the_remedy():
    def call(ids, keep):
        return ops.described_bert_op([ids, keep], MODEL.weights, MODEL.json())[0]

    class Fused(tf.keras.Model):
        def call(self, inputs):
            return call(*inputs)

    with pytest.raises(tf.errors.InvalidArgumentError, match="jit_compile=False"):
        tf.function(call, jit_compile=True, autograph=False)(*INPUTS)
    model = Fused()
    model.compile(jit_compile=True)
    with pytest.raises(tf.errors.InvalidArgumentError, match="jit_compile=False"):
        model.predict(INPUTS, verbose=0)
    model.compile(jit_compile=False)
    np.testing.assert_array_equal(model.predict(INPUTS, verbose=0), MODEL(INPUTS)[0])


def run_python(code, **variables):
    return subprocess.run(
        [sys.executable, "-c", code], env=os.environ | variables, capture_output=True, text=True, timeout=300
    )


def test_automatic_clustering_leaves_the_op_alone():
    code = """
import numpy as np, tensorflow as tf
from model_modifier import ops
from tests.op.encoders import Encoder
encoder = Encoder()
x = encoder.input()
call = tf.function(lambda x: tf.tanh(encoder.op(tf.tanh(x) * 2 + 1)) * 2 + 1, autograph=False)
np.testing.assert_allclose(call(tf.constant(x)), np.tanh(encoder.reference(np.tanh(x) * 2 + 1)) * 2 + 1, atol=1e-4)
"""
    done = run_python(
        code,
        TF_XLA_FLAGS="--tf_xla_auto_jit=2 --tf_xla_cpu_global_jit --tf_xla_min_cluster_size=1",
        TF_CPP_MIN_LOG_LEVEL="0",
    )
    assert done.returncode == 0, done.stderr
    assert "Compiled cluster using XLA" in done.stderr


def test_an_unknown_instruction_set_is_a_value_error():
    done = run_python("from tests.op.described import *; Described()([])", MODEL_MODIFIER_MAX_ISA="avx9")
    assert "ValueError: MODEL_MODIFIER_MAX_ISA is 'avx9'; set it to one of: baseline" in done.stderr
