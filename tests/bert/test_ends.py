"""Embeddings, masks and heads: which spellings go into the op, and that the others stay right outside it."""

import numpy as np
import pytest
import tensorflow as tf

from model_modifier.op.summary import Summary, parts_inside
from model_modifier.replace import replace
from tests.exporters.judge import descriptions, rows_read, work_outside
from tests.spellings.checks import assert_agree
from tests.spellings.encoder import Encoder, Spelling
from tests.spellings.saving import save_frozen, save_module, save_session

HIDDEN = 12


def norm(x, w):
    mean, variance = tf.nn.moments(x, [-1], keepdims=True)
    return (x - mean) * tf.math.rsqrt(variance + 1e-5) * w("gamma", x.shape[-1]) + w("beta", x.shape[-1])


def dense(x, w, units, name="dense"):
    return x @ w(f"{name}/kernel", x.shape[-1], units) + w(f"{name}/bias", units)


def words(ids, w, size=HIDDEN):
    return tf.gather(w("words", 50, size), ids)


def length(ids):
    return tf.shape(ids)[1]


def mean(x, m):
    return tf.reduce_sum(x * m[..., None], 1) / tf.reduce_sum(m, 1, keepdims=True)


class Model(Encoder):
    def __init__(self, embed=words, head=lambda x, m, w: x[:, 0], **spelling):
        super().__init__(Spelling(layers=1, **spelling))
        self.embed, self.head = embed, head

    def __call__(self, weight, ids, mask):
        self.weight, self.mask, self.seen, self.index = weight, tf.cast(mask, tf.float32), {}, 0
        x = self.embed(ids, weight)
        self.batch, self.length = tf.shape(x)[0], tf.shape(x)[1]
        result = self.head(self.layer(x), self.mask, weight)
        return result if isinstance(result, dict) else {"result": result}


def fused(model, folder, save=save_frozen, shape=(None, None)):
    """With the numeric check on, which must not have had to leave anything out."""
    original = save(model, folder, shape)
    report = replace(original, original.with_stem("fused"))
    assert not any(function.left for function in report.functions)
    assert_agree(original, original.with_stem("fused"), shape)
    return original.with_stem("fused")


def counted_positions(ids):
    real = tf.cast(tf.not_equal(ids, 7), tf.int32)
    return tf.cumsum(real, 1) * real + 1


EMBEDDINGS = {
    "scaled": lambda ids, w: words(ids, w) * 3.5,
    "sliced positions": lambda ids, w: words(ids, w) + w("positions", 10, HIDDEN)[: length(ids)],
    "positions with a batch axis": lambda ids, w: words(ids, w) + w("positions", 1, 10, HIDDEN)[:, : length(ids)],
    "offset positions": lambda ids, w: words(ids, w) + w("positions", 10, HIDDEN)[2 : length(ids) + 2],
    "tf.slice": lambda ids, w: words(ids, w) + tf.slice(w("positions", 10, HIDDEN), [0, 0], [length(ids), -1]),
    "a range": lambda ids, w: words(ids, w) + tf.gather(w("positions", 10, HIDDEN), tf.range(2, length(ids) + 2)),
    "counted positions": lambda ids, w: words(ids, w) + tf.gather(w("positions", 10, HIDDEN), counted_positions(ids)),
    "one-hot, partly out of range": lambda ids, w: words(ids, w) + tf.one_hot(ids, 30) @ w("types", 30, HIDDEN),
    "one type": lambda ids, w: words(ids, w) + tf.gather(w("types", 2, HIDDEN), tf.zeros_like(ids)),
    "a bias": lambda ids, w: words(ids, w) - w("offset", HIDDEN),
    "flat ids": lambda ids, w: tf.reshape(words(tf.reshape(ids, [-1]), w), [-1, length(ids), HIDDEN]),
    "a norm and a projection": lambda ids, w: dense(norm(words(ids, w, 5), w), w, HIDDEN),
    "a transposed table": lambda ids, w: tf.gather(tf.transpose(w("words", HIDDEN, 50)), ids),
}


@pytest.mark.parametrize("name", EMBEDDINGS)
def test_embeddings_go_into_the_op(name, tmp_path):
    assert work_outside(fused(Model(EMBEDDINGS[name]), tmp_path)) == set()


@pytest.mark.parametrize("save", [save_module, save_session])
@pytest.mark.parametrize("shape", [(None, None), (3, 8)])
def test_embeddings_in_variables_go_into_the_op(save, shape, tmp_path):
    model = Model(lambda ids, w: norm(EMBEDDINGS["sliced positions"](ids, w), w))
    assert work_outside(fused(model, tmp_path, save, shape)) == set()


OTHER_EMBEDDINGS = {
    "positions from the end": lambda ids, w: words(ids, w) + w("positions", 10, HIDDEN)[-length(ids) :],
    "every other position": lambda ids, w: words(ids, w) + w("positions", 20, HIDDEN)[: 2 * length(ids) : 2],
    "one position for all": lambda ids, w: words(ids, w) + w("positions", 10, HIDDEN)[length(ids) : length(ids) + 1],
    "a product": lambda ids, w: words(ids, w) * w("positions", 10, HIDDEN)[: length(ids)],
    "columns": lambda ids, w: tf.transpose(tf.gather(w("words", HIDDEN, 50), ids, axis=1), [1, 2, 0]),
    "a smoothed one-hot": lambda ids, w: tf.one_hot(ids, 50, 0.9, 0.1) @ w("words", 50, HIDDEN),
    "a norm over tokens": lambda ids, w: words(ids, w) - tf.reduce_mean(words(ids, w), 1, keepdims=True),
}


@pytest.mark.parametrize("name", OTHER_EMBEDDINGS)
def test_other_embeddings_stay_in_tensorflow(name, tmp_path):
    (description,) = descriptions(fused(Model(OTHER_EMBEDDINGS[name]), tmp_path))
    assert "embeddings" not in description


def test_an_index_that_has_no_formula_is_computed_by_tensorflow(tmp_path):
    model = Model(lambda ids, w: words(tf.reverse(ids, [1]) // 2, w))
    assert work_outside(fused(model, tmp_path)) == {"ReverseV2", "FloorDiv"}


def test_embeddings_that_are_also_an_output_are_computed_once(tmp_path):
    seen = []

    def embed(ids, w):
        seen.append(words(ids, w))
        return seen[-1]

    (description,) = descriptions(fused(Model(embed, lambda x, m, w: {"a": x, "b": seen[-1] * 2}), tmp_path))
    assert "embeddings" not in description


FIRST, MASKED, ALL = {"first_row_only"}, {"num_row_masks"}, set()
HEADS = {
    "pooler": (
        lambda x, m, w: dense(tf.tanh(dense(x[:, 0], w, 7)), w, 3, "b"),
        "first pooling, dense, tanh, dense",
        FIRST,
    ),
    "one logit": (lambda x, m, w: tf.sigmoid(dense(x[:, 0], w, 1)), "first pooling, dense, sigmoid", FIRST),
    "softmax": (lambda x, m, w: tf.nn.softmax(dense(x[:, 0], w, 3)), "first pooling, dense, softmax", FIRST),
    "log softmax": (lambda x, m, w: tf.nn.log_softmax(dense(x, w, 3)), "dense, log_softmax", ALL),
    "final norm": (lambda x, m, w: norm(x, w)[:, 0], "first pooling, norm", FIRST),
    "for each token": (lambda x, m, w: norm(tf.nn.gelu(dense(x, w, 7)), w), "dense, gelu, norm", ALL),
    "temperature": (lambda x, m, w: tf.nn.softmax(x[:, 0] / 0.5), "first pooling, scale, softmax", FIRST),
    "mean": (lambda x, m, w: mean(x, m), "mean pooling", MASKED),
    "mean after a norm": (lambda x, m, w: mean(norm(x, w), m), "norm, mean pooling", MASKED),
    "mean after an activation": (lambda x, m, w: mean(tf.nn.gelu(x), m), "gelu, mean pooling", MASKED),
    "weighted by position": (
        lambda x, m, w: mean(x, m * tf.cast(tf.range(1, length(x) + 1), tf.float32)),
        "mean pooling",
        MASKED,
    ),
    "unmasked mean": (lambda x, m, w: tf.reduce_mean(x, 1), "mean pooling", ALL),
    "sum": (lambda x, m, w: tf.reduce_sum(tf.where(m[..., None] > 0, x, 0.0), 1), "sum pooling", MASKED),
    "safe mean": (
        lambda x, m, w: tf.math.divide_no_nan(tf.einsum("blh,bl->bh", x, m), tf.reduce_sum(m, 1)[:, None]),
        "mean pooling",
        MASKED,
    ),
    "root of the length": (
        lambda x, m, w: tf.reduce_sum(x * m[..., None], 1) / tf.sqrt(tf.reduce_sum(m, 1, keepdims=True) + 1),
        "mean pooling",
        MASKED,
    ),
    "max": (lambda x, m, w: tf.reduce_max(tf.where(m[..., None] > 0, x, -1e9), 1), "max pooling", MASKED),
    "last": (lambda x, m, w: x[:, -1], "last pooling", ALL),
    "last unmasked": (
        lambda x, m, w: tf.gather(x, tf.maximum(tf.reduce_sum(tf.cast(m, tf.int32), 1) - 1, 0), batch_dims=1),
        "last pooling",
        ALL,
    ),
    "l2_normalize": (lambda x, m, w: tf.math.l2_normalize(x[:, 0], -1), "first pooling, l2_normalize", FIRST),
    "over the norm": (
        lambda x, m, w: x[:, 0] / tf.maximum(tf.norm(x[:, 0], axis=1, keepdims=True), 2.0),
        "first pooling, l2_normalize",
        FIRST,
    ),
    "several outputs": (
        lambda x, m, w: {"first": x[:, 0], "logits": dense(x[:, 0], w, 2), "mean": mean(x, m)},
        None,
        FIRST | MASKED,
    ),
}


@pytest.mark.parametrize("name", HEADS)
def test_a_head_goes_into_the_op(name, tmp_path):
    head, steps, rows = HEADS[name]
    path = fused(Model(head=head), tmp_path)

    assert (work_outside(path), rows_read(path)) == (set(), rows)
    assert (Summary.of(*descriptions(path)).rows == "picked") == (steps == "last pooling")
    assert steps is None or parts_inside(*descriptions(path))[-1] == f"head ({steps})"


PARTLY = {
    "an unknown activation": (
        lambda x, m, w: dense(tf.nn.elu(dense(x[:, 0], w, 5)), w, 2, "b"),
        "first pooling, dense",
    ),
    "a softmax over tokens": (lambda x, m, w: tf.nn.softmax(dense(x, w, 1)[..., 0]), "dense"),
    "a softmax over the batch": (lambda x, m, w: tf.nn.softmax(x[:, 0], 0), "first pooling"),
    "similarities": (lambda x, m, w: tf.matmul(x[:, 0], x[:, 0], transpose_b=True), "first pooling"),
    "a residual": (lambda x, m, w: x[:, 0] + tf.tanh(x[:, 0]), "first pooling, tanh"),
    "a bias from the mask": (lambda x, m, w: x[:, 0] @ w("kernel", HIDDEN, 1) + m[:, :1], "first pooling, dense"),
}


@pytest.mark.parametrize("name", PARTLY)
def test_a_head_goes_in_as_far_as_it_is_known(name, tmp_path):
    head, steps = PARTLY[name]
    assert parts_inside(*descriptions(fused(Model(head=head), tmp_path)))[-1] == f"head ({steps})"


@pytest.mark.parametrize("seed", range(12))
def test_a_random_chain_of_steps_is_all_inside(seed, tmp_path):
    random = np.random.default_rng(seed)
    steps = [
        lambda x, w, name: dense(x, w, int(random.integers(2, 9)), name),
        lambda x, w, name: norm(x, lambda part, *shape: w(f"{name}/{part}", *shape)),
        lambda x, w, name: tf.tanh(x),
        lambda x, w, name: tf.nn.softmax(x),
        lambda x, w, name: tf.math.l2_normalize(x, -1),
    ]
    pool = [lambda x, m: x, lambda x, m: x[:, 0], lambda x, m: tf.reduce_sum(x * m[..., None], 1)][seed % 3]

    def head(x, m, w):
        for position in range(4):
            x = steps[random.integers(len(steps))](pool(x, m) if position == seed % 4 else x, w, f"step_{position}")
        return x

    assert work_outside(fused(Model(head=head), tmp_path)) == set()
