"""Python's slicing notation, as `StridedSlice` encodes it."""

from collections.abc import Sequence
from typing import Any

from model_modifier.graph.body import Node
from model_modifier.graph.unsupported import UnsupportedError
from model_modifier.shapes.constants import integers
from model_modifier.shapes.sizes import LARGEST, Size, known

Index = Any
"""A `slice`, a position, or None for a new axis."""


def slicing(node: Node, begin: Sequence[Any], end: Sequence[Any], strides: Sequence[Any], rank: int) -> list[Index]:
    """One index for each of the `rank` axes of the input, and None for each new axis. A bound may be unknown."""
    names = ("begin_mask", "end_mask", "ellipsis_mask", "new_axis_mask", "shrink_axis_mask")
    masks = [node.attr(name).i for name in names]
    indices: list[Index] = []
    ellipsis = None
    for position, (start, stop, step) in enumerate(zip(begin, end, strides, strict=True)):
        from_start, to_end, is_ellipsis, is_new, shrinks = (mask >> position & 1 for mask in masks)
        if is_ellipsis:
            ellipsis = len(indices)
        elif is_new:
            indices.append(None)
        elif shrinks:
            indices.append(start)
        else:
            indices.append(
                slice(None if from_start else start, None if to_end or _is_past_any_end(stop, step) else stop, step)
            )
    at = len(indices) if ellipsis is None else ellipsis
    indices[at:at] = [WHOLE] * (rank - sum(index is not None for index in indices))
    return indices


def taken(size: Size, index: Index) -> range:
    """The positions that an index or a slice takes of an axis."""
    positions = range(known(size))
    if not isinstance(index, slice):
        if integers(index)[0] not in range(-len(positions), len(positions)):
            raise UnsupportedError("it takes a position that does not exist")
        return range(positions[index], positions[index] + 1)
    integers(tuple(bound for bound in (index.start, index.stop, index.step) if bound is not None))
    return positions[index]


def _is_past_any_end(stop: Any, step: Any) -> bool:
    return step == 1 and isinstance(stop, int) and stop >= LARGEST


WHOLE = slice(None, None, 1)
