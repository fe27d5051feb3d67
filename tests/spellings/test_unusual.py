"""Rarer spellings, and encoders in unusual surroundings."""

import math
from dataclasses import replace

import numpy as np
import pytest
import tensorflow as tf

from model_modifier.replace import replace as replace_model
from tests.exporters.judge import InSession, assert_same_answers, descriptions, feed, fused_runs, masks, nodes_of
from tests.spellings.checks import assert_agree, assert_fuses, changed, fuse, seeds
from tests.spellings.encoder import Encoder, Spelling
from tests.spellings.parts import dims
from tests.spellings.saving import initial_value, save_frozen, save_module, save_session

v1 = tf.compat.v1
ONE_LAYER = Spelling(layers=1)
HOLES = masks(8)["holes"]


def tiled_kernel(self, name, x, size):
    return x @ tf.tile(self.parameter(f"{name}/kernel", 1, x.shape[-1], size), [self.batch, 1, 1])


def time_major(self, x):
    x = tf.transpose(x, [1, 0, 2])
    q, k, v = (tf.einsum("ibh,hnd->ibnd", x, self.parameter(name, 12, 3, 4)) for name in "qkv")
    scores = tf.einsum("ibnd,jbnd->ijbn", q, k) * 0.5 - 1e30 * tf.transpose(1 - self.mask)[None, :, :, None]
    context = tf.einsum("ijbn,jbnd->ibnd", tf.nn.softmax(scores, 1), v)
    return tf.transpose(tf.einsum("ibnd,hnd->ibh", context, self.parameter("merge", 12, 3, 4)), [1, 0, 2])


def masked_in_the_batch(self, x):
    """As in BART: the heads stay in the batch axis through the softmax."""
    q, k, v = (tf.reshape(self.heads_first(part), [-1, self.length, 4]) for part in self.project(x))
    scores = tf.matmul(q * 0.5, k, transpose_b=True)
    scores += tf.repeat((1 - self.mask) * -1e9, self.heads, 0)[:, None]
    context = tf.reshape(tf.nn.softmax(scores) @ v, [self.batch, self.heads, self.length, 4])
    return self.merge(tf.transpose(context, [0, 2, 1, 3]), x)


def zeros_for_empty_rows(self, scores):
    """As in DeBERTa: a row of -inf gives NaN, which the second `where` removes."""
    kept = self.mask[:, None, :, None] * self.mask[:, None, None, :] > 0
    return tf.where(kept, tf.nn.softmax(tf.where(kept, scores, -np.inf)), 0.0)


def by_lengths(self, scores):
    kept = tf.sequence_mask(tf.reduce_sum(self.mask, 1), self.length)
    return tf.nn.softmax(scores + (1 - tf.cast(kept, tf.float32))[:, None, None] * -1e9)


def slopes(self, scores, keys):
    positions = tf.cast(tf.range(self.length), tf.float32)
    return scores / 2 - tf.abs(positions[:, None] - positions) * tf.constant([0.5, 0.25, 0.125])[:, None, None]


def batch_major_norm(self, name, x):
    return tf.reshape(Encoder.norm(self, name, tf.reshape(x, [-1, self.hidden])), dims(x))


RARE = {
    "tiled kernel": {"dense": tiled_kernel},
    "time major": {"attend": time_major},
    "masked in the batch": {"attend": masked_in_the_batch},
    "zeros for empty rows": {"probabilities": zeros_for_empty_rows},
    "sequence_mask": {"probabilities": by_lengths},
    "logarithm of the mask": {
        "probabilities": lambda self, s: tf.nn.softmax(s + tf.math.log(self.mask)[:, None, None])
    },
    "log_softmax": {"softmax": lambda self, s: tf.exp(tf.nn.log_softmax(s))},
    "linear biases": {"scaled": slopes},
    "flat norm": {"norm": batch_major_norm},
    "erfc": {"activate": lambda self, x: 0.5 * x * tf.math.erfc(-x / math.sqrt(2))},
    "x times sigmoid": {"activate": lambda self, x: x * tf.sigmoid(x)},
    "relu by where": {"activate": lambda self, x: tf.where(x > 0, x, 0.0)},
}


@pytest.mark.parametrize("name", RARE)
def test_a_rare_spelling_fuses(name, tmp_path):
    assert_fuses(changed(ONE_LAYER, **RARE[name]), tmp_path, [1])


@pytest.mark.parametrize("seed", seeds(8))
def test_a_batch_of_one_fuses(seed, tmp_path):
    spelling = replace(Spelling.draw(seed), layers=1)
    print(spelling)
    pinned = seed % 2
    original = save_frozen(Encoder(spelling), tmp_path, (None, None) if pinned else (1, 8))
    fused = fuse(original, static_shape=(1, 8) if pinned else None)

    assert fused_runs(fused) == [1]
    assert "embeddings" in descriptions(fused)[0]
    assert_same_answers(InSession(original), InSession(fused), {name: mask[1:2] for name, mask in masks(8).items()})


@pytest.mark.parametrize("shape", [(1, 1), (3, 1)])
def test_a_fixed_length_of_one_fuses(shape, tmp_path):
    original = save_frozen(Encoder(ONE_LAYER), tmp_path, shape)
    replace_model(original, tmp_path / "fused.pb")
    assert_same_answers(InSession(original), InSession(tmp_path / "fused.pb"), {"one token": np.ones(shape, int)})


@pytest.mark.parametrize("compact", [False, True])
def test_a_model_with_custom_gradients_still_loads(compact, tmp_path):
    """`tf.nn.silu` has one, and the object graph names the tensors that it captures."""
    encoder = changed(Spelling(layers=1, activation="tf.nn.silu"), outputs=lambda self, x: {"result": tf.nn.silu(x)})
    original = save_module(encoder, tmp_path)
    assert_agree(original, fuse(original, compact=compact))


def test_a_layer_in_a_loop_keeps_its_answers(tmp_path):
    def layer(self, x):
        def turn(count, x):
            self.batch, self.length = dims(x)[:2]
            return count + 1, tf.ensure_shape(Encoder.layer(self, x), x.shape)

        Encoder.layer(self, x)
        return tf.while_loop(lambda count, x: count < 3, turn, (0, x))[1]

    def outputs(self, x):
        return {"result": x[:, 0]}

    assert_fuses(changed(ONE_LAYER, layer=layer, outputs=outputs), tmp_path, [1], save=save_module)


@pytest.mark.parametrize("moment", ["before", "between", "after"])
def test_an_update_within_the_call_keeps_its_place(moment, tmp_path):
    def layer(self, x):
        shift = self.parameter("output/beta", self.hidden)
        if (moment, self.index) in (("before", 0), ("between", 1)):
            shift.assign_add(tf.ones_like(shift))
        x = Encoder.layer(self, x)
        if (moment, self.index) == ("after", 1):
            shift.assign_add(tf.ones_like(shift))
        return x

    assert_fuses(changed(Spelling(shared=True), layer=layer), tmp_path, [2], save=save_module)


def test_partitioned_weights_fuse_and_follow_a_restore(tmp_path):
    def compute(_, ids, mask):
        def weight(name, *shape):
            value, halves = initial_value(name, *shape), v1.fixed_size_partitioner(2)
            return v1.get_variable(name, shape, initializer=value, partitioner=halves, use_resource=False).as_tensor()

        return Encoder(ONE_LAYER)(weight, ids, mask)

    assert_fuses(compute, tmp_path, [1], save=save_session)


def test_a_training_op_in_a_serving_graph_still_trains(tmp_path):
    def compute(weight, ids, mask):
        outputs = Encoder(Spelling(layers=1, head="first row"))(weight, ids, mask)
        v1.train.AdamOptimizer(0.05).minimize(tf.reduce_sum(outputs["result"]), name="train")
        return outputs

    path = save_session(compute, tmp_path)
    runners = InSession(path), InSession(fuse(path))
    inputs = feed(runners[0].specs, HOLES)
    before = runners[1](inputs)["result"]
    for runner in runners:
        runner.session.run("train", {runner.inputs[name]: value for name, value in inputs.items()})

    assert nodes_of(tmp_path / "fused", "BertOp")
    assert np.abs(runners[1](inputs)["result"] - before).max() > 1e-2
    assert_same_answers(*runners, {"holes": HOLES})


def test_weights_that_the_caller_feeds_take_effect(tmp_path):
    def compute(weight, ids, mask):
        def feedable(name, *shape):
            return v1.placeholder_with_default(weight(name, *shape), shape, f"fed/{name}")

        return Encoder(ONE_LAYER)(feedable, ids, mask)

    def answers(path):
        runner, kernel = InSession(path), initial_value("other", 20, 12)
        runner.inputs["kernel"] = "fed/encoder/0/output/kernel:0"
        return [runner(feed(runner.specs, HOLES) | {"kernel": fed})["result"] for fed in (kernel, -kernel)]

    original = save_frozen(compute, tmp_path)
    np.testing.assert_allclose(answers(fuse(original)), answers(original), atol=2e-4)
