"""A guard goes exactly where the range of its operand shows that it cannot act."""

import os
import random

import numpy as np
import pytest
import tensorflow as tf

from model_modifier.normal.ranges import range_of
from tests.graph.evaluation import Traced

X = (2, 3, 4)


def variance(x):
    return tf.math.reduce_variance(x, -1, keepdims=True)


def spread(x):
    return variance(x) + 1e-12


def powers(x):
    return tf.exp(x - tf.reduce_max(x, -1, keepdims=True))


def total(x):
    return tf.reduce_sum(powers(x), -1)


def clip(x, low, high):
    return tf.raw_ops.ClipByValue(t=x, clip_value_min=low, clip_value_max=high)


def kept(x, rate):
    return tf.cast(tf.random.uniform(tf.shape(x)) >= rate, tf.float32)


IDLE = {
    "a clip, as Keras 2 has in its root": lambda x: (tf.clip_by_value(spread(x), 0, np.inf), spread(x)),
    "a clip in one op": lambda x: (clip(spread(x), 0.0, np.inf), spread(x)),
    "a clip with one open end": lambda x: (clip(x, 0.0, np.inf), tf.nn.relu(x)),
    "a maximum": lambda x: (tf.maximum(1e-13, spread(x)), spread(x)),
    "an absolute value": lambda x: (tf.abs(tf.sqrt(variance(x))), tf.sqrt(variance(x))),
    "a safe division": lambda x: (tf.math.divide_no_nan(x, tf.sqrt(spread(x))), x / tf.sqrt(spread(x))),
    "a safe product": lambda x: (tf.math.multiply_no_nan(x, spread(x)), x * spread(x)),
    "a test for zero": lambda x: (tf.where(tf.equal(spread(x), 0), 0.0, x / spread(x)), x / spread(x)),
    "a test of the sign": lambda x: (tf.where(spread(x) > 0, spread(x), 1.0), spread(x)),
    "clipped probabilities": lambda x: (tf.clip_by_value(tf.nn.softmax(x), 0, 1), tf.nn.softmax(x)),
    "a softmax's total": lambda x: (tf.maximum(total(x), 1e-9), total(x)),
    "a clipped sigmoid": lambda x: (tf.nn.relu6(3 * tf.sigmoid(x)), 3 * tf.sigmoid(x)),
    "dropout at a rate of 0": lambda x: (x * kept(x, 0.0), x),
    "dropout that keeps all": lambda x: (x * tf.floor(1 + tf.random.uniform(tf.shape(x))), x),
}
ACTIVE = {
    "a floor above epsilon": lambda x: (tf.maximum(spread(x), 1e-5), spread(x)),
    "a variance from two moments": lambda x: (
        tf.abs(moments := tf.reduce_mean(x**2) - tf.reduce_mean(x) ** 2),
        moments,
    ),
    "a division by a bare variance": lambda x: (tf.math.divide_no_nan(x, variance(x)), x / variance(x)),
    "a division by an exponential": lambda x: (tf.math.divide_no_nan(x, tf.exp(x)), x / tf.exp(x)),
    "probabilities clipped above 0": lambda x: (tf.clip_by_value(tf.nn.softmax(x), 1e-7, 1), tf.nn.softmax(x)),
    "a test for NaN after a softmax": lambda x: (tf.where(tf.nn.softmax(x) >= 0, x, 0.0), x),
    "a test for NaN after a root": lambda x: (tf.where(tf.sqrt(x) >= 0, x, 0.0), x),
    "a total over other axes than the maximum": lambda x: (tf.maximum(sums := tf.reduce_sum(powers(x), 0), 1.0), sums),
    "dropout": lambda x: (x * kept(x, 0.1), x),
    "dropout that keeps most": lambda x: (x * tf.floor(0.999 + tf.random.uniform(tf.shape(x))), x),
}


@pytest.mark.parametrize("name", [*IDLE, *ACTIVE])
def test_a_guard_goes_only_if_it_cannot_act(name):
    guarded, plain = Traced((IDLE | ACTIVE)[name], X, dynamic=2).values
    assert (guarded.content == plain.content) == (name in IDLE)


def random_step(chance, x, other):
    number = chance.choice([-2.0, -1.0, 0.0, 0.5, 1.0, 3.0])
    unary = [tf.abs, tf.nn.relu, tf.nn.relu6, tf.sigmoid, tf.tanh, tf.square, tf.negative, tf.nn.softmax, powers]
    binary = [tf.add, tf.subtract, tf.multiply, tf.maximum, tf.minimum]
    steps = [
        lambda: chance.choice(unary)(x),
        lambda: chance.choice(binary)(x, chance.choice([number, other])),
        lambda: chance.choice([tf.reduce_sum, tf.reduce_mean, tf.reduce_max])(x, chance.randrange(3), keepdims=True),
        lambda: tf.math.divide_no_nan(other, x * x + 0.5),
        lambda: tf.math.rsqrt(tf.abs(x) + 0.25),
        lambda: clip(x, number, number + chance.choice([2, np.inf])),
        lambda: tf.where(chance.choice([tf.greater, tf.greater_equal, tf.less])(x, number + 0.123), x, other),
    ]
    return chance.choice(steps)()


@pytest.mark.parametrize("seed", range(int(os.environ.get("SEEDS", 60))))
def test_each_tensor_of_a_random_program_lies_in_its_range(seed):
    def program(x):
        chance, tensors = random.Random(seed), [x]
        for _ in range(10):
            tensors.append(random_step(chance, tensors[-1], chance.choice(tensors)))
        return tensors

    traced = Traced(program, X)
    traced.assert_keeps_values()
    with tf.compat.v1.Session(graph=traced.graph) as session:
        names = [f"{result.node.name}:0" for result in traced.results]
        arrays = session.run(names, {tensor: 10 * array for tensor, array in traced.feeds.items()})
    for value, array in zip(traced.values, arrays, strict=True):
        low, high = range_of(value.term)
        assert low - 1e-5 * (1 + abs(low)) <= array.min() <= array.max() <= high + 1e-5 * (1 + abs(high))
