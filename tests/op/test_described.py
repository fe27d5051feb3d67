"""A described model computes what docs/op.md says, in the op and through the bindings."""

import json
import os
import weakref
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import tensorflow as tf
from hypothesis import given, settings
from hypothesis import strategies as st
from numpy.testing import assert_allclose, assert_array_equal

from model_modifier import _native, ops
from tests.op.described import (
    DISTANCE,
    IDS,
    KEEP,
    KEY,
    PRECISIONS,
    QUERY,
    Described,
    assert_matches,
    mean_pooling,
    op,
    rows_computed,
)
from tests.op.encoders import ACTIVATIONS

CAUSAL = {"kind": "select", "value": "-inf", "formula": op("less_equal", KEY, QUERY)}
WINDOW = {"kind": "select", "value": -1e9, "formula": op("less", op("abs", DISTANCE), 3)}


def add_relative_bias(model):
    bucket = op("steps", DISTANCE, thresholds=[-4, -1, 0, 1, 3], values=[5, 4, 3, 0, 1, 2])
    bias = op("lookup", bucket, table=model.view(6, 3, deviation=1), rows=6)
    model.description["masks"].append({"kind": "add", "value": 1, "formula": bias})
    for layer in model.description["layers"]:
        layer["attention"]["masks"].append(1)


def classifier(**precision):
    """Its table is large enough to be rounded, and its decoder wide enough to follow the layers."""
    model = Described(hidden=21, words=4096, **precision)
    add_relative_bias(model)
    model.description |= {
        "head": [
            mean_pooling(),
            {"from": 1, **model.dense_step(21, 8192)},
            {"from": 0, "op": "norm", **model.norm()},
            {"from": 3, **model.dense_step(21, 3)},
            {"from": 4, "op": "softmax"},
        ],
        "outputs": [2, 5],
        "rows": {"masks": [KEEP]},
    }
    return model


norm_places = st.sampled_from([["after"], ["before"], ["before", "after"], []])
layer_options = st.fixed_dictionaries(
    {
        "heads": st.integers(1, 4),
        "head_size": st.integers(1, 20),
        "size": st.integers(1, 300),
        "activation": st.sampled_from(list(ACTIVATIONS)),
        "norms": st.tuples(norm_places, norm_places),
        "masks": st.sampled_from([[], [0], [0, 1], [0, 2], [2]]),
    }
)


@settings(max_examples=80, derandomize=True, deadline=None)
@given(
    st.integers(8, 70),
    st.lists(layer_options, min_size=1, max_size=3),
    st.lists(st.integers(1, 20), min_size=1, max_size=3),
    st.booleans(),
)
def test_layers_that_differ_match_float64(hidden, layers, lengths, has_row_factor):
    model = Described(hidden)
    model.description["masks"] += [CAUSAL, WINDOW]
    model.description |= {"layers": [model.layer(**options) for options in layers], "rows": {"masks": [KEEP]}}
    if has_row_factor:
        model.description["layers"][-1]["attention"]["row_factor"] = op("divide", KEEP, op("add", KEY, 1))
    inputs = model.inputs(lengths)
    # Where every key that a query sees has -10000 added, float32 keeps three decimals of its scores.
    masks = [options["masks"] for options in layers]
    if [0, 2] in masks and ([] in masks or [2] in masks):
        model.description["masks"][0] = {"kind": "select", "value": -1e4, "formula": KEEP}
    assert_matches(model, inputs, inputs[1])


def test_every_activation_has_a_reference():
    assert set(_native.activations()) == set(ACTIVATIONS)


@pytest.mark.parametrize("size", [8, 20, 150])
def test_embeddings_with_counted_positions_a_scale_and_a_projection(size):
    model, real = Described(), op("not_equal", IDS, 0)
    model.description["rows"] = {"masks": [KEEP]}
    model.description["embeddings"] = {
        "size": size,
        "lookups": [
            model.lookup(50, IDS, size) | {"factor": 1.5},
            model.lookup(12, op("add", op("multiply", op("cumsum", real), real), 1), size),
            model.lookup(2, op("subtract", KEY, 2), size) | {"out_of_range": "zero"},
            model.lookup(2, 1, size),
        ],
        "steps": [
            {"op": "scale", "factor": 0.5},
            {"op": "activation", "name": "sigmoid"},
            {"op": "norm", **model.norm(size)},
            model.dense_step(size, 20),
        ],
        "row_factor": op("divide", KEEP, op("add", KEY, 1)),
    }
    inputs = model.inputs()
    assert_matches(model, inputs, inputs[1])
    assert rows_computed(model, inputs) == inputs[1].sum()


def test_a_padded_embedding_whose_score_beats_the_mask_still_counts():
    model = Described()
    model.description |= {"layers": [model.layer()], "rows": {"masks": [KEEP]}}
    model.description["embeddings"] = {
        "size": 20,
        "lookups": [model.lookup(50, IDS), model.lookup(1, KEEP) | {"factor": 1e5, "out_of_range": "zero"}],
    }
    inputs = model.inputs()
    assert_allclose(model(inputs)[0], model.reference(inputs)[0] * inputs[1][..., None], atol=1e-4)
    assert rows_computed(model, inputs) == inputs[1].sum() + inputs[1].size


FORMULAS = [
    *(
        op(name, IDS, op("add", QUERY, 20))
        for name in ("subtract", "divide", "minimum", "maximum", "less", "less_equal")
    ),
    *(op(name, KEEP, op("less", QUERY, KEY)) for name in ("equal", "not_equal", "and", "or", "multiply")),
    *(op(name, op("divide", op("subtract", IDS, 25), 10)) for name in ("not", "abs", "exp", "floor", "truncate")),
    *(op("multiply", op(name, op("add", IDS, QUERY)), KEY, 0.1) for name in ("cumsum", "sum", "max", "min", "argmax")),
    op("log", op("power", op("add", KEY, {"size": "batch"}, {"size": "token"}), QUERY)),
    op("where", KEEP, QUERY, {"input": 1, "axes": ["batch", "query"]}),
    op("multiply", DISTANCE, {"input": 2, "axes": ["head"]}),
    {"input": 2, "axes": ["batch", None, "head"]},
    {"input": 3, "axes": ["batch", "key", "query"]},
    {"input": 3, "axes": ["head", "query", "key"]},
    {"input": 4, "axes": ["batch", None, "key"]},
]


@pytest.mark.parametrize("formula", FORMULAS, ids=lambda formula: formula.get("op", "input"))
def test_a_formula_as_a_mask_matches_float64(formula):
    model = Described()
    model.description["masks"] = [{"kind": "add", "value": 0.2, "formula": formula}]
    floats = [model.random.standard_normal(shape, np.float32) for shape in (3, (3, 7, 7), (3, 1, 7))]
    assert_matches(model, [*model.inputs(), *floats[:2], floats[2] > 0])


@pytest.mark.parametrize("lengths", [(1,), (40, 9)])
def test_a_bias_by_distance_matches_and_padding_is_still_dropped(lengths):
    model = Described()
    add_relative_bias(model)
    model.description["rows"] = {"masks": [KEEP]}
    inputs = model.inputs(lengths)
    assert_matches(model, inputs, inputs[1])
    assert rows_computed(model, inputs) == sum(lengths)


POOLINGS = {
    "first": ({"kind": "first"}, {"first": True}),
    "last": ({"kind": "last", "position": op("subtract", op("sum", KEEP), 1)}, {}),
    "last of all": ({"kind": "last"}, {}),
    "mean": (mean_pooling(), {"masks": [KEEP]}),
    "weighted": ({"kind": "sum", "weight": op("multiply", KEEP, KEY, 0.1)}, {"masks": [KEEP]}),
    "max": ({"kind": "max", "keep": KEEP}, {"masks": [KEEP]}),
    "max with a fill": ({"kind": "max", "keep": KEEP, "fill": 0.25}, {"masks": [KEEP]}),
}


@pytest.mark.parametrize("pooling", POOLINGS)
def test_a_head_with_several_outputs_matches_float64(pooling):
    model, (pool, rows) = Described(), POOLINGS[pooling]
    model.description["head"] = [
        {"from": 0, "op": "norm", "epsilon": 1e-5},
        {**pool, "from": 1, "op": "pool"},
        {"from": 2, **model.dense_step(20, 70)},
        {"from": 3, "op": "activation", "name": "tanh"},
        {"from": 4, "op": "softmax"},
        {"from": 4, "op": "log_softmax"},
        *({"from": 2, "op": "l2_normalize", key: 90} for key in ("epsilon", "least_square", "least_norm", "added")),
    ]
    model.description |= {"outputs": [2, 5, 6, 7, 8, 9, 10], "rows": rows}
    inputs = model.inputs()
    assert_matches(model, inputs)
    assert rows_computed(model, inputs) == inputs[1].sum() + 2 * (pooling == "last of all")


def test_a_sequence_with_no_row_read_still_goes_through_the_head():
    model = classifier()
    for lengths in ([0, 4, 0], [0]):
        inputs = model.inputs(lengths, 5)
        assert_matches(model, inputs, inputs[1])


def test_under_skip_padding_a_pooling_sees_zeros_for_padded_rows():
    model = Described(skip_padding=True)
    inputs = model.inputs()
    (hidden,) = model(inputs)
    model.description["head"] = [
        {"from": 0, "op": "activation", "name": "sigmoid"},
        {"from": 1, "op": "pool", "kind": "sum"},
    ]
    model.description["outputs"] = [2]
    assert not hidden[inputs[1] == 0].any()
    assert_allclose(model(inputs)[0], ACTIVATIONS["sigmoid"](hidden).sum(1), atol=1e-5)


@pytest.mark.parametrize(("batch", "length"), [(0, 5), (2, 0)])
def test_empty_inputs_give_outputs_of_the_right_shape(batch, length):
    model = classifier()
    pooled, per_token = model([np.zeros((batch, length), np.int32)] * 2)
    assert per_token.shape == (batch, length, 3)
    assert_array_equal(pooled, np.tile(model(model.inputs([0], 1))[0], (batch, 1)))


@pytest.mark.parametrize("precision", PRECISIONS)
def test_a_text_has_the_same_bits_in_any_batch_with_any_padding_and_threads(precision):
    model = classifier(**precision)
    lengths = model.random.integers(1, 41, 300)  # several chunks, planned in two goes
    inputs = model.inputs(lengths, 50)
    pooled, per_token = model(inputs)
    alone = _native.Model(model.json(), model.weights, 1)
    for i in range(0, 300, 23):
        own = alone.run([array[i : i + 1, : lengths[i]] for array in inputs])
        assert_array_equal(own[0][0], pooled[i])
        assert_array_equal(own[1][0], per_token[i, : lengths[i]])


@pytest.mark.parametrize("precision", [*PRECISIONS, {"quantization": True, "float_layers": [0]}])
def test_the_op_the_bindings_and_the_compact_model_give_the_same_bits(precision):
    model = classifier(**precision)
    inputs = model.inputs()
    description, weights = _native.compact(model.json(), model.weights)
    for others in (
        _native.Model(description, weights, 2).run(inputs),
        ops.described_bert_op(inputs, weights, description),
        ops.described_bert_op(inputs, model.weights, model.json()),
    ):
        for got, expected in zip(others, model(inputs), strict=True):
            assert_array_equal(got, expected)
    assert _native.precisions(description) == _native.precisions(model.json())
    assert "strides" not in description and json.loads(description)["rows"] == model.description["rows"]


def test_a_large_table_is_rounded_to_twelve_bits_in_int8_alone():
    model = Described(words=4096, quantization=True)
    layer = model.layer(norms=([], []))
    for dense in (layer["attention"]["output"], layer["feed_forward"]["down"]):
        for view in dense.values():
            model.weights[view["weight"]][...] = 0  # so that the layer passes its input on
    model.description |= {"layers": [layer], "embeddings": {"size": 20, "lookups": [model.lookup(4096, IDS)]}}
    inputs = model.inputs([60])
    (exact,) = model.reference(inputs)
    errors = np.abs(model(inputs)[0] - exact) / np.abs(exact).max(-1, keepdims=True) * 2047
    assert 0.45 < errors.max() < 0.501
    assert 4096 * (4 + 30) in [weight.size for weight in _native.compact(model.json(), model.weights)[1]]
    model.description["settings"] = {"bfloat16": True}
    assert_array_equal(model(inputs)[0], exact)


def test_a_graph_knows_the_shapes_and_survives_saving(tmp_path):
    model, module = classifier(), tf.Module()
    module.weights = [tf.Variable(weight) for weight in model.weights]
    signature = [tf.TensorSpec([3, None], tf.int32), tf.TensorSpec([3, None], tf.int64)]
    module.call = tf.function(
        lambda *inputs: ops.described_bert_op(inputs, module.weights, model.json()), signature, False
    )
    assert [shape.as_list() for shape in module.call.get_concrete_function().output_shapes] == [[3, 8192], [3, None, 3]]
    tf.saved_model.save(module, str(tmp_path))
    inputs, loaded = model.inputs(), tf.saved_model.load(str(tmp_path))
    for _ in range(2):
        assert_array_equal(loaded.call(*inputs)[1], model(inputs)[1])
        model.weights[0] = model.weights[0] * 2
        loaded.weights[0].assign(model.weights[0])


def test_the_bindings_keep_only_the_tables():
    model = Described()
    inputs, alive = model.inputs(), [weakref.ref(weight) for weight in model.weights]
    expected, bound = model(inputs), _native.Model(model.json(), model.weights, 2)
    model.weights.clear()
    assert [index for index, weight in enumerate(alive) if weight() is not None] == [0, 1]
    with ThreadPoolExecutor(4) as pool:
        assert all(np.array_equal(got, expected) for got in pool.map(bound.run, [inputs] * 50))


@pytest.mark.filterwarnings("ignore:.*fork.*:DeprecationWarning")
def test_a_model_runs_in_the_child_of_a_fork():
    model = Described()
    inputs, bound = model.inputs(), _native.Model(model.json(), model.weights, 2)
    expected = bound.run(inputs)
    if not (child := os.fork()):
        os._exit(0 if np.array_equal(bound.run(inputs), expected) else 1)
    assert os.waitpid(child, 0)[1] == 0
