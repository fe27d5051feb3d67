"""Dropping rows must never show, whatever reads the encoder. The numeric check cannot catch these."""

import numpy as np
import pytest
import tensorflow as tf

from tests.exporters.judge import InSession, Loaded, assert_same_answers, batches, feed, masks, rows_read
from tests.spellings.checks import assert_fuses, changed, fuse
from tests.spellings.encoder import Encoder, Spelling
from tests.spellings.parts import standardised
from tests.spellings.saving import module_of, save_frozen, save_module

ONE_LAYER = Spelling(layers=1)


def pooled(x, weights):
    return tf.reduce_sum(x * weights[..., None], 1)


def flat(x):
    return tf.reshape(x, [-1, x.shape[-1]])


TRAPS = {
    "last row": lambda x, m: x[:, -1],
    "second row": lambda x, m: x[:, 1:2],
    "first two rows": lambda x, m: x[:, :2],
    "every other row": lambda x, m: x[:, ::2],
    "backwards to the first row": lambda x, m: x[:, :0:-1],
    "first sequence": lambda x, m: x[:1],
    "first channel": lambda x, m: x[..., 0],
    "first after a new axis": lambda x, m: x[:, None, :, 0],
    "first after a transpose": lambda x, m: tf.transpose(x, [1, 0, 2])[:, :1],
    "first after a reversal": lambda x, m: tf.reverse(x, [1])[:, 0],
    "first after a roll": lambda x, m: tf.roll(x, 1, 1)[:, 0],
    "first after a concatenation": lambda x, m: tf.concat([x[:, -1:], x], 1)[:, 0],
    "first after a norm over tokens": lambda x, m: standardised(x, [1], 1e-3)[:, 0],
    "first after a softmax over tokens": lambda x, m: tf.nn.softmax(x, 1)[:, 0],
    "first after a product of tokens": lambda x, m: tf.matmul(x, x, transpose_b=True)[:, 0],
    "first rows of the flat matrix": lambda x, m: flat(x)[:2],
    "a little past the first row": lambda x, m: tf.reshape(x, [-1, tf.shape(x)[1] * 12])[:, :13],
    "first and last": lambda x, m: x[:, 0] + x[:, -1],
    "gathered positions": lambda x, m: tf.gather(x, tf.argmin(m, 1), batch_dims=1),
    "unmasked mean": lambda x, m: tf.reduce_mean(x, 1),
    "padding only": lambda x, m: pooled(x, 1 - m),
    "reversed mask": lambda x, m: pooled(x, m[:, ::-1]),
    "another sequence's mask": lambda x, m: pooled(x, m[::-1]),
    "soft mask": lambda x, m: pooled(x, m + 0.1),
    "negative mask": lambda x, m: pooled(x, m - 1),
    "masked and unmasked": lambda x, m: pooled(x, m) + tf.reduce_max(x, 1),
    "first and masked": lambda x, m: pooled(x, m) + x[:, 0],
    "weights from the rows": lambda x, m: pooled(x, tf.abs(x[..., 0])),
    "attention pooling": lambda x, m: pooled(x, tf.nn.softmax(x[..., 0] - 1e4 * (1 - m))),
    "masked maximum": lambda x, m: tf.reduce_max(x - 3 * (1 - m[..., None]), 1),
    "masked after a running sum": lambda x, m: pooled(tf.cumsum(x, 1), m),
    "masked after a convolution": lambda x, m: pooled(tf.nn.conv1d(x, tf.ones([3, 12, 1]), 1, "SAME"), m),
    "masked after a norm over the batch": lambda x, m: pooled(standardised(x, [0], 1e-3), m),
    # A row that is not computed is zero, and these turn zero into NaN, which a mask of 0 does not remove.
    "masked unit vectors": lambda x, m: pooled(x / tf.norm(x, axis=-1, keepdims=True), m),
    "masked logarithm": lambda x, m: pooled(tf.math.log(tf.reduce_sum(x * x, -1, keepdims=True)), m),
    "masked reciprocal": lambda x, m: pooled(tf.math.rsqrt(tf.reduce_sum(x * x, -1, keepdims=True)), m),
    "masked after a division by the mask": lambda x, m: pooled(tf.tanh(x / m[..., None]), m),
    "first, checked for NaN": lambda x, m: tf.debugging.check_numerics(x / x, "NaN")[:, 0],
    "selected where masked": lambda x, m: tf.where(m[..., None] > 0, 0.0, x),
    "inside a conditional": lambda x, m: x[:, 0] + tf.cond(tf.size(m) > 3, lambda: x[:, -1], lambda: x[:, 0]),
}

SAVINGS = {
    "index": (lambda x, m: x[:, 0], "first_row_only"),
    "slice": (lambda x, m: tf.squeeze(x[:, 0:1, :], 1), "first_row_only"),
    "tf.slice": (lambda x, m: tf.slice(x, [0, 0, 0], [-1, 1, -1]), "first_row_only"),
    "gather": (lambda x, m: tf.gather(x, 0, axis=1), "first_row_only"),
    "after a final norm": (lambda x, m: standardised(x, [2])[:, 0], "first_row_only"),
    "after a dense layer": (lambda x, m: tf.tanh(x @ tf.ones([12, 2]))[:, 0], "first_row_only"),
    "tiled mask": (lambda x, m: tf.reduce_sum(x * tf.broadcast_to(m[..., None], tf.shape(x)), 1), "num_row_masks"),
    "einsum": (lambda x, m: tf.einsum("blh,bl->bh", x, m), "num_row_masks"),
    "matmul": (lambda x, m: m[:, None] @ x, "num_row_masks"),
    "where": (lambda x, m: tf.where(m[..., None] > 0, x, 0.0), "num_row_masks"),
    "masked mean after a final norm": (lambda x, m: pooled(standardised(x, [2]), m), "num_row_masks"),
}


def with_head(head, spelling=ONE_LAYER):
    return changed(spelling, outputs=lambda self, x: {"result": head(x, self.mask)})


@pytest.mark.parametrize("name", TRAPS)
def test_every_row_that_a_head_reads_is_computed(name, tmp_path):
    assert_fuses(with_head(TRAPS[name]), tmp_path, [1], shape=(3, 8) if "convolution" in name else (None, None))


@pytest.mark.parametrize("name", SAVINGS)
def test_rows_that_a_head_ignores_are_dropped(name, tmp_path):
    head, attribute = SAVINGS[name]
    assert rows_read(assert_fuses(with_head(head), tmp_path, [1])) == {attribute}


def test_a_mask_that_weights_channels_is_not_taken_for_one_of_rows(tmp_path):
    encoder = with_head(lambda x, m: x * m[:, None, :], Spelling(layers=1, sizes=(8, 2, 4, 8)))
    assert_fuses(encoder, tmp_path, [1], shape=(None, 8))


def test_a_second_layer_that_attends_to_padding_gets_it(tmp_path):
    def probabilities(self, scores):
        return Encoder.probabilities(self, scores) if self.index == 0 else tf.nn.softmax(scores)

    assert_fuses(changed(Spelling(head="masked mean"), probabilities=probabilities), tmp_path, [2])


def test_rows_that_are_stored_in_a_variable_are_read(tmp_path):
    with tf.init_scope():
        memory = tf.Variable(np.zeros((3, 8, 12), np.float32))

    def remember(x, mask):
        memory.assign(x)
        return x[:, 0]

    module = module_of(with_head(remember))
    module.memory = memory
    tf.saved_model.save(module, str(tmp_path / "module"), signatures=module.serve)
    fused = Loaded(fuse(tmp_path / "module"))
    inputs = feed(fused.specs, masks(8)["holes"])

    module.serve(**inputs)
    fused(inputs)

    np.testing.assert_allclose(fused.root.memory, memory, atol=2e-4)


def test_functions_that_share_an_encoder_each_get_their_rows(tmp_path):
    module = module_of(Encoder())
    specs = module.serve.input_signature
    first = tf.function(lambda ids, mask: {"first": module.inner(ids, mask)["result"][:, 0]}, input_signature=specs)
    last = tf.function(lambda ids, mask: {"last": module.inner(ids, mask)["result"][:, -1]}, input_signature=specs)
    tf.saved_model.save(module, str(tmp_path / "module"), signatures={"first": first, "last": last})
    fused = fuse(tmp_path / "module")

    for name in ("first", "last"):
        loaded = Loaded(fused, name)
        assert_same_answers(Loaded(tmp_path / "module", name), loaded, batches(8))
    assert rows_read(fused, signature="first") == {"first_row_only"}
    inputs = feed(loaded.specs, masks(8)["holes"])
    np.testing.assert_allclose(loaded.root.inner(**inputs)["result"], module.inner(**inputs)["result"], atol=2e-4)


def test_keeping_only_the_first_row_output_leaves_other_functions_whole(tmp_path):
    original = save_module(changed(outputs=lambda self, x: {"first": x[:, 0], "all": x}), tmp_path)
    fused = fuse(original, outputs=["first"])
    before, after = Loaded(original), Loaded(fused)
    inputs = feed(after.specs, masks(8)["holes"])

    assert rows_read(fused) == {"first_row_only"}
    np.testing.assert_allclose(after(inputs)["first"], before(inputs)["first"], atol=2e-4)
    np.testing.assert_allclose(after.root.serve(**inputs)["all"], before(inputs)["all"], atol=2e-4)


FETCHED = {
    "row by row": lambda x, m: tf.tanh(tf.identity(x, "sequence_output") * 2)[:, 0],
    "masked on the way to the first row": lambda x, m: (x * m[..., None])[:, 0],
}


@pytest.mark.parametrize("name", FETCHED)
def test_no_tensor_that_a_session_can_still_fetch_has_changed(name, tmp_path):
    original = InSession(save_frozen(with_head(FETCHED[name]), tmp_path))
    fused = InSession(fuse(tmp_path / "frozen.pb"))
    names = [{op.name for op in runner.session.graph.get_operations()} for runner in (original, fused)]
    original.outputs = fused.outputs = {name: f"{name}:0" for name in names[0] & names[1]}

    assert_same_answers(original, fused, masks(8))
