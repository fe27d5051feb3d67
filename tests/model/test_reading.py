import random
import shutil

import numpy as np
import pytest
import tensorflow as tf
from google.protobuf import text_format

from model_modifier.errors import RefusalError
from model_modifier.model import Kind, entry_points, read_model
from tests.fixtures.archives import unpack
from tests.spellings.saving import initial_value, save_session


def values(graph, entry):
    return {variable.name: graph.checkpoint.value(variable) for variable in entry.variables.values()}


def test_entry_points_tell_signatures_inference_and_training_apart(lookup):
    found = entry_points(read_model(lookup).graphs[0])
    kinds = [(entry.name, entry.kind) for entry in found if entry.name in ("serving_default", "__call__")]

    assert kinds == [("serving_default", Kind.SIGNATURE), ("__call__", Kind.INFERENCE), ("__call__", Kind.TRAINING)]
    assert (list(found[0].inputs), list(found[0].outputs)) == (["words"], ["biased", "offset", "plain"])


def test_captures_have_their_values(lookup):
    (graph,) = read_model(lookup).graphs
    signature = entry_points(graph)[0]

    np.testing.assert_equal(values(graph, signature), {"kernel": [[1, 2], [3, 4], [5, 6]], "bias": [0.5, -0.5]})
    assert [10, 20] in [tf.make_ndarray(tensor).tolist() for tensor in signature.constants.values()]


def test_variables_are_found_by_name_in_a_later_checkpoint(lookup):
    later = tf.train.Checkpoint(added=tf.Variable(0), bias=tf.Variable([7.0, 8.0]), kernel=tf.Variable(tf.ones([3, 2])))
    later.write(str(lookup / "variables" / "variables"))
    (graph,) = read_model(lookup).graphs

    assert values(graph, entry_points(graph)[0])["bias"].tolist() == [7, 8]


def test_a_keras_models_own_functions_are_told_from_its_layers(tmp_path):
    found = entry_points(read_model(unpack("garden_bert", tmp_path)).graphs[0])

    assert {entry.name for entry in found if entry.kind == Kind.INFERENCE} == {
        "__call__",
        "_default_save_signature",
        "call_and_return_all_conditional_losses",
    }
    assert {entry.kind for entry in found} == set(Kind)


def test_a_meta_graph_for_training_is_told_apart(tmp_path):
    graphs = read_model(unpack("google_meta_graphs", tmp_path)).graphs
    assert [entry_points(graph)[0].kind for graph in graphs] == [Kind.SIGNATURE, Kind.SIGNATURE, Kind.TRAINING]


def test_each_part_of_a_partitioned_variable_has_its_slice(tmp_path):
    whole = initial_value("w", 3, 4)

    def compute(weight, ids, mask):
        halves = tf.compat.v1.fixed_size_partitioner(2, axis=1)
        return {"y": tf.compat.v1.get_variable("w", whole.shape, initializer=whole, partitioner=halves).as_tensor()}

    (graph,) = read_model(save_session(compute, tmp_path)).graphs

    np.testing.assert_equal(values(graph, entry_points(graph)[0]), {"w/part_0": whole[:, :2], "w/part_1": whole[:, 2:]})


@pytest.mark.parametrize(("start", "line_end"), [("", "\n"), ("\ufeff", "\r\n")])
def test_a_text_model_reads_as_the_binary_one(start, line_end, lookup):
    binary = read_model(lookup)
    (lookup / "saved_model.pb").unlink()
    (lookup / "saved_model.pbtxt").write_text(
        start + text_format.MessageToString(binary.proto), "utf-8", newline=line_end
    )
    assert read_model(lookup).proto == binary.proto


def test_the_graph_file_names_its_folder(lookup):
    assert read_model(lookup / "saved_model.pb").path == lookup


@pytest.mark.parametrize(
    ("files", "named", "message"),
    [
        ([], "nothing", "no such file or folder"),
        ([], ".", "has no saved_model.pb"),
        (["config.json", "model.safetensors"], ".", "model-modifier export"),
        (["tf_model.h5"], ".", "model-modifier export"),
        (["model.keras"], "model.keras", r"load_model\(FILE\).export"),
        (["model.h5"], "model.h5", r"load_model\(FILE\).export"),
        (["checkpoint", "bert.ckpt.index"], ".", "holds a checkpoint"),
        (["bert.ckpt.index"], "bert.ckpt", "holds a checkpoint"),
        (["1/saved_model.pb", "2/saved_model.pb"], ".", "Name one of these: .*/1, .*/2"),
        (["frozen.pb"], ".", "name the file: .*frozen.pb"),
        (["saved_model.pb"], ".", "is empty"),
    ],
)
def test_anything_else_is_refused_with_the_next_step(files, named, message, tmp_path):
    for name in files:
        (tmp_path / name).parent.mkdir(exist_ok=True)
        (tmp_path / name).touch()
    with pytest.raises(RefusalError, match=message):
        read_model(tmp_path / named)


@pytest.mark.parametrize("name", ["run [2]", "runs\\2"])
def test_a_path_that_tensorflow_cannot_read_is_not_called_damaged(name, lookup):
    moved = lookup.rename(lookup.with_name(name))
    with pytest.raises((tf.errors.OpError, FileNotFoundError)):
        tf.saved_model.load(moved)
    with pytest.raises(RefusalError, match="for a pattern"):
        entry_points(read_model(moved).graphs[0])


def test_other_wildcards_in_a_path_do_no_harm(lookup):
    (graph,) = read_model(lookup.rename(lookup.with_name("best? *"))).graphs
    assert values(graph, entry_points(graph)[0])["bias"].tolist() == [0.5, -0.5]


def test_a_broken_link_is_named(lookup):
    (lookup / "saved_model.pb").unlink()
    (lookup / "saved_model.pb").symlink_to("gone.pb")
    with pytest.raises(RefusalError, match=r"gone\.pb, which does not exist"):
        read_model(lookup)


@pytest.mark.parametrize(
    "name", ["saved_model.pb", "variables/variables.index", "variables/variables.data-00000-of-00001"]
)
@pytest.mark.parametrize("share", [0, 0.5, 0.99, None])
def test_a_file_that_is_cut_short_or_missing_is_refused(name, share, lookup):
    content = (lookup / name).read_bytes()
    (lookup / name).unlink()
    if share is not None:
        (lookup / name).write_bytes(content[: int(share * len(content))])
    with pytest.raises(RefusalError, match="modèle one"):
        entry_points(read_model(lookup).graphs[0])


def test_flipped_bytes_give_a_model_or_a_refusal(lookup):
    content, chance, refusals = (lookup / "saved_model.pb").read_bytes(), random.Random(0), 0
    for _ in range(500):
        damaged = bytearray(content)
        damaged[chance.randrange(len(content))] ^= 1 << chance.randrange(8)
        (lookup / "saved_model.pb").write_bytes(damaged)
        try:
            entry_points(read_model(lookup).graphs[0])
        except RefusalError:
            refusals += 1
    assert 0 < refusals < 500


def test_a_variable_of_no_type_is_refused(lookup):
    (graph,) = read_model(lookup).graphs
    next(saved for saved in graph.objects.nodes if saved.HasField("variable")).variable.ClearField("dtype")
    with pytest.raises(RefusalError, match="damaged"):
        entry_points(graph)


@pytest.mark.parametrize(
    ("saved", "message"),
    [
        ({"bias": [0.0, 0.0]}, "no value for kernel"),
        ({"bias": [0.0], "kernel": np.zeros((3, 2), np.float32)}, r"bias is float32 \[2\] .* but float32 \[1\]"),
        ({"bias": [0, 0], "kernel": np.zeros((3, 2), np.float32)}, "but int32"),
    ],
)
def test_another_models_variables_are_refused(saved, message, lookup):
    other = tf.train.Checkpoint(**{name: tf.Variable(value) for name, value in saved.items()})
    other.write(str(lookup / "variables" / "variables"))
    with pytest.raises(RefusalError, match=message):
        entry_points(read_model(lookup).graphs[0])


def test_a_tensorflow_1_graph_refuses_another_checkpoint(lookup, tmp_path):
    path = unpack("google_estimator", tmp_path)
    shutil.copytree(lookup / "variables", path / "variables", dirs_exist_ok=True)
    with pytest.raises(RefusalError, match="does not belong"):
        entry_points(read_model(path).graphs[0])


def test_a_graph_that_was_never_frozen_is_refused(tmp_path):
    graph_def = read_model(unpack("google_estimator", tmp_path)).graphs[0].graph_def
    (tmp_path / "graph.pb").write_bytes(graph_def.SerializeToString())
    with pytest.raises(RefusalError, match="not frozen"):
        entry_points(read_model(tmp_path / "graph.pb").graphs[0])
