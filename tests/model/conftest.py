import shutil

import pytest
import tensorflow as tf

from model_modifier.replace import replace
from tests.spellings.encoder import Encoder
from tests.spellings.saving import save_module


class Lookup(tf.Module):
    """A small model with variables, a captured tensor, an asset, a table and a training function."""

    def __init__(self, vocabulary):
        self.kernel = tf.Variable([[1.0, 2.0], [3.0, 4.0], [5.0, 6.0]], name="kernel")
        self.bias = tf.Variable([0.5, -0.5], name="bias")
        self.offset = tf.constant([10.0, 20.0])
        reader = tf.lookup.TextFileInitializer(str(vocabulary), tf.string, -2, tf.int64, -1)
        self.table = tf.lookup.StaticHashTable(reader, 0)

    @tf.function(autograph=False)
    def __call__(self, words, training=False):
        rows = tf.gather(self.kernel, self.table.lookup(words))
        return {"biased": rows + self.bias, "offset": rows + self.offset, "plain": rows * (2.0 if training else 1.0)}


@pytest.fixture(scope="session")
def lookup_export(tmp_path_factory):
    folder = tmp_path_factory.mktemp("lookup")
    (folder / "words.txt").write_text("a\nb\nc\n")
    module = Lookup(folder / "words.txt")
    words = tf.TensorSpec([None, None], tf.string, "words")
    module.__call__.get_concrete_function(words, training=True)
    tf.saved_model.save(module, str(folder / "model"), signatures=module.__call__.get_concrete_function(words))
    (folder / "model" / "assets.extra").mkdir()
    (folder / "model" / "assets.extra" / "warmup").write_text("requests")
    (folder / "model" / "tokenizer.json").write_text("{}")
    return folder / "model"


@pytest.fixture
def lookup(lookup_export, tmp_path):
    return shutil.copytree(lookup_export, tmp_path / "modèle one")


@pytest.fixture(scope="session")
def encoder_exports(tmp_path_factory):
    folder = tmp_path_factory.mktemp("encoder")
    original = save_module(Encoder(), folder)
    replace(original, folder / "fused")
    return original, folder / "fused"


@pytest.fixture
def fused(encoder_exports, tmp_path):
    return shutil.copytree(encoder_exports[1], tmp_path / "fused")
