"""Compares an engine's outputs with those of the stock model."""

from collections.abc import Sequence

import numpy as np

from benchmarks.protocol import Batch, Head
from benchmarks.results import Agreement


def compare(
    head: Head, batches: Sequence[Batch], outputs: Sequence[np.ndarray], references: Sequence[np.ndarray]
) -> Agreement:
    """Leaves out padded positions, which some engines do not compute."""
    differences, changes = [], []
    for batch, output, reference in zip(batches, outputs, references, strict=True):
        is_token = batch["attention_mask"] != 0
        is_read = is_token if head in ("tokens", "answers") else slice(None)
        differences.append((output[is_read] - reference[is_read]).ravel())
        changes.append(predictions(head, output, is_token) != predictions(head, reference, is_token))
    difference, changed = np.concatenate(differences), np.concatenate(changes)
    return Agreement(
        float(np.abs(difference).max()), float(np.sqrt(np.mean(difference**2))), changed.size, int(changed.sum())
    )


def predictions(head: Head, output: np.ndarray, is_token: np.ndarray) -> np.ndarray:
    match head:
        case "classifier":
            return output.argmax(axis=-1)
        case "tokens":
            return output[is_token].argmax(axis=-1)
        case "answers":
            return np.where(is_token, output, -np.inf).argmax(axis=-1)
        case "mean":
            return np.empty(0)
