"""How far one model's output lies from another's."""

import math
from collections.abc import Iterable
from dataclasses import dataclass

import numpy as np

from model_modifier.evaluate.predictor import EMBEDDING_NAME, SPAN_NAME


@dataclass
class Agreement:
    """Running totals for the output `name`. An embedding has a cosine, where other outputs have a prediction."""

    name: str
    largest_value: float = 0.0
    largest_difference: float = 0.0
    predictions: int = 0
    changed_predictions: int = 0
    _values: int = 0
    _squared_differences: float = 0.0
    _vectors: int = 0
    _cosines: float = 0.0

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
        if original.dtype.kind != "f":
            self._add_differences((original != fused).astype(float))
            return self._add_prediction(original, fused)
        same = (original == fused) | (np.isnan(original) & np.isnan(fused))
        with np.errstate(invalid="ignore"):
            differences = np.where(same, 0, np.abs(original.astype(float) - fused))
        self._add_differences(np.where(np.isnan(differences), np.inf, differences))
        self.largest_value = float(np.abs(original).max(initial=self.largest_value, where=np.isfinite(original)))
        if original.size < 2:
            return False
        if EMBEDDING_NAME.search(self.name) and not SPAN_NAME.search(self.name):
            self._add_cosines(original.astype(float), fused.astype(float))
            return False
        return self._add_prediction(original.argmax(-1), fused.argmax(-1))

    def __str__(self) -> str:
        parts = [f"largest difference {self.largest_difference:.2g}", f"root mean square {self.rms_difference:.2g}"]
        if self.mean_cosine is not None:
            parts.append(f"mean cosine {self.mean_cosine:.6f}")
        if self.predictions:
            parts.append(f"{self.changed_predictions} of {self.predictions} predictions changed")
        return f"{self.name}: {', '.join(parts)}"

    def _add_differences(self, differences: np.ndarray) -> None:
        self.largest_difference = float(differences.max(initial=self.largest_difference))
        self._squared_differences += float(np.square(differences).sum())
        self._values += differences.size

    def _add_prediction(self, original: np.ndarray, fused: np.ndarray) -> bool:
        changed = not np.array_equal(original, fused)
        self.predictions += 1
        self.changed_predictions += changed
        return changed

    def _add_cosines(self, original: np.ndarray, fused: np.ndarray) -> None:
        norms = np.linalg.norm(original, axis=-1) * np.linalg.norm(fused, axis=-1)
        cosines = np.where((original == fused).all(-1), 1, (original * fused).sum(-1) / np.maximum(norms, 1e-30))
        self._cosines += float(cosines.sum())
        self._vectors += cosines.size
