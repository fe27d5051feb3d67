"""Tells whether a sum of traced elements turns pairs of channels, by an angle that depends on one other axis."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from model_modifier.graph.unsupported import UnsupportedError
from model_modifier.normal.terms import Term

_LAYOUTS = {
    "halves": lambda size: np.arange(size).reshape(2, -1),
    "interleaved": lambda size: np.arange(size).reshape(-1, 2).T,
}
"""The first channel of each pair, and the second."""


class Table(NamedTuple):
    """A term of two axes, one of which runs along the positions."""

    term: Term
    position_axis: int
    columns: tuple[tuple[int, ...], ...]
    """Along its other axis: one for the first channel of each pair, and one for the second."""


class Rotation(NamedTuple):
    """(x, y) -> factor · (x·cos - y·sin, y·cos + x·sin) on the first `size` channels. What the tables hold is open."""

    layout: str
    size: int
    factor: float
    cos: Table
    sin: Table


def read_rotation(addends: np.ndarray, tables: list[Term]) -> tuple[Rotation, int]:
    """Also gives the dimension of the positions. The channels are the last."""
    *shape, width, count = addends.shape
    if count != 2:
        raise UnsupportedError("it does not add two channels")
    own = np.arange(addends.size // 2).reshape(*shape, width)
    addends = np.where((addends["source"][..., :1] == own[..., None]), addends, addends[..., ::-1])
    straight, crossed = addends[..., 0], addends[..., 1]
    size = int((crossed["source"].reshape(-1, width)[0] >= 0).sum())
    kept = straight[..., size:]
    is_rest_kept = (kept["coefficient"] == 1).all() and (kept["table"] < 0).all()
    if (straight["source"] != own).any() or not is_rest_kept or (crossed["source"][..., size:] >= 0).any():
        raise UnsupportedError("it moves channels")
    factor = float(straight["coefficient"].flat[0])
    for layout, paired in _LAYOUTS.items() if size and size % 2 == 0 else ():
        pairs = paired(size)
        cos, sin = straight[..., pairs], crossed[..., pairs]
        is_turn = (cos["coefficient"] == factor).all() and (sin["coefficient"] == [[-factor], [factor]]).all()
        if is_turn and (sin["source"] == own[..., pairs[::-1]]).all():
            (cosines, dim), (sines, other_dim) = _table(cos, tables), _table(sin, tables)
            if dim == other_dim:
                return Rotation(layout, size, factor, cosines, sines), dim
    raise UnsupportedError("it does not turn pairs of channels")


def _table(addends: np.ndarray, tables: list[Term]) -> tuple[Table, int]:
    """The last two axes of `addends` are the two channels of a pair, and the pairs."""
    number = addends["table"].flat[0]
    if number < 0 or (addends["table"] != number).any():
        raise UnsupportedError("its factors come from several tables")
    for axis in (0, 1):
        rows, columns = addends["at"][..., axis], addends["at"][..., 1 - axis]
        first = columns.reshape(-1, *columns.shape[-2:])[0]
        grids: Sequence[np.ndarray] = np.indices(addends.shape, sparse=True)
        for dim, positions in enumerate(grids[:-2]):
            if positions.size > 1 and (rows == positions).all() and (columns == first).all():
                return Table(tables[number], axis, tuple(map(tuple, first.tolist()))), dim
    raise UnsupportedError("its factors do not depend on the position and the channel alone")
