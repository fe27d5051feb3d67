"""A reduced precision is judged on the model's own weights, by every command that sets one."""

import numpy as np
import pytest
import tensorflow as tf

from model_modifier.configure_bert_op import Changes, configure
from model_modifier.errors import RefusalError
from model_modifier.op.precision import error_of
from model_modifier.replace import replace
from model_modifier.settings import Settings
from tests.exporters.judge import InSession, feed, masks
from tests.spellings.checks import changed
from tests.spellings.encoder import Encoder, Spelling
from tests.spellings.saving import save_frozen


def with_dead_units(self, x):
    """Two units of the middle layer are always on and lead nowhere, which leaves int8 no steps for the others."""
    if self.index != 1:
        return Encoder.feed(self, x)
    is_dead = np.arange(self.intermediate) < 2
    inner = self.activate(x @ self.parameter("up", self.hidden, self.intermediate) + (is_dead * 1e5).astype("f"))
    down = np.random.default_rng(0).normal(0, 0.3, (self.intermediate, self.hidden)) * ~is_dead[:, None]
    return inner @ tf.constant(down, tf.float32)


@pytest.fixture(scope="module")
def ruined(tmp_path_factory):
    return save_frozen(changed(Spelling(layers=3), feed=with_dead_units), tmp_path_factory.mktemp("ruined"))


def error(original, fused):
    before, after = InSession(original), InSession(fused)
    inputs = feed(before.specs, masks(8)["holes"])
    return error_of(before(inputs)["result"], after(inputs)["result"]).of_output


def test_replace_keeps_a_layer_that_int8_ruins_in_float_and_says_so(ruined, tmp_path):
    report = replace(ruined, tmp_path / "fused.pb", quantization=True)
    replace(ruined, tmp_path / "unchecked.pb", quantization=True, check=False)

    assert configure(tmp_path / "fused.pb")[0].precisions == ("int8", "fp32", "int8")
    assert "stay in float: 1." in str(report)
    assert error(ruined, tmp_path / "fused.pb") < 0.06 < 0.3 < error(ruined, tmp_path / "unchecked.pb")


def test_configure_does_the_same(ruined, tmp_path, caplog):
    replace(ruined, tmp_path / "fused.pb")
    (summary,) = configure(tmp_path / "fused.pb", Changes(Settings(quantization=True)))

    assert summary.precisions == ("int8", "fp32", "int8")
    assert "stay in float: 1." in caplog.text


def test_an_error_is_not_hidden_by_what_all_tokens_have_in_common():
    rows = np.random.default_rng(0).normal(size=(2, 2, 50, 8))
    assert error_of(rows[0], rows[0] + 0.05 * rows[1]).is_acceptable
    assert not error_of(rows[0] + 8, rows[0] + 8 + 0.5 * rows[1]).is_acceptable


def test_weights_that_bfloat16_ruins_are_refused(tmp_path):
    def feed_forward(self, x):
        """Two equal units have outgoing weights that nearly cancel."""
        random = np.random.default_rng(0)
        up, small = random.normal(0, 0.3, (self.hidden, 10)), random.normal(0, 0.3, (10, self.hidden))
        large = random.normal(0, 300, small.shape)
        inner = self.activate(x @ tf.constant(np.hstack([up, up]), tf.float32))
        return inner @ tf.constant(np.vstack([large + small, -large]), tf.float32)

    with pytest.raises(RefusalError, match=r"In bfloat16 the encoder's output changes by \d+%"):
        replace(save_frozen(changed(feed=feed_forward), tmp_path), tmp_path / "fused.pb", bfloat16=True)


@pytest.mark.parametrize(("option", "least", "most"), [("quantization", 3e-3, 5e-2), ("bfloat16", 5e-4, 1e-2)])
def test_the_reported_error_is_near_the_error_on_other_input(option, least, most, tmp_path):
    original = save_frozen(Encoder(), tmp_path)
    (encoder,) = replace(original, tmp_path / "fused.pb", **{option: True}).functions[0].encoders

    assert least < encoder.precision_error < most
    assert encoder.precision_error == pytest.approx(error(original, tmp_path / "fused.pb"), rel=0.5)
