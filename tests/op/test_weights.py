"""BertOp follows its variables, and packs each set of values once."""

import gc
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import tensorflow as tf
from numpy.testing import assert_allclose, assert_array_equal

from model_modifier import ops
from tests.op.encoders import Encoder

UPDATES = {
    "assign": lambda v: v.assign(v * 2),
    "assign_add": lambda v: v.assign_add(v * 0.5),
    "scatter": lambda v: v.scatter_add(tf.IndexedSlices(tf.ones_like(v[:1]), [1])),
    "slice": lambda v: v[0].assign(v[0] + 1),
}


def traced(encoder, variables, by_handle=True, **attributes):
    def call(x):
        return encoder.op(x, weights=[v.handle if by_handle else v.value() for v in variables], **attributes)

    return tf.function(call, input_signature=[tf.TensorSpec([None, None, encoder.hidden])], autograph=False)


def packs(call):
    before = ops.pack_count()
    call()
    return ops.pack_count() - before


@pytest.mark.parametrize("by_handle", [True, False])
@pytest.mark.parametrize("update", UPDATES)
def test_an_update_takes_effect_and_a_warm_call_packs_nothing(update, by_handle):
    encoder = Encoder(seed=100 + 2 * list(UPDATES).index(update) + by_handle)
    variables = [tf.Variable(w) for w in encoder.weights]
    call, x = traced(encoder, variables, by_handle), encoder.input()
    call(x)
    for _ in range(2):  # the second sparse update is made in place
        UPDATES[update](variables[10])
        encoder.weights[10] = variables[10].numpy()
        assert packs(lambda: call(x)) == 1
        assert packs(lambda: call(encoder.input(2, 9))) == 0
        assert_allclose(call(x), encoder.reference(x), atol=2e-5)


@pytest.mark.parametrize("assigned", [False, True])
def test_a_fed_weight_that_is_changed_in_place_takes_effect(assigned):
    encoder = Encoder()
    x, size = encoder.input(), encoder.weights[10].size
    memory = np.zeros(size + 16, np.float32)
    aligned = memory[-memory.ctypes.data % 64 // 4 :][:size].reshape(encoder.weights[10].shape)  # so it is not copied
    with tf.compat.v1.Session(graph=tf.Graph()) as session, session.graph.as_default():
        fed = tf.compat.v1.placeholder(tf.float32)
        variable = tf.Variable(encoder.weights[10])
        assign, weight = variable.assign(fed, read_value=False), variable.handle if assigned else fed
        output = encoder.op(x, weights=[*encoder.weights[:10], weight, *encoder.weights[11:]])
        for factor in (1, 2):
            aligned[:] = encoder.weights[10] = encoder.weights[10] * factor
            if factor == 1:  # the variable keeps the array, so the second write reaches it too
                session.run(assign, {fed: aligned})
            assert_array_equal(session.run(variable), aligned)
            assert_allclose(session.run(output, {fed: aligned}), encoder.reference(x), atol=2e-5)


def test_nodes_share_a_packing_for_as_long_as_one_of_them_lives():
    encoder = Encoder(seed=200)
    variables, x = [tf.Variable(w) for w in encoder.weights], encoder.input()
    calls = [traced(encoder, variables), traced(encoder, variables, first_row_only=True)]
    assert [packs(lambda call=call: call(x)) for call in calls] == [2, 0]
    calls.clear()
    gc.collect()
    assert packs(lambda: traced(encoder, variables)(x)) == 2


@pytest.mark.parametrize("by_handle", [True, False])
def test_old_traces_let_go_of_old_weights_and_their_packing(by_handle):
    encoder = Encoder(layers=1, seed=210 + by_handle)
    variables, x = [tf.Variable(w) for w in encoder.weights], encoder.input()
    first, traces = variables[10].numpy(), []
    for _ in range(4):
        traces.append(traced(encoder, variables, by_handle))
        traces[-1](x)
        variables[10].assign(variables[10] * 2)
    variables[10].assign(first)
    assert packs(lambda: traced(encoder, variables)(x)) == 1  # it would share the first trace's packing
    assert_allclose(traces[1](x), encoder.reference(x), atol=2e-5)


@pytest.mark.parametrize(("count", "second_round"), [(2, 0), (5, 5)])
def test_ops_whose_weights_are_computed_do_not_keep_evicting_each_other(count, second_round):
    encoders = [Encoder(layers=1, seed=220 + 10 * count + i) for i in range(count)]
    x = encoders[0].input()

    def negated(encoder):
        variables = [tf.Variable(-w) for w in encoder.weights]
        return tf.function(lambda: encoder.op(x, weights=[-v for v in variables]), autograph=False)

    calls = [negated(encoder) for encoder in encoders]
    rounds = [packs(lambda: [call() for call in calls]) for _ in range(5)]
    assert rounds[0] == count and rounds[1] <= second_round and rounds[2:] == [0, 0, 0]


def test_calls_during_assigns_see_the_old_or_the_new_value():
    encoder = Encoder()
    variables, x = [tf.Variable(w) for w in encoder.weights], encoder.input()
    call, values, expected = traced(encoder, variables), [encoder.weights[10], -encoder.weights[10]], []
    for value in values:
        variables[10].assign(value)
        expected.append(call(x).numpy())
    with ThreadPoolExecutor(4) as pool:
        results = pool.map(lambda _: call(x).numpy(), range(200))
        for i in range(30):
            variables[10].assign(values[i % 2])
            assert_array_equal(call(x), expected[i % 2])
        assert all(any(np.array_equal(result, e) for e in expected) for result in results)


@pytest.mark.parametrize("precision", [{}, {"use_bfloat16": True}, {"quantization": True, "float_layers": [1]}])
def test_compact_weights_give_the_same_bits(precision):
    encoder = Encoder()
    x = encoder.input()
    layers = ops.compact_bert_weights(encoder.weights, **encoder.attributes(), **precision)
    compact = {
        "weights": layers,
        "weight_shapes": [t.shape for t in layers],
        "weight_views": [],
        "compact_layers": [0, 1],
    }
    assert_array_equal(encoder(x, **compact, **precision), encoder(x, **precision))
    with pytest.raises(tf.errors.InvalidArgumentError, match="holds its weights only in"):
        encoder(x, **compact, quantization=not precision.get("quantization"))
    for at, message in ((0, "not the bytes"), (4, "upgrade"), (12, "other sizes")):
        damaged = layers[0].numpy().copy()
        damaged[at] += 1
        with pytest.raises(tf.errors.InvalidArgumentError, match=message):
            encoder(x, **compact | {"weights": [damaged, layers[1]]}, **precision)
