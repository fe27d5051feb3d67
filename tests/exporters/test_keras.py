"""Encoders built from `MultiHeadAttention`, and fused models loaded through Keras."""

import keras
import numpy as np
import pytest
import tensorflow as tf
import tf_keras

from model_modifier.model import read_model
from model_modifier.ops import row_count
from model_modifier.replace import replace
from tests.exporters.judge import (
    Loaded,
    assert_same_answers,
    descriptions,
    feed,
    fused_runs,
    masks,
    nodes_of,
    randomise,
)

INPUTS = feed({name: tf.TensorSpec(None, tf.int32) for name in ("ids", "mask")}, masks(16)["holes"])


def encoder(library, *, masking="explicit", norm_first=False, epsilon=1e-6, activation="gelu", depth=2, dropout=0.1):
    layers = library.layers
    ids, mask = (library.Input([None], dtype="int32", name=name) for name in ("ids", "mask"))
    x = layers.Embedding(50, 12, mask_zero=masking == "implicit")(ids * mask)
    options = {"explicit": {"attention_mask": mask[:, None, :]}, "causal": {"use_causal_mask": True}}.get(masking, {})

    def attend(x):
        return layers.Dropout(dropout)(layers.MultiHeadAttention(3, 5, dropout=dropout)(x, x, **options))

    def feed_forward(x):
        return layers.Dense(12)(layers.Dense(20, activation)(x))

    for sublayer in (attend, feed_forward) * depth:
        norm = layers.LayerNormalization(epsilon=epsilon)
        x = layers.Add()([x, sublayer(norm(x))]) if norm_first else norm(layers.Add()([x, sublayer(x)]))
    model = library.Model({"ids": ids, "mask": mask}, {"encoded": x})
    randomise(model.weights)
    return model


def export(model, folder, **options):
    if isinstance(model, keras.Model):
        model.export(folder / "model", verbose=False)
    else:
        specs = {name: tf.TensorSpec([None, None], tf.int32, name) for name in INPUTS}
        model.save(folder / "model", signatures=tf.function(model).get_concrete_function(specs), **options)
    replace(folder / "model", folder / "fused")
    return folder / "model", folder / "fused"


@pytest.mark.parametrize("library", [keras, tf_keras], ids=["keras 3", "tf-keras"])
@pytest.mark.parametrize(
    "options",
    [
        {"masking": "explicit"},
        {"masking": "implicit", "epsilon": 1e-3, "activation": "relu"},
        {"masking": "causal", "norm_first": True},
    ],
    ids=lambda options: options["masking"],
)
def test_multi_head_attention_fuses(library, options, tmp_path):
    original, fused = export(encoder(library, **options), tmp_path, save_traces=False)

    # Keras 3's export passes an implicit mask to the first layer only, so the two layers differ.
    differ = library is keras and options["masking"] == "implicit"
    assert fused_runs(fused) == [2]
    assert [bool(layer["attention"]["masks"]) for layer in descriptions(fused)[0]["layers"]] == [True, not differ]
    assert not nodes_of(fused, "Softmax")
    assert_same_answers(Loaded(original), Loaded(fused))


def assert_runs_the_op(call, model):
    before = row_count()
    encoded = call(INPUTS)["encoded"]
    assert row_count() > before
    np.testing.assert_allclose(encoded, model(INPUTS)["encoded"], atol=2e-4)


def test_keras_3_runs_the_op_as_a_layer(tmp_path):
    model = encoder(keras, depth=1)
    _, fused = export(model, tmp_path)
    assert_runs_the_op(keras.layers.TFSMLayer(str(fused)), model)


@pytest.fixture(scope="module")
def traced(tmp_path_factory):
    model = encoder(tf_keras, depth=1)
    return model, *export(model, tmp_path_factory.mktemp("traced"))


def test_calling_the_loaded_model_runs_the_op_unless_it_trains(traced):
    model, _, fused = traced
    loaded = tf.saved_model.load(fused)
    before = row_count()
    assert np.ptp([loaded(INPUTS, True)["encoded"] for _ in range(2)], axis=0).max() > 1e-2
    assert row_count() == before
    assert_runs_the_op(loaded, model)


def training_step(path):
    loaded = tf.saved_model.load(path)
    with tf.GradientTape() as tape:
        encoded = loaded(INPUTS, True)["encoded"]
        loss = tf.reduce_sum(encoded**3)
    return [encoded, *map(tf.convert_to_tensor, tape.gradient(loss, loaded.trainable_variables))]


def test_training_is_the_same_with_duplicates_merged(tmp_path):
    original, fused = export(encoder(tf_keras, depth=1, dropout=0), tmp_path)
    for actual, expected in zip(training_step(fused), training_step(original), strict=True):
        np.testing.assert_array_equal(actual, expected)


def test_the_fused_model_has_no_duplicates_to_load(traced):
    before, after = (read_model(path).graphs[0] for path in traced[1:])

    def only_called(graph):
        names = graph.functions().keys() - set(graph.objects.concrete_functions)
        return [name for name in names if "multi_head_attention_" in name]

    def repeats_a_constant(function):
        values = [str(node.attr["value"]) for node in function.node_def if node.op == "Const" and not node.input]
        return len(set(values)) < len(values)

    assert only_called(before) and not only_called(after)
    assert any(map(repeats_a_constant, before.functions().values()))
    assert not any(map(repeats_a_constant, after.functions().values()))
