"""How far one model's output lies from another's, by the measures that its users decide by."""

import math
import re
import sys
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field

import numpy as np

from model_modifier.evaluate.labels import Accuracy, count_correct, label_numbers
from model_modifier.evaluate.rankings import Rankings, neighbour_recall, query_groups
from model_modifier.evaluate.tables import Text
from model_modifier_runtime.roles import EMBEDDING_NAME, SPAN_NAME

# What int8 and bfloat16 may cost. Each count may also be off by one, which a near tie explains in a short file.
LEAST_MEAN_COSINE = 0.99
LEAST_WORST_COSINE = 0.95
LEAST_RECALL = 0.9
MOST_CHANGED_PREDICTIONS = 0.02
MOST_CHANGED_FIRST = 0.05
MOST_LOST_ACCURACY = 0.01

_SCORE_NAME = re.compile(r"logit|prob|score|class|pred", re.IGNORECASE)
_LEAST_EMBEDDING_WIDTH = 128  # For an output whose name does not tell.


@dataclass
class Agreement:
    """Running totals for the output `name`. An embedding has a cosine, where other outputs have a prediction."""

    name: str
    largest_value: float = 0.0
    largest_difference: float = 0.0
    predictions: int = 0
    changed_predictions: int = 0
    worst_cosine: float | None = None
    neighbour_recall: float | None = None
    rankings: Rankings | None = None
    accuracy: Accuracy | None = None
    _values: int = 0
    _squared_differences: float = 0.0
    _vectors: int = 0
    _cosines: float = 0.0
    _has_token_vectors: bool = False
    _choices: int = 0
    """A text has one prediction, which for a tagger is a choice for each token."""
    _changed_choices: int = 0
    _rows: list[tuple[np.ndarray, np.ndarray]] = field(default_factory=list, repr=False)
    """Both models' outputs, if they are one vector for each text."""

    @classmethod
    def of(cls, name: str, originals: Iterable[np.ndarray], fused: Iterable[np.ndarray]) -> "Agreement":
        agreement = cls(name)
        for rows in zip(originals, fused, strict=True):
            agreement.add(*rows)
        return agreement

    @property
    def rms_difference(self) -> float:
        return math.sqrt(self._squared_differences / max(self._values, 1))

    @property
    def mean_cosine(self) -> float | None:
        return self._cosines / self._vectors if self._vectors else None

    def add(self, original: np.ndarray, fused: np.ndarray) -> bool:
        """Takes in one text's output, and tells whether its prediction changed."""
        original, fused = np.asarray(original), np.asarray(fused)
        if original.dtype.kind != "f":
            self._add_differences(np.asarray(original != fused, float))
            return self._add_prediction(original, fused)
        same = (original == fused) | (np.isnan(original) & np.isnan(fused))
        with np.errstate(invalid="ignore"):
            differences = np.where(same, 0, np.abs(original.astype(float) - fused))
        self._add_differences(np.where(np.isnan(differences), np.inf, differences))
        self.largest_value = float(np.abs(original).max(initial=self.largest_value, where=np.isfinite(original)))
        if original.ndim < 2 and not SPAN_NAME.search(self.name):
            self._rows.append((original.ravel(), fused.ravel()))
        if original.size < 2:
            return False
        if self._is_embedding(original.shape[-1]):
            self._add_cosines(original.astype(float), fused.astype(float))
            return False
        return self._add_prediction(original.argmax(-1), fused.argmax(-1))

    def finish(self, texts: Sequence[Text], labels: Sequence[str | float] | None, class_names: Sequence[str]) -> None:
        """Adds the measures that take all of the texts."""
        rows, self._rows = self._rows, []
        if len(rows) != len(texts) or len({len(row) for row, _ in rows}) != 1:
            return
        original, fused = map(np.stack, zip(*rows, strict=True))
        if self.mean_cosine is not None:
            self.neighbour_recall = neighbour_recall(original, fused)
            return
        groups = query_groups(texts) if original.shape[1] == 1 else []
        if groups:
            self.rankings = Rankings.of(groups, original[:, 0], fused[:, 0])
        if labels is None:
            return
        numbers, classes = label_numbers(labels, class_names), max(original.shape[1], 2)
        if not groups and not np.isin(numbers, range(classes)).all():
            print(f"note: {self.name} gets no accuracy, since not every label is 0 to {classes - 1}", file=sys.stderr)
            return
        is_probability = "logit" not in self.name.lower() and 0 <= original.min() <= original.max() <= 1
        counts = (count_correct(scores, numbers, groups, 0.5 * is_probability) for scores in (original, fused))
        self.accuracy = Accuracy(len(groups or texts), *counts)

    def objections(self) -> Iterator[str]:
        """Why a user would reject the reduced precision. The worst of all tokens' cosines says little."""
        for measure, value, least in (
            ("mean cosine", self.mean_cosine, LEAST_MEAN_COSINE),
            ("worst cosine", None if self._has_token_vectors else self.worst_cosine, LEAST_WORST_COSINE),
            ("recall of ten neighbours", self.neighbour_recall, LEAST_RECALL),
        ):
            if value is not None and not value >= least:
                yield f"has a {measure} of {value:.4f}, below {least}"
        losses = [("changes {} of {} predictions", self._changed_choices, self._choices, MOST_CHANGED_PREDICTIONS)]
        if rankings := self.rankings:
            text = "changes the first result of {} of {} queries"
            losses.append((text, rankings.changed_first, rankings.queries, MOST_CHANGED_FIRST))
        if accuracy := self.accuracy:
            text = "gets {} fewer of {} right"
            losses.append((text, accuracy.original - accuracy.fused, accuracy.total, MOST_LOST_ACCURACY))
        for text, count, total, share in losses:
            if count > 1 + share * total:
                yield f"{text.format(count, total)}, past {share:.0%}"

    def __str__(self) -> str:
        parts = [f"largest difference {self.largest_difference:.2g}", f"root mean square {self.rms_difference:.2g}"]
        if self.mean_cosine is not None:
            parts += [f"mean cosine {self.mean_cosine:.6f}", f"worst cosine {self.worst_cosine:.6f}"]
        if self.neighbour_recall is not None:
            parts.append(f"recall of ten neighbours {self.neighbour_recall:.2%}")
        if self.predictions:
            parts.append(f"{self.changed_predictions} of {self.predictions} predictions changed")
        parts += [str(measure) for measure in (self.rankings, self.accuracy) if measure]
        return f"{self.name}: {', '.join(parts)}"

    def _is_embedding(self, width: int) -> bool:
        is_wide = width >= _LEAST_EMBEDDING_WIDTH and not _SCORE_NAME.search(self.name)
        return bool(is_wide or EMBEDDING_NAME.search(self.name)) and not SPAN_NAME.search(self.name)

    def _add_differences(self, differences: np.ndarray) -> None:
        self.largest_difference = float(differences.max(initial=self.largest_difference))
        self._squared_differences += float(np.square(differences).sum())
        self._values += differences.size

    def _add_prediction(self, original: np.ndarray, fused: np.ndarray) -> bool:
        changes = int(np.count_nonzero(original != fused))
        self._choices += original.size
        self._changed_choices += changes
        self.predictions += 1
        self.changed_predictions += changes > 0
        return changes > 0

    def _add_cosines(self, original: np.ndarray, fused: np.ndarray) -> None:
        norms = np.linalg.norm(original, axis=-1) * np.linalg.norm(fused, axis=-1)
        cosines = np.where((original == fused).all(-1), 1, (original * fused).sum(-1) / np.maximum(norms, 1e-30))
        self.worst_cosine = float(cosines.min(initial=1 if self.worst_cosine is None else self.worst_cosine))
        self._cosines += float(cosines.sum())
        self._vectors += cosines.size
        self._has_token_vectors |= original.ndim > 1
