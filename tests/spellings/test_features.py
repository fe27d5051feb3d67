"""Hand-written layers with the features of newer encoders, and graphs that only resemble those.

The numeric check is off, so that the matcher alone is judged.
"""

import random

import numpy as np
import pytest
import tensorflow as tf

from tests.exporters.judge import InSession, descriptions, feed, work_outside
from tests.spellings.checks import assert_fuses, changed, refusal, seeds
from tests.spellings.encoder import Encoder, Spelling
from tests.spellings.saving import save_frozen, save_module

SPELLING = Spelling(sizes=(12, 4, 8, 20))
LENGTH = Encoder.MAX_LENGTH


def angles(self, size, start=0):
    """[length, 1, size / 2], with a base for each layer."""
    frequencies = (10.0 * (self.index + 1)) ** -(np.arange(0, size, 2, dtype=np.float32) / size)
    return tf.cast(tf.range(start, self.length + start), tf.float32)[:, None, None] * frequencies


def twice(x):
    return tf.concat([x, x], -1)


def each_twice(x):
    return tf.reshape(tf.stack([x, x], -1), [-1, 1, 2 * x.shape[-1]])


def by_swapped_halves(x, cos, sin):
    first, second = tf.split(x, 2, -1)
    return x * twice(cos) + tf.concat([-second, first], -1) * twice(sin)


def by_joined_halves(x, cos, sin):
    first, second = x[..., : x.shape[-1] // 2], x[..., x.shape[-1] // 2 :]
    return tf.concat([first * cos - second * sin, sin * first + cos * second], -1)


def by_stacked_pairs(x, cos, sin):
    first, second = x[..., ::2], x[..., 1::2]
    return tf.reshape(tf.stack([first * cos - second * sin, second * cos + first * sin], -1), tf.shape(x))


def by_swapped_pairs(x, cos, sin):
    first, second = tf.unstack(tf.reshape(x, [*tf.unstack(tf.shape(x))[:3], x.shape[-1] // 2, 2]), axis=-1)
    return x * each_twice(cos) + tf.reshape(tf.stack([-second, first], -1), tf.shape(x)) * each_twice(sin)


def by_reversal(x, cos, sin):
    halves = tf.reshape(x, [*tf.unstack(tf.shape(x))[:3], 2, x.shape[-1] // 2])
    return x * twice(cos) + tf.reshape(tf.reverse(halves, [-2]), tf.shape(x)) * tf.concat([-sin, sin], -1)


TURNS = {
    by_swapped_halves: "halves",
    by_joined_halves: "halves",
    by_reversal: "halves",
    by_stacked_pairs: "interleaved",
    by_swapped_pairs: "interleaved",
}


def computed(self, size):
    return tf.cos(angles(self, size)), tf.sin(angles(self, size))


def scaled(self, size):
    return [1.25 * table for table in computed(self, size)]


def stored(self, size):
    return [self.weight(name, LENGTH, size // 2)[: self.length][:, None] for name in ("cos", "sin")]


def gathered(self, size):
    return tf.split(tf.gather(self.weight("table", LENGTH, size), tf.range(self.length))[:, None], 2, -1)


TABLES = (computed, scaled, stored, gathered)


def rotated(turn=by_swapped_halves, tables=computed, size=8):
    def rotate(self, x):
        turned = turn(x[..., :size], *tables(self, size))
        return turned if size == x.shape[-1] else tf.concat([turned, x[..., size:]], -1)

    return rotate


def rms_norm(self, name, x, offset=0):
    scale = self.parameter(f"{name}/{'scale' if offset else 'gamma'}", x.shape[-1])
    return x * tf.math.rsqrt(tf.reduce_mean(tf.square(x), -1, True) + 1e-5) * (offset + scale if offset else scale)


def layer_norm(self, name, x):
    centred = x - tf.reduce_mean(x, -1, True)
    return rms_norm(self, name, centred) + self.parameter(f"{name}/beta", x.shape[-1])


def offset_norm(self, name, x):
    return rms_norm(self, name, x, offset=1)


def unchanged(self, *arguments):
    return arguments[-1]


class Modern(Encoder):
    rotate = key_rotate = head_norm = result_norm = unchanged
    key_heads, has_layer_scale, gating, lacks_first_norm = 4, False, None, False

    def project(self, x):
        queries = self.head_norm("query_norm", self.by_head(self.dense("query", x, 32)))
        keys, values = (self.by_head(self.dense(name, x, 8 * self.key_heads), self.key_heads, 8) for name in "kv")
        keys = self.key_rotate(self.rotate(self.head_norm("key_norm", keys)))
        return self.rotate(queries), self.shared(keys), self.shared(values)

    def shared(self, x):
        return self.by_head(tf.tile(x[:, :, :, None], [1, 1, 1, 4 // self.key_heads, 1]))

    def feed(self, x):
        if self.gating is None:
            return super().feed(x)
        joint = self.gating == "one matrix"
        gate, up = tf.split(self.dense("both", x, 40), 2, -1) if joint else (self.dense(name, x, 20) for name in "gu")
        return self.dense("output", self.activate(gate) * up, self.hidden)

    def layer(self, x):
        for name, sublayer in (("attention", self.attend), ("output", self.feed)):
            is_normed = self.spelling.norm_first and not (
                self.lacks_first_norm and (self.index, name) == (0, "attention")
            )
            change = self.result_norm(f"{name}_result", sublayer(self.norm(name, x) if is_normed else x))
            x += change * self.parameter(f"{name}/layer_scale", self.hidden) if self.has_layer_scale else change
            x = x if self.spelling.norm_first else self.norm(name, x)
        return x


def modern(spelling=SPELLING, **fields):
    return type("Changed", (Modern,), fields)(spelling)


def attention_of(fused):
    (description,) = descriptions(fused)
    return description["layers"][0]["attention"]


def distances(self):
    positions = tf.range(self.length)
    return positions[None, :] - positions[:, None]


def within(reach):
    """The scores of the keys that are not padding, and that `reach(self, key - query)` admits."""

    def probabilities(self, scores):
        keep = reach(self, distances(self)) & (self.mask[:, None, None, :] > 0)
        return tf.nn.softmax(scores + tf.where(keep, 0.0, -1e9))

    return probabilities


@pytest.mark.parametrize("turn", TURNS)
@pytest.mark.parametrize(("tables", "size"), [(computed, 8), (stored, 4)])
def test_rotary_positions(turn, tables, size, tmp_path):
    fused = assert_fuses(modern(rotate=rotated(turn, tables, size)), tmp_path, [2])

    assert attention_of(fused)["rotary"].items() >= {"layout": TURNS[turn], "size": size}.items()
    assert not work_outside(fused)


@pytest.mark.parametrize("seed", seeds(12))
def test_any_mix_of_features(seed, tmp_path):
    chance = random.Random(seed)
    pick, norms = chance.choice, [rms_norm, layer_norm, offset_norm]
    is_static = chance.random() < 0.25
    spelling = Spelling(
        sizes=SPELLING.sizes,
        norm_first=pick([False, True]),
        activation=Spelling.draw(seed).activation,
        bias=Spelling.draw(seed).bias,
        attention=pick(["matmul", "einsum", "heads in the batch"]),
        scale=pick(["scores", "queries", "none"]),
    )
    width = chance.randrange(4)
    encoder = modern(
        spelling,
        rotate=pick([unchanged, *(rotated(turn, pick(TABLES), pick([4, 8])) for turn in TURNS)]),
        norm=pick(norms),
        head_norm=pick([unchanged, *norms]),
        result_norm=pick([unchanged, *norms]),
        key_heads=pick([1, 2, 4]),
        has_layer_scale=pick([False, True]),
        gating=pick([None, "one matrix", "two"]),
        lacks_first_norm=pick([False, True]),
        probabilities=within(lambda self, distance: abs(distance) <= width + 3 * self.index),
    )
    fused = assert_fuses(
        encoder, tmp_path, [2], save=pick([save_frozen, save_module]), shape=(None, LENGTH if is_static else None)
    )

    assert attention_of(fused).get("key_value_heads", 4) == encoder.key_heads
    # Only work on weights may stay: a gather of fixed rows, and a 1 + w that is taken for the layer scale beside it.
    has_two_scales = encoder.has_layer_scale and type(encoder).result_norm is offset_norm
    assert work_outside(fused) <= {*["GatherV2", "Range"] * is_static, *["AddV2"] * has_two_scales}


def other_sign(x, cos, sin):
    return by_swapped_halves(x, cos, -sin)


def no_sign(x, cos, sin):
    first, second = tf.split(x, 2, -1)
    return x * twice(cos) + tf.concat([second, first], -1) * twice(sin)


def mixed_layouts(x, cos, sin):
    first, second = tf.split(x, 2, -1)
    return x * each_twice(cos) + tf.concat([-second, first], -1) * each_twice(sin)


def across_tokens(x, cos, sin):
    first, second = tf.split(tf.reverse(x, [1]), 2, -1)
    return x * twice(cos) + tf.concat([-second, first], -1) * twice(sin)


def last_channels(self, x):
    return tf.concat([x[..., :4], by_swapped_halves(x[..., 4:], *computed(self, 4))], -1)


def of_angles(make):
    return lambda self, size: (tf.cos(make(self, size)), tf.sin(make(self, size)))


def counted(self, size):
    return tf.cumsum(self.mask, 1)[:, :, None, None] * angles(self, size)[1]


def stretched(self, size):
    return angles(self, size) / tf.cast(self.length, tf.float32)


LOOK_ALIKES = {
    "the other sign": {"rotate": rotated(other_sign)},
    "no sign": {"rotate": rotated(no_sign)},
    "tables of the other layout": {"rotate": rotated(mixed_layouts)},
    "stored tables of the other layout": {"rotate": rotated(mixed_layouts, stored)},
    "another token's channels": {"rotate": rotated(across_tokens)},
    "the last channels": {"rotate": last_channels},
    "the keys alone": {"key_rotate": rotated()},
    "the keys twice": {"rotate": rotated(), "key_rotate": rotated()},
    "sine for cosine": {"rotate": rotated(tables=lambda self, size: computed(self, size)[::-1])},
    "two angles": {"rotate": rotated(tables=lambda self, n: (tf.cos(angles(self, n)), tf.sin(2 * angles(self, n))))},
    "one table scaled": {"rotate": rotated(tables=lambda self, size: (scaled(self, size)[0], computed(self, size)[1]))},
    "positions from 1": {"rotate": rotated(tables=of_angles(lambda self, size: angles(self, size, start=1)))},
    "positions backwards": {"rotate": rotated(tables=of_angles(lambda self, size: angles(self, size)[::-1]))},
    "positions that skip padding": {"rotate": rotated(tables=of_angles(counted))},
    "frequencies that depend on the length": {"rotate": rotated(tables=of_angles(stretched))},
    "heads shared in turn": {"key_heads": 2, "shared": lambda self, x: tf.tile(x, [1, 1, 2, 1])},
    "a norm over all heads": {
        "head_norm": lambda self, name, x: self.by_head(rms_norm(self, name, self.by_head(x, 32)))
    },
    "epsilon outside the root": {"norm": lambda self, _, x: x / (tf.sqrt(tf.reduce_mean(x**2, -1, True)) + 1e-2)},
}


@pytest.mark.parametrize("name", LOOK_ALIKES)
@pytest.mark.usefixtures("no_repairs")
def test_a_look_alike_is_left_alone(name, tmp_path):
    assert "stay" in refusal(save_frozen(modern(**LOOK_ALIKES[name]), tmp_path))


@pytest.mark.usefixtures("no_repairs")
def test_keys_with_other_positions_are_left_alone(tmp_path):
    def project(self, x):
        queries, keys, values = Encoder.project(self, x)
        later = rotated(tables=of_angles(lambda self, size: angles(self, size, start=1)))
        return rotated()(self, queries), later(self, keys), values

    assert "rotary positions" in refusal(save_frozen(modern(project=project), tmp_path))


def band(self, below, above):
    return tf.linalg.band_part(tf.ones([self.length, self.length]), tf.minimum(below, self.length), above) > 0


REACHES = {
    "at most": (lambda self, distance: abs(distance) <= 2, (2, 2)),
    "less than": (lambda self, distance: abs(distance) < 2, (1, 1)),
    "lopsided": (lambda self, distance: (distance > -3) & (distance <= 1), (2, 1)),
    "causal": (lambda self, distance: distance <= 0, (None, 0)),
    "one ahead": (lambda self, distance: distance - 1 <= 0, (None, 1)),
    "backwards": (lambda self, distance: ~(distance < 0), (0, None)),
    "a band": (lambda self, _: band(self, 3, 0), (3, 0)),
    "positions compared": (lambda self, _: tf.range(self.length)[:, None] + 2 > tf.range(self.length), (None, 1)),
    "not itself": (lambda self, distance: distance < 0, None),
    "dilated": (lambda self, distance: tf.equal(distance, 0) | tf.equal(abs(distance), 2), None),
    "with a global token": (lambda self, distance: (abs(distance) <= 1) | (tf.range(self.length) < 1), None),
    "twice as far for keys": (lambda self, _: 2 * tf.range(self.length)[:, None] >= tf.range(self.length), None),
}


@pytest.mark.parametrize("name", REACHES)
def test_a_window_has_the_graph_s_own_edges(name, tmp_path):
    reach, sides = REACHES[name]
    fused = assert_fuses(changed(probabilities=within(reach)), tmp_path, [2])

    (mask,) = descriptions(fused)[0]["masks"]
    assert (mask.get("window") and (mask["window"].get("before"), mask["window"].get("after"))) == sides
    assert not work_outside(fused)


def test_alibi_is_a_formula_of_the_distance(tmp_path):
    def probabilities(self, scores):
        slopes = tf.constant([0.5, 0.25, 0.125])[:, None, None]
        bias = -slopes * tf.cast(abs(distances(self)), tf.float32)
        return tf.nn.softmax(scores + (bias + (1 - self.mask[:, None, None, :]) * -1e9))

    fused = assert_fuses(changed(probabilities=probabilities), tmp_path, [2])

    masks = str(descriptions(fused)[0]["masks"])
    assert "distance" in masks and "query" not in masks
    assert not work_outside(fused)


def test_a_negative_mask_under_a_minimum_is_refused_and_not_misread(tmp_path):
    def probabilities(self, scores):
        keep = tf.minimum(self.given[:, None, None, :], tf.cast(distances(self) <= 0, tf.int32))
        return tf.nn.softmax(tf.where(tf.cast(keep, tf.bool), scores, -1e9))

    def call(self, weight, ids, mask):
        self.given = mask
        return Encoder.__call__(self, weight, ids, mask)

    fused = InSession(assert_fuses(changed(probabilities=probabilities, __call__=call), tmp_path, [2]))

    with pytest.raises(tf.errors.InvalidArgumentError, match="must not be negative"):
        fused(feed(fused.specs, np.array([[1, -1, 1]])))


def disentangled(index, parts=("keys", "queries")):
    def scores(self, queries, keys):
        total = Encoder.scores(self, queries, keys)
        rows = tf.broadcast_to(index(self), tf.shape(total))
        for part in parts:
            products = tf.einsum("bihd,rhd->bhir", queries if part == "keys" else keys, self.parameter(part, 6, 3, 4))
            picked = tf.gather(products, rows, axis=3, batch_dims=3)
            total += picked if part == "keys" else 0.5 * tf.transpose(picked, [0, 1, 3, 2])
        return total

    return scores


@pytest.mark.parametrize("parts", [("keys",), ("queries",), ("queries", "keys")])
def test_relative_attention(parts, tmp_path):
    scores = disentangled(lambda self: tf.clip_by_value(distances(self) + 2, 0, 5), parts)
    fused = assert_fuses(changed(scores=scores), tmp_path, [2])

    assert attention_of(fused)["relative"].keys() == {"rows", *parts}


def test_a_gather_by_another_index_than_the_distance_is_left_alone(tmp_path):
    def index(self):
        return tf.minimum(tf.range(self.length)[:, None] + tf.range(self.length), 5)

    assert "distance" in refusal(save_frozen(changed(scores=disentangled(index)), tmp_path))
