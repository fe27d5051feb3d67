"""Whether two models put the same things first: neighbours among embeddings, and documents for a query."""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from model_modifier.evaluate.tables import Text

NEIGHBOURS = 10
MOST_QUERIES = 2000
"""More texts than this are all searched, but not all searched for, so that the time stays linear."""
_QUERIES_AT_ONCE = 64
_TIE = 1e-6


def neighbour_recall(original: np.ndarray, fused: np.ndarray) -> float | None:
    """The share of each text's ten nearest others, by cosine, that `fused` finds too. None for too few texts."""
    if len(original) <= NEIGHBOURS + 1:
        return None
    units = [rows / np.maximum(np.linalg.norm(rows, axis=1, keepdims=True), 1e-30) for rows in (original, fused)]
    queries = np.linspace(0, len(original) - 1, min(len(original), MOST_QUERIES)).round().astype(int)
    found = 0
    for start in range(0, len(queries), _QUERIES_AT_ONCE):
        part = queries[start : start + _QUERIES_AT_ONCE]
        true, approximate = (rows[part] @ rows.T for rows in units)
        true[range(len(part)), part] = approximate[range(len(part)), part] = -np.inf
        nearest = np.argpartition(approximate, -NEIGHBOURS)[:, -NEIGHBOURS:]
        tenth = np.partition(true, -NEIGHBOURS)[:, -NEIGHBOURS, None]
        found += int((np.take_along_axis(true, nearest, 1) >= tenth - _TIE).sum())
    return found / (NEIGHBOURS * len(queries))


def query_groups(texts: Sequence[Text]) -> list[list[int]]:
    """The positions of the pairs that share a first text, for each one that has several."""
    groups = defaultdict(list)
    for position, text in enumerate(texts):
        if not isinstance(text, str):
            groups[text[0]].append(position)
    return [group for group in groups.values() if len(group) > 1]


@dataclass(frozen=True)
class Rankings:
    """Counts of queries. Documents with equal scores in the original may come in any order."""

    queries: int
    changed_order: int
    changed_first: int

    @classmethod
    def of(cls, groups: Sequence[list[int]], original: np.ndarray, fused: np.ndarray) -> "Rankings":
        orders = [original[group][np.argsort(-fused[group], kind="stable")] for group in groups]
        changed_order = sum(bool((np.diff(scores) > _TIE).any()) for scores in orders)
        return cls(len(groups), changed_order, sum(bool(scores.max() > scores[0] + _TIE) for scores in orders))

    def __str__(self) -> str:
        return f"{self.changed_order} of {self.queries} rankings changed, {self.changed_first} at the top"
