"""Reads and scores GLUE's two-class tasks MRPC and SST-2."""

import re
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from model_modifier.errors import RefusalError
from model_modifier.evaluate.tables import Row, Text, read_table

_MRPC_COLUMNS = {
    "label": ("Quality", "label"),
    "first sentence": ("#1 String", "sentence1"),
    "second sentence": ("#2 String", "sentence2"),
}
_SST2_COLUMNS = {"sentence": ("sentence", "text"), "label": ("label",)}


@dataclass(frozen=True)
class LabelledTexts:
    texts: Sequence[Text]
    labels: Sequence[int]


@dataclass(frozen=True)
class Score:
    correct: int
    total: int
    f1: float

    @property
    def accuracy(self) -> float:
        return self.correct / self.total

    def __str__(self) -> str:
        return f"{self.correct}/{self.total} correct, accuracy {self.accuracy:.2%}, F1 {self.f1:.2%}"


def dev_file(path: Path) -> Path:
    """The dev set in a task's folder, or the file that was named."""
    return path / "dev.tsv" if path.is_dir() else path


def read_mrpc(path: Path) -> LabelledTexts:
    rows = read_table(path, _MRPC_COLUMNS)
    pairs = [(row.cells["first sentence"], row.cells["second sentence"]) for row in rows]
    return LabelledTexts(pairs, [_label(row) for row in rows])


def read_sst2(path: Path) -> LabelledTexts:
    rows = read_table(path, _SST2_COLUMNS)
    return LabelledTexts([row.cells["sentence"] for row in rows], [_label(row) for row in rows])


def score(predictions: Sequence[int], labels: Sequence[int]) -> Score:
    """Accuracy, and the F1 of class 1."""
    hits = [label for prediction, label in zip(predictions, labels, strict=True) if prediction == label]
    positives = list(predictions).count(1) + list(labels).count(1)
    return Score(len(hits), len(labels), 2 * hits.count(1) / positives if positives else 0.0)


def _label(row: Row) -> int:
    label = row.cells["label"]
    if not re.fullmatch(r"[01]([.,]0+)?([eE][+-]?0+)?", label):
        raise RefusalError(f"{row.place}: the label is {label!r}; it must be 0 or 1")
    return int(label[0])
