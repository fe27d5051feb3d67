"""What happens to a run of layers when they differ, or when something else reads them."""

import numpy as np
import pytest
import tensorflow as tf

from model_modifier.errors import RefusalError
from model_modifier.replace import replace
from tests.exporters.judge import Loaded, feed, fused_runs, masks, nodes_of
from tests.spellings.checks import assert_agree, assert_fuses, changed, fuse
from tests.spellings.encoder import Encoder, Spelling
from tests.spellings.saving import module_of, save_frozen, save_module, save_session

FOUR_LAYERS = Spelling(layers=4)


def also_returning(name, layer, spelling=FOUR_LAYERS):
    return changed(spelling, outputs=lambda self, x: {"result": x[:, 0], "extra": self.seen[name, layer]})


def in_second_layer(step, change):
    def method(self, *arguments):
        return (change if self.index == 1 else getattr(Encoder, step))(self, *arguments)

    return changed(FOUR_LAYERS, **{step: method})


@pytest.mark.parametrize("save", [save_frozen, save_module])
def test_the_run_is_cut_where_a_layers_output_is_read(save, tmp_path):
    assert_fuses(also_returning("output", 0), tmp_path, [1, 3], save=save)


@pytest.mark.parametrize("name", ["keys", "probabilities", "attention sum", "attention norm", "activation"])
def test_a_layer_that_is_read_inside_stays_in_tensorflow(name, tmp_path):
    fused = assert_fuses(also_returning(name, 1), tmp_path, [1, 2])
    assert len(nodes_of(fused, "Softmax")) == 1


def test_the_report_says_that_a_layer_was_left(tmp_path):
    named = changed(
        FOUR_LAYERS, outputs=lambda self, x: {"result": x, "extra": tf.sin(self.seen["probabilities", 1], name="peek")}
    )
    report = str(replace(save_frozen(named, tmp_path), tmp_path / "fused.pb"))
    assert "peek" in report or "Softmax_1" in report


@pytest.mark.parametrize("save", [save_frozen, save_session, save_module])
def test_dropping_the_output_that_cuts_a_run_joins_it(save, tmp_path):
    fused = fuse(save(also_returning("probabilities", 1), tmp_path), outputs=["result"])
    assert fused_runs(fused) == [4]


UNEVEN = {
    "activation": (in_second_layer("activate", lambda self, x: tf.nn.relu(x)), [4]),
    "scale": (in_second_layer("scaled", lambda self, s, keys: s * 0.2), [4]),
    "mask": (in_second_layer("probabilities", lambda self, s: tf.nn.softmax(s)), [4]),
    "width": (
        in_second_layer("feed", lambda self, x: self.dense("o", self.activate(self.dense("i", x, 5)), self.hidden)),
        [4],
    ),
    "step between": (in_second_layer("layer", lambda self, x: tf.tanh(Encoder.layer(self, x))), [2, 2]),
    "unknown layer": (in_second_layer("activate", lambda self, x: tf.nn.softplus(x)), [1, 2]),
}


@pytest.mark.parametrize("difference", UNEVEN)
def test_layers_that_differ_share_an_op_unless_a_step_parts_them(difference, tmp_path):
    encoder, runs = UNEVEN[difference]
    assert_fuses(encoder, tmp_path, runs)


def test_a_layer_with_another_epsilon_keeps_it(tmp_path):
    def norm(self, name, x):
        mean, variance = tf.nn.moments(x, [2], keepdims=True)
        return (x - mean) * tf.math.rsqrt(variance + (0.5 if (self.index, name) == (1, "output") else 1e-5))

    assert_fuses(changed(FOUR_LAYERS, norm=norm), tmp_path, [4])


def test_two_encoders_in_one_graph_both_fuse(tmp_path):
    def towers(weight, ids, mask):
        other = Spelling(layers=1, norm_first=True, sizes=(8, 2, 4, 8), head="masked mean")
        return {
            "question": Encoder(Spelling(head="first row"), "question")(weight, ids, mask)["result"],
            "passage": Encoder(other, "passage")(weight, ids, 1 - mask)["result"],
        }

    assert_fuses(towers, tmp_path, [1, 2], save=save_module)


def test_one_function_called_twice_keeps_the_rows_of_each_call(tmp_path):
    def siamese(weight, ids, mask):
        encode = tf.function(lambda ids, mask: Encoder()(weight, ids, mask)["result"], autograph=False)
        return {"first": encode(ids, mask)[:, 0], "last": encode(ids[:, ::-1], mask)[:, -1]}

    original = save_module(siamese, tmp_path)
    fused = fuse(original)
    assert not nodes_of(fused, "Softmax")
    assert_agree(original, fused)


def test_a_function_for_each_sublayer_still_gives_one_op(tmp_path):
    def nested(step):
        return lambda self, x: tf.function(lambda x: getattr(Encoder, step)(self, x), autograph=False)(x)

    encoder = changed(attend=nested("attend"), feed=nested("feed"), layer=nested("layer"))
    assert_fuses(encoder, tmp_path, [2], save=save_module)


def test_an_assertion_in_front_of_a_layer_still_runs(tmp_path):
    def layer(self, x):
        with tf.control_dependencies([tf.debugging.assert_positive(tf.reduce_sum(self.mask), "no tokens")]):
            return Encoder.layer(self, x)

    fused = Loaded(fuse(save_module(changed(layer=layer), tmp_path)))
    with pytest.raises(tf.errors.InvalidArgumentError, match="no tokens"):
        fused(feed(fused.specs, np.zeros((1, 4))))


def test_training_functions_still_train_and_the_signature_follows(tmp_path):
    module = module_of(Encoder())

    @tf.function(input_signature=module.serve.input_signature, autograph=False)
    def train(ids, mask):
        with tf.GradientTape() as tape:
            loss = tf.reduce_mean(module.inner(ids, mask)["result"] ** 2)
        kernel = module.weights["encoder/0/query/kernel"]
        kernel.assign_sub(30 * tape.gradient(loss, kernel))

    module.train = train
    tf.saved_model.save(module, str(tmp_path / "module"), signatures=module.serve)
    fused = Loaded(fuse(tmp_path / "module"))
    inputs = feed(fused.specs, masks(8)["holes"])
    before = fused(inputs)["result"]

    for model in (module, fused.root):
        model.train(inputs["ids"], inputs["mask"])

    assert fused_runs(tmp_path / "fused") == [2]
    assert np.abs(fused(inputs)["result"] - before).max() > 1e-2
    np.testing.assert_allclose(fused(inputs)["result"], module.serve(**inputs)["result"], atol=2e-4)


def test_a_gradient_through_the_op_says_what_to_do(tmp_path):
    fused = Loaded(fuse(save_module(Encoder(Spelling(layers=1)), tmp_path)))
    inputs = {name: tf.constant(value) for name, value in feed(fused.specs, masks(8)["holes"]).items()}
    with pytest.raises(Exception, match=r"(?s)BertOp.*original"):
        with tf.GradientTape() as tape:
            result = fused.signature(**inputs)["result"]
        tape.gradient(result, fused.signature.trainable_variables)


def test_a_fused_model_is_refused_as_such(tmp_path):
    fused = fuse(save_frozen(Encoder(), tmp_path))
    with pytest.raises(RefusalError, match="already"):
        replace(fused, tmp_path / "twice.pb")
