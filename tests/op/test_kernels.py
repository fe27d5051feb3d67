"""Drawn sizes through the Python module, on each path that this CPU runs. csrc/tests has the fixed cases."""

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from numpy.testing import assert_allclose

from model_modifier import _native, kernel_path
from tests.op.encoders import ACTIVATIONS, layer_norm, softmax

pytestmark = pytest.mark.parametrize("path", _native.runnable_paths())
drawn = settings(max_examples=15, derandomize=True, deadline=None)


def normal(*shapes):
    random = np.random.default_rng(shapes[0])
    return [random.standard_normal(shape, np.float32).astype(np.float64) for shape in shapes]


@pytest.mark.parametrize(("precision", "deviation"), [("fp32", 5e-7), ("bfloat16", 0.0025), ("int8", 0.0145)])
@drawn
@given(rows=st.integers(0, 40), depth=st.integers(16, 700), columns=st.integers(1, 140))
def test_dense_matches_float64(path, precision, deviation, rows, depth, columns):
    x, weights, bias = normal((rows, depth), (depth, columns), (columns,))
    # The deviation of the rounding error, as a share of the size that such a row and column give on average.
    size = np.outer(np.linalg.norm(x, axis=1), np.linalg.norm(weights, axis=0)) / depth**0.5
    errors = (_native.dense(path, precision, x, weights, bias) - (x @ weights + bias)) / size / deviation
    assert np.all(np.abs(errors) < 6)
    assert errors.size < 1000 or errors.std() < 1.15  # a sample, in which rows and columns recur


@drawn
@given(queries=st.integers(1, 70), keys=st.integers(1, 70), size=st.integers(1, 70))
def test_attention_matches_float64(path, queries, keys, size):
    q, k, v = normal((queries, size), (keys, size), (keys, size))
    assert_allclose(_native.attention(path, q, k, v, 0.125), softmax(q @ k.T * 0.125) @ v, atol=3e-6)


@drawn
@given(size=st.integers(8, 1100))
def test_norm_matches_float64(path, size):
    x, scale, shift = normal((size,), (size,), (size,))
    assert_allclose(_native.norm(path, x, scale, shift, 1e-5), layer_norm(x, scale, shift, 1e-5), atol=3e-6)


@pytest.mark.parametrize("name", ACTIVATIONS)
def test_activation_matches_float64(path, name):
    x = np.linspace(-10, 10, 4001, dtype=np.float32)
    got = _native.activation(path, name, x)
    assert_allclose(got, ACTIVATIONS[name](x.astype(np.float64)), atol=3e-7, rtol=2e-7)


def test_fp32_rounds_like_a_plain_product_when_channels_are_outliers(path):
    x, weights = normal((64, 768), (768, 256))
    x[:, [77, 308, 309]] *= 32
    weights[[77, 500]] *= 8
    exact = x @ weights
    plain = np.zeros(exact.shape, np.float32)
    for k in range(768):
        plain += np.outer(x[:, k], weights[k]).astype(np.float32)
    assert np.std(_native.dense(path, "fp32", x, weights, np.zeros(256)) - exact) < 1.5 * np.std(plain - exact)


def scaled_channels(x, weights):
    x[:, :2] *= 2.0**14
    weights[:2] /= 2.0**14


def small_channels(x, weights):
    x[:, 300] /= 2.0**14
    weights[300] *= 2.0**14


def one_large_weight(x, weights):
    x[:, 5] = 0
    weights[5, 40] = 2.0**14


def outlier_that_one_column_ignores(x, weights):
    x[:, 600] *= 2.0**8
    weights[600, 17] = 0
    weights[600, weights[600] != 0] = 1


def outlier_in_the_input_alone(x, weights):
    x[:, 600] = np.sign(x[:, 600]) * 2.0**14


@pytest.mark.parametrize("precision", ["fp32", "bfloat16"])
@pytest.mark.parametrize(
    "skew",
    [scaled_channels, small_channels, one_large_weight, outlier_that_one_column_ignores, outlier_in_the_input_alone],
)
def test_each_column_rounds_like_a_plain_product_whatever_the_scales(path, precision, skew):
    # bfloat16 holds these exactly, so that only the sums round.
    x, weights = (
        np.float64((np.float32(a).view(np.int32) & -65536).view(np.float32)) for a in normal((64, 768), (768, 64))
    )
    skew(x, weights)
    terms = np.sqrt((x * x) @ (weights * weights)).mean(0)
    errors = _native.dense(path, precision, x, weights, np.zeros(64)) - x @ weights
    assert (errors.std(0) / terms).max() < 2.0**-24 * np.sqrt(768) / 2


def test_int8_is_not_hurt_by_outlying_channels(path):
    x, weights = normal((64, 768), (768, 256))
    outlying = x.copy()
    outlying[:, [77, 308]] *= 100
    plain_error, error = (
        np.std(_native.dense(path, "int8", rows, weights, np.zeros(256)) - rows @ weights) / np.std(rows @ weights)
        for rows in (x, outlying)
    )
    assert error < min(1.05 * plain_error, 0.0145)


def test_arrays_that_do_not_fit_are_refused(path):
    with pytest.raises(ValueError, match="shapes"):
        _native.dense(path, "fp32", np.ones((2, 3)), np.ones((4, 5)), np.ones(5))
    assert kernel_path("int8").split()[0] in _native.runnable_paths()
