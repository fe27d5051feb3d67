"""Top-level graphs with more in them than an encoder: calls, TensorFlow 1's control flow, and training."""

import numpy as np
import pytest
import tensorflow as tf

from model_modifier.replace import replace
from tests.exporters.judge import InSession, assert_same_answers, feed, fused_runs, masks, rows_read
from tests.spellings.checks import assert_fuses, changed, fuse
from tests.spellings.encoder import Encoder, Spelling
from tests.spellings.saving import initial_value, save_frozen, save_module

v1 = tf.compat.v1


@pytest.fixture
def old_control_flow():
    v1.disable_control_flow_v2()
    yield
    v1.enable_control_flow_v2()


def test_an_encoder_in_a_function_of_a_frozen_graph_fuses(tmp_path):
    def compute(weight, ids, mask):
        def constant(name, *shape):
            return tf.constant(initial_value(name, *shape))

        encoder = Encoder(Spelling(head="first row"))
        return tf.function(lambda ids, mask: encoder(constant, ids, mask), autograph=False)(ids, mask)

    assert_fuses(compute, tmp_path, [2])


@pytest.mark.usefixtures("old_control_flow")
def test_an_encoder_fuses_between_an_old_conditional_and_an_old_loop(tmp_path):
    def outputs(self, x):
        def step(turn, total):
            return turn + 1, total + x[:, turn]

        return {"result": tf.while_loop(lambda turn, _: turn < self.length, step, (0, x[:, 0]))[1]}

    def compute(weight, ids, mask):
        ids = tf.reshape(tf.cond(tf.size(ids) > 5, lambda: ids // 2, lambda: ids), tf.shape(mask))
        return changed(outputs=outputs)(weight, ids, mask)

    replace(save_frozen(compute, tmp_path), tmp_path / "fused.pb")
    original, fused = InSession(tmp_path / "frozen.pb"), InSession(tmp_path / "fused.pb")
    original.outputs = fused.outputs = {"result": "result:0"}

    assert fused_runs(tmp_path / "fused.pb") == [2]
    assert_same_answers(original, fused, masks(8))


@pytest.mark.usefixtures("old_control_flow")
def test_a_layer_inside_an_old_conditional_fuses(tmp_path):
    encoder = changed(layer=lambda self, x: tf.cond(self.length > 3, lambda: Encoder.layer(self, x), lambda: x))
    assert_fuses(encoder, tmp_path, [1, 1])


def halved(x):
    return tf.function(lambda x: x * 0.5, autograph=False)(x)


def in_old_loop(step, x):
    return tf.while_loop(lambda turn, _: turn < 3, lambda turn, x: (turn + tf.abs(1), step(x)), (0, x))[1]


def function_with_old_loop(x):
    """As a TensorFlow 1 model is, once TensorFlow 2 has loaded it."""
    with tf.Graph().as_default() as graph:
        tf.identity(
            in_old_loop(
                lambda x: halved(tf.debugging.check_numerics(x, "NaN")), v1.placeholder(tf.float32, x.shape, "x")
            ),
            "y",
        )

    def imported(x):
        return tf.import_graph_def(graph.as_graph_def(), {"x": x}, ["y:0"])[0]

    return v1.wrap_function(imported, [tf.TensorSpec(x.shape)])


def called_twice(x):
    function = function_with_old_loop(x)
    return function(x) + function(2 * x)


def called_after_a_check(x):
    function = function_with_old_loop(x)
    with tf.control_dependencies([tf.debugging.check_numerics(x, "NaN")]):
        return function(x)


CALLS_AND_OLD_CONTROL_FLOW = {
    "a call in a loop": lambda x: in_old_loop(halved, x),
    "a loop in a function that is called twice": called_twice,
    "a loop in a call that waits": called_after_a_check,
}


@pytest.mark.usefixtures("old_control_flow")
@pytest.mark.parametrize("name", CALLS_AND_OLD_CONTROL_FLOW)
def test_calls_and_old_control_flow_still_run_together(name, tmp_path):
    encoder = changed(Spelling(layers=1), outputs=lambda self, x: {"result": CALLS_AND_OLD_CONTROL_FLOW[name](x)})
    original, fused = InSession(save_frozen(encoder, tmp_path)), InSession(fuse(tmp_path / "frozen.pb"))
    original.outputs = fused.outputs = {"result": "result:0"}

    assert_same_answers(original, fused, masks(8))


@pytest.mark.usefixtures("old_control_flow")
def test_an_old_loop_in_a_saved_function_still_runs(tmp_path):
    encoder = changed(Spelling(layers=1), outputs=lambda self, x: {"result": called_twice(x)})
    assert_fuses(encoder, tmp_path, [1], save=save_module)


def test_a_graph_that_also_trains_goes_on_training(tmp_path):
    with tf.Graph().as_default(), v1.Session() as session:
        inputs = {name: v1.placeholder(tf.int32, [None, None], name) for name in ("ids", "mask")}

        def variable(name, *shape):
            return v1.get_variable(name, initializer=initial_value(name, *shape), use_resource=False)

        rows = Encoder(Spelling(layers=1))(variable, **inputs)["result"]
        v1.train.GradientDescentOptimizer(0.5).minimize(tf.reduce_mean(tf.tanh(rows) ** 2), name="train")
        session.run(v1.global_variables_initializer())
        v1.saved_model.simple_save(session, str(tmp_path / "model"), inputs, {"first": rows[:, 0]})
    replace(tmp_path / "model", tmp_path / "fused")
    original, fused = InSession(tmp_path / "model"), InSession(tmp_path / "fused")
    batch = feed(original.specs, masks(8)["holes"])
    before = fused(batch)["first"]

    for runner in (original, fused):
        runner.session.run("train", {f"{name}:0": value for name, value in batch.items()})

    assert fused_runs(tmp_path / "fused") == [1]
    assert np.abs(fused(batch)["first"] - before).max() > 1e-2
    assert_same_answers(original, fused, {"holes": masks(8)["holes"]})


def test_an_output_needs_no_input_that_it_did_not_need_before(tmp_path):
    def outputs(self, x):
        span = v1.placeholder(tf.float32, [None, None], "span")
        return {"first": x[:, 0], "pooled": tf.reduce_sum(x * span[..., None], 1)}

    original = InSession(save_frozen(changed(outputs=outputs), tmp_path))
    fused = InSession(fuse(tmp_path / "frozen.pb"))
    original.outputs = fused.outputs = {"first": "first:0"}
    del original.specs["span"]

    assert_same_answers(original, fused, masks(8))


def test_an_input_that_every_output_needs_may_pick_the_rows(tmp_path):
    def outputs(self, x):
        span = v1.placeholder(tf.float32, [None, None], "span_mask")
        return {"result": x[:, 0] + tf.reduce_sum(x * span[..., None], 1)}

    assert rows_read(assert_fuses(changed(outputs=outputs), tmp_path, [2])) == {"first_row_only", "num_row_masks"}


NARROW_OUTPUTS = {
    "one sequence": (lambda x: tf.reshape(x[:, 0], [12]), (None, 8)),
    "one token": (lambda x: tf.squeeze(x, 1), (None, None)),
    "four tokens": (lambda x: tf.reshape(x, [tf.shape(x)[0], 4 * 12]), (None, None)),
}


@pytest.mark.parametrize("name", NARROW_OUTPUTS)
def test_a_size_that_one_output_requires_does_not_bind_the_others(name, tmp_path):
    narrow, shape = NARROW_OUTPUTS[name]

    def outputs(self, x):
        return {"narrow": narrow(x), "pooled": tf.reduce_sum(x * self.mask[..., None], 1)}

    encoder = changed(Spelling(layers=1, flat=True, masking="none"), outputs=outputs)
    original, fused = InSession(save_frozen(encoder, tmp_path, shape)), InSession(fuse(tmp_path / "frozen.pb"))
    original.outputs = fused.outputs = {"pooled": "pooled:0"}

    assert_same_answers(original, fused, masks(8))
