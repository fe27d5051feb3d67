"""TensorFlow's ops that only move elements, written as changes of layout."""

from collections.abc import Callable, Sequence

from model_modifier.graph import ops
from model_modifier.graph.body import Node, Tensor
from model_modifier.graph.unsupported import UnsupportedError
from model_modifier.normal.layout import Layouts, Value, axes_of, regrouped
from model_modifier.shapes.shapes import Shapes
from model_modifier.shapes.sizes import known, product
from model_modifier.shapes.slices import WHOLE, Index

_SPLITS = frozenset({"Split", "SplitV", "Unpack"})
SIMPLE_MOVES = ops.IDENTITIES | ops.RESHAPES | {"EnsureShape", "IdentityN", "Transpose"}
MOVES = SIMPLE_MOVES | _SPLITS | {"BroadcastTo", "ConcatV2", "GatherV2", "Pack", "Slice", "StridedSlice", "Tile"}


class Movement:
    def __init__(self, shapes: Shapes, layouts: Layouts, value: Callable[[Tensor], Value]) -> None:
        self._shapes = shapes
        self._layouts = layouts
        self._value = value

    def moved(self, result: Tensor) -> Value:
        node, shape = result.node, self._shapes.shape(result)
        if node.op in ("ConcatV2", "Pack"):
            return self._layouts.reshape(self._joined(node), shape)
        if node.op in _SPLITS:
            return self._layouts.reshape(self._piece(result), shape)
        value = self._value(node.inputs[result.port])
        if node.op in ops.RESHAPES:
            return self._layouts.reshape(value, shape)
        if node.op == "Transpose":
            return regrouped(value, [axes_of(value, dim) for dim in self._shapes.axes(node.inputs[1], len(shape))])
        if node.op in ("Slice", "StridedSlice"):
            return self._layouts.reshape(self._sliced(value, self._shapes.indices(node)), shape)
        if node.op == "GatherV2":
            return self._layouts.reshape(self._gathered(node, value), shape)
        if node.op == "Tile":
            counts = self._shapes.value(node.inputs[1])
            if not self._shapes.has_value(node.inputs[1]):
                raise UnsupportedError
            return regrouped(value, [[count, *axes_of(value, dim)] for dim, count in enumerate(counts)])
        if node.op == "BroadcastTo":
            dims = range(len(value.dims) - len(shape), len(value.dims))
            own = [axes_of(value, dim) if dim >= 0 else [] for dim in dims]
            return regrouped(value, [axes or [size] for axes, size in zip(own, shape, strict=True)])
        return value

    def _sliced(self, value: Value, indices: Sequence[Index]) -> Value:
        for dim, index in enumerate(index for index in indices if index is not None):
            size = product(value.dims[dim])
            if index in (WHOLE, slice(0, None, 1), slice(0, size, 1), slice(None, size, 1)):
                continue
            if index in (0, slice(0, 1, 1), slice(None, 1, 1)):
                taken = range(1)
            else:
                positions = range(known(size))
                taken = positions[index] if isinstance(index, slice) else range(positions[index], positions[index] + 1)
            if taken.step != 1 or not taken:
                raise UnsupportedError
            value = self._layouts.slice(value, dim, taken.start, len(taken))
        return value

    def _gathered(self, node: Node, value: Value) -> Value:
        (dim,), index = self._shapes.axes(node.inputs[2], len(value.dims)), self._shapes.value(node.inputs[1])
        position, *others = index if isinstance(index, tuple) else (index,)
        if others or node.attr("batch_dims").i or type(position) is not int or position < 0:
            raise UnsupportedError
        return self._sliced(value, [*[WHOLE] * dim, position])

    def _split_input(self, node: Node) -> tuple[Value, int]:
        tensor, dim = self._shapes.split_input(node)
        return self._value(tensor), dim

    def _piece(self, piece: Tensor) -> Value:
        value, dim = self._split_input(piece.node)
        if piece.node.op == "Unpack":
            return self._layouts.slice(value, dim, piece.port, 1)
        length = self._shapes.shape(piece)[dim]
        if piece.node.op == "SplitV":
            start = sum(known(self._shapes.shape(earlier)[dim]) for earlier in piece.node.outputs[: piece.port])
            return self._layouts.slice(value, dim, start, length)
        return self._layouts.slice(self._stacked(piece.node), dim, piece.port, 1)

    def _stacked(self, split: Node) -> Value:
        """The input of an even split, with a dimension for the pieces just before the one that is split."""
        value, dim = self._split_input(split)
        shape = value.shape
        length = self._shapes.shape(split.output)[dim] if split.op == "Split" else 1
        return self._layouts.reshape(value, (*shape[:dim], len(split.outputs), length, *shape[dim + 1 :]))

    def _joined(self, node: Node) -> Value:
        pieces = node.inputs[:-1] if node.op == "ConcatV2" else node.inputs
        value = self._value(pieces[0])
        if all(self._value(piece).content == value.content for piece in pieces):
            groups, outer = _groups(value), [len(pieces)]
        else:
            value, groups, outer = self._unsplit(pieces)
        if node.op == "Pack":
            groups.insert(range(len(groups) + 1)[node.attr("axis").i], outer)
        else:
            groups[self._shapes.axes(node.inputs[-1], len(groups))[0]][:0] = outer
        return regrouped(value, groups)

    def _unsplit(self, pieces: list[Tensor]) -> tuple[Value, list[list], list]:
        """The input of a split, the axes of each dimension of a piece, and those that run over the pieces.

        Joining all of the pieces along another dimension is a common way to move heads into the batch.
        """
        split = pieces[0].node
        if split.op not in ("Split", "Unpack") or pieces != split.outputs:
            raise UnsupportedError
        value, dim = self._stacked(split), self._split_input(split)[1]
        groups = _groups(value)
        outer = groups.pop(dim)
        if split.op == "Unpack":
            del groups[dim]
        return value, groups, outer


def _groups(value: Value) -> list[list]:
    return [axes_of(value, dim) for dim in range(len(value.dims))]
