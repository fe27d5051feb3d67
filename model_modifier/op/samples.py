"""Made-up input that suits a description: ids that its tables hold, and padding of several kinds."""

from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np

from model_modifier.op.node import Description, objects_in

BATCH = 4
_COMPARISONS = ("equal", "not_equal", "less", "less_equal")
_NARROW = 64
_POSITION_OFFSET = 2
"""RoBERTa's positions start here."""


class Inputs:
    """What each input of the op means, as far as its uses tell."""

    def __init__(self, description: Description) -> None:
        self._description = description
        self._lookups = description.get("embeddings", {}).get("lookups", [])

    def longest(self, wanted: int) -> int:
        """A length up to `wanted` that the tables of positions hold."""
        counted = (lookup for lookup in self._lookups if _counts_positions(lookup["index"]))
        rotary = (layer["attention"].get("rotary", {}).get("rows", wanted) for layer in self._description["layers"])
        return max(1, min([wanted, *rotary, *(lookup["rows"] - _POSITION_OFFSET for lookup in counted)]))

    def past_windows(self, length: int) -> int:
        """`length` more than the reach of any narrow window, so that its edges show."""
        windows = (mask.get("window", {}) for mask in self._description.get("masks", ()))
        sides = (window.get(side, 0) for window in windows for side in ("before", "after"))
        return length + max((side for side in sides if side <= _NARROW), default=0)

    def all(self, random: np.random.Generator, length: int) -> list[np.ndarray]:
        """One array for each input, in order."""
        description = self._description
        axes = {leaf["input"]: leaf["axes"] for leaf in objects_in(description) if "axes" in leaf}
        sizes = {"batch": BATCH, "head": 1, None: 1}
        arrays = {
            number: self.one(number, names, random, tuple(sizes.get(name, length) for name in names))
            for number, names in axes.items()
        }
        if "input" in description:
            arrays[description["input"]] = random.standard_normal((BATCH, length, description["hidden_size"]))
        return [np.asarray(arrays[number], np.float32) for number in sorted(arrays)]

    def one(
        self, number: int, axes: Sequence[str | None], random: np.random.Generator, shape: tuple[int, ...]
    ) -> np.ndarray:
        """Values for the input of that number, in an array whose dimensions run along `axes`."""
        is_padding = _padding(axes, shape)
        if rows := [lookup["rows"] for lookup in self._lookups if number in _ids(lookup["index"])]:
            margin = min(rows) // 8
            ids = random.integers(margin, min(rows) - margin, shape)
            pad = next((pad for pad in self._compared_with(number) if 0 <= pad < min(rows)), None)
            return ids if pad is None else np.where(is_padding, pad, ids)
        for mask in self._description.get("masks", ()):
            if mask["kind"] == "add" and _is_input(mask["formula"], number):
                return (random.standard_normal(shape) - 30 * is_padding) / (float(mask["value"]) or 1)
        return ~is_padding

    def _compared_with(self, number: int) -> Iterator[float]:
        formulas = [self._description.get("masks"), self._lookups]
        for formula in (formula for formula in objects_in(formulas) if formula.get("op") in _COMPARISONS):
            if any(_is_input(operand, number) for operand in formula["of"]):
                yield from (operand for operand in formula["of"] if isinstance(operand, int | float))


def _padding(axes: Sequence[str | None], shape: tuple[int, ...]) -> np.ndarray:
    """Sequences take turns at padding of all kinds at once, on the right, on the left and in holes.

    Each has some, so none is fully masked whichever way the mask is meant. A query moves the holes along.
    """
    indices = dict(zip(axes, np.indices(shape, sparse=True), strict=True))
    along = "key" if "key" in axes else "token" if "token" in axes else "query"
    if along not in axes or shape[axes.index(along)] < 4:
        return np.zeros(shape, bool)
    position, length = indices[along], shape[axes.index(along)]
    holes = (position + (indices.get("query", 0) if along == "key" else 0)) % 5 == 3
    kinds = [holes | (position == 0) | (position == length - 1), position >= length // 2, position < length // 3, holes]
    return np.broadcast_to(np.choose(indices.get("batch", 0) % len(kinds), kinds), shape).astype(bool)


def _is_input(formula: Any, number: int) -> bool:
    return isinstance(formula, dict) and formula.get("input") == number


def _counts_positions(index: Any) -> bool:
    return any("position" in formula or formula.get("op") == "cumsum" for formula in objects_in(index))


def _ids(index: Any) -> Iterator[int]:
    """The inputs whose own values an index takes."""
    if isinstance(index, dict) and "input" in index:
        yield index["input"]
    elif isinstance(index, dict) and index.get("op") not in (*_COMPARISONS, "cumsum"):
        for operand in index.get("of", ()):
            yield from _ids(operand)
