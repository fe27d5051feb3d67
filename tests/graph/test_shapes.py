"""Constants and shape arithmetic are worked out by TensorFlow's own ops, and a bug in a rule is not hidden."""

import math
import os
import random

import numpy as np
import pytest
import tensorflow as tf

from model_modifier.normal import lowering
from model_modifier.shapes import rules
from model_modifier.shapes.constants import UNDETERMINED, vector
from model_modifier.shapes.sizes import Unknown
from tests.graph.evaluation import Traced

X = (2, 3, 12)


def shape_of(x):
    return tf.shape(x, tf.int64)


def onnx_reshape(x, target):
    """As onnx-tf spells it: a 0 stands for the input's own size."""
    zeros = tf.where(tf.equal(target, 0))
    copied = tf.gather(shape_of(x), tf.squeeze(zeros, -1))
    return target + tf.raw_ops.SparseToDense(
        sparse_indices=zeros, output_shape=shape_of(target), sparse_values=copied, default_value=np.int64(0)
    )


def joined(*sizes):
    return tf.concat([tf.reshape(tf.cast(size, tf.int64), [-1]) for size in sizes], 0)


TARGETS = {
    "zeros that copy a size": lambda x: onnx_reshape(x, joined(0, 0, 3, 4)),
    "sizes that are tested for zero": lambda x: onnx_reshape(x, joined(shape_of(x)[:2], 3, -1)),
    "a select of the sizes": lambda x: joined(
        tf.where(tf.equal(shape_of(x), -1), 1 + 0 * shape_of(x), shape_of(x))[:2], 3, 4
    ),
    "a division in floats": lambda x: joined(tf.cast(shape_of(x), tf.float32) / [1.0, 1.0, 4.0], 4),
    "an update": lambda x: joined(tf.tensor_scatter_nd_update(shape_of(x), [[2]], [3]), 4),
    "a matrix of sizes": lambda x: tf.reshape(tf.transpose([[tf.shape(x)[0], 3], [tf.shape(x)[1], 4]]), [-1]),
    "a reversal": lambda x: tf.reverse(joined(4, 3, tf.reverse(shape_of(x)[:2], [0])), [0]),
    "a bound past any end": lambda x: joined(tf.minimum(shape_of(x[:, : 2**31 - 1])[:2], 2**63 - 1), 3, 4),
    "a broadcast of shapes": lambda x: joined(tf.broadcast_dynamic_shape(tf.shape(x)[:2], [1]), 3, 4),
    "ops that no table lists": lambda x: joined(shape_of(x)[:2], tf.unique(tf.cumsum([3, 0, 1])).y),
    "a count in a large constant": lambda x: joined(shape_of(x)[:2], tf.math.count_nonzero(np.eye(3, 500)), 4),
    "a dequantised size": lambda x: joined(
        shape_of(x)[:2], tf.round(tf.quantization.dequantize(tf.bitcast(np.uint8([3, 4]), tf.quint8), 0.0, 255.0))
    ),
}


@pytest.mark.parametrize("dynamic", [0, 2], ids=["static", "dynamic"])
@pytest.mark.parametrize("name", TARGETS)
def test_a_computed_shape_is_followed(name, dynamic):
    traced = Traced(
        lambda x: (tf.reshape(x, TARGETS[name](x)), tf.reshape(x, joined(shape_of(x)[:2], 3, 4))), X, dynamic=dynamic
    )
    computed, plain = traced.values
    assert computed.content == plain.content


def test_that_a_size_is_not_zero_is_presumed_only_for_a_reshape():
    traced = Traced(
        lambda x: (tf.where(tf.equal(tf.shape(x)[1], 0), 1.0, x), tf.fill([tf.maximum(tf.shape(x)[1], 1)], 1.0), x),
        X,
        dynamic=2,
    )
    selected, filled, given = traced.values
    assert selected.term.op == "where"
    assert filled.shape[0] != given.shape[1]


@pytest.mark.parametrize(
    "large",
    [
        lambda: tf.raw_ops.Fill(dims=[2**20, 2**20], value=2),
        lambda: tf.raw_ops.Bincount(arr=[1], size=tf.raw_ops.Max(input=[2**30], axis=0), weights=np.int32([])),
        lambda: tf.raw_ops.RaggedRange(starts=[0], limits=[2**31 - 1], deltas=[1]).rt_dense_values,
        lambda: tf.strings.length(tf.io.read_file(__file__))[None],
    ],
    ids=["a fill", "a count", "a size that depends on the data", "a file"],
)
def test_what_is_past_the_limits_is_left_to_the_graph(large):
    traced = Traced(lambda x: tf.raw_ops.Sum(input=tf.raw_ops.Reshape(tensor=large(), shape=[-1]), axis=0), X)
    assert not traced.form.shapes.has_value(traced.results[0])


def random_arithmetic(chance, sizes):
    """A short vector of integers, from earlier ones."""
    first, second = chance.choice(sizes), chance.choice([*sizes, tf.constant(chance.choice([-1, 0, 1, 2, 12]))])
    second = tf.reshape(second, [-1])[:1]
    binary = [tf.add, tf.subtract, tf.multiply, tf.maximum, tf.minimum]
    orders = [tf.equal, tf.not_equal, tf.less, tf.less_equal, tf.greater, tf.greater_equal]
    steps = [
        lambda: chance.choice(binary)(*chance.sample([first, second], 2)),
        lambda: chance.choice([tf.math.floordiv, tf.math.floormod])(first, chance.choice([1, 2, 3])),
        lambda: tf.where(chance.choice(orders)(*chance.sample([first, second], 2)), first, second),
        lambda: tf.cast(chance.choice(orders)(first, second), tf.int32),
        lambda: tf.concat([second, first[::-1]], 0),
        lambda: tf.reduce_prod(first[:2], keepdims=True),
        lambda: tf.cast(tf.cast(first, chance.choice([tf.int64, tf.float32, tf.bool, tf.int8])), tf.int32),
    ]
    return chance.choice(steps)()


@pytest.mark.parametrize("seed", range(int(os.environ.get("SEEDS", 20))))
def test_random_shape_arithmetic_has_the_values_that_it_is_given(seed):
    def program(x):
        chance, sizes = random.Random(seed), [tf.shape(x)]
        for _ in range(8):
            sizes.append(random_arithmetic(chance, sizes))
        return sizes

    traced = Traced(program, X, dynamic=2)
    shapes, (fed,) = traced.form.shapes, traced.feeds
    with tf.compat.v1.Session(graph=traced.graph) as session:
        for lengths in [(0, 1), (1, 0), (1, 1), (2, 12), (130, 7)]:
            symbols = {
                size.symbols[0]: length for size, length in zip(shapes.value(traced.results[0]), lengths, strict=False)
            }
            arrays = session.run(
                [f"{result.node.name}:0" for result in traced.results], {fed: np.zeros((*lengths, 12))}
            )
            for result, array in zip(traced.results, arrays, strict=True):
                for size, actual in zip(vector(shapes.value(result, presuming=all(lengths))), array, strict=True):
                    if isinstance(size, Unknown):
                        size = size.factor * math.prod(symbols[symbol] for symbol in size.symbols)
                    assert size is UNDETERMINED or size % 2**32 == int(actual) % 2**32


@pytest.mark.parametrize("accident", [TypeError, KeyError, ValueError, ZeroDivisionError])
@pytest.mark.parametrize("module", [rules, lowering])
def test_an_accident_in_a_rule_surfaces(module, accident, monkeypatch):
    def broken(*_):
        raise accident("a bug")

    monkeypatch.setitem(module._RULES, "Tanh", broken)
    with pytest.raises(accident, match="a bug"):
        Traced(tf.tanh, X)


def test_a_rule_that_does_not_apply_says_why():
    traced = Traced(lambda x: tf.cumsum(x[:, ::2]), X)
    reasons = {node.op: reason for node, reason in traced.form.declined.items()}
    assert reasons == {
        "StridedSlice": "it skips elements, or takes them backwards",
        "Cumsum": "no rule describes this op",
    }
