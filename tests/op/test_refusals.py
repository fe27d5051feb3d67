"""Wrong arguments get an error, never a crash."""

from pathlib import Path

import numpy as np
import pytest
import tensorflow as tf
from hypothesis import given, settings
from hypothesis import strategies as st

from model_modifier.op.library import check_tensorflow_version
from tests.op.encoders import Encoder

ENCODER = Encoder(layers=1)
X = ENCODER.input()
VIEWS = ENCODER.attributes()["weight_views"]
numbers = st.sampled_from([-(2**63), -2, -1, 0, 1, 2, 19, 21, 2**20, 2**31, 2**32 + 1, 2**62, 2**63 - 1])


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"x": X[0]}, r"must be \[batch,length,20\]"),
        ({"x": X[..., :19]}, r"must be \[batch,length,20\]"),
        ({"x": np.zeros((0, 40000, 20), np.float32)}, "past the limit of 32768"),
        ({"max_seq_len": 6}, "max_seq_len is 6"),
        ({"masks": [("add", 1, np.ones((3, 7), np.float32))]}, "cannot be broadcast"),
        ({"masks": [("add", 1, np.ones((1,) * 5, np.float32))]}, "cannot be broadcast"),
        ({"masks": [("divide", 1, np.float32(1))]}, "must be one of add"),
        ({"mask_kinds": ["add"], "mask_values": [1]}, "entry in mask_kinds"),
        ({"mask_values": [1]}, "equally long"),
        ({"row_masks": [np.ones((3, 6), np.float32)]}, "cannot be broadcast"),
        ({"format_version": 3}, "upgrade model-modifier"),
        ({"activation": "mish"}, "must be one of gelu"),
        ({"num_heads": 2**20, "head_size": 2**20}, "at most"),
        ({"num_layers": 2}, "weight_views has"),
        ({"scale": np.nan}, "finite"),
        ({"output_epsilon": -1.0}, "not negative"),
        ({"float_layers": [1]}, "not there"),
        ({"compact_layers": [16], "weight_views": []}, "not there"),
        ({"channel_means": [1.0]}, "needs 125 means"),
        ({"calibrate": True}, "quant_factors_path"),
        ({"weights": ENCODER.weights[:-1]}, "16 shapes for 15 weights"),
        ({"weights": [ENCODER.weights[0].T, *ENCODER.weights[1:]]}, "weight 0 is"),
        ({"weights": [np.uint8(ENCODER.weights[0] > 0), *ENCODER.weights[1:]]}, "weight 0 is uint8"),
        ({"weight_views": [-1, *VIEWS[1:]]}, r"layers\[0\].attention.query.kernel is missing"),
        ({"weight_views": [0, 1, *VIEWS[2:]]}, "reaches outside"),
    ],
    ids=lambda value: next(iter(value)) if isinstance(value, dict) else "",
)
def test_a_wrong_argument_is_named(arguments, message):
    with pytest.raises(tf.errors.InvalidArgumentError, match=message):
        ENCODER(**{"x": X} | arguments)


@settings(max_examples=150, derandomize=True, deadline=None)
@given(
    st.dictionaries(
        st.sampled_from(["hidden_size", "num_heads", "head_size", "intermediate_size"]), numbers, max_size=1
    ),
    st.dictionaries(st.integers(0, len(VIEWS) - 1), numbers, max_size=2),
    st.lists(st.sampled_from([0, 1, 3, 7]), max_size=5),
)
def test_drawn_arguments_give_a_finite_result_or_an_error(sizes, changed_views, mask_shape):
    views = [changed_views.get(i, number) for i, number in enumerate(VIEWS)]
    try:
        got = ENCODER(X, [("add", 1, np.ones(mask_shape, np.float32))], weight_views=views, **sizes)
    except tf.errors.InvalidArgumentError as error:
        assert "BertOp: " in error.message
    else:
        assert np.isfinite(got).all() and got.shape == X.shape


@pytest.mark.skipif(Path("/proc/sys/vm/overcommit_memory").read_text() == "1\n", reason="no allocation fails here")
def test_a_failed_allocation_is_an_error_and_the_op_still_works():
    # Views with strides of 0 make a layer of 4 TiB from a few bytes.
    huge = {"hidden_size": 2**20, "intermediate_size": 2**20, "weight_views": [0] * len(VIEWS)}
    with pytest.raises(tf.errors.ResourceExhaustedError, match="out of memory"):
        ENCODER(np.zeros((1, 1, 2**20), np.float32), **huge)
    assert np.isfinite(ENCODER(X)).all()


def test_an_uninitialised_variable_is_named():
    handle = tf.raw_ops.VarHandleOp(dtype=tf.float32, shape=[20, 3, 5], shared_name="never_assigned")
    with pytest.raises(tf.errors.FailedPreconditionError, match="never_assigned is not initialized"):
        ENCODER(X, weights=[handle, *ENCODER.weights[1:]])


def test_a_gradient_is_refused_with_the_reason():
    x = tf.constant(X)
    with tf.GradientTape() as tape:
        tape.watch(x)
        output = ENCODER.op(x)
    with pytest.raises(tf.errors.InvalidArgumentError, match="train the original model"):
        tape.gradient(output, x)


def test_another_version_of_tensorflow_is_told_how_to_rebuild():
    with pytest.raises(ImportError, match=r"built for TensorFlow .* but this is TensorFlow 2\.2\.0.*pip install"):
        check_tensorflow_version("2.2.0")
