"""Runs batches of different shapes in as few calls as give each the bits that it would get alone.

They are laid into one array. Where the encoder is known to leave out masked positions, short rows get masked ones
after them, so it computes no padding. Otherwise only batches of equal length share a call.
"""

from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass

import numpy as np

from model_modifier_runtime.signature import Arrays

_MOST_CELLS_PER_TOKEN = 4
_FEW_CELLS = 4096


@dataclass(frozen=True)
class Merger:
    call: Callable[[Arrays], Arrays]
    mask: str | None
    """The input whose zeros, at the end of a row, change no other position and cost no work."""
    per_token: Sequence[str]
    """The outputs whose second axis runs along the tokens."""

    def __call__(self, batches: Sequence[Arrays]) -> list[Arrays]:
        if len(batches) == 1:
            return [self.call(batches[0])]
        results: dict[int, Arrays] = {}
        for group in self._groups(batches):
            members = [batches[index] for index in group]
            results.update(zip(group, self._together(members) if group[1:] else [self.call(members[0])], strict=True))
        return [results[index] for index in range(len(batches))]

    def _groups(self, batches: Sequence[Arrays]) -> Iterator[list[int]]:
        by_length: dict[int | None, list[int]] = defaultdict(list)
        for index, batch in enumerate(batches):
            shape = _shape(batch)
            if len(shape) != 2 or 0 in shape or any(array.shape != shape for array in batch.values()):
                yield [index]
            else:
                by_length[None if self._may_pad(batch) else shape[1]].append(index)
        for indices in by_length.values():
            yield from _dense_runs(sorted(((_shape(batches[index]), index) for index in indices), key=_longest_first))

    def _may_pad(self, batch: Arrays) -> bool:
        """A row that masks all of its tokens attends to all alike, and would to new ones too."""
        if self.mask is None:
            return False
        mask = batch[self.mask]
        return bool((mask == 1).all() or ((mask[:, 0] == 1).all() and ((mask == 0) | (mask == 1)).all()))

    def _together(self, batches: Sequence[Arrays]) -> list[Arrays]:
        """The longest batch comes first."""
        places, count = [], 0
        for rows, length in map(_shape, batches):
            places.append((slice(count, count + rows), slice(length)))
            count += rows
        merged = {name: np.zeros((count, array.shape[1]), array.dtype) for name, array in batches[0].items()}
        for batch, place in zip(batches, places, strict=True):
            for name, array in batch.items():
                merged[name][place] = array
        outputs = self.call(merged)
        return [
            {name: output[place if name in self.per_token else place[0]].copy() for name, output in outputs.items()}
            for place in places
        ]


def _shape(batch: Arrays) -> tuple[int, ...]:
    return next(iter(batch.values())).shape


def _longest_first(entry: tuple[tuple[int, ...], int]) -> int:
    return -entry[0][1]


def _dense_runs(entries: Sequence[tuple[tuple[int, ...], int]]) -> Iterator[list[int]]:
    """Masked positions still take room in the inputs and outputs, so a very long row does not join many short ones."""
    run: list[int] = []
    width = cells = tokens = 0
    for (rows, length), index in entries:
        if run and cells + rows * width > max(_MOST_CELLS_PER_TOKEN * (tokens + rows * length), _FEW_CELLS):
            yield run
            run = []
        if not run:
            width, cells, tokens = length, 0, 0
        run.append(index)
        cells, tokens = cells + rows * width, tokens + rows * length
    yield run
