"""Follows single elements through nodes that only move, scale and add them, whatever ops the graph spells that with."""

import math
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np

from model_modifier.graph import ops
from model_modifier.graph.body import Node, Tensor
from model_modifier.graph.unsupported import UnsupportedError
from model_modifier.normal.algebra import is_multiple
from model_modifier.normal.layout import Value
from model_modifier.normal.terms import CONSTANT, LEAF, Term
from model_modifier.shapes.shapes import Shapes
from model_modifier.shapes.sizes import Shape, Size, Unknown, parts

ADDEND = np.dtype([("source", "i8"), ("coefficient", "f8"), ("table", "i2"), ("at", "i4", 2)])
"""An element of the source, times a number and, unless `table` is -1, times one element of a term of two axes."""
NOTHING = np.array((-1, 0, -1, (0, 0)), ADDEND)

JOINS = frozenset({"ConcatV2", "Pack", "ReverseV2"})
_SIGNS = {"Add": (1, 1), "AddV2": (1, 1), "Sub": (1, -1), "Neg": (-1,)}
_IN_ORDER = ops.IDENTITIES | ops.RESHAPES | {"EnsureShape"}
_PIECES = frozenset({"Split", "SplitV", "Unpack"})
LINEAR = JOINS | _IN_ORDER | _PIECES | {*_SIGNS, "Mul", "Slice", "StridedSlice", "Transpose"}
_PRIMES = (3, 2, 5, 7)
_MOST_ADDENDS = 2
_MOST_MOVES = 4
_MOST_ELEMENTS = 1 << 23


class Trace:
    """Gives each size of `shape` that is not known a prime of its own, so that no mixing of axes goes unseen."""

    def __init__(self, shapes: Shapes, value: Callable[[Tensor], Value], shape: Shape) -> None:
        self._shapes = shapes
        self._value = value
        symbols = dict.fromkeys(symbol for size in shape for symbol in parts(size)[1])
        self._lengths: Mapping[int, int] = dict(zip(symbols, _PRIMES, strict=False))
        self.tables: list[Term] = []
        self.factors: list[Tensor] = []
        """The tensors that hold the tables."""

    def followed(self, node: Node) -> list[Tensor]:
        """The inputs whose elements a linear node hands on."""
        if node.op == "Mul":
            return [self._operands(node)[1]]
        if node.op in _PIECES:
            return [self._shapes.split_input(node)[0]]
        return node.inputs[: {"ConcatV2": -1, "Pack": None}.get(node.op, len(_SIGNS.get(node.op, [1])))]

    def addends(self, source: Tensor, tensors: Sequence[Tensor]) -> np.ndarray:
        """The addends of each element of the last of `tensors`, which are in order, along one more axis."""
        shape = self._shape(source)
        if math.prod(shape) > _MOST_ELEMENTS:
            raise UnsupportedError("it is too large to follow")
        start = np.full((*shape, 1), NOTHING)
        start["source"], start["coefficient"] = np.arange(start.size).reshape(start.shape), 1
        arrays = {source: start}
        for tensor in tensors:
            arrays[tensor] = self._step(tensor, [arrays[given] for given in self.followed(tensor.node)])
            if arrays[tensor].shape[:-1] != self._shape(tensor) or arrays[tensor].shape[-1] > _MOST_ADDENDS:
                raise UnsupportedError("it broadcasts elements, or adds too many")
        return arrays[tensors[-1]]

    def _step(self, tensor: Tensor, arrays: list[np.ndarray]) -> np.ndarray:
        node, shape = tensor.node, self._shape(tensor)
        if (node.op in _SIGNS or node.op == "Mul") and any(array.shape[:-1] != shape for array in arrays):
            raise UnsupportedError("it broadcasts elements")
        if node.op in _SIGNS:
            return np.concatenate([*map(_scaled, arrays, _SIGNS[node.op])], axis=-1)
        if node.op == "Mul":
            return self._multiplied(arrays[0], self._operands(node)[0])
        try:
            return self._moved(tensor, arrays).reshape(*shape, -1)
        except (ValueError, IndexError) as error:
            raise UnsupportedError("it works only at some lengths") from error

    def _moved(self, tensor: Tensor, arrays: list[np.ndarray]) -> np.ndarray:
        node, shapes, rank = tensor.node, self._shapes, arrays[0].ndim - 1
        match node.op:
            case "ConcatV2":
                return np.concatenate(_evened(arrays), shapes.axes(node.inputs[-1], rank)[0])
            case "Pack":
                return np.stack(_evened(arrays), range(rank + 1)[node.attr("axis").i])
            case "ReverseV2":
                return np.flip(arrays[0], tuple(shapes.axes(node.inputs[1], rank)))
            case "Transpose":
                return arrays[0].transpose(*shapes.axes(node.inputs[1], rank), rank)
            case "Slice" | "StridedSlice":
                return arrays[0][tuple(map(self._index, shapes.indices(node)))]
            case "Split" | "SplitV" | "Unpack":
                dim = shapes.split_input(node)[1]
                lengths = [1 if node.op == "Unpack" else self._shape(piece)[dim] for piece in node.outputs]
                return np.split(arrays[0], np.cumsum(lengths)[:-1], dim)[tensor.port]
        return arrays[0]

    def _operands(self, node: Node) -> list[Tensor]:
        """The factor of a product, and then what it scales."""
        return sorted(node.inputs, key=lambda tensor: len(self._value(tensor).places))

    def _multiplied(self, array: np.ndarray, factor: Tensor) -> np.ndarray:
        term = self._value(factor).term
        if term.op == CONSTANT:
            return _scaled(array, term.number)
        if (array["table"] >= 0).any():
            raise UnsupportedError("it multiplies by two tables")
        self.factors.append(factor)
        elements = self._elements(factor, _MOST_MOVES)
        array = _scaled(array, elements["coefficient"])
        array["table"], array["at"] = elements["table"], elements["at"]
        return array

    def _elements(self, factor: Tensor, room: int) -> np.ndarray:
        """Which element of which table each element of a factor is a multiple of."""
        value, shape = self._value(factor), (*self._shape(factor), 1)
        term, axes, number = value.term, list(value.places), 1.0
        while is_multiple(term):
            number, (term, order) = number * term.number, term.operands[0]
            axes = [axes[axis] for axis in order]
        places = [(dim, place) for dim, sizes in enumerate(value.dims) for place in range(len(sizes))]
        grids = np.indices([self._length(value.dims[dim][place]) for dim, place in places])
        at = [grids[places.index(axis)].reshape(shape) for axis in axes]
        if room and term.op == LEAF and self._is_shuffle(node := term.view.tensor.node):
            whole = self._step(node.output, [self._elements(tensor, room - 1) for tensor in self.followed(node)])
            index: list = list(term.view.offsets)
            for (dim, stride), grid in zip(term.view.steps, at, strict=True):
                index[dim] = index[dim] + self._length(stride) * grid
            return _scaled(np.broadcast_to(whole[(*index, 0)], shape), number)
        if len(axes) != 2:
            raise UnsupportedError("its factor is no table")
        if term not in self.tables:
            self.tables.append(term)
        elements = np.full(shape, NOTHING)
        elements["coefficient"], elements["table"], elements["at"] = number, self.tables.index(term), np.stack(at, -1)
        return elements

    def _is_shuffle(self, node: Node) -> bool:
        """Whether a node that the normal form takes as given joins, reshapes, or takes every other element."""
        indices = self._shapes.indices(node) if node.op == "StridedSlice" else ()
        return not node.is_fed and (
            node.op in JOINS | ops.RESHAPES or any(getattr(index, "step", 1) != 1 for index in indices)
        )

    def _shape(self, tensor: Tensor) -> tuple[int, ...]:
        return tuple(map(self._length, self._shapes.shape(tensor)))

    def _length(self, size: Size) -> int:
        factor, symbols = parts(size)
        if not self._lengths.keys() >= set(symbols):
            raise UnsupportedError("its sizes cannot be related to those of its result")
        return factor * math.prod(self._lengths[symbol] for symbol in symbols)

    def _index(self, index: Any) -> Any:
        if isinstance(index, slice):
            return slice(*map(self._index, (index.start, index.stop, index.step)))
        if not isinstance(index, int | Unknown | None):
            raise UnsupportedError("its bounds are not known before it runs")
        return self._length(index) if isinstance(index, Unknown) else index


def _scaled(array: np.ndarray, number: float | np.ndarray) -> np.ndarray:
    array = array.copy()
    array["coefficient"] *= number
    return array


def _evened(arrays: Sequence[np.ndarray]) -> list[np.ndarray]:
    """With the same number of addends for every element."""
    most = max(array.shape[-1] for array in arrays)
    fillers = (np.full((*array.shape[:-1], most - array.shape[-1]), NOTHING) for array in arrays)
    return [np.concatenate(pair, axis=-1) for pair in zip(arrays, fillers, strict=True)]
