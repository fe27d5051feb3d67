"""Switches that are off when serving are folded. Feeding one afterwards works as before, or fails with the cause."""

from contextlib import contextmanager

import numpy as np
import pytest
import tensorflow as tf

from model_modifier.replace import replace
from tests.exporters.judge import InSession, feed, fused_runs, masks, nodes_of
from tests.spellings.checks import assert_agree, assert_fuses, changed, fuse, refusal
from tests.spellings.encoder import Encoder, Spelling
from tests.spellings.parts import dims
from tests.spellings.saving import save_frozen, save_module, save_session

v1 = tf.compat.v1
ONE_LAYER = Spelling(layers=1, head="first row")


@contextmanager
def control_flow(version):
    (v1.disable_control_flow_v2 if version == 1 else v1.enable_control_flow_v2)()
    try:
        yield
    finally:
        v1.enable_control_flow_v2()


def dropped(x):
    return tf.nn.dropout(x, 0.5)


def old_dropout(x, keep):
    return x / keep * tf.floor(keep + tf.random.uniform(tf.shape(x)))


# The switch's value when serving, its value in training, and dropout under it.
DROPOUTS = {
    "cond": (False, True, lambda x, on: tf.cond(on, lambda: dropped(x), lambda: x)),
    "cond on the opposite": (True, False, lambda x, off: tf.cond(tf.logical_not(off), lambda: dropped(x), lambda: x)),
    "nested cond": (
        False,
        True,
        lambda x, on: tf.cond(on, lambda: x, lambda: tf.cond(on, lambda: dropped(x), lambda: x)),
    ),
    "case": (0, 1, lambda x, mode: tf.switch_case(mode, [lambda: x, lambda: dropped(x)])),
    "select": (False, True, lambda x, on: tf.where(on, dropped(x), x)),
    "rate": (0.0, 0.5, tf.nn.dropout),
    "rate from a flag": (False, True, lambda x, on: tf.nn.dropout(x, 0.1 * tf.cast(on, tf.float32))),
    "keep probability": (1.0, 0.5, old_dropout),
}


def with_dropout(name, make_switch, spelling=ONE_LAYER):
    serving, _, dropout = DROPOUTS[name]

    def compute(weight, ids, mask):
        switch = make_switch(serving, ids)
        steps = {
            "softmax": lambda self, scores: dropout(Encoder.softmax(self, scores), switch),
            "add": lambda self, x, change: x + dropout(change, switch),
        }
        return changed(spelling, **steps)(weight, ids, mask)

    return compute


def default(value, _):
    return v1.placeholder_with_default(value, [], "switch")


def constant(value, _):
    return tf.constant(value, name="switch")


def answer(path, **fed):
    runner = InSession(path)
    runner.inputs |= {name: f"{name}:0" for name in fed}
    return runner(feed(runner.specs, masks(8)["holes"]) | fed)["result"]


CASES = [(name, 2, default, save_frozen) for name in DROPOUTS] + [
    ("cond", 1, default, save_session),
    ("cond", 1, constant, save_frozen),
    ("cond on the opposite", 1, default, save_frozen),
    ("nested cond", 1, default, save_session),
    ("keep probability", 2, constant, save_session),
]


@pytest.mark.parametrize(("name", "version", "switch", "save"), CASES)
def test_a_folded_switch_is_never_ignored(name, version, switch, save, tmp_path):
    serving, training, _ = DROPOUTS[name]
    with control_flow(version):
        fused = assert_fuses(with_dropout(name, switch), tmp_path, [1], save=save)

    assert not nodes_of(fused, "RandomUniform") and not nodes_of(fused, "Softmax")
    np.testing.assert_array_equal(answer(fused, switch=serving), answer(fused))
    with pytest.raises(tf.errors.InvalidArgumentError, match=r"fused for serving.*run the original"):
        answer(fused, switch=training)


@pytest.mark.parametrize("save", [save_frozen, save_session])
def test_a_compact_model_does_not_ignore_a_switch(save, tmp_path):
    with control_flow(1):
        original = save(with_dropout("cond", default), tmp_path)
    fused = fuse(original, compact=True)

    assert_agree(original, fused)
    with pytest.raises(tf.errors.InvalidArgumentError, match="switch = False"):
        answer(fused, switch=True)


@pytest.mark.parametrize("name", ["cond", "select", "keep probability"])
def test_a_switch_in_a_function_is_folded_and_checked(name, tmp_path):
    original = save_module(with_dropout(name, default), tmp_path)
    report = replace(original, tmp_path / "fused")

    assert report.functions[0].encoders[0].error < 1e-4
    assert not nodes_of(tmp_path / "fused", "RandomUniform")
    assert_agree(original, tmp_path / "fused")


def test_a_switch_that_is_not_in_the_way_still_works(tmp_path):
    def compute(weight, ids, mask):
        rows = with_dropout("cond", default)(weight, ids, mask)["result"]
        return {"result": tf.cond(v1.placeholder_with_default(False, [], "negated"), lambda: -rows, lambda: rows)}

    with control_flow(1):
        fused = assert_fuses(compute, tmp_path, [1], save=save_session)
    np.testing.assert_array_equal(answer(fused, negated=True), -answer(fused))


@pytest.mark.parametrize(("name", "version"), [("cond", 1), ("cond", 2), ("rate", 2)])
def test_dropout_that_an_input_switches_is_refused(name, version, tmp_path):
    def from_the_ids(value, ids):
        return tf.cast(ids[0, 0] // 50, tf.constant(value).dtype)

    with control_flow(version):
        reason = refusal(save_frozen(with_dropout(name, from_the_ids), tmp_path))
    assert "training=False" in reason


def test_dropout_that_is_on_by_default_is_refused(tmp_path):
    with control_flow(1):
        reason = refusal(save_frozen(with_dropout("cond", lambda value, ids: default(True, ids)), tmp_path))
    assert "dropout that is on" in reason


def in_a_branch(self, x):
    return tf.cond(self.mask[0, 1] > 0, lambda: Encoder.layer(self, x), lambda: -x)


def in_both_branches(self, x):
    return tf.cond(self.mask[0, 1] > 0, lambda: Encoder.layer(self, x), lambda: Encoder.layer(self, 2 * x))


def in_a_loop(self, x):
    return tf.while_loop(lambda count, _: count < 3, lambda count, x: (count + 1, Encoder.layer(self, x)), (0, x))[1]


def in_a_branch_of_a_loop(self, x):
    return tf.while_loop(lambda count, _: count < 2, lambda count, x: (count + 1, in_a_branch(self, x)), (0, x))[1]


def in_a_loop_that_grows(self, x):
    def turn(count, x):
        self.batch, self.length = dims(x)[:2]
        self.mask = tf.ones_like(x[..., 0])
        return count + 1, tf.concat([x, Encoder.layer(self, x)], 1)

    return tf.while_loop(
        lambda count, _: count < 2, turn, (0, x), (tf.TensorShape([]), tf.TensorShape([None, None, 12]))
    )[1]


@pytest.mark.parametrize(
    ("layer", "save", "runs", "options"),
    [
        (in_a_branch, save_frozen, [1], {}),
        (in_a_branch, save_session, [1], {"compact": True}),
        (in_both_branches, save_session, [1, 1], {}),
        (in_a_loop, save_frozen, [1], {"compact": True}),
        (in_a_loop, save_session, [1], {}),
        (in_a_loop, save_session, [1], {"compact": True}),
        (in_a_branch_of_a_loop, save_session, [1], {}),
        (in_a_loop_that_grows, save_frozen, [1], {}),
    ],
)
def test_a_layer_under_tensorflow_1s_control_flow_fuses(layer, save, runs, options, tmp_path):
    def after_making_the_weights(self, x):
        Encoder.layer(self, x)
        return layer(self, x)

    with control_flow(1):
        original = save(
            changed(Spelling(layers=1, attention="heads in the batch"), layer=after_making_the_weights), tmp_path
        )
    fused = original.with_stem("fused")
    replace(original, fused, **options)

    assert fused_runs(fused) == runs
    assert not nodes_of(fused, "Softmax")
    assert_agree(original, fused, (3, 8))


@pytest.mark.parametrize("resources", [False, True])
def test_a_whole_model_in_a_branch_fuses(resources, tmp_path):
    def compute(_, ids, mask):
        def weight(name, *shape):
            return v1.get_variable(
                name, shape, initializer=v1.random_normal_initializer(0, 0.3, 0), use_resource=resources
            )

        def encoded():
            return Encoder(Spelling(head="masked mean"))(weight, ids, mask)["result"]

        return {"result": tf.cond(tf.size(ids) > 0, encoded, lambda: tf.zeros([0, 12]))}

    with control_flow(1):
        assert_fuses(compute, tmp_path, [2], save=save_session)
