"""BertOp computes what docs/op.md says, and no more rows than it must."""

import numpy as np
import pytest
import tensorflow as tf
from hypothesis import given, settings
from hypothesis import strategies as st
from numpy.testing import assert_allclose, assert_array_equal

from model_modifier import ops
from tests.op.encoders import ACTIVATIONS, Encoder, padding_mask

PRECISIONS = [{}, {"use_bfloat16": True}, {"quantization": True}]
KEEP = np.array([[1, 1, 1, 0, 0, 0, 0], [0, 0, 1, 1, 1, 1, 1], [1, 0, 1, 0, 1, 1, 0]], np.float32)

encoders = st.builds(
    Encoder,
    layers=st.integers(1, 3),
    hidden=st.integers(4, 70),
    heads=st.integers(1, 4),
    head_size=st.integers(1, 20),
    intermediate=st.integers(1, 300),
    activation=st.sampled_from(list(ACTIVATIONS)),
    norm_first=st.booleans(),
    seed=st.integers(0, 99),
)
mask_kinds = st.sampled_from([("add", 1.5), ("multiply", 0.5), ("multiply", 2), ("select", -1e9), ("gate", 1)])


def rows_computed(call):
    before = ops.row_count()
    call()
    return ops.row_count() - before


@settings(max_examples=120, derandomize=True, deadline=None)
@given(encoders, st.integers(0, 3), st.integers(1, 40), st.lists(mask_kinds, max_size=3), st.booleans(), st.booleans())
def test_any_sizes_masks_and_read_rows_match_float64(encoder, batch, length, kinds, first_row_only, pooled):
    random = encoder.random
    # A fill that is then added to or multiplied rounds differently in float64, so selects come last.
    kinds = sorted(kinds, key=lambda kind: kind[0] == "select")
    full = (batch, encoder.heads, length, length)
    shapes = [[size if random.random() < 0.6 else 1 for size in full][random.integers(3) :] for _ in kinds]
    masks = [(*kind, np.float32(random.random(shape) < 0.6)) for kind, shape in zip(kinds, shapes, strict=True)]
    row_masks = [np.float32(random.random((batch, length)) < 0.4)] if pooled else []
    read = sum(row_masks, np.zeros((batch, length)) + (np.arange(length) == 0 if first_row_only else not pooled)) != 0
    x = encoder.input(batch, length)
    got = encoder(x, masks, row_masks, first_row_only=first_row_only)
    assert_allclose(got, encoder.reference(x, masks) * read[..., None], atol=3e-5)


@pytest.mark.parametrize("value", [-1e4, -1e9, float(np.finfo(np.float32).min)])
def test_padding_is_dropped_only_where_it_is_not_read(value):
    encoder, masks = Encoder(), [padding_mask(KEEP, value)]
    x = encoder.input()
    expected = encoder.reference(x, masks)
    assert_allclose(encoder(x, masks), expected, atol=1e-5)
    assert_allclose(encoder(x, masks, skip_padding=True), expected * KEEP[..., None], atol=1e-5)
    assert rows_computed(lambda: encoder(x, masks)) == KEEP.size
    assert rows_computed(lambda: encoder(x, masks, [KEEP])) == KEEP.sum()
    assert rows_computed(lambda: encoder(x, masks, first_row_only=True)) == KEEP.sum() + 1  # one masked first token


def test_a_fully_masked_sequence_attends_to_everything():
    encoder, masks = Encoder(), [padding_mask(np.zeros((3, 7)))]
    x = encoder.input()
    assert_allclose(encoder(x, masks, first_row_only=True)[:, 0], encoder.reference(x, masks)[:, 0], atol=5e-3)


def test_a_gate_zeroes_the_nan_of_a_row_that_is_all_minus_infinity():
    encoder, keep = Encoder(), (KEEP[:, :, None] * KEEP[:, None, :])[:, None]
    x = encoder.input()
    expected = encoder.reference(x, [("select", -1e9, keep), ("gate", 1, keep)])
    assert_allclose(encoder(x, [("select", -np.inf, keep), ("gate", 1, keep)]), expected, atol=1e-5)
    assert np.isnan(encoder(x, [("select", -np.inf, keep)])[0]).all()


def test_one_sequence_pooled_by_several_masks_is_read_whole():
    encoder = Encoder()
    x = encoder.input(batch=1)
    assert_array_equal(encoder(x, row_masks=[KEEP]), encoder(x))


def test_a_weak_mask_hides_nothing():
    encoder, masks = Encoder(), [padding_mask(KEEP, -3)]
    x = encoder.input()
    assert_allclose(encoder(x, masks, first_row_only=True)[:, 0], encoder.reference(x, masks)[:, 0], atol=1e-5)


def test_a_masked_key_whose_score_beats_the_mask_still_counts():
    encoder, masks = Encoder(layers=1), [padding_mask(KEEP)]
    x = encoder.input() * np.where(KEEP, 1, 1e5).astype(np.float32)[..., None]
    expected = encoder.reference(x, masks) * KEEP[..., None]
    assert np.abs(expected - encoder.reference(x * KEEP[..., None], masks) * KEEP[..., None]).max() > 1
    assert_allclose(encoder(x, masks, [KEEP]), expected, atol=1e-4)


@pytest.mark.parametrize("precision", PRECISIONS)
def test_a_sequence_has_the_same_bits_in_any_batch_and_with_any_padding(precision):
    encoder = Encoder(hidden=70, intermediate=300)
    x = encoder.input(70, 40)  # several chunks
    lengths = encoder.random.integers(1, 41, 70)
    batched = encoder(x, [padding_mask(np.arange(40) < lengths[:, None])], **precision)
    for i in (0, 33, 69):
        assert_array_equal(encoder(x[i : i + 1, : lengths[i]], **precision)[0], batched[i, : lengths[i]])


@pytest.mark.parametrize("precision", PRECISIONS)
@pytest.mark.parametrize("poison", [np.nan, np.inf])
@pytest.mark.parametrize("position", [0, 3], ids=["padded", "real"])
def test_nan_and_infinity_stay_in_their_sequence(precision, poison, position):
    encoder, masks = Encoder(), [padding_mask(KEEP)]
    x = encoder.input()
    clean = encoder(x, masks, **precision)
    x[1, position, 2] = poison
    got = encoder(x, masks, **precision)
    assert np.isnan(got[1]).all()
    assert_array_equal(got[[0, 2]], clean[[0, 2]])


@pytest.mark.parametrize(("precision", "tolerance"), [(PRECISIONS[1], 0.006), (PRECISIONS[2], 0.03)])
def test_reduced_precision_is_close_and_takes_rows_of_zeros(precision, tolerance):
    encoder = Encoder(hidden=130, intermediate=520)
    x = encoder.input()
    x[0] = 0
    assert 1e-4 < np.std(encoder(x, **precision) - encoder.reference(x)) < tolerance


def test_float_layers_stay_in_float():
    encoder = Encoder()
    x = encoder.input()
    assert_array_equal(encoder(x, quantization=True, float_layers=[0, 1]), encoder(x))
    assert_array_equal(
        encoder(x, quantization=True, use_bfloat16=True, float_layers=[0, 1]), encoder(x, use_bfloat16=True)
    )


def test_views_reach_transposed_and_absent_parameters():
    encoder = Encoder(layers=1)
    x = encoder.input()
    weights, attributes = list(encoder.weights), encoder.attributes()
    weights[10] = np.ascontiguousarray(weights[10].T)
    attributes["weight_shapes"][10] = weights[10].shape
    attributes["weight_views"][50:55] = [10, 0, 1, encoder.hidden, 0]
    for parameter, neutral in ((1, 0), (8, 1), (9, 0)):
        attributes["weight_views"][5 * parameter] = -1
        encoder.weights[parameter] = np.full_like(weights[parameter], neutral)
    assert_allclose(encoder(x, weights=weights, **attributes), encoder.reference(x), atol=1e-5)


def test_the_input_is_not_written_to():
    encoder = Encoder()
    x = encoder.input()
    tensor = tf.constant(x) * 1
    encoder(tensor)
    assert_array_equal(tensor, x)


def test_the_output_shape_is_known_in_a_graph():
    traced = tf.function(Encoder().op, autograph=False).get_concrete_function(tf.TensorSpec([2, None, None]))
    assert traced.output_shapes.as_list() == [2, None, 20]
