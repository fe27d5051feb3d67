"""Graphs that only resemble BERT are fused exactly or left alone."""

import numpy as np
import pytest
import tensorflow as tf

from model_modifier.errors import RefusalError
from tests.exporters.judge import InSession, feed, masks
from tests.spellings.checks import assert_fuses, changed, fuse, refusal
from tests.spellings.encoder import Encoder, Spelling
from tests.spellings.parts import centred, standardised, std
from tests.spellings.saving import save_frozen, save_module

# Heads, head size and length are equal, so that axes can be mixed up.
SQUARE = Spelling(sizes=(64, 8, 8, 64), layers=1)
ONE_LAYER = Spelling(layers=1)
FIXED_LENGTH = (None, Encoder.MAX_LENGTH)


def parallel_sublayers(self, x):
    return self.norm("output", x + self.attend(x) + self.feed(x))


def second_residual_from_the_input(self, x):
    return self.norm("output", x + self.feed(self.norm("attention", x + self.attend(x))))


def residual_from_the_norm(self, x):
    x = self.norm("attention", x)
    x = self.norm("output", x + self.attend(x))
    return x + self.feed(x)


def one_norm_before_one_after(self, x):
    x = x + self.attend(self.norm("attention", x))
    return self.norm("output", x + self.feed(x))


def keys_from_elsewhere(self, x):
    queries, _, values = Encoder.project(self, x)
    return queries, Encoder.project(self, tf.reverse(x, [1]))[1], values


def projected(change):
    return lambda self, x: change(self, *Encoder.project(self, x))


def rotated(self, x):
    angles = tf.cast(tf.range(self.length), tf.float32)[:, None, None]
    return x * tf.cos(angles) + tf.reverse(x, [-1]) * tf.sin(angles)


def one_head_of_keys(self, x):
    shared = (self.by_head(self.dense(name, x, self.head_size), 1, self.head_size) for name in ("k", "v"))
    return Encoder.project(self, x)[0], *shared


def gated_feed(self, x):
    inner = self.activate(self.dense("gate", x, self.intermediate)) * self.dense("up", x, self.intermediate)
    return self.dense("output", inner, self.hidden)


def through(dtype):
    return lambda self, x: tf.cast(tf.cast(Encoder.activate(self, x), dtype), tf.float32)


def by_logsumexp(scores):
    return tf.exp(scores - tf.reduce_logsumexp(scores, -1, keepdims=True))


def softmax_of(change):
    return {"softmax": lambda self, scores: tf.nn.softmax(change(self, scores))}


LOOK_ALIKES = {
    "softmax over queries": {"softmax": lambda self, s: tf.nn.softmax(s, -2)},
    "softmax over heads": {"softmax": lambda self, s: tf.nn.softmax(s, 1)},
    "softmax plus one": {"softmax": lambda self, s: tf.exp(s) / (1 + tf.reduce_sum(tf.exp(s), -1, keepdims=True))},
    # On a row that is all -1e9, this gives each key a weight of 1.
    "softmax by logsumexp": {
        "probabilities": lambda self, s: by_logsumexp(s - 1e9 * (1 - self.mask[:, None, None])),
    },
    "sigmoid attention": {"softmax": lambda self, s: tf.sigmoid(s)},
    "capped scores": {"scaled": lambda self, s, keys: 2 * tf.tanh(s / 2)},
    "negative scale": {"scaled": lambda self, s, keys: s * -0.3},
    "a scale for each head": {"scaled": lambda self, s, keys: s * self.parameter("scales", self.heads, 1, 1)},
    "scale by the length": {"scaled": lambda self, s, keys: s / tf.sqrt(tf.cast(self.length, tf.float32))},
    "weak mask": {"probabilities": lambda self, s: tf.nn.softmax(s - 3.0 * (1 - self.mask[:, None, None]))},
    "weak select": {"probabilities": lambda self, s: tf.nn.softmax(tf.where(self.mask[:, None, None] > 0, s, 0.0))},
    "mask over queries": {"probabilities": lambda self, s: tf.nn.softmax(s) * self.mask[:, None, :, None]},
    "mask over heads": {"probabilities": lambda self, s: tf.nn.softmax(s) * self.mask[:, :, None, None]},
    "gate alone": {"probabilities": lambda self, s: tf.nn.softmax(s) * self.mask[:, None, None]},
    "bias from the scores": softmax_of(lambda self, s: s + tf.reduce_mean(s, 1, keepdims=True)),
    "transposed scores": {"scaled": lambda self, s, keys: tf.transpose(s, [0, 1, 3, 2]) / 3},
    "transposed probabilities": {"softmax": lambda self, s: tf.transpose(tf.nn.softmax(s), [0, 1, 3, 2])},
    "talking heads": softmax_of(lambda self, s: tf.einsum("bhqk,hg->bgqk", s, tf.abs(self.parameter("mix", 8, 8)))),
    "heads strided in every projection": {"by_head": lambda *a: tf.transpose(Encoder.by_head(*a), [0, 1, 3, 2])},
    "heads strided in the keys": {"project": projected(lambda _, q, k, v: (q, tf.transpose(k, [0, 1, 3, 2]), v))},
    "heads merged strided": {"merge": lambda self, c, x: Encoder.merge(self, tf.transpose(c, [0, 1, 3, 2]), x)},
    "heads split without a transpose": {"heads_first": lambda self, x: x},
    "heads merged without a transpose": {"context": lambda self, p, v: p @ self.heads_first(v)},
    "values are the keys": {"project": projected(lambda _, q, k, v: (q, k, k))},
    "keys from elsewhere": {"project": keys_from_elsewhere},
    "one head of keys": {"project": one_head_of_keys},
    "channels reversed by position": {
        "project": projected(lambda self, q, k, v: (rotated(self, q), rotated(self, k), v))
    },
    "scaled values": {"project": projected(lambda _, q, k, v: (q, k, v * 0.5))},
    "scaled residual": {"add": lambda self, x, change: 1.4 * x + change},
    "halved sublayer": {"add": lambda self, x, change: x + 0.5 * change},
    "layer scale": {"add": lambda self, x, change: x + self.parameter("layer_scale", self.hidden) * change},
    "no residual": {"add": lambda self, x, change: change},
    "masked sublayer": {"add": lambda self, x, change: x + change * self.mask[..., None]},
    "a bias for each position": {"add": lambda self, x, change: x + change + self.parameter("b", 8, self.hidden)},
    "second residual from the input": {"layer": second_residual_from_the_input},
    "residual from the norm": {"layer": residual_from_the_norm},
    "one norm before, one after": {"layer": one_norm_before_one_after},
    "parallel sublayers": {"layer": parallel_sublayers},
    "norm over tokens": {"norm": lambda self, name, x: standardised(x, [1], 0.1)},
    "norm over tokens and channels": {"norm": lambda self, name, x: standardised(x, [1, 2])},
    "norm in groups": {"norm": lambda self, name, x: tf.reshape(standardised(self.by_head(x), [3]), tf.shape(x))},
    "root mean square": {"norm": lambda self, name, x: x * tf.math.rsqrt(tf.reduce_mean(x**2, -1, True) + 1e-6)},
    "negative epsilon": {"norm": lambda self, name, x: standardised(x, [2], -1e-6)},
    "uncentred norm": {"norm": lambda self, name, x: x * tf.math.rsqrt(tf.math.reduce_variance(x, -1, True) + 1e-6)},
    "epsilon outside the root": {"norm": lambda self, name, x: centred(x) / (std(x) + 0.1)},
    "unbiased variance": {
        "norm": lambda self, name, x: centred(x) * tf.math.rsqrt(tf.reduce_sum(centred(x) ** 2, -1, True) / 63 + 1e-5)
    },
    "scale of one plus gamma": {"norm": lambda self, name, x: standardised(x, [2]) * (1 + self.parameter(name, 64))},
    "shift before the scale": {
        "norm": lambda self, name, x: (standardised(x, [2]) + self.parameter("b", 64)) * self.parameter("gamma", 64)
    },
    "gelu without the root of 2": {"activate": lambda self, x: 0.5 * x * (1 + tf.math.erf(x))},
    "gelu with a rough root of 2": {"activate": lambda self, x: 0.5 * x * (1 + tf.math.erf(x / 1.41))},
    "gelu with another cubic": {"activate": lambda self, x: 0.5 * x * (1 + tf.tanh(0.7978846 * (x + 0.05 * x**3)))},
    "clipped gelu": {"activate": lambda self, x: tf.clip_by_value(tf.nn.gelu(x), -1, 1)},
    "relu6": {"activate": lambda self, x: tf.nn.relu6(x)},
    "leaky relu": {"activate": lambda self, x: tf.nn.leaky_relu(x)},
    "maximum with a constant": {"activate": lambda self, x: tf.maximum(x, 0.01)},
    "gated feed-forward": {"feed": gated_feed},
    "through float16": {"activate": through(tf.float16)},
    "through bfloat16": {"activate": through(tf.bfloat16)},
    "through int32": {"activate": through(tf.int32)},
}


FUSED = {
    "negative scale",
    "a scale for each head",
    "scale by the length",
    "weak mask",
    "weak select",
    "mask over queries",
    "mask over heads",
    "gate alone",
    "transposed scores",
    "heads strided in every projection",
    "heads strided in the keys",
    "heads merged strided",
    "values are the keys",
    "scale of one plus gamma",
    "one head of keys",
    "layer scale",
    "one norm before, one after",
    "root mean square",
    "gated feed-forward",
}
"""The op can compute these. All others are refused."""


@pytest.mark.parametrize("name", LOOK_ALIKES)
def test_a_look_alike_is_fused_exactly_or_refused(name, tmp_path, no_repairs):
    def small_weights(weight, ids, mask):
        def scaled(weight_name, *shape):
            value = weight(weight_name, *shape)
            return tf.constant(tf.get_static_value(value) / 2) if "kernel" in weight_name else value

        return changed(SQUARE, **LOOK_ALIKES[name])(scaled, ids, mask)

    if name in FUSED:
        assert_fuses(small_weights, tmp_path, [1], shape=FIXED_LENGTH)
    else:
        assert "could be fused" in refusal(save_frozen(small_weights, tmp_path, FIXED_LENGTH))


def test_the_graph_that_the_look_alikes_depart_from_fuses(tmp_path):
    assert_fuses(Encoder(SQUARE), tmp_path, [1], shape=FIXED_LENGTH)


@pytest.mark.parametrize("step", ["softmax", "activate", "attend"])
def test_active_dropout_is_refused(step, tmp_path):
    encoder = changed(ONE_LAYER, **{step: lambda self, x: tf.nn.dropout(getattr(Encoder, step)(self, x), 0.1)})
    with pytest.raises(RefusalError):
        fuse(save_frozen(encoder, tmp_path))


def test_a_default_that_a_session_can_feed_is_not_taken_for_a_constant(tmp_path):
    scale = {"scaled": lambda self, s, keys: s * tf.compat.v1.placeholder_with_default(0.5, [], "temperature")}
    original = save_frozen(changed(ONE_LAYER, **scale), tmp_path)

    def answer(path):
        runner = InSession(path)
        runner.inputs["temperature"] = "temperature:0"
        return runner(feed(runner.specs, masks(8)["holes"]) | {"temperature": 2.0})["result"]

    np.testing.assert_allclose(answer(fuse(original)), answer(original), atol=2e-4)


def test_a_compiled_function_is_refused_with_the_cause(tmp_path):
    with pytest.raises(RefusalError, match="jit_compile"):
        fuse(save_module(Encoder(ONE_LAYER), tmp_path, jit_compile=True))
