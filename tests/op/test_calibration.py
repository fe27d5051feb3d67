"""BertOp records what its products read, and int8 gains from it."""

import base64
import shutil
from pathlib import Path

import numpy as np
import pytest
import tensorflow as tf
from numpy.testing import assert_allclose, assert_array_equal

from model_modifier import _native, ops
from tests.op.described import Described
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


def record(model, path, inputs):
    model.description["calibration"] = {"record_into": str(path)}
    return ops.described_bert_op(inputs, model.weights, model.json())[0]


def test_statistics_are_keyed_by_the_weights_and_lapse_with_them(tmp_path):
    model, path = Described(quantization=True), tmp_path / "factors"
    inputs = model.inputs()
    record(model, path, inputs)
    assert _native.precisions(model.json()) == ["fp32", "fp32"]
    key, features = (
        _native.fingerprint(model.json(), model.weights),
        tf.train.Features.FromString(path.read_bytes()).feature,
    )
    assert set(features) == {"format_version", f"{key}/count", f"{key}/mean", f"{key}/deviation"}
    assert features[f"{key}/count"].int64_list.value == [21] * _native.channel_count(model.json())
    calibration = {
        f"{name}s": base64.b64encode(np.float32(features[f"{key}/{name}"].float_list.value).tobytes()).decode()
        for name in ("mean", "deviation")
    } | {"fingerprint": key}

    def has_an_effect():
        model.description["calibration"] = {}
        uncalibrated = model(inputs)
        model.description["calibration"] = calibration
        assert_array_equal(_native.Model(*_native.compact(model.json(), model.weights)).run(inputs), model(inputs))
        return not np.array_equal(model(inputs), uncalibrated)

    assert has_an_effect()
    model.weights[-1][0] += 1
    assert not has_an_effect()


def test_the_fingerprint_never_changes():
    weights = [np.arange(w.size, dtype=np.float32).reshape(w.shape) for w in Encoder().weights]
    node = (
        tf.function(lambda x: Encoder().op(x), autograph=False)
        .get_concrete_function(tf.TensorSpec(None))
        .outputs[0]
        .op.inputs[0]
        .op
    )
    assert _native.fingerprint(_native.description_of(node.node_def.SerializeToString()), weights) == "84e08789162a60dc"


def test_a_moved_model_still_answers(tmp_path):
    model = Described()
    inputs = model.inputs()
    assert_array_equal(record(model, tmp_path / "gone" / "factors", inputs), model(inputs)[0])
    assert not list(tmp_path.iterdir())


def test_a_file_of_version_1_is_added_to(tmp_path):
    model, path = Described(), tmp_path / "factors"
    shutil.copy(Path(__file__).parents[1] / "formats/version_1/calibration.ranges", path)
    before = dict(tf.train.Features.FromString(path.read_bytes()).feature)
    record(model, path, model.inputs())
    after = dict(tf.train.Features.FromString(path.read_bytes()).feature)
    assert len(after) == len(before) + 3 and all(after[name] == before[name] for name in before)
