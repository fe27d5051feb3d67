"""Graphs in float16 and bfloat16 fuse, keep their types, and come out at least as exact as they were."""

import numpy as np
import pytest
import tensorflow as tf

from model_modifier.replace import replace
from tests.exporters.judge import InSession, feed, fused_runs, masks, nodes_of
from tests.spellings.checks import changed, refusal
from tests.spellings.encoder import Encoder, Spelling
from tests.spellings.saving import save_frozen

ROUNDING = {tf.float16: 2**-11, tf.bfloat16: 2**-8}


def in_float32(step):
    return lambda self, *inputs: tf.cast(step(self, *inputs[:-1], tf.cast(inputs[-1], tf.float32)), inputs[-1].dtype)


MASKINGS = {
    "added": lambda s, m: s + (1 - tf.cast(m, s.dtype)) * -10000.0,
    "the least number": lambda s, m: s + (1 - tf.cast(m, s.dtype)) * s.dtype.min,
    "-1e9 in float32, and then cast": lambda s, m: s + tf.cast((1 - m) * -1e9, s.dtype),
    "-1e9 cast, and then selected": lambda s, m: tf.where(m > 0, s, tf.cast(-1e9, s.dtype)),
}


def encoder(dtype, masking, *, is_mixed, **spelling):
    """In mixed precision, weights and norms are float32. Otherwise all is of one type."""

    def compute(weight, ids, mask):
        def cast_weight(name, *shape):
            value = weight(name, *shape)
            if is_mixed:
                return value if name.endswith(("gamma", "beta")) else tf.cast(value, dtype)
            return tf.constant(tf.get_static_value(value).astype(dtype.as_numpy_dtype))

        steps = {"probabilities": lambda self, s: tf.nn.softmax(MASKINGS[masking](s, self.mask[:, None, None]))}
        if is_mixed:
            steps["norm"] = in_float32(Encoder.norm)
        return changed(Spelling(**spelling), **steps)(cast_weight, ids, mask)

    return compute


@pytest.mark.parametrize(
    ("dtype", "masking", "is_mixed", "spelling"),
    [
        (tf.float16, "added", True, {}),
        (tf.float16, "the least number", False, {"activation": "tanh, pow", "head": "first row"}),
        (tf.float16, "-1e9 in float32, and then cast", True, {"norm_first": True, "activation": "sigmoid"}),
        (tf.float16, "-1e9 cast, and then selected", False, {"norm": "sqrt", "flat": True}),
        (tf.bfloat16, "added", True, {"activation": "tanh, factored", "head": "first row"}),
        (tf.bfloat16, "-1e9 cast, and then selected", False, {"activation": "erf, short constant", "norm_first": True}),
    ],
)
def test_a_16_bit_graph_fuses_and_loses_nothing(dtype, masking, is_mixed, spelling, tmp_path):
    (tmp_path / "exact").mkdir()
    exact = save_frozen(encoder(tf.float32, masking, is_mixed=True, **spelling), tmp_path / "exact")
    original, fused = (
        save_frozen(encoder(dtype, masking, is_mixed=is_mixed, **spelling), tmp_path),
        tmp_path / "fused.pb",
    )

    report = replace(original, fused, compact="head" in spelling)

    assert fused_runs(fused) == [2] and not nodes_of(fused, "Softmax")
    assert f"the original computes in {dtype.name}" in str(report)
    assert report.functions[0].encoders[0].error < 2 * ROUNDING[dtype]
    runners = [InSession(path) for path in (exact, original, fused)]
    for case in ("right padding", "holes"):
        truth, before, after = (runner(feed(runner.specs, masks(8)[case]))["result"] for runner in runners)
        assert after.dtype == before.dtype == dtype.as_numpy_dtype
        assert np.linalg.norm(after.astype(float) - truth) < np.linalg.norm(before.astype(float) - truth)


def test_a_16_bit_graph_must_still_have_the_constants_of_an_activation(tmp_path, monkeypatch):
    monkeypatch.setattr(Encoder, "activate", lambda _, x: 0.5 * x * (1 + tf.math.erf(x / 1.41)))
    assert "activation" in refusal(save_frozen(encoder(tf.float16, "added", is_mixed=True, layers=1), tmp_path))


def test_float64_is_refused(tmp_path):
    reason = refusal(save_frozen(encoder(tf.float64, "added", is_mixed=False), tmp_path))
    assert reason.count("it computes in float64") == 1
