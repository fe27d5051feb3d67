"""Encoders of images and sound have no tokenizer, and an encoder-decoder gives its encoder alone."""

import numpy as np
import pytest
import tensorflow as tf

from model_modifier import hub

VIT = {"hidden_size": 8, "num_hidden_layers": 1, "num_attention_heads": 2, "intermediate_size": 12}
VIT |= {"image_size": 8, "patch_size": 4}
WHISPER = {"d_model": 8, "num_mel_bins": 4, "max_source_positions": 6, "max_target_positions": 6}
WHISPER |= {f"{part}_{size}": 1 for part in ("encoder", "decoder") for size in ("layers", "attention_heads", "ffn_dim")}


@pytest.mark.parametrize(
    ("family", "settings", "name", "shape"),
    [("ViT", VIT, "pixel_values", (2, 3, 8, 8)), ("Whisper", WHISPER, "input_features", (2, 4, 12))],
)
def test_an_encoder_without_tokens_is_pooled(family, settings, name, shape, tmp_path):
    transformers, _ = hub.import_transformers()
    model = getattr(transformers, f"TF{family}Model")(getattr(transformers, f"{family}Config")(**settings))
    model.build_in_name_scope()
    model.save_pretrained(tmp_path / "source")
    inputs = {name: np.float32(np.random.default_rng(0).normal(size=shape))}
    hidden = (model.get_encoder() if family == "Whisper" else model)(inputs).last_hidden_state

    export = tf.saved_model.load(str(hub.export(tmp_path / "source", tmp_path / "export", hub.Variant(pooling="mean"))))
    actual = export.signatures["serving_default"](**inputs)["sentence_embedding"]
    np.testing.assert_allclose(actual, np.mean(hidden, axis=1), atol=1e-5)
