"""Models from exporters that need an environment of their own: TensorFlow 1.15, Model Garden and KerasHub."""

import numpy as np
import pytest
import tensorflow as tf

from model_modifier.model import read_model
from model_modifier.replace import replace
from tests.exporters.judge import (
    InSession,
    Loaded,
    assert_same_answers,
    batches,
    feed,
    fused_runs,
    masks,
    nodes_of,
    packings,
    rows_read,
)
from tests.fixtures.archives import unpack

FIXED_LENGTH = batches(any_length=False)


def fuse(name, folder, **options):
    original = unpack(name, folder)
    fused = folder / f"fused{original.suffix}"
    replace(original, fused, **options)
    return original, fused


@pytest.mark.parametrize(
    ("name", "runs", "rows"),
    [
        ("garden_bert", [1, 1], set()),
        ("garden_albert", [1, 1], set()),
        ("keras_hub_backbone", [2], set()),
        ("keras_hub_classifier", [2], {"first_row_only"}),
        ("keras_hub_roberta", [2], set()),
    ],
)
def test_a_tensorflow_2_export_fuses(name, runs, rows, tmp_path):
    original, fused = fuse(name, tmp_path)

    assert (fused_runs(fused), rows_read(fused)) == (runs, rows)
    assert not nodes_of(fused, "Softmax")
    assert_same_answers(Loaded(original), Loaded(fused))


def test_model_garden_is_one_op_without_its_layer_outputs(tmp_path):
    pooled = "bert_encoder"
    original, fused = fuse("garden_bert", tmp_path, outputs=[pooled])
    before = InSession(original)
    before.outputs = {pooled: before.outputs[pooled]}

    assert (fused_runs(fused), rows_read(fused)) == ([2], {"first_row_only"})
    assert_same_answers(before, Loaded(fused))


@pytest.mark.parametrize(("name", "runner"), [("google_estimator", Loaded), ("google_frozen", InSession)])
def test_googles_classifier_fuses(name, runner, tmp_path):
    original, fused = fuse(name, tmp_path)

    assert (fused_runs(fused), rows_read(fused)) == ([2], {"first_row_only"})
    assert_same_answers(runner(original), runner(fused), FIXED_LENGTH)


def test_a_frozen_graphs_inner_output_can_be_kept(tmp_path):
    outputs = {"probabilities": "loss/Softmax:0", "sequence": "bert/encoder/Reshape_3:0"}
    runners = [InSession(path) for path in fuse("google_frozen", tmp_path, outputs=list(outputs.values()))]
    for runner in runners:
        runner.outputs = outputs

    assert fused_runs(tmp_path / "fused.pb") == [2]
    assert_same_answers(*runners, FIXED_LENGTH)


def test_each_meta_graph_that_serves_is_fused_for_its_own_rows(tmp_path):
    original, fused = fuse("google_meta_graphs", tmp_path)

    for tags, rows in ((["serve"], {"first_row_only"}), (["serve", "tokens"], set())):
        assert (fused_runs(fused, tags=tags), rows_read(fused, tags=tags)) == ([2], rows)
        assert_same_answers(InSession(original, tags=tags), InSession(fused, tags=tags), FIXED_LENGTH)
    assert read_model(fused).graphs[2].meta_graph == read_model(original).graphs[2].meta_graph


def test_the_estimators_saver_restores_into_the_op(tmp_path):
    original, fused = (InSession(path) for path in fuse("google_estimator", tmp_path))
    inputs = feed(fused.specs, masks(16)["right padding"])
    before = fused(inputs)["probabilities"]
    with original.session.graph.as_default():
        for variable in tf.compat.v1.trainable_variables("bert/encoder"):
            variable.load(original.session.run(variable)[::-1], original.session)
        checkpoint = tf.compat.v1.train.Saver().save(original.session, str(tmp_path / "trained"))

    saver = read_model(tmp_path / "fused").graphs[0].meta_graph.saver_def
    fused.session.run(saver.restore_op_name, {saver.filename_tensor_name: checkpoint})

    assert np.abs(fused(inputs)["probabilities"] - before).max() > 1e-2
    with packings() as count:
        assert_same_answers(original, fused, FIXED_LENGTH)
        assert count() == 0
