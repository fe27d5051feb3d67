"""Small departures from the layer that the op can compute."""

import pytest
import tensorflow as tf

from model_modifier.replace import replace
from tests.exporters.judge import fused_runs, nodes_of, rows_read
from tests.spellings.checks import assert_agree, assert_fuses, changed, fuse
from tests.spellings.encoder import Encoder, Spelling
from tests.spellings.parts import centred
from tests.spellings.saving import save_frozen


def guarded_norm(self, name, x):
    spread = tf.reduce_mean(centred(x) ** 2, -1, keepdims=True) + 1e-12
    return tf.math.divide_no_nan(centred(x), tf.sqrt(tf.clip_by_value(tf.abs(spread), 0, float("inf"))))


def from_a_stack(self, x):
    return {"result": tf.stack([self.seen["output", index] for index in range(2)])[-1][:, 0]}


SMALL = {
    "guards in the norm": {"norm": guarded_norm},
    "clipped probabilities": {"softmax": lambda self, s: tf.clip_by_value(tf.nn.softmax(s), 0, 1)},
    "a mask on the attention's output": {"attend": lambda self, x: Encoder.attend(self, x) * self.mask[..., None]},
    "a mask on the context": {"context": lambda self, p, v: Encoder.context(self, p, v) * self.mask[..., None, None]},
    "the last of a stack of outputs": {"outputs": from_a_stack},
}


@pytest.mark.parametrize("name", SMALL)
def test_a_small_departure_fuses_whole(name, tmp_path):
    assert_fuses(changed(Spelling(), **SMALL[name]), tmp_path, [2])


def one_query(row, only_in=-1):
    """A layer with one query, as Model Garden's `output_range=1` makes its last."""

    def layer(self, x):
        if self.index != only_in % self.spelling.layers:
            return Encoder.layer(self, x)
        kept, is_first = x[:, row : row + 1], self.spelling.norm_first
        _, keys, values = self.project(self.norm("attention", x) if is_first else x)
        queries = self.dense("query", self.norm("attention", kept) if is_first else kept, 12)
        scores = self.scores(tf.reshape(queries, [-1, 1, 3, 4]), keys) / 2
        kept += self.merge(self.context(self.probabilities(scores), values), kept)
        self.length, self.mask = 1, self.mask[:, :1]
        if is_first:
            return kept + self.feed(self.norm("output", kept))
        kept = self.norm("attention", kept)
        return self.norm("output", kept + self.feed(kept))

    return layer


@pytest.mark.parametrize(
    "spelling",
    [Spelling(layers=1), Spelling(head="first row"), Spelling(layers=4), Spelling(layers=4, norm_first=True)],
)
def test_a_last_layer_with_the_first_query_alone_joins_the_op(spelling, tmp_path):
    original, fused = save_frozen(changed(spelling, layer=one_query(0)), tmp_path), tmp_path / "fused.pb"
    replace(original, fused)

    assert (fused_runs(fused), rows_read(fused)) == ([spelling.layers], {"first_row_only"})
    assert not nodes_of(fused, "Softmax")
    assert_agree(original, fused)


@pytest.mark.parametrize("layers", [2, 4])
def test_a_layer_with_another_query_stays(layers, tmp_path):
    original = save_frozen(changed(Spelling(layers=layers), layer=one_query(1)), tmp_path)
    fused = fuse(original)

    assert fused_runs(fused) == [layers - 1]
    assert_agree(original, fused, (3, 8))


def test_a_layer_after_the_first_query_sees_that_row_alone(tmp_path):
    assert_fuses(changed(Spelling(layers=3), layer=one_query(0, only_in=1)), tmp_path, [1, 2])
