"""The op keeps packed copies of its weights. They must follow every kind of variable, and be made once."""

import numpy as np
import pytest
import tensorflow as tf

from tests.exporters.judge import InSession, Loaded, assert_same_answers, feed, fused_runs, masks, packings, randomise
from tests.spellings.checks import changed, fuse
from tests.spellings.encoder import Encoder, Spelling
from tests.spellings.saving import initial_value, module_of, save_frozen, save_module, save_session

v1 = tf.compat.v1
CASES = {"holes": masks(8)["holes"]}
LAYOUTS = {
    "plain": Spelling(layers=1),
    "transposed and split": Spelling(layers=1, product="transposed kernel", projections="split"),
    "reshaped and shared": Spelling(product="reshaped kernel", shared=True),
}


def assert_warm_call_packs_nothing(runner):
    inputs = feed(runner.specs, CASES["holes"])
    runner(inputs)
    with packings() as count:
        runner(inputs)
        runner(feed(runner.specs, masks(5)["left padding"]))
        assert count() == 0


def assert_follows(original, fused, change):
    """Makes the same change to both models, after a first call."""
    inputs = feed(fused.specs, CASES["holes"])
    before = fused(inputs)["result"]
    for runner in (original, fused):
        change(runner)
    assert np.abs(original(inputs)["result"] - before).max() > 1e-2
    assert_same_answers(original, fused, CASES)


@pytest.mark.parametrize("layout", LAYOUTS)
def test_a_loaded_model_follows_assignments_and_restores(layout, tmp_path):
    path = save_module(Encoder(LAYOUTS[layout]), tmp_path)
    original, fused = Loaded(path), Loaded(fuse(path))
    kernel = "encoder/0/output/kernel"

    def scatter(runner):
        weight = runner.root.weights[kernel]
        weight.scatter_add(tf.IndexedSlices(initial_value("change", 1, *weight.shape[1:]), [0]))

    for change in (
        lambda runner: randomise(runner.root.weights[name] for name in sorted(runner.root.weights)),
        lambda runner: runner.root.weights["encoder/0/output/beta"].assign_add(tf.ones(12)),
        lambda runner: tf.train.Checkpoint(runner.root).read(str(path / "variables" / "variables")).expect_partial(),
        scatter,
        scatter,
    ):
        assert_follows(original, fused, change)
        assert_warm_call_packs_nothing(fused)


@pytest.mark.parametrize("use_resource", [False, True], ids=["VariableV2", "VarHandleOp"])
@pytest.mark.parametrize("layout", LAYOUTS)
def test_a_session_follows_assignments_and_its_own_saver(layout, use_resource, tmp_path):
    path = save_session(Encoder(LAYOUTS[layout]), tmp_path, use_resource=use_resource)
    original, fused = InSession(path), InSession(fuse(path))

    def assign(runner):
        with runner.session.graph.as_default():
            for variable in v1.global_variables():
                if "embeddings" not in variable.name:
                    name = variable.op.name.removesuffix("/handle")
                    runner.session.run(variable.assign(initial_value(name, *variable.shape, seed=1)))

    def restore(runner):
        runner.session.run("save/restore_all", {"save/Const:0": str(path / "variables" / "variables")})

    for change in (assign, restore):
        assert_follows(original, fused, change)
        assert_warm_call_packs_nothing(fused)


def test_a_frozen_graph_packs_once(tmp_path):
    assert_warm_call_packs_nothing(InSession(fuse(save_frozen(Encoder(LAYOUTS["transposed and split"]), tmp_path))))


def test_captured_tensors_fuse_and_pack_once(tmp_path):
    def with_tensors(weight, ids, mask):
        def tensor(name, *shape):
            with tf.init_scope():
                return tf.constant(initial_value(name, *shape))

        return Encoder()(tensor, ids, mask)

    path = save_module(with_tensors, tmp_path)
    fused = Loaded(fuse(path))
    assert fused_runs(tmp_path / "fused") == [2]
    assert_same_answers(Loaded(path), fused, CASES)
    assert_warm_call_packs_nothing(fused)


def test_two_signatures_pack_once(tmp_path):
    module = module_of(Encoder())
    first = tf.function(lambda *inputs: {"first": module.inner(*inputs)["result"][:, 0]})
    signatures = {"serving_default": module.serve, "first": first.get_concrete_function(*module.serve.input_signature)}
    tf.saved_model.save(module, str(tmp_path / "module"), signatures=signatures)
    fused = Loaded(fuse(tmp_path / "module"))
    inputs = {name: tf.constant(value) for name, value in feed(fused.specs, CASES["holes"]).items()}
    fused(inputs)

    with packings() as count:
        fused.root.signatures["first"](**inputs)
        fused.root.serve(**inputs)
        assert count() == 0


def low_rank(self, name, x, size):
    rows = x.shape[-1]
    adapter = self.parameter(f"{name}/a", rows, 2) @ self.parameter(f"{name}/extra", 2, size)
    return x @ (self.parameter(f"{name}/kernel", rows, size) + adapter)


COMPUTED = {
    "learned scale": {"scaled": lambda self, s, keys: s * self.parameter("extra")},
    "learned position bias": {"scaled": lambda self, s, keys: s + self.parameter("extra", self.heads, 8, 8)},
    "low-rank adapter": {"dense": low_rank},
}


@pytest.mark.parametrize("name", COMPUTED)
def test_a_variable_is_never_taken_for_a_constant(name, tmp_path):
    path = save_module(changed(LAYOUTS["plain"], **COMPUTED[name]), tmp_path)

    def change(runner):
        randomise((weight for key, weight in sorted(runner.root.weights.items()) if key.endswith("extra")), seed=3)

    assert_follows(Loaded(path), Loaded(fuse(path)), change)


def test_a_learned_gate_on_a_sublayer_is_not_taken_for_ones(tmp_path):
    gated = changed(LAYOUTS["plain"], attend=lambda self, x: Encoder.attend(self, x) * self.parameter("extra", 12))
    path = save_module(gated, tmp_path)
    fused = fuse(path)

    assert fused_runs(fused) == [1]
    assert_follows(
        Loaded(path), Loaded(fused), lambda runner: runner.root.weights["encoder/0/extra"].assign(tf.ones(12))
    )
