import shutil

import numpy as np
import pytest
import tensorflow as tf

from model_modifier.configure_bert_op import Changes, configure
from model_modifier.errors import RefusalError
from model_modifier.model import read_model
from model_modifier.replace import replace
from model_modifier.settings import Settings
from tests.exporters.judge import (
    InSession,
    Loaded,
    assert_same_answers,
    batches,
    descriptions,
    feed,
    masks,
    nodes_of,
    packings,
)
from tests.fixtures.archives import unpack
from tests.spellings.encoder import Encoder, Spelling
from tests.spellings.saving import module_of, save_module

INT8 = Settings(quantization=True)


def full_and_compact(original, settings=INT8):
    full, small = original.with_stem("full"), original.with_stem("small")
    replace(original, full, check=False)
    configure(full, Changes(settings))
    configure(full, Changes(compact=True), output=small)
    return full, small


@pytest.mark.parametrize("settings", [Settings(), INT8, Settings(bfloat16=True)], ids=["fp32", "int8", "bfloat16"])
def test_a_compact_model_gives_the_same_answers_in_both_loaders(settings, fused, tmp_path):
    configure(fused, Changes(settings))
    configure(fused, Changes(compact=True), output=tmp_path / "small")

    for runner in (Loaded, InSession):
        assert_same_answers(runner(fused), runner(tmp_path / "small"), batches(8), tolerance=0)


@pytest.mark.parametrize("name", ["google_estimator", "google_frozen", "google_meta_graphs", "garden_bert"])
def test_each_exporters_model_loses_its_fp32_weights(name, tmp_path):
    full, small = full_and_compact(unpack(name, tmp_path))
    model = read_model(small)
    if model.is_frozen:
        shapes = [tf.TensorShape(node.attr["value"].tensor.tensor_shape) for node in nodes_of(small, "Const")]
    else:
        shapes = [shape for _, shape in tf.train.list_variables(str(small / "variables" / "variables"))]

    assert [24, 40] not in shapes
    assert not any(graph.for_training or graph.objects for graph in model.graphs)
    assert_same_answers(InSession(full), InSession(small), batches(any_length=False), tolerance=0)


def test_signatures_share_one_copy_of_each_layer(tmp_path):
    full, small = full_and_compact(unpack("keras_hub_classifier", tmp_path))
    saved = tf.train.list_variables(str(small / "variables" / "variables"))

    assert len(saved) == len(descriptions(small)[0]["weights"])
    for signature in ("serve", "serving_default"):
        assert_same_answers(Loaded(full, signature), Loaded(small, signature), tolerance=0)


def test_shared_layers_are_stored_and_packed_once(tmp_path):
    _, small = full_and_compact(save_module(Encoder(Spelling(shared=True, layers=3)), tmp_path), Settings())
    (description,) = descriptions(small)
    runner = Loaded(small)
    inputs = feed(runner.specs, masks(8)["holes"])
    runner(inputs)

    assert len(description["layers"]) == 3
    assert len(tf.train.list_variables(str(small / "variables" / "variables"))) == 2  # the layer and the table
    with packings() as count:
        runner(inputs)
        assert count() == 0


def test_tables_and_assets_go_on_working(tmp_path):
    (tmp_path / "words.txt").write_text("a\nb\nc\n")
    module = module_of(Encoder())
    module.table = tf.lookup.StaticHashTable(
        tf.lookup.TextFileInitializer(str(tmp_path / "words.txt"), tf.string, -2, tf.int64, -1), 0
    )

    @tf.function(input_signature=[tf.TensorSpec([None, None], tf.string, "words")])
    def serve(words):
        ids = tf.cast(module.table.lookup(words), tf.int32)
        return module.inner(ids, tf.ones_like(ids))

    tf.saved_model.save(module, str(tmp_path / "module"), signatures=serve)
    full, small = full_and_compact(tmp_path / "module")
    inputs = {"words": [["c", "a", "b"]]}
    expected = Loaded(full)(inputs)
    (tmp_path / "words.txt").unlink()
    for folder in (full, tmp_path / "module"):
        shutil.rmtree(folder)

    for runner in (Loaded, InSession):
        np.testing.assert_allclose(runner(small)(inputs)["result"], expected["result"], atol=1e-5)


def test_a_compact_model_refuses_what_it_no_longer_holds(fused, tmp_path):
    small = tmp_path / "small"
    configure(fused, Changes(INT8, compact=True), output=small)

    for changes in (Changes(Settings(quantization=False)), Changes(reset=True)):
        with pytest.raises(RefusalError, match="holds its weights only in int8, not in fp32"):
            configure(small, changes)
    with pytest.raises(RefusalError, match="no longer holds the fp32 weights"):
        configure(small, Changes(calibrate=True, quant_factors_path=tmp_path / "ranges"))
    assert configure(small, Changes(Settings(max_seq_len=64)))[0].settings.max_seq_len == 64


def test_a_compact_model_keeps_the_precision_of_each_layer(fused, tmp_path):
    small = tmp_path / "small"
    configure(fused, Changes(Settings(quantization=True, float_layers=(1,))))
    configure(fused, Changes(compact=True), output=small)

    assert_same_answers(InSession(fused), InSession(small), batches(8), tolerance=0)
    for changes in (Changes(Settings(float_layers=(0,))), Changes(INT8, reset=True)):
        with pytest.raises(RefusalError, match="holds its weights only in"):
            configure(small, changes)


@pytest.mark.parametrize("is_anonymous", [False, True])
def test_a_table_whose_contents_would_be_lost_is_refused(is_anonymous, tmp_path):
    module = module_of(Encoder())
    module.table = tf.lookup.experimental.MutableHashTable(
        tf.int32, tf.int32, 0, experimental_is_anonymous=is_anonymous
    )
    module.table.insert([4], [5])
    serve = tf.function(lambda ids, mask: module.inner(tf.reshape(module.table.lookup(ids), tf.shape(ids)), mask))
    signature = serve.get_concrete_function(*module.serve.input_signature)
    tf.saved_model.save(module, str(tmp_path / "module"), signatures=signature)

    with pytest.raises(RefusalError, match="keeps its contents in the checkpoint"):
        replace(tmp_path / "module", tmp_path / "small", compact=True, check=False)


def test_compact_weights_need_a_folder_of_their_own(fused, tmp_path):
    with pytest.raises(RefusalError, match="never written in place"):
        configure(fused, Changes(compact=True))
    with pytest.raises(RefusalError, match="Name a folder"):
        configure(fused, Changes(compact=True), output=tmp_path / "small.pb")
