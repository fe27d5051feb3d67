"""BertOp records what its products read, and int8 gains from it."""

import numpy as np
import pytest
import tensorflow as tf
from numpy.testing import assert_allclose, assert_array_equal

from tests.op.encoders import Encoder


def recording(path):
    return {"calibrate": True, "quant_factors_path": str(path), "calibration_key": "key", "quantization": True}


def recorded(path, name, layers):
    feature = tf.train.Features.FromString(path.read_bytes()).feature[f"key/{name}"]
    return np.array(feature.float_list.value or feature.int64_list.value, np.float32).reshape(layers, -1)


def test_calls_add_up_in_the_file_and_run_in_fp32(tmp_path):
    encoder, path = Encoder(), tmp_path / "factors"
    x = encoder.input(6)
    for half in (x[:2], x[2:]):
        assert_array_equal(encoder(half, **recording(path)), encoder(half))
    for name, summary in (("mean", np.mean), ("deviation", np.std)):
        assert_allclose(recorded(path, name, 2)[0, :20], summary(x, (0, 1)), atol=1e-6)
    assert_array_equal(recorded(path, "count", 2), np.full((2, 20 + 15 + 20 + 70), 42))
    assert list(tmp_path.iterdir()) == [path]


def test_calibration_lowers_the_error_of_channels_with_a_large_mean(tmp_path):
    encoder, path = Encoder(layers=1, hidden=64), tmp_path / "factors"
    train, test = (encoder.input(8, 20) + np.float32(10) * (np.arange(64) < 3) for _ in range(2))
    encoder(train, **recording(path))
    channels = {f"channel_{name}s": recorded(path, name, 1)[0].tolist() for name in ("mean", "deviation")}
    before, after = (np.std(encoder(test, quantization=True, **known) - encoder(test)) for known in ({}, channels))
    assert after < 0.7 * before


def test_another_kind_of_file_is_not_overwritten(tmp_path):
    encoder, path = Encoder(), tmp_path / "notes.txt"
    path.write_text("keep me")
    with pytest.raises(tf.errors.InvalidArgumentError, match="not a calibration file"):
        encoder(encoder.input(), **recording(path))
    assert path.read_text() == "keep me"
