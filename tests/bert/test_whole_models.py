"""Real exporters' models become one op, from token ids to outputs."""

import numpy as np
import pytest
import tensorflow as tf

from model_modifier.replace import replace
from tests.exporters.judge import InSession, Loaded, assert_same_answers, batches, feed, masks, work_outside
from tests.exporters.test_transformers import TEXT, TOKENS, build, save, slow
from tests.fixtures.archives import unpack


def embedder(model, folder):
    def embed(inputs):
        mask = tf.cast(inputs["attention_mask"], tf.float32)[..., None]
        mean = tf.reduce_sum(model(inputs).last_hidden_state * mask, 1) / tf.maximum(tf.reduce_sum(mask, 1), 1e-9)
        return {"sentence_embedding": tf.math.l2_normalize(mean, -1)}

    module = tf.Module()
    module.weights = list(model.weights)
    tf.saved_model.save(module, str(folder), tf.function(embed, autograph=False).get_concrete_function(TOKENS))
    return folder


def exported(family, task, folder, **settings):
    model = build(f"TF{family}{task}", **TEXT | {"hidden_dim": 40} | settings)
    return (embedder if task == "Model" else save)(model, folder / "model")


def assert_is_whole(original, runner=Loaded, cases=None, allowed=(), **options):
    small = original.with_stem("small")
    report = replace(original, small, compact=True, **options)
    assert not any(function.left for function in report.functions)
    assert work_outside(small) == set(allowed)
    assert_same_answers(runner(original), runner(small), cases)
    return small


@pytest.mark.parametrize(
    ("family", "task"),
    [
        ("Bert", "ForSequenceClassification"),
        slow("Bert", "ForTokenClassification"),
        slow("Bert", "Model"),
        slow("Bert", "ForMaskedLM"),
        slow("DistilBert", "ForSequenceClassification"),
        ("DistilBert", "ForTokenClassification"),
        slow("DistilBert", "Model"),
        slow("Roberta", "ForSequenceClassification"),
        slow("Roberta", "ForTokenClassification"),
        ("Roberta", "Model"),
        slow("MPNet", "ForSequenceClassification"),
        slow("MPNet", "ForTokenClassification"),
        ("MPNet", "Model"),
        slow("XLMRoberta", "Model"),
        slow("Albert", "ForSequenceClassification"),
        slow("Electra", "ForSequenceClassification"),
        slow("RobertaPreLayerNorm", "ForSequenceClassification"),
    ],
)
def test_a_compact_transformers_model_is_one_op(family, task, tmp_path):
    assert_is_whole(exported(family, task, tmp_path))


@pytest.mark.parametrize("name", ["keras_hub_backbone", "keras_hub_classifier", "keras_hub_roberta"])
def test_a_compact_keras_hub_model_is_one_op(name, tmp_path):
    assert_is_whole(unpack(name, tmp_path))


@pytest.mark.parametrize("name", ["google_frozen", "google_meta_graphs"])
def test_a_compact_model_from_googles_code_is_one_op(name, tmp_path):
    assert_is_whole(unpack(name, tmp_path), InSession, batches(any_length=False))


def test_mpnets_buckets_are_right_at_every_distance(tmp_path):
    original = exported("MPNet", "ForTokenClassification", tmp_path, max_position_embeddings=300)
    assert_is_whole(original, cases={"long": masks(290)["right padding"]})


@pytest.fixture(scope="module")
def classifier(tmp_path_factory):
    return exported("Bert", "ForSequenceClassification", tmp_path_factory.mktemp("classifier"))


@pytest.mark.parametrize("precision", [{}, {"quantization": True}, {"bfloat16": True}], ids=str)
def test_a_text_gives_the_same_bits_in_any_batch_and_with_any_padding(precision, classifier, tmp_path):
    replace(classifier, tmp_path / "fused", **precision)
    fused, lengths = Loaded(tmp_path / "fused"), np.array([1, 2, 5, 9, 16, 17, 20])
    inputs = feed(fused.specs, np.arange(20) < lengths[:, None])
    together = fused(inputs)["logits"]

    for row, length in enumerate(lengths):
        for width in {length, min(length + 1, 20)}:
            alone = fused({name: ids[row : row + 1, :width] for name, ids in inputs.items()})["logits"]
            np.testing.assert_array_equal(alone[0], together[row])


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (
            lambda ids: np.where(np.arange(8) == 7, 50, ids),
            "must be smaller than the embedding layer|= 50 is not in",
        ),
        (lambda ids: np.where(np.arange(8) == 7, -1, ids), r"indices\[0,7\] = -1 is not in \[0, 50\)"),
        (lambda ids: np.tile(ids, 3), r"is not in \[0, 20\)"),
    ],
    ids=["large id", "negative id", "too long"],
)
def test_an_id_out_of_range_gives_the_originals_error(change, message, classifier, tmp_path):
    replace(classifier, tmp_path / "fused")
    ids = change(np.full((1, 8), 5))
    inputs = {"input_ids": ids, "attention_mask": (np.arange(ids.shape[1]) < 4)[None].astype(int)}

    for path in (classifier, tmp_path / "fused"):
        with pytest.raises(tf.errors.InvalidArgumentError, match=message):
            Loaded(path)(inputs)
