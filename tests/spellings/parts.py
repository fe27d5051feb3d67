"""The ways in which people write each part of an encoder, as tables of functions."""

import math

import numpy as np
import tensorflow as tf


def dims(x):
    """The usual idiom: static sizes where they are known, and dynamic ones elsewhere."""
    return [tf.shape(x)[axis] if size is None else size for axis, size in enumerate(x.shape)]


def _flat_product(x, kernel):
    return tf.reshape(tf.matmul(tf.reshape(x, [-1, x.shape[-1]]), kernel), [*dims(x)[:-1], kernel.shape[-1]])


# Each takes the input, a function that gives a kernel of a given shape, and the sizes in and out.
PRODUCTS = {
    "matmul": lambda x, kernel, m, n: x @ kernel(m, n),
    "flat matmul": lambda x, kernel, m, n: _flat_product(x, kernel(m, n)),
    "transpose_b": lambda x, kernel, m, n: tf.matmul(x, kernel(n, m), transpose_b=True),
    "transposed kernel": lambda x, kernel, m, n: x @ tf.transpose(kernel(n, m)),
    "einsum": lambda x, kernel, m, n: tf.einsum("...i,io->...o", x, kernel(m, n)),
    "kernel first": lambda x, kernel, m, n: tf.einsum("oi,...i->...o", kernel(n, m), x),
    "tensordot": lambda x, kernel, m, n: tf.tensordot(x, kernel(m, n), 1),
    "reshaped kernel": lambda x, kernel, m, n: _flat_product(x, tf.reshape(kernel(1, m, n), [m, n])),
}

BIASES = {
    "none": lambda x, bias: x,
    "add": lambda x, bias: x + bias(x.shape[-1]),
    "bias first": lambda x, bias: bias(x.shape[-1]) + x,
    "bias_add": lambda x, bias: tf.nn.bias_add(x, bias(x.shape[-1])),
    "row": lambda x, bias: x + bias(1, x.shape[-1]),
}

SUMS = {
    "input first": lambda x, y: x + y,
    "input last": lambda x, y: y + x,
    "add_n": lambda x, y: tf.add_n([x, y]),
}

NO_OPS = {
    "none": lambda x: x,
    "identity": tf.identity,
    "dropout of 0": lambda x: tf.nn.dropout(x, 0.0),
    "stop_gradient": tf.stop_gradient,
    "ensure_shape": lambda x: tf.ensure_shape(x, x.shape),
}

_ROOT_2_OVER_PI = math.sqrt(2 / math.pi)

ACTIVATIONS = {
    "tf.nn.gelu": tf.nn.gelu,
    "erf": lambda x: x * 0.5 * (1.0 + tf.math.erf(x / tf.sqrt(2.0))),
    "erf, cdf first": lambda x: (0.5 * (1.0 + tf.math.erf(x * 0.7071067811865476))) * x,
    "erf, short constant": lambda x: 0.5 * x * (tf.math.erf(x / 1.41421356) + 1),
    "erf, halved last": lambda x: x * (1 + tf.math.erf(x / math.sqrt(2))) / 2,
    "erf, halves inside": lambda x: x * (0.5 + 0.5 * tf.math.erf(x * tf.math.rsqrt(2.0))),
    "tf.nn.gelu, approximate": lambda x: tf.nn.gelu(x, approximate=True),
    "tanh, pow": lambda x: x * (0.5 * (1.0 + tf.tanh(_ROOT_2_OVER_PI * (x + 0.044715 * tf.pow(x, 3))))),
    "tanh, products": lambda x: 0.5 * x * (1 + tf.tanh(tf.sqrt(2 / np.float32(np.pi)) * (x + 0.044715 * x * x * x))),
    "tanh, factored": lambda x: 0.5 * x * (1.0 + tf.tanh(x * 0.7978845608 * (1.0 + 0.044715 * x * x))),
    "tanh, expanded": lambda x: 0.5 * x * (1.0 + tf.tanh(0.7978845608 * x + 0.0356774081 * x**3)),
    "sigmoid": lambda x: x * tf.sigmoid(1.702 * x),
    "relu": tf.nn.relu,
    "maximum": lambda x: tf.maximum(0.0, x),
    "tf.nn.silu": tf.nn.silu,
}


def _mean(x):
    return tf.reduce_mean(x, -1, keepdims=True)


def centred(x):
    return x - _mean(x)


def std(x):
    return tf.math.reduce_std(x, -1, keepdims=True)


def standardised(x, axes, epsilon=1e-5):
    mean, variance = tf.nn.moments(x, axes, keepdims=True)
    return (x - mean) * tf.math.rsqrt(variance + epsilon)


def _batch_normalization(x, epsilon, scale, shift):
    mean, variance = tf.nn.moments(x, [x.shape.rank - 1], keepdims=True)
    return tf.nn.batch_normalization(x, mean, variance, shift(), scale(), epsilon)


def _by_sums(x, epsilon, scale, shift):
    centred = x - tf.reduce_sum(x, -1, keepdims=True) / x.shape[-1]
    variance = tf.reduce_sum(centred * centred, -1, keepdims=True) / tf.cast(tf.shape(x)[-1], x.dtype)
    return centred * (scale() * tf.math.reciprocal(tf.sqrt(variance + epsilon))) + shift()


def _without_keepdims(x, epsilon, scale, shift):
    centred = x - tf.expand_dims(tf.reduce_mean(x, -1), -1)
    return centred * tf.math.rsqrt(tf.reduce_mean(tf.square(centred), -1) + epsilon)[..., None] * scale() + shift()


def _fused_batch_norm(x, epsilon, scale, shift):
    rows = tf.reduce_prod(tf.shape(x)[:-1])
    images = tf.reshape(x, [1, rows, x.shape[-1], 1])
    ones, zeros = tf.fill([rows], 1.0), tf.fill([rows], 0.0)
    normed, _, _ = tf.compat.v1.nn.fused_batch_norm(images, ones, zeros, epsilon=1e-3, data_format="NCHW")
    return tf.reshape(normed, dims(x)) * scale() + shift()


NORMS = {
    "batch_normalization": _batch_normalization,
    "rsqrt": lambda x, e, scale, shift: (
        (x - _mean(x)) * tf.math.rsqrt(_mean(tf.square(x - _mean(x))) + e) * scale() + shift()
    ),
    "sqrt": lambda x, e, scale, shift: scale() * ((x - _mean(x)) / tf.sqrt(_mean((x - _mean(x)) ** 2) + e)) + shift(),
    "power": lambda x, e, scale, shift: (
        shift() + scale() * (x - _mean(x)) * (e + _mean(tf.math.squared_difference(x, _mean(x)))) ** -0.5
    ),
    "mean of squares": lambda x, e, scale, shift: (
        (x - _mean(x)) * tf.math.rsqrt(_mean(tf.square(x)) - tf.square(_mean(x)) + e) * scale() + shift()
    ),
    "reduce_variance": lambda x, e, scale, shift: (
        scale() * (x - _mean(x)) / (tf.math.reduce_variance(x, -1, keepdims=True) + e) ** 0.5 + shift()
    ),
    "sums": _by_sums,
    "without keepdims": _without_keepdims,
    "fused batch norm": _fused_batch_norm,
    "no shift": lambda x, e, scale, shift: _batch_normalization(x, e, scale, lambda: None),
    "no weights": lambda x, e, scale, shift: _batch_normalization(x, e, lambda: None, lambda: None),
}


def _causal(mask):
    length = dims(mask)[1]
    return tf.linalg.band_part(tf.ones([length, length]), -1, 0)


def _causal_by_range(mask):
    positions = tf.range(dims(mask)[1])
    return tf.cast(positions[:, None] >= positions[None, :], tf.float32) * mask[:, None, None, :]


# From a float [batch, length] mask to one that broadcasts to [batch, heads, queries, keys].
REACHES = {
    "keys": lambda mask: mask[:, None, None, :],
    "keys, reshaped": lambda mask: tf.reshape(mask, [dims(mask)[0], 1, 1, dims(mask)[1]]),
    "keys, tiled": lambda mask: tf.tile(tf.expand_dims(mask, 1), [1, dims(mask)[1], 1])[:, None],
    "causal": _causal,
    "queries and keys": lambda mask: tf.expand_dims(mask[:, :, None] * mask[:, None, :], 1),
    "causal and keys": _causal_by_range,
}
REACHES_WITH_EMPTY_ROWS = ("queries and keys", "causal and keys")

# Each takes the scores, a float mask that is 1 where a query may look, and the softmax.
MASKINGS = {
    "none": lambda s, m, softmax: softmax(s),
    "add -1e4": lambda s, m, softmax: softmax(s + (1.0 - m) * -10000.0),
    "subtract 1e30": lambda s, m, softmax: softmax(s - 1e30 * (1.0 - m)),
    "add -1e9 first": lambda s, m, softmax: softmax((m - 1.0) * 1e9 + s),
    "add float min": lambda s, m, softmax: softmax(s + tf.cast(tf.equal(m, 0), tf.float32) * tf.float32.min),
    "add where": lambda s, m, softmax: softmax(s + tf.where(m > 0, 0.0, -1e9)),
    "add -inf": lambda s, m, softmax: softmax(s + tf.where(m > 0, 0.0, -np.inf)),
    "where kept": lambda s, m, softmax: softmax(tf.where(tf.cast(m, tf.bool), s, -1e9)),
    "where masked": lambda s, m, softmax: softmax(tf.where(tf.equal(m, 0), tf.float32.min, s)),
    "where, filled": lambda s, m, softmax: softmax(tf.where(m > 0, s, tf.ones_like(s) * (-(2.0**32) + 1))),
    "multiply and add": lambda s, m, softmax: softmax(s * m - 1e10 * (1 - m)),
    "where and gate": lambda s, m, softmax: softmax(tf.where(m > 0, s, -1e9)) * m,
}


def _exponentials(scores):
    powers = tf.exp(scores - tf.reduce_max(scores, -1, keepdims=True))
    return powers / tf.reduce_sum(powers, -1, keepdims=True)


SOFTMAXES = {
    "op": tf.nn.softmax,
    "axis named": lambda s: tf.nn.softmax(s, axis=s.shape.rank - 1),
    "plus 1e-9": lambda s: tf.nn.softmax(s + 1e-9),
    "flat": lambda s: tf.reshape(tf.nn.softmax(tf.reshape(s, [-1, dims(s)[-1]])), dims(s)),
    "less the maximum": lambda s: tf.nn.softmax(s - tf.reduce_max(s, -1, keepdims=True)),
    "exponentials": _exponentials,
}


def _masked_mean(x, mask):
    weights = mask[:, :, None]
    return tf.reduce_sum(x * weights, 1) / tf.maximum(tf.reduce_sum(weights, 1), 1e-9)


HEADS = {
    "every row": lambda x, mask: x,
    "first row": lambda x, mask: tf.tanh(x[:, 0]),
    "masked mean": _masked_mean,
}
