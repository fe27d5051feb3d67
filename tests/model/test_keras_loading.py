"""What tf-keras's `load_model` offers on a fused model gives the original's answers, and inference runs the op."""

import shutil

import numpy as np
import pytest
import tensorflow as tf
import tf_keras
from tensorflow.python.keras.protobuf.saved_metadata_pb2 import SavedMetadata

from model_modifier.model import read_model, write_in_place
from model_modifier.ops import row_count
from model_modifier.replace import replace
from tests.exporters.judge import randomise

layers = tf_keras.layers
IDS = np.array([[5, 6, 7, 0, 0, 0], [8, 9, 0, 3, 2, 0]], np.int32)
TYPES = np.array([[0, 0, 1, 0, 0, 0], [0, 1, 1, 1, 1, 0]], np.int32)


def encoder(**pooling):
    """Has an implicit mask, two inputs, and two outputs whose names are not in alphabetical order."""
    ids, types = (tf_keras.Input([None], dtype="int32", name=name) for name in ("ids", "types"))
    x = layers.Add()([layers.Embedding(10, 12, mask_zero=True)(ids), layers.Embedding(2, 12)(types)])
    x = layers.LayerNormalization(name="norm")(layers.Add()([x, layers.MultiHeadAttention(3, 4)(x, x)]))
    x = layers.LayerNormalization(name="tokens")(layers.Add()([x, layers.Dense(12)(layers.Dense(20, "gelu")(x))]))
    classes = layers.Dense(3, "softmax", name="classes", **pooling)(layers.GlobalAveragePooling1D()(x))
    model = tf_keras.Model([ids, types], [x, classes])
    randomise(model.weights)
    return model


def fuse(model, folder, **options):
    model.save(folder / "original", **options)
    replace(folder / "original", folder / "fused", check=False)
    return folder / "original", folder / "fused"


@pytest.fixture(scope="module")
def folders(tmp_path_factory):
    return fuse(encoder(), tmp_path_factory.mktemp("keras"))


@pytest.fixture(scope="module")
def loaded(folders):
    return [tf_keras.models.load_model(folder) for folder in folders]


def assert_agree(use, original, fused, *, runs_op):
    expected, before = use(original), row_count()
    actual = use(fused)
    assert (row_count() > before) == runs_op
    tf.nest.map_structure(lambda *pair: np.testing.assert_allclose(*pair, atol=2e-5), actual, expected)


def call(model):
    return model([IDS, TYPES])


def gradients(model):
    with tf.GradientTape() as tape:
        loss = call(model)[1][0, 0]
    return list(map(tf.convert_to_tensor, tape.gradient(loss, model.trainable_variables)))


def in_a_bigger_model(model):
    """The pooling needs the mask that the inner model's output carries."""
    inputs = [tf_keras.Input([None], dtype="int64") for _ in range(2)]
    return tf_keras.Model(inputs, layers.GlobalAveragePooling1D()(model(inputs)[0])).predict([IDS, TYPES], verbose=0)


INFERENCE = {
    "call": call,
    "predict int64": lambda model: model.predict([IDS.astype(np.int64), TYPES], verbose=0),
    "dict of float64": lambda model: model({"types": TYPES.astype(float), "ids": IDS.astype(float)}, training=False),
    "output mask": lambda model: call(model)[0]._keras_mask,
    "bigger model": in_a_bigger_model,
}
ON_THE_LAYERS = {
    "training": lambda model: model([IDS, TYPES], training=True),
    "explicit mask": lambda model: model([IDS, TYPES], mask=[tf.constant(IDS > 5), None]),
    "gradients": gradients,
    "inner layer": lambda model: call(tf_keras.Model(model.inputs, model.get_layer("norm").output)),
}


@pytest.mark.parametrize("use", INFERENCE | ON_THE_LAYERS)
def test_each_use_gives_the_originals_answers(use, loaded):
    assert_agree((INFERENCE | ON_THE_LAYERS)[use], *loaded, runs_op=use in INFERENCE)


def test_an_edited_layer_counts(loaded, monkeypatch):
    for model in loaded:
        monkeypatch.setattr(model.get_layer("classes"), "activation", None)
    assert_agree(call, *loaded, runs_op=False)
    assert np.min(call(loaded[1])[1]) < 0


def test_new_weights_reach_the_op_and_survive_saving(folders, tmp_path):
    original, fused = (tf_keras.models.load_model(folder) for folder in folders)
    for model in (original, fused):
        model.compile("sgd", [None, "sparse_categorical_crossentropy"])
        model.fit([IDS, TYPES], np.array([0, 2]), verbose=0, shuffle=False)
    assert_agree(call, original, fused, runs_op=True)
    fused.save(tmp_path / "again", include_optimizer=False)
    assert_agree(call, original, tf_keras.models.load_model(tmp_path / "again", compile=False), runs_op=True)


def test_the_losses_of_layers_are_kept(tmp_path):
    original, fused = map(tf_keras.models.load_model, fuse(encoder(activity_regularizer="l2"), tmp_path))
    assert_agree(lambda model: [call(model), sum(model.losses)], original, fused, runs_op=False)
    assert sum(fused.losses) > 0


def test_a_graph_file_that_is_linked_in_place_runs_the_op(folders, loaded, tmp_path):
    linked = shutil.copytree(folders[0], tmp_path / "linked")
    (linked / "saved_model.pb").unlink()
    (linked / "saved_model.pb").symlink_to(folders[1] / "saved_model.pb")
    assert_agree(call, loaded[0], tf_keras.models.load_model(linked), runs_op=True)


def test_the_metadata_may_be_in_the_graph_file(folders, loaded, tmp_path):
    """That is where TensorFlow 2.4 and earlier kept it."""
    old = read_model(shutil.copytree(folders[0], tmp_path / "old"))
    for node in SavedMetadata.FromString((old.path / "keras_metadata.pb").read_bytes()).nodes:
        old.graphs[0].objects.nodes[node.node_id].user_object.metadata = node.metadata
    (old.path / "keras_metadata.pb").unlink()
    write_in_place(old)
    replace(old.path, tmp_path / "fused", check=False)
    assert_agree(call, loaded[0], tf_keras.models.load_model(tmp_path / "fused"), runs_op=True)


def test_a_model_without_traces_runs_its_layers_and_says_so(tmp_path, monkeypatch):
    model, warnings = encoder(), []
    specs = [tf.TensorSpec([None, None], tf.int32, name) for name in ("ids", "types")]
    _, fused = fuse(model, tmp_path, save_traces=False, signatures=tf.function(model).get_concrete_function(specs))
    monkeypatch.setattr(tf.get_logger(), "warning", lambda *parts: warnings.append(parts))
    assert_agree(call, model, tf_keras.models.load_model(fused), runs_op=False)
    assert "saved without traces" in str(warnings)


def test_a_class_that_keras_knows_runs_the_op(tmp_path):
    class Subclassed(tf_keras.Model):
        def __init__(self, **options):
            super().__init__(**options)
            self.encoder = encoder()

        def call(self, inputs, training=False):
            tokens, classes = self.encoder(inputs, training=training)
            return {"b": classes, "a": tokens}

    model = Subclassed()
    call(model)
    original, fused = fuse(model, tmp_path)
    assert_agree(call, model, tf_keras.models.load_model(fused, {"Subclassed": Subclassed}), runs_op=True)

    # Without the class, Keras calls the traces, as it does for the original.
    assert_agree(call, *(tf_keras.models.load_model(path) for path in (original, fused)), runs_op=True)


@pytest.mark.filterwarnings("ignore:You are saving your model as an HDF5")
@pytest.mark.parametrize("name", ["again.keras", "again.h5"])
def test_the_formats_without_a_graph_hold_the_original_layers(name, loaded, tmp_path):
    loaded[1].save(tmp_path / name)
    assert_agree(call, loaded[0], tf_keras.models.load_model(tmp_path / name), runs_op=False)
