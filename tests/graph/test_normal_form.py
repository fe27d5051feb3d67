"""Each rule of the normal form keeps values, and gives different spellings one term."""

import math
import os
import random

import numpy as np
import pytest
import tensorflow as tf

from tests.graph.evaluation import Traced

X, W, V = (2, 3, 4), (4, 6), (4,)


def mean(x):
    return tf.reduce_mean(x, -1, keepdims=True)


def positive(x):
    return x * x + 1


def batch_norm(x):
    rows = tf.shape(x)[0] * tf.shape(x)[1]
    images = tf.reshape(x, [1, rows, 4, 1])
    return tf.compat.v1.nn.fused_batch_norm(images, tf.ones([rows]), tf.zeros([rows]), data_format="NCHW")[0]


RULES = {
    "sums flatten": lambda x, w, v: x - (v - 2 * tf.tanh(x)) + 1 - 3,
    "products flatten": lambda x, w, v: -x * (v / positive(x)) * 3 * x,
    "powers merge": lambda x, w, v: tf.math.rsqrt(4 * positive(x)) ** 3 / tf.sqrt(positive(x)),
    "the root of a square is not the number": lambda x, w, v: tf.sqrt(tf.square(x)) + tf.sqrt(x * x * v * v),
    "common factors": lambda x, w, v: x * v - mean(x) * v + x**3 + x,
    "odd functions": lambda x, w, v: tf.math.erfc(-0.5 * x) + tf.tanh(-x),
    "logistic": lambda x, w, v: x / (1 + tf.exp(-2 * x)),
    "maximum with zero": lambda x, w, v: tf.maximum(0.0, x) + tf.maximum(x, v),
    "constants": lambda x, w, v: x * tf.exp(tf.math.rsqrt(tf.cast(tf.shape(x)[-1], tf.float32))) + tf.zeros_like(x),
    "select": lambda x, w, v: tf.where(v > 0, x, -7 * tf.ones_like(x)),
    "softmax": lambda x, w, v: tf.nn.softmax(x - tf.reduce_max(x, -1, keepdims=True)) + tf.nn.softmax(x + 1e-9, 1),
    "logarithm of a softmax": lambda x, w, v: tf.exp(tf.nn.log_softmax(x)) + tf.nn.log_softmax(x * v),
    "relu by select": lambda x, w, v: tf.where(x > 0, x, 0.0) + tf.where(v < 0, 0.0, v) + tf.where(x > 0, 0.0, x),
    "a multiple of an offset": lambda x, w, v: 1 - 0.5 * tf.math.erfc(x),
    "copies of a mask": lambda x, w, v: tf.where(tf.reduce_all(tf.stack([x > 0, (x > 0) & (x > 0)]), 0), x, v),
    "mean over an unknown size": lambda x, w, v: tf.reduce_mean(x, [0, 2]),
    "batch norm": lambda x, w, v: batch_norm(x),
    "tensordot": lambda x, w, v: tf.nn.bias_add(tf.tensordot(x, w, 1), w[0]),
    "einsum": lambda x, w, v: tf.einsum("...i,io->o...", x, w),
    "batched product": lambda x, w, v: tf.matmul(x, x, adjoint_b=True),
    "convolution of width 1": lambda x, w, v: tf.nn.conv1d(x, w[None], 1, "SAME"),
    "split heads": lambda x, w, v: tf.reshape(x @ w + 1, [-1, tf.shape(x)[1], 3, 2]),
    "slices": lambda x, w, v: (tf.tanh(x @ w)[:, 0, 1:4], tf.split(x @ w, [1, -1], 2), tf.unstack(x * v, axis=2)),
    "split and rejoined": lambda x, w, v: tf.concat(tf.split(x @ w, 3, 2), 0),
    "Select, whose condition runs down the first dimension": lambda x, w, v: tf.compat.v1.where(v > 0, w, -w),
    "SelectV2, whose condition runs along the last": lambda x, w, v: tf.where(v > 0, w[:, :4], w[:, 2:]),
    "bias of channels that come first": lambda x, w, v: tf.nn.bias_add(w[None, :, :4], v, "NCHW"),
    "new axes around an ellipsis": lambda x, w, v: x[None, ..., None, -3:-1],
    "a single index ignores its masks": lambda x, w, v: tf.strided_slice(
        w, [-2], [0], begin_mask=1, shrink_axis_mask=1
    ),
    "uneven splits": lambda x, w, v: tf.split(x @ w, [2, -1, 1], -1),
    "ellipses that broadcast": lambda x, w, v: tf.einsum("...i,...io->...o", x, w[None]),
    "tiles": lambda x, w, v: tf.tile(x, [2, 1, 3]) * tf.tile(v, [3]),
}


@pytest.mark.parametrize("dynamic", [0, 2], ids=["static", "dynamic"])
@pytest.mark.parametrize("rule", RULES)
def test_a_rule_applies_and_keeps_values(rule, dynamic):
    traced = Traced(RULES[rule], X, W, V, dynamic=dynamic)
    assert not traced.opaque_ops()
    traced.assert_keeps_values()


SAME = {
    "products": lambda x, w, v: (x @ w, tf.tensordot(x, w, 1), tf.einsum("abc,cd->abd", x, w)),
    "powers": lambda x, w, v: (tf.math.rsqrt(x), 1 / tf.sqrt(x), x**-0.5),
    "squares": lambda x, w, v: (tf.math.squared_difference(x, v), (x - v) ** 2, tf.square(x - v)),
    "means": lambda x, w, v: (tf.reduce_mean(x, 2), tf.reduce_sum(x, -1) / 4),
    "a slice of a product": lambda x, w, v: ((x @ w)[..., 2:4], x @ w[:, 2:4]),
    "layouts": lambda x, w, v: (x, tf.transpose(tf.transpose(x)), tf.reshape(tf.reshape(x, [-1, 4]), tf.shape(x))),
    "ops that are taken as given": lambda x, w, v: (tf.cumsum(x), tf.cumsum(tf.identity(x))),
}


@pytest.mark.parametrize("name", SAME)
def test_spellings_of_one_value_are_one_term(name):
    assert len({value.content for value in Traced(SAME[name], X, W, V, dynamic=2).values}) == 1


DIFFERENT = {
    "a mask's large numbers stay grouped": lambda x, w, v: (x - 1e30 * (1 - v), x - 1e30 + 1e30 * v),
    "a large constant is not cancelled": lambda x, w, v: (x, x + 1e9 - 1e9),
    "x / x is not 1": lambda x, w, v: (v * x / x, v + tf.zeros_like(x)),
    "0 x is not 0": lambda x, w, v: (x * 0, tf.zeros_like(x)),
    "random numbers": lambda x, w, v: (tf.random.normal([2]), tf.random.normal([2])),
}


@pytest.mark.parametrize("name", DIFFERENT)
def test_what_floats_tell_apart_stays_apart(name):
    first, second = Traced(DIFFERENT[name], X, W, V).values
    assert first.term is not second.term


def random_step(chance, x, earlier):
    """One op that is valid for `x`, whose shape is static."""
    shape, axis = x.shape.as_list(), chance.randrange(x.shape.rank)
    size, start = math.prod(shape), chance.randrange(shape[axis])
    factor = chance.choice([count for count in range(1, size + 1) if size % count == 0])
    pieces = chance.choice([count for count in (1, 2, 3) if shape[axis] % count == 0])
    other = chance.choice([tf.reshape(tensor, shape) for tensor in earlier if tensor.shape.num_elements() == size])
    steps = [
        lambda: tf.reshape(x, [factor, -1]),
        lambda: tf.reshape(x, [*shape[:axis], pieces, -1, *shape[axis + 1 :]]) if len(shape) < 5 else x,
        lambda: tf.transpose(x, chance.sample(range(len(shape)), len(shape))),
        lambda: x[(slice(None),) * axis + (slice(start, chance.choice([None, start + 1])),)],
        lambda: tf.gather(x, [start], axis=axis),
        lambda: chance.choice(tf.split(x, pieces, axis)),
        lambda: tf.concat(tf.split(x, pieces, axis), chance.randrange(len(shape))),
        lambda: tf.stack(tf.unstack(x, axis=axis), chance.randrange(len(shape))),
        lambda: tf.tile(x, np.eye(len(shape), dtype=int)[axis] + 1) if size < 100 else x,
        lambda: x + chance.choice([other, -other, 1.5, other * x]),
        lambda: x * chance.choice([other, -0.5, tf.tanh(other)]) - chance.choice([x, other]),
        lambda: x / positive(other),
        lambda: x - chance.choice([tf.reduce_mean, tf.reduce_max])(x, axis, keepdims=True),
        lambda: tf.nn.softmax(x, axis),
        lambda: tf.tanh(tf.tensordot(x, other, [[axis], [axis]])) if len(shape) == 2 and size < 30 else x,
        lambda: tf.where(earlier[0][0, 0, 0] > 0, x, other),
    ]
    return chance.choice(steps)()


@pytest.mark.parametrize("seed", range(int(os.environ.get("SEEDS", 60))))
def test_a_random_program_keeps_its_values(seed):
    def program(x):
        chance, tensors = random.Random(seed), [x]
        for _ in range(10):
            tensors.append(random_step(chance, tensors[-1], tensors))
        return tensors[-1]

    Traced(program, (2, 3, 6), is_literal=seed % 10 == 0).assert_keeps_values()


def test_a_residual_stream_grows_no_faster_than_its_length():
    def stream(x):
        for _ in range(1500):
            x = x + tf.raw_ops.Tanh(x=x)
        return x

    assert sum(len(term.operands) for term in Traced(stream, V).form.algebra) == 3 * 1500
