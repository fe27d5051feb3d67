"""A fused model is an ordinary model: what works on the original works on it."""

import itertools

import keras
import numpy as np
import pytest
import tensorflow as tf
from tensorflow.python.framework.convert_to_constants import convert_variables_to_constants_v2

from model_modifier.configure_bert_op import Changes, configure
from model_modifier.errors import RefusalError
from model_modifier.replace import replace
from tests.exporters.judge import InSession, Loaded, assert_same_answers, feed, masks
from tests.spellings.checks import changed
from tests.spellings.encoder import Encoder, Spelling
from tests.spellings.saving import initial_value, module_of, save_frozen, save_module, save_session

v1 = tf.compat.v1
POOLED = Encoder(Spelling(head="masked mean"))
MASK = masks(8)["right padding"]


@pytest.fixture(scope="module")
def original(tmp_path_factory):
    return save_module(POOLED, tmp_path_factory.mktemp("habits"))


@pytest.fixture(scope="module", params=["plain", "compact"])
def fused(request, original):
    replace(original, original.with_name(request.param), compact=request.param == "compact")
    return original.with_name(request.param)


@pytest.fixture(scope="module")
def case(original):
    runner = Loaded(original)
    inputs = {name: tf.constant(ids) for name, ids in feed(runner.specs, MASK).items()}
    return inputs, runner(inputs)["result"]


def test_it_can_be_frozen(fused, case):
    runner = Loaded(fused)
    frozen = convert_variables_to_constants_v2(runner.signature)
    np.testing.assert_allclose(tf.nest.flatten(frozen(*case[0].values()))[0], case[1], atol=2e-5)


def test_it_can_be_mapped_over_a_batch(fused, case):
    runner = Loaded(fused)
    mapped = tf.vectorized_map(lambda one: runner.signature(**{k: v[None] for k, v in one.items()})["result"], case[0])
    np.testing.assert_allclose(mapped[:, 0], case[1], atol=2e-5)


@pytest.mark.parametrize("use_resource", [False, True])
def test_a_session_can_freeze_it(use_resource, case, tmp_path):
    replace(save_session(POOLED, tmp_path, use_resource=use_resource), tmp_path / "fused")
    session = InSession(tmp_path / "fused").session
    frozen = v1.graph_util.convert_variables_to_constants(session, session.graph_def, ["result"])
    (tmp_path / "frozen.pb").write_bytes(frozen.SerializeToString())

    answer = InSession(tmp_path / "frozen.pb")({name: ids.numpy() for name, ids in case[0].items()})
    np.testing.assert_allclose(answer["result"], case[1], atol=2e-5)


@pytest.mark.parametrize("compact", [False, True])
@pytest.mark.parametrize("device", ["CPU", "GPU"])
def test_variables_may_lie_on_several_devices(device, compact, case, tmp_path):
    numbers = itertools.cycle((0, 1))
    config = v1.ConfigProto(device_count={"CPU": 2}, allow_soft_placement=device == "GPU")

    def variable(name, *shape):
        with tf.device(f"/{device}:{next(numbers)}"):
            return v1.get_variable(name, initializer=initial_value(name, *shape), use_resource=False)

    with tf.Graph().as_default(), v1.Session(config=config) as session:
        inputs = {name: v1.placeholder(tf.int32, [None, None], name) for name in ("ids", "mask")}
        result = tf.identity(POOLED(variable, **inputs)["result"], "result")
        session.run(v1.global_variables_initializer())
        builder = v1.saved_model.Builder(str(tmp_path / "model"))
        signature = v1.saved_model.predict_signature_def(inputs, {"result": result})
        builder.add_meta_graph_and_variables(session, ["serve"], {"serving_default": signature}, clear_devices=False)
        builder.save()
    replace(tmp_path / "model", tmp_path / "fused", compact=compact)

    with tf.Graph().as_default(), v1.Session(config=config) as session:
        v1.saved_model.loader.load(session, ["serve"], str(tmp_path / "fused"))
        answer = session.run("result:0", {f"{name}:0": ids.numpy() for name, ids in case[0].items()})
    np.testing.assert_allclose(answer, case[1], atol=2e-5)


def test_a_head_trains_on_it(fused, case):
    runner, kernel = Loaded(fused), tf.Variable(tf.ones([12, 1]))
    with tf.GradientTape() as tape:
        loss = tf.reduce_sum(tf.stop_gradient(runner.signature(**case[0])["result"]) @ kernel)
    np.testing.assert_allclose(tape.gradient(loss, kernel)[:, 0], case[1].sum(0), atol=1e-4)


def test_keras_fits_a_head_on_it(tmp_path):
    module = module_of(POOLED)
    serve = tf.function(lambda ids: module.inner(ids, tf.ones_like(ids))["result"], module.serve.input_signature[:1])
    module.serve = serve
    tf.saved_model.save(module, str(tmp_path / "model"), signatures=serve)
    replace(tmp_path / "model", tmp_path / "fused")
    kernels = []

    for name in ("model", "fused"):
        encoder = keras.layers.TFSMLayer(str(tmp_path / name), trainable=False)
        frozen = keras.layers.Lambda(tf.stop_gradient)
        head = keras.layers.Dense(1, kernel_initializer="ones")
        model = keras.Sequential([keras.Input([None], dtype="int32"), encoder, frozen, head])
        model.compile("sgd", "mse")
        model.fit(MASK * 5, np.ones(3), verbose=0)
        kernels.append(head.kernel.numpy())

    assert np.abs(kernels[0] - 1).max() > 1e-3
    np.testing.assert_allclose(*kernels, atol=1e-5)


def test_training_the_encoder_names_the_remedy(original, case, tmp_path):
    replace(original, tmp_path / "fused")
    root = Loaded(tmp_path / "fused").root
    with tf.GradientTape() as tape:
        loss = tf.reduce_sum(root.serve(**case[0])["result"])
    with pytest.raises(tf.errors.InvalidArgumentError, match=r"no gradient.*tf\.stop_gradient"):
        tape.gradient(loss, root.weights["encoder/0/output/bias"])


@pytest.mark.parametrize("name", ["encoder/0/intermediate/kernel", "encoder/embeddings"])
def test_a_session_can_feed_and_fetch_a_weight(name, tmp_path):
    original = InSession(save_session(POOLED, tmp_path))
    replace(tmp_path / "session", tmp_path / "fused")
    fused = InSession(tmp_path / "fused")
    inputs = {f"{name}:0": ids for name, ids in feed(original.specs, MASK).items()}

    for tensor in (f"{name}/read:0", f"{name}:0"):
        stored = original.session.run(tensor)
        np.testing.assert_array_equal(fused.session.run(tensor), stored)
        expected, actual = (runner.session.run("result:0", inputs | {tensor: -stored}) for runner in (original, fused))
        assert np.abs(expected - original.session.run("result:0", inputs)).max() > 1e-2
        np.testing.assert_allclose(actual, expected, atol=2e-5)


def test_a_new_saver_restores_the_originals_checkpoint(tmp_path):
    original = InSession(save_session(POOLED, tmp_path))
    replace(tmp_path / "session", tmp_path / "fused")
    fused = InSession(tmp_path / "fused")
    with original.session.graph.as_default():
        original.session.run([variable.assign(variable * 0.5) for variable in v1.global_variables()])
        v1.train.Saver().save(original.session, str(tmp_path / "halved"))
    with fused.session.graph.as_default():
        v1.train.Saver().restore(fused.session, str(tmp_path / "halved"))
        v1.train.Saver().save(fused.session, str(tmp_path / "again"))

    assert_same_answers(original, fused, masks(8))
    assert tf.train.list_variables(str(tmp_path / "again")) == tf.train.list_variables(str(tmp_path / "halved"))


def test_no_feed_is_ignored(tmp_path):
    """The mask's cast is also read outside the op, and so stays in the graph."""
    encoder = changed(outputs=lambda self, x: {"result": x[:, 0] + tf.cumsum(self.mask, 1)[:, -1:]})
    original = InSession(save_frozen(encoder, tmp_path))
    replace(tmp_path / "frozen.pb", tmp_path / "fused.pb")
    fused = InSession(tmp_path / "fused.pb")
    inputs = {f"{name}:0": ids for name, ids in feed(original.specs, MASK).items()}
    before, after = ({op.name: op for op in runner.session.graph.get_operations()} for runner in (original, fused))
    floats = [
        f"{name}:0" for name in sorted(before.keys() & after.keys()) if before[name].outputs[0].dtype == tf.float32
    ]

    assert len(floats) > 30
    for tensor in floats:
        fed = inputs | {tensor: original.session.run(tensor, inputs) * 0.5 + 0.25}
        expected, actual = (runner.session.run("result:0", fed) for runner in (original, fused))
        np.testing.assert_allclose(actual, expected, atol=2e-4, err_msg=tensor)


def assigning(where):
    def halve(self):
        kernel = self.parameter("intermediate/kernel", 12, 20)
        kernel.assign(kernel * tf.range(20.0) / 20)

    def layer(self, x):
        if where == "the call":
            halve(self)
        x = Encoder.layer(self, x)
        if where == "a branch":
            tf.cond(self.length > 2, lambda: (halve(self), 1)[1], lambda: 0)
        return x

    return changed(Spelling(layers=1), layer=layer)


@pytest.mark.parametrize("where", ["the call", "a branch", "another signature"])
def test_a_weight_that_the_model_assigns_cannot_be_compact(where, tmp_path):
    module = module_of(assigning(where))
    kernel = module.weights["encoder/0/intermediate/kernel"]
    update = tf.function(lambda new: kernel.assign(new), input_signature=[tf.TensorSpec([12, 20])])
    signatures = {"serving_default": module.serve} | ({"update": update} if where == "another signature" else {})
    tf.saved_model.save(module, str(tmp_path / "module"), signatures=signatures)
    replace(tmp_path / "module", tmp_path / "fused")

    assert_same_answers(Loaded(tmp_path / "module"), Loaded(tmp_path / "fused"), masks(8))
    with pytest.raises(RefusalError, match="assigns its weight encoder/0/intermediate/kernel"):
        configure(tmp_path / "fused", Changes(compact=True), output=tmp_path / "small")


def test_a_weight_that_the_loader_assigns_cannot_be_compact(tmp_path):
    with tf.Graph().as_default(), v1.Session() as session:
        inputs = {name: v1.placeholder(tf.int32, [None, None], name) for name in ("ids", "mask")}
        outputs = POOLED(lambda name, *shape: v1.get_variable(name, shape, use_resource=False), **inputs)
        set_up = tf.group([variable.assign(variable * 2) for variable in v1.global_variables()[1:2]])
        session.run(v1.global_variables_initializer())
        v1.saved_model.simple_save(session, str(tmp_path / "model"), inputs, outputs, legacy_init_op=set_up)

    with pytest.raises(RefusalError, match="assigns its weight"):
        replace(tmp_path / "model", tmp_path / "small", compact=True)


def test_a_counter_beside_the_weights_may_be_assigned(tmp_path):
    def outputs(self, x):
        return {"result": x[:, 0] + self.weight("count", 1).assign_add([1.0])}

    original = save_module(changed(outputs=outputs), tmp_path)
    replace(original, tmp_path / "small", compact=True)
    assert_same_answers(Loaded(original), Loaded(tmp_path / "small"), masks(8))


@pytest.mark.parametrize("save", [save_frozen, save_module])
def test_weights_that_are_computed_from_stored_ones_can_be_compact(save, tmp_path):
    original = save(lambda weight, ids, mask: POOLED(lambda *key: tf.sin(weight(*key)), ids, mask), tmp_path)
    replace(original, original.with_stem("small"), compact=True)
    assert_same_answers(InSession(original), InSession(original.with_stem("small")), masks(8))
