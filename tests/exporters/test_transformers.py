"""Tiny models from `transformers`, exported as the test runs."""

import numpy as np
import pytest
import tensorflow as tf
import tf_keras
import transformers

from model_modifier.errors import RefusalError
from model_modifier.replace import replace
from tests.exporters.judge import (
    Loaded,
    assert_same_answers,
    batches,
    feed,
    fused_runs,
    masks,
    nodes_of,
    randomise,
    rows_read,
    work_outside,
)

SIZES = {"hidden_size": 24, "num_hidden_layers": 2, "num_attention_heads": 3, "intermediate_size": 40}
TEXT = SIZES | {"vocab_size": 50, "max_position_embeddings": 20}
TOKENS = {name: tf.TensorSpec([None, None], tf.int32, name) for name in ("input_ids", "attention_mask")}
FIRST, ALL = {"first_row_only"}, set()


def slow(*values):
    return pytest.param(*values, marks=pytest.mark.slow)


def build(class_name, **settings):
    model_class = getattr(transformers, class_name)
    model = model_class(model_class.config_class(**settings))
    model.build_in_name_scope()
    randomise(model.weights)
    return model


def save(model, folder, specs=TOKENS):
    """Traces the signature alone, which takes a fifth of the time of `save_pretrained`."""
    module = tf.Module()
    module.weights = list(model.weights)
    serve = tf.function(lambda inputs: dict(model.serving_output(model(inputs))), autograph=False)
    tf.saved_model.save(module, str(folder), signatures=serve.get_concrete_function(specs))
    return folder


def assert_fuses(original, runs, rows, **options):
    fused = original.parent / "fused"
    replace(original, fused)
    assert (fused_runs(fused), rows_read(fused)) == (runs, rows)
    assert not nodes_of(fused, "Softmax")
    assert_same_answers(Loaded(original), Loaded(fused), **options)
    return fused


@pytest.mark.parametrize(
    ("class_name", "settings", "rows"),
    [
        ("TFBertModel", {"hidden_act": "gelu_new"}, ALL),
        slow("TFBertForMaskedLM", {}, ALL),
        ("TFDistilBertForSequenceClassification", {"hidden_dim": 40}, FIRST),
        slow("TFDistilBertForQuestionAnswering", {"hidden_dim": 40, "activation": "relu"}, ALL),
        ("TFRobertaForSequenceClassification", {"layer_norm_eps": 1e-5}, FIRST),
        ("TFXLMRobertaForTokenClassification", {"layer_norm_eps": 1e-3}, ALL),
        ("TFMPNetModel", {}, ALL),
        slow("TFMPNetForSequenceClassification", {}, FIRST),
        ("TFAlbertForSequenceClassification", {"embedding_size": 8}, FIRST),
        slow("TFElectraForPreTraining", {"embedding_size": 8}, ALL),
        slow("TFRobertaPreLayerNormForSequenceClassification", {}, FIRST),
        ("TFDebertaV2Model", {"relative_attention": False}, ALL),
        ("TFCLIPTextModel", {"eos_token_id": 2}, ALL),
        slow("TFCamembertModel", {}, ALL),
        slow("TFLayoutLMModel", {}, ALL),
        slow("TFRemBertModel", {"input_embedding_size": 8}, ALL),
        slow("TFGPT2Model", {"use_cache": False}, ALL),
    ],
)
def test_a_text_encoder_fuses_into_one_op(class_name, settings, rows, tmp_path):
    assert_fuses(save(build(class_name, **TEXT, **settings), tmp_path / "model"), [2], rows)


@pytest.mark.slow
def test_the_stock_export_fuses_every_signature(tmp_path):
    build("TFBertForSequenceClassification", **TEXT).save_pretrained(tmp_path, saved_model=True)
    fused = assert_fuses(tmp_path / "saved_model" / "1", [2], FIRST)
    assert fused_runs(fused, signature="int64_serving") == [2]


def test_hidden_states_cut_the_run_at_each_layer(tmp_path):
    assert_fuses(save(build("TFBertModel", **TEXT, output_hidden_states=True), tmp_path / "model"), [1, 1], ALL)


def test_multiple_choice_fuses(tmp_path):
    specs = {name: tf.TensorSpec([None, 3, None], tf.int32, name) for name in TOKENS}
    cases = {name: mask[None] for name, mask in batches(any_batch=False).items()}
    assert_fuses(save(build("TFBertForMultipleChoice", **TEXT), tmp_path / "model", specs), [2], FIRST, cases=cases)


def test_a_vision_transformer_fuses(tmp_path):
    model = build("TFViTForImageClassification", **SIZES, image_size=8, patch_size=4)
    specs = {"pixel_values": tf.TensorSpec([None, 3, 8, 8], tf.float32, "pixel_values")}
    images = {"pixel_values": np.random.default_rng(0).normal(size=(2, 3, 8, 8)).astype(np.float32)}
    original = save(model, tmp_path / "model", specs)
    assert_fuses(original, [2], FIRST, cases={"images": None}, make_feed=lambda specs, mask: images)


@pytest.mark.parametrize("policy", ["mixed_float16", slow("mixed_bfloat16")])
def test_mixed_precision_fuses_whole(policy, tmp_path):
    exact = Loaded(save(build("TFBertForSequenceClassification", **TEXT), tmp_path / "exact"))
    tf_keras.mixed_precision.set_global_policy(policy)
    try:
        original = save(build("TFBertForSequenceClassification", **TEXT), tmp_path / "model")
    finally:
        tf_keras.mixed_precision.set_global_policy("float32")
    replace(original, tmp_path / "fused", compact=True)

    assert (fused_runs(tmp_path / "fused"), work_outside(tmp_path / "fused")) == ([2], {"Cast"})
    inputs = feed(exact.specs, masks(16)["right padding"])
    truth, before, after = (
        runner(inputs)["logits"] for runner in (exact, Loaded(original), Loaded(tmp_path / "fused"))
    )
    assert after.dtype == before.dtype != truth.dtype
    assert np.linalg.norm(after.astype(float) - truth) < np.linalg.norm(before.astype(float) - truth)


@pytest.mark.slow
def test_another_kind_of_attention_is_refused(tmp_path):
    model = build("TFConvBertModel", **TEXT | {"num_attention_heads": 4, "embedding_size": 24})
    with pytest.raises(RefusalError, match=r"2 layers stay in TensorFlow because of .*of another kind"):
        replace(save(model, tmp_path / "model"), tmp_path / "fused", check=False)
