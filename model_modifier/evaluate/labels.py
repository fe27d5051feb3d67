"""Reads a user's texts with their labels, if the file has any, and scores two models by them."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from model_modifier.errors import RefusalError
from model_modifier.evaluate.tables import Text, has_columns, read_table, read_texts
from model_modifier.op.standalone import text_settings

_LABEL = {"label": ("label", "labels", "Quality", "gold_label")}
_PAIR = {
    "first text": ("text1", "sentence1", "#1 String", "query", "question", "premise"),
    "second text": ("text2", "sentence2", "#2 String", "document", "passage", "sentence", "hypothesis"),
}
_SINGLE = {"text": ("text", "sentence")}


@dataclass(frozen=True)
class Accuracy:
    """How many of `total` texts, or of a reranker's queries, each model gets right."""

    total: int
    original: int
    fused: int

    def __str__(self) -> str:
        return f"accuracy {self.original / self.total:.2%} in the original and {self.fused / self.total:.2%} fused"


def read_examples(path: Path) -> tuple[list[Text], list[str] | None]:
    """A table whose header names a label and a text or a pair; or else one text or tab-separated pair a line."""
    if has_columns(path, _LABEL | _PAIR):
        rows = read_table(path, _LABEL | _PAIR)
        texts: list[Text] = [(row.cells["first text"], row.cells["second text"]) for row in rows]
    elif has_columns(path, _LABEL | _SINGLE):
        rows = read_table(path, _LABEL | _SINGLE)
        texts = [row.cells["text"] for row in rows]
    else:
        return read_texts(path), None
    return texts, [row.cells["label"] for row in rows]


def class_names(folder: Path) -> list[str]:
    """Empty if the model there does not name them."""
    return list(text_settings(folder).labels)


def label_numbers(labels: Sequence[str | float], names: Sequence[str]) -> np.ndarray:
    """A label is the name of a class, or a number."""
    positions = {name.casefold(): position for position, name in enumerate(names)}

    def number(label: str | float) -> float:
        try:
            return positions[text] if (text := str(label).casefold()) in positions else float(text.replace(",", "."))
        except ValueError:
            known = f" or one of {', '.join(names)}" if names else ", since no config.json names the classes"
            raise RefusalError(f"the label {label!r} must be a number{known}") from None

    return np.array(list(map(number, labels)))


def count_correct(scores: np.ndarray, labels: np.ndarray, groups: Sequence[list[int]], threshold: float) -> int:
    """`scores` is [texts, classes]. With `groups`, a query is right if its first document has the highest label."""
    if groups:
        return sum(bool(labels[group][scores[group, 0].argmax()] == labels[group].max()) for group in groups)
    return int(((scores.argmax(1) if scores.shape[1] > 1 else scores[:, 0] > threshold) == labels).sum())
