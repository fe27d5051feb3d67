"""Edits keep a model working in both of TensorFlow's loaders."""

import numpy as np
import pytest
import tensorflow as tf

from model_modifier.errors import RefusalError
from model_modifier.model import entry_points, keep_outputs, make_resources, pin_shape, read_model, write_model
from tests.exporters.judge import InSession, Loaded, assert_same_answers, batches, feed, masks
from tests.fixtures.archives import unpack
from tests.spellings.saving import initial_value, save_frozen, save_module, save_session

v1 = tf.compat.v1


def edit(path, change, *arguments):
    model = read_model(path)
    change(model, *arguments)
    write_model(model, path.with_stem("edited"))
    return path.with_stem("edited")


def sums(weight, ids, mask):
    return {"sum": tf.cast(ids + mask, tf.float32) * weight("w")}


@pytest.mark.parametrize("runner", [Loaded, InSession])
@pytest.mark.parametrize("kept", [["plain"], ["plain", "biased"]])
def test_a_signature_keeps_only_the_named_outputs(kept, runner, lookup):
    expected = {"biased": [[[3.5, 3.5]]], "plain": [[[3, 4]]]}
    outputs = runner(edit(lookup, keep_outputs, kept))({"words": [["b"]]})
    assert {name: value.tolist() for name, value in outputs.items()} == {name: expected[name] for name in kept}


def test_an_unknown_output_is_refused_with_the_known_ones(lookup):
    with pytest.raises(RefusalError, match=r"no output named logits\. Its outputs are: biased, offset, plain"):
        keep_outputs(read_model(lookup), ["plain", "logits"])


def test_a_frozen_graph_keeps_an_output_that_another_reads(tmp_path):
    path = edit(unpack("google_frozen", tmp_path), keep_outputs, ["bert/pooler/dense/Tanh", "bert/encoder/Reshape_3:0"])
    (graph,) = read_model(path).graphs

    assert set(entry_points(graph)[0].outputs) == {"bert/pooler/dense/Tanh", "bert/encoder/Reshape_3/output"}
    assert "loss/Softmax" not in graph.top_level()


@pytest.mark.parametrize(
    ("save", "runner"),
    [(save_module, Loaded), (save_module, InSession), (save_session, Loaded), (save_frozen, InSession)],
)
def test_a_pinned_model_takes_that_shape_and_no_other(save, runner, tmp_path):
    original = save(sums, tmp_path)
    pinned = runner(edit(original, pin_shape, (3, 8)))

    assert [spec.shape for spec in pinned.specs.values()] == [[3, 8]] * 2
    assert_same_answers(runner(original), pinned, masks(8))
    if save is not save_session:  # The loader checks no shapes for TensorFlow 1's models.
        with pytest.raises((tf.errors.InvalidArgumentError, ValueError), match="shape"):
            pinned(feed(pinned.specs, masks(5)["holes"]))


@pytest.mark.parametrize(
    ("name", "shape", "message"),
    [
        ("google_frozen", (1, 64), r"exported with the shape \[-1, 16\]"),
        ("google_estimator", (1, 16), "no input with 2 or more axes"),
        ("google_frozen", (0, 16), "sizes of 1 or more"),
        ("google_frozen", (10**30, 16), "more than 2,147,483,647 elements"),
        ("google_frozen", (2**30, 16), "more than 2,147,483,647 elements"),
    ],
)
def test_a_shape_that_cannot_hold_is_refused(name, shape, message, tmp_path):
    with pytest.raises(RefusalError, match=message):
        pin_shape(read_model(unpack(name, tmp_path)), shape)


def convert(model, prefix):
    for graph in model.graphs:
        make_resources(graph, [name for name in graph.top_level() if name.startswith(prefix)])


def test_converted_variables_load_in_both_loaders(tmp_path):
    original = unpack("google_estimator", tmp_path)
    converted = edit(original, convert, "bert/encoder")

    for runner in (InSession, Loaded):
        assert_same_answers(InSession(original), runner(converted), batches(any_length=False))


def test_converted_variables_initialise_update_train_and_save(tmp_path):
    def with_updates(weight, ids, mask):
        outputs = sums(weight, ids, mask)
        (variable,) = v1.trainable_variables()
        v1.assign_add(variable, 1.0, name="increment")
        v1.is_variable_initialized(variable)
        v1.train.MomentumOptimizer(0.5, 0.9).minimize(3 * variable, name="train")
        return outputs

    def convert_weight(model):
        make_resources(model.graphs[0], ["w"])

    session = InSession(edit(save_session(with_updates, tmp_path), convert_weight)).session
    start = initial_value("w")

    assert session.graph.get_operation_by_name("w/handle").type == "VarHandleOp"
    assert session.run("w:0") == start
    assert session.run("IsVariableInitialized:0")
    assert session.run("increment:0") == np.float32(start + 1)
    session.run("train")
    session.run("save/Identity:0", {"save/Const:0": str(tmp_path / "saved")})
    assert tf.train.load_variable(str(tmp_path / "saved"), "w") == pytest.approx(start - 0.5)
    session.run("init")
    assert session.run("w/read:0") == start
