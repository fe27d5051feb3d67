"""fp32 products on the activations and weights of trained models, whose outlying channels are the hard case."""

import numpy as np
import pytest

from model_modifier import _native, hub

pytestmark = pytest.mark.slow
TEXT = "The company said on Tuesday that its profit had doubled, but the shares fell. Why? Nobody quite knows."


def products(name, monkeypatch):
    """The input and kernel of seen dense layer in the encoder, for one text."""
    model, tokenizer = hub.load_pretrained(hub.Source.find(name), None)
    seen = []
    for layer in model.submodules:
        if getattr(layer, "kernel", None) is not None and "/encoder/" in layer.kernel.name:

            def call(x, layer=layer, original=layer.call):
                seen.append((x.numpy()[0], layer.kernel.numpy()))
                return original(x)

            monkeypatch.setattr(layer, "call", call)
    model(tokenizer(TEXT, return_tensors="tf"))
    return seen


@pytest.mark.parametrize("name", ["FacebookAI/roberta-base", "google-bert/bert-base-uncased"])
def test_every_path_rounds_like_a_plain_fp32_product(name, monkeypatch):
    ratios = {path: [] for path in _native.runnable_paths()}
    for x, kernel in products(name, monkeypatch):
        exact = x.astype(np.float64) @ kernel
        plain = np.zeros(exact.shape, np.float32)
        for channel, weights in zip(x.T, kernel, strict=True):
            plain += np.outer(channel, weights)
        for path, seen in ratios.items():
            error = _native.dense(path, "fp32", x, kernel, np.zeros(kernel.shape[1])) - exact
            seen.append(error.std() / (plain - exact).std())
    for path, seen in ratios.items():
        print(f"{name}, {path}: error over a plain product's: median {np.median(seen):.2f}, most {max(seen):.2f}")
        assert len(seen) == 72
        assert np.median(seen) < 1.1 and max(seen) < 2
