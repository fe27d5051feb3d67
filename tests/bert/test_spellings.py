"""Spellings and surroundings beyond those that tests/spellings draws from."""

import math

import numpy as np
import pytest
import tensorflow as tf
from tensorflow.core.framework.graph_pb2 import GraphDef

from model_modifier.replace import replace
from tests.exporters.judge import InSession, assert_same_answers, fused_runs, nodes_of, rows_read
from tests.spellings.checks import assert_agree, changed
from tests.spellings.encoder import Encoder, Spelling
from tests.spellings.parts import dims
from tests.spellings.saving import save_frozen, save_module


def assert_fuses(compute, folder, runs, save=save_frozen, shape=(None, None)):
    """With the numeric check on, as it has to cope with each of these too."""
    original = save(compute, folder, shape)
    fused = original.with_stem("fused")
    replace(original, fused)
    assert fused_runs(fused) == runs
    assert not nodes_of(fused, "Softmax") and not nodes_of(fused, "Exp")
    assert_agree(original, fused, shape)
    return fused


def heads_by_split_and_concat(self, x):
    def stacked(name):
        return tf.concat(tf.split(self.dense(name, x, self.hidden), self.heads, 2), 0)

    scores = tf.matmul(stacked("query"), tf.transpose(stacked("key"), [0, 2, 1])) / self.head_size**0.5
    hidden = tf.tile(tf.expand_dims(tf.tile(1 - self.mask, [self.heads, 1]), 1), [1, tf.shape(x)[1], 1])
    context = tf.nn.softmax(scores + hidden * (-(2.0**32) + 1)) @ stacked("value")
    return self.dense("merge", tf.concat(tf.split(context, self.heads, 0), 2), self.hidden)


def time_major(self, x):
    def stacked(name):
        flat = tf.reshape(self.dense(name, x, self.hidden), [self.length, self.batch * self.heads, self.head_size])
        return tf.transpose(flat, [1, 0, 2])

    scores = tf.matmul(stacked("query") * 0.5, stacked("key"), transpose_b=True)
    scores = tf.reshape(scores, [self.batch, self.heads, self.length, self.length])
    probabilities = tf.reshape(self.probabilities(scores), [-1, self.length, self.length])
    context = tf.transpose(probabilities @ stacked("value"), [1, 0, 2])
    return self.dense("merge", tf.reshape(context, [self.length, self.batch, self.hidden]), self.hidden)


def in_time_major(self, x):
    x = Encoder.layer(self, tf.transpose(x, [1, 0, 2]) if self.index == 0 else x)
    return tf.transpose(x, [1, 0, 2]) if self.index == 1 else x


def normalised_last(self, x):
    queries, keys, values = self.project(x)
    scores = self.scores(queries, keys) / 2 - 1e9 * (1 - self.mask[:, None, None])
    powers = tf.exp(scores - tf.stop_gradient(tf.reduce_max(scores, -1, keepdims=True)))
    context = (powers @ self.heads_first(values)) / tf.reduce_sum(powers, -1, keepdims=True)
    return self.merge(tf.transpose(context, [0, 2, 1, 3]), x)


def folded_norm(self, name, x):
    mean = tf.reduce_mean(x, -1, keepdims=True)
    variance = tf.maximum(tf.reduce_mean(x * x, -1, keepdims=True) - mean * mean, 0.0)
    deviation = tf.sqrt(variance + 1e-5)
    return (x / deviation - mean / deviation) * (1 + self.parameter(name, self.hidden))


def shared_half(self, x):
    half = x / 2
    return half + half * tf.math.erf(x * math.sqrt(0.5))


def causal_from_the_scores(self, scores):
    return tf.nn.softmax(tf.where(tf.linalg.band_part(tf.ones_like(scores), -1, 0) > 0, scores, -1e9))


def causal_from_their_shape(self, scores):
    positions = tf.range(tf.shape(scores)[-1])
    return tf.nn.softmax(scores - 1e9 * tf.cast(positions[:, None] < positions, tf.float32))


def old_select(self, scores):
    mask = tf.broadcast_to(self.mask[:, None, None] > 0, tf.shape(scores))
    return tf.nn.softmax(tf.compat.v1.where(mask, scores, tf.fill(tf.shape(scores), -1e9)))


def keys_down_the_columns(self, scores):
    flipped = tf.transpose(scores, [0, 1, 3, 2]) - 1e9 * (1 - self.mask[:, None, :, None])
    return tf.transpose(tf.nn.softmax(flipped, 2), [0, 1, 3, 2])


def convolution(self, name, x, size):
    kernel = self.parameter(f"{name}/kernel", 1, x.shape[-1], size)
    return tf.nn.conv1d(x, kernel, 1, "VALID") + self.parameter(f"{name}/bias", size)


def broadcast_product(self, name, x, size):
    return tf.reduce_sum(x[..., None] * self.parameter(f"{name}/kernel", x.shape[-1], size), -2)


def joined_kernels(self, x):
    kernel = tf.concat([self.parameter(name, self.hidden, self.hidden) for name in "qkv"], 1)
    return [self.by_head(each) for each in tf.split(x @ kernel, 3, -1)]


def scaled_kernel(self, name, x, size):
    return x @ (self.parameter(f"{name}/kernel", x.shape[-1], size) * (0.7 if name == "query" else 1))


def bias_after_the_residual(self, x):
    inner = self.activate(self.dense("intermediate", x := self.norm("first", x + self.attend(x)), 20))
    return self.norm("second", (x + inner @ self.parameter("kernel", 20, 12)) + self.parameter("bias", 12))


STEPS = {
    "heads by split and concat": {"attend": heads_by_split_and_concat},
    "time major": {"attend": time_major, "layer": in_time_major},
    "softmax normalised last": {"attend": normalised_last},
    "folded norm": {"norm": folded_norm},
    "gelu with a shared half": {"activate": shared_half},
    "gelu multiplied out": {"activate": lambda self, x: 0.5 * x + 0.5 * x * tf.math.erf(x / 1.4142)},
    "gelu by erfc": {"activate": lambda self, x: x * (1 - 0.5 * tf.math.erfc(x / math.sqrt(2)))},
    "tanh gelu by sigmoid": {"activate": lambda self, x: x * tf.sigmoid(1.5957691 * (x + 0.044715 * x * tf.square(x)))},
    "sigmoid by exp": {"activate": lambda self, x: x / (1 + tf.exp(-1.702 * x))},
    "causal from the scores": {"probabilities": causal_from_the_scores},
    "causal from their shape": {"probabilities": causal_from_their_shape},
    "old select": {"probabilities": old_select},
    "keys down the columns": {"probabilities": keys_down_the_columns},
    "convolution": {"dense": convolution},
    "broadcast product": {"dense": broadcast_product},
    "joined kernels": {"project": joined_kernels},
    "scaled kernel": {"dense": scaled_kernel},
    "bias after the residual": {"layer": bias_after_the_residual},
    "scaled embeddings": {"layer": lambda self, x: Encoder.layer(self, x if self.index else x * 3.5)},
}


@pytest.mark.parametrize("name", STEPS)
def test_a_spelling_fuses_into_one_op(name, tmp_path):
    assert_fuses(changed(**STEPS[name]), tmp_path, [2])


@pytest.mark.parametrize("sizes", [(6, 6, 1, 2), (6, 1, 6, 6), (4, 2, 2, 2)], ids=str)
@pytest.mark.parametrize("shape", [(1, 1), (2, 2)], ids=str)
def test_sizes_of_one_and_equal_sizes_are_told_apart(sizes, shape, tmp_path):
    original = save_frozen(Encoder(Spelling(sizes=sizes, flat=True)), tmp_path, shape)
    (encoder,) = replace(original, tmp_path / "fused.pb").functions[0].encoders
    assert (encoder.layers, encoder.hidden_size, encoder.intermediate_size) == (2, sizes[0], sizes[3])
    assert encoder.error < 1e-4


def test_heads_may_join_the_batch_after_a_bias_that_has_both(tmp_path):
    def scaled(self, scores, keys):
        pairs = tf.cast(self.mask[:, :, None] + self.mask[:, None], tf.int32)
        return scores / 2 + tf.transpose(tf.gather(self.weight("pairs", 3, self.heads), pairs), [0, 3, 1, 2])

    assert_fuses(changed(Spelling(attention="heads in the batch"), scaled=scaled), tmp_path, [2])


def test_sequences_may_be_merged_from_two_axes_of_the_input(tmp_path):
    def layer(self, x):
        if self.index == 0:
            x = tf.reshape(tf.cumsum(tf.reshape(x, [3, 2, 4, 12]), 2) + self.weight("positions", 4, 12), [6, 4, 12])
            self.batch, self.length = 6, 4
        return Encoder.layer(self, x)

    assert_fuses(changed(Spelling(masking="none"), layer=layer), tmp_path, [2], shape=(3, 8))


def test_positions_may_be_merged_from_an_images_rows_and_columns(tmp_path):
    def layer(self, x):
        if self.index == 0:
            image = tf.reshape(x, [-1, 2, 4, 12]) @ self.weight("patches", 12, 12)
            x = tf.reshape(tf.nn.avg_pool2d(image, 1, 1, "SAME") @ self.weight("mix", 12, 12), dims(x))
        return Encoder.layer(self, x)

    assert_fuses(changed(layer=layer), tmp_path, [2], shape=(3, 8))


def test_a_mask_that_is_cast_after_it_is_broadcast_still_drops_padding(tmp_path):
    def outputs(self, x):
        weights = tf.cast(tf.broadcast_to(self.mask[..., None] > 0, tf.shape(x)), tf.float32)
        unit = tf.nn.l2_normalize(x, -1)
        return {"result": tf.reduce_sum(unit * weights, 1) / tf.maximum(tf.reduce_sum(weights, 1), 1e-9)}

    assert rows_read(assert_fuses(changed(outputs=outputs), tmp_path, [2])) == {"num_row_masks"}


def test_a_batch_of_one_that_a_head_broadcasts_is_not_taken_for_that_size(tmp_path):
    def outputs(self, x):
        return {"result": x[:, 0] * self.weight("labels", 4, 12)}

    original = save_frozen(changed(Spelling(flat=True, masking="none"), outputs=outputs), tmp_path)
    replace(original, tmp_path / "fused.pb", check=False)
    assert_same_answers(InSession(original), InSession(tmp_path / "fused.pb"), {"one sequence": np.ones((1, 8))})


def test_an_encoder_in_a_branch_fuses(tmp_path):
    def compute(weight, ids, mask):
        def encode():
            return Encoder(Spelling(head="first row"))(weight, ids, mask)["result"]

        return {"result": tf.cond(tf.size(ids) > 3, encode, lambda: tf.zeros([tf.shape(ids)[0], 12]))}

    assert_fuses(compute, tmp_path, [2], save=save_module)


def test_a_layer_in_a_loop_fuses(tmp_path):
    def layer(self, x):
        def step(turn, x):
            self.batch, self.length = dims(x)[:2]
            return turn + 1, Encoder.layer(self, x)

        return tf.while_loop(lambda turn, _: turn < 3, step, (0, x))[1]

    assert_fuses(changed(Spelling(layers=1), layer=layer), tmp_path, [1], save=save_module)


def test_a_frozen_graph_whose_inputs_have_no_rank_fuses(tmp_path):
    original = save_frozen(Encoder(Spelling(product="tensordot")), tmp_path)
    graph = GraphDef.FromString(original.read_bytes())
    for node in graph.node:
        if node.op == "Placeholder":
            del node.attr["shape"]
    (tmp_path / "bare.pb").write_bytes(graph.SerializeToString())

    report = replace(tmp_path / "bare.pb", tmp_path / "fused.pb")

    assert "taken to have 2 axes" in str(report)
    assert fused_runs(tmp_path / "fused.pb") == [2]
    assert_agree(original, tmp_path / "fused.pb")


def test_a_stack_deeper_than_pythons_recursion_limit_is_one_op(tmp_path):
    brief = {"norm": "no weights", "activation": "relu", "bias": "none", "attention": "einsum", "masking": "none"}
    spelling = Spelling(layers=120, norm_first=True, flat=True, shared=True, head="first row", **brief)
    report = replace(save_frozen(Encoder(spelling), tmp_path), tmp_path / "fused.pb", check=False)
    assert [(each.layers, each.rows) for each in report.functions[0].encoders] == [(120, "first")]
