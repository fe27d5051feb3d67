"""TensorFlow's ops that only move elements, written as changes of layout."""

from collections.abc import Callable, Sequence

from model_modifier.graph import ops
from model_modifier.graph.body import Node, Tensor
from model_modifier.graph.unsupported import UnsupportedError
from model_modifier.normal.layout import Layouts, Value, axes_of, regrouped
from model_modifier.shapes.constants import integers
from model_modifier.shapes.shapes import Shapes
from model_modifier.shapes.sizes import known, product
from model_modifier.shapes.slices import WHOLE, Index, taken

SIMPLE_MOVES = ops.IDENTITIES | ops.RESHAPES | {"EnsureShape", "IdentityN", "Transpose"}


class Movement:
    def __init__(self, shapes: Shapes, layouts: Layouts, value: Callable[[Tensor], Value]) -> None:
        self._shapes = shapes
        self._layouts = layouts
        self._value = value

    def moved(self, result: Tensor) -> Value:
        value, shape = _RULES[result.node.op](self, result), self._shapes.shape(result)
        return value if value.shape == shape else self._layouts.reshape(value, shape)

    def _passed_on(self, result: Tensor) -> Value:
        return self._value(result.node.inputs[result.port])

    def _transposed(self, result: Tensor) -> Value:
        value = self._passed_on(result)
        order = self._shapes.axes(result.node.inputs[1], len(value.dims))
        if sorted(order) != list(range(len(value.dims))):
            raise UnsupportedError("its order of axes is not a permutation")
        return regrouped(value, [axes_of(value, dim) for dim in order])

    def _tiled(self, result: Tensor) -> Value:
        value, counts = self._passed_on(result), result.node.inputs[1]
        if not self._shapes.has_value(counts):
            raise UnsupportedError("its counts are not known")
        return regrouped(value, [[count, *axes_of(value, dim)] for dim, count in enumerate(self._shapes.value(counts))])

    def _broadcast(self, result: Tensor) -> Value:
        value, shape = self._passed_on(result), self._shapes.shape(result)
        dims = range(len(value.dims) - len(shape), len(value.dims))
        own = [axes_of(value, dim) if dim >= 0 else [] for dim in dims]
        return regrouped(value, [axes or [size] for axes, size in zip(own, shape, strict=True)])

    def _slice(self, result: Tensor) -> Value:
        return self._sliced(self._passed_on(result), self._shapes.indices(result.node))

    def _sliced(self, value: Value, indices: Sequence[Index]) -> Value:
        for dim, index in enumerate(index for index in indices if index is not None):
            size = product(value.dims[dim])
            if index in (WHOLE, slice(0, None, 1), slice(0, size, 1), slice(None, size, 1)):
                continue
            positions = range(1) if index in (0, slice(0, 1, 1), slice(None, 1, 1)) else taken(size, index)
            if positions.step != 1 or not positions:
                raise UnsupportedError("it skips elements, or takes them backwards")
            value = self._layouts.slice(value, dim, positions.start, len(positions))
        return value

    def _gathered(self, result: Tensor) -> Value:
        node, value = result.node, self._passed_on(result)
        (dim,), index = self._shapes.axes(node.inputs[2], len(value.dims)), integers(self._shapes.value(node.inputs[1]))
        if len(index) != 1 or node.attr("batch_dims").i or index[0] < 0:
            raise UnsupportedError("it takes more than one position")
        return self._sliced(value, [*[WHOLE] * dim, index[0]])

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

    def _joined(self, result: Tensor) -> Value:
        node = result.node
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
            raise UnsupportedError("it joins different tensors")
        value, dim = self._stacked(split), self._split_input(split)[1]
        groups = _groups(value)
        outer = groups.pop(dim)
        if split.op == "Unpack":
            del groups[dim]
        return value, groups, outer


_RULES: dict[str, Callable[[Movement, Tensor], Value]] = {
    **dict.fromkeys(SIMPLE_MOVES, Movement._passed_on),
    **dict.fromkeys(["ConcatV2", "Pack"], Movement._joined),
    **dict.fromkeys(["Slice", "StridedSlice"], Movement._slice),
    **dict.fromkeys(["Split", "SplitV", "Unpack"], Movement._piece),
    "BroadcastTo": Movement._broadcast,
    "GatherV2": Movement._gathered,
    "Tile": Movement._tiled,
    "Transpose": Movement._transposed,
}
"""Each gives the elements of the result in their order, and `moved` gives those their shape."""
MOVES = frozenset(_RULES)


def _groups(value: Value) -> list[list]:
    return [axes_of(value, dim) for dim in range(len(value.dims))]
