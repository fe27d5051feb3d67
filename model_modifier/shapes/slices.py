"""Python's slicing notation, as `StridedSlice` encodes it."""

from collections.abc import Sequence
from typing import Any

from model_modifier.graph.body import Node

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
            indices.append(slice(None if from_start else start, None if to_end else stop, step))
    at = len(indices) if ellipsis is None else ellipsis
    indices[at:at] = [WHOLE] * (rank - sum(index is not None for index in indices))
    return indices


WHOLE = slice(None, None, 1)
