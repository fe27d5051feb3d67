"""CTranslate2. It runs the encoder and BERT's pooler; the rest of the head is left to its caller."""

import importlib
import sys

import numpy as np

from benchmarks.protocol import Batch, Head, Runtime, Setup


def load(setup: Setup) -> Runtime:
    # Its converters import these if they can, which would count against its start and its memory.
    sys.modules.update(dict.fromkeys(["torch", "transformers"]))  # type: ignore[arg-type]
    ctranslate2 = importlib.import_module("ctranslate2")
    encoder = ctranslate2.Encoder(
        str(setup.path),
        compute_type="int8" if setup.precision == "int8" else "float32",
        inter_threads=setup.streams,
        intra_threads=setup.threads_per_stream,
    )
    weights = dict(np.load(setup.path / "head.npz"))

    def call(batch: Batch) -> np.ndarray:
        mask = batch["attention_mask"]
        lengths = mask.sum(axis=1, dtype=np.int32)
        output = encoder.forward_batch(
            ctranslate2.StorageView.from_array(batch["input_ids"]),
            ctranslate2.StorageView.from_array(lengths),
            batch["token_type_ids"].tolist() if "token_type_ids" in batch else None,
        )
        if setup.head == "classifier" and "activation" not in weights:
            return np.asarray(output.pooler_output) @ weights["kernel"] + weights["bias"]
        return apply_head(setup.head, weights, np.asarray(output.last_hidden_state), mask)

    return Runtime(call, ctranslate2.__version__)


def apply_head(head: Head, weights: dict[str, np.ndarray], states: np.ndarray, mask: np.ndarray) -> np.ndarray:
    if head == "mean":
        shares = (mask / mask.sum(axis=1, keepdims=True)).astype(np.float32)
        return (shares[:, None] @ states)[:, 0]
    if head == "classifier":
        pooled = states[:, 0] @ weights["pooler_kernel"] + weights["pooler_bias"]
        states = np.tanh(pooled) if weights["activation"] == "tanh" else np.maximum(pooled, 0)
    logits = states @ weights["kernel"] + weights["bias"]
    return logits[..., 0] if head == "answers" else logits
