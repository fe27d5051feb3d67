"""Works out each tensor's shape in terms of the sizes that are known only at run time.

Two unknown sizes that meet in a broadcast are taken to be equal. One of them may be 1 at run time instead, so nodes
that are added to a graph take their sizes from the tensor at hand wherever they can.
"""

from collections.abc import Callable, Iterable, Sequence
from contextlib import suppress
from itertools import zip_longest

from tensorflow.core.framework.types_pb2 import DT_RESOURCE

from model_modifier.graph import ops
from model_modifier.graph.body import ARGUMENT, Node, Tensor
from model_modifier.graph.constants import (
    UNDETERMINED,
    Small,
    evaluate,
    integers,
    is_evaluated,
    small_constant,
    vector,
)
from model_modifier.graph.sizes import Shape, Size, Symbols, Unknown, known, parts, product, quotient
from model_modifier.graph.slices import WHOLE, Index, slicing
from model_modifier.graph.stated_shapes import StatedShape, stated_shapes
from model_modifier.graph.unsupported import UnsupportedError

MAX_RANK = 16
INAPPLICABLE = (UnsupportedError, LookupError, TypeError, ValueError)
"""What a rule raises for a node that it cannot describe, be it unusual or malformed."""


class Shapes:
    """The shapes of the outputs of `nodes`, and the values of those that are small and computed from shapes.

    `assumed_rank` is for the tensors of unknown rank that come from callers, or from ops of other libraries.
    """

    def __init__(self, nodes: Iterable[Node], assumed_rank: int | None = None) -> None:
        self.lacks_ranks = False
        """Whether there are any such tensors."""
        self.assumed_rank = assumed_rank
        self._symbols = Symbols()
        self._shapes: dict[Tensor, Shape] = {}
        self._values: dict[Tensor, Small] = {}
        for node in nodes:
            self._visit(node)
        self._shapes = {tensor: self.shape(tensor) for tensor in self._shapes}

    def has_shape(self, tensor: Tensor) -> bool:
        return tensor in self._shapes

    def shape(self, tensor: Tensor) -> Shape:
        return tuple(map(self._symbols.resolve, self._shapes[tensor]))

    def stated(self, tensor: Tensor) -> StatedShape:
        """The shape as TensorFlow would state it."""
        if not self.has_shape(tensor):
            return None
        return [size if isinstance(size, int) else None for size in self.shape(tensor)]

    def has_value(self, tensor: Tensor) -> bool:
        return tensor in self._values and UNDETERMINED not in vector(self._values[tensor])

    def value(self, tensor: Tensor) -> Small:
        """The elements of a scalar or a short vector, each of which may be undetermined."""
        if tensor not in self._values:
            shape = self._shapes[tensor]
            if len(shape) > 1 or (shape and not (isinstance(shape[0], int) and shape[0] <= MAX_RANK)):
                raise UnsupportedError
            return (UNDETERMINED,) * parts(shape[0])[0] if shape else UNDETERMINED
        value = self._values[tensor]
        return tuple(map(self._symbols.resolve, value)) if isinstance(value, tuple) else self._symbols.resolve(value)

    def axes(self, tensor: Tensor, rank: int) -> list[int]:
        """A tensor that lists axes, with the negative ones counted from the end."""
        return [range(rank)[axis] for axis in integers(self.value(tensor))]

    def indices(self, node: Node) -> list[Index]:
        """What a `StridedSlice` or a `Slice` takes of each axis of its input."""
        shape, (begin, end, *strides) = self.shape(node.inputs[0]), map(self.value, node.inputs[1:])
        if strides:
            return slicing(node, begin, end, strides[0], len(shape))
        return [_slice_of(start, length) for _, start, length in zip(shape, begin, end, strict=True)]

    def _assume_rank(self, tensor: Tensor) -> None:
        source = tensor.node
        if (
            source.is_fed
            or (source.op == ARGUMENT and tensor.dtype != DT_RESOURCE)
            or tensor.port in source.foreign_types
        ):
            self.lacks_ranks = True
            if self.assumed_rank is not None:
                self._shapes[tensor] = tuple(self._symbols.fresh() for _ in range(self.assumed_rank))

    def _visit(self, node: Node) -> None:
        for tensor in node.inputs:
            if tensor not in self._shapes:
                self._assume_rank(tensor)
        if not node.is_fed:
            with suppress(*INAPPLICABLE):
                for port, value in enumerate(self._evaluate(node)):
                    self._values[Tensor(node, port)] = value
                    self._shapes[Tensor(node, port)] = (len(value),) if isinstance(value, tuple) else ()
                return
            with suppress(*INAPPLICABLE):
                self._record(node, _RULES["Const" if node.constant is not None else node.op](self, node))
                return
        stated = stated_shapes(node, [self.stated(tensor) for tensor in node.inputs])
        self._record(node, [None if each is None else [self._size(size) for size in each] for each in stated])

    def _record(self, node: Node, shapes: Sequence[Sequence[Size] | None]) -> None:
        for port, shape in enumerate(shapes):
            if shape is not None and len(shape) <= MAX_RANK and all(map(_is_sane, shape)):
                self._shapes[Tensor(node, port)] = tuple(shape)

    def _evaluate(self, node: Node) -> list[Small]:
        if node.constant is not None:
            return [small_constant(node.constant)]
        if node.op in _MEASURES:
            return [_MEASURES[node.op](self.shape(node.inputs[0]))]
        if not is_evaluated(node.op) or (node.op != "Pack" and node.inputs[0] not in self._values):
            raise UnsupportedError
        return evaluate(node, [self.value(tensor) for tensor in node.inputs])

    def _size(self, stated: Small) -> Size:
        is_size = isinstance(stated, Unknown) or (type(stated) is int and stated >= 0)
        return stated if is_size else self._symbols.fresh()

    def _broadcast(self, shapes: Iterable[Shape]) -> list[Size]:
        return [self._meet(sizes) for sizes in zip_longest(*map(reversed, shapes), fillvalue=1)][::-1]

    def _meet(self, sizes: Iterable[Size]) -> Size:
        first, *others = [size for size in sizes if size != 1] or [1]
        for other in others:
            if other != first:
                self._symbols.equate(first, other)
        return first

    def _constant(self, node: Node) -> list[Sequence[Size]]:
        if node.constant is None:
            raise UnsupportedError
        return [[dim.size for dim in node.constant.tensor_shape.dim]]

    def _read(self, node: Node) -> list[Sequence[Size]]:
        return [self._variable_shape(node.inputs[0])]

    def _variable_shape(self, handle: Tensor) -> Shape:
        variable = handle.node.variable
        # A variable of unknown rank is recorded as a scalar.
        if variable is None or not variable.shape:
            raise UnsupportedError
        return tuple(map(self._size, variable.shape))

    def _kept(self, node: Node) -> list[Sequence[Size]]:
        return [self.shape(node.inputs[0])]

    def _all_kept(self, node: Node) -> list[Sequence[Size] | None]:
        return [self._shapes.get(tensor) for tensor in node.inputs]

    def _ensured(self, node: Node) -> list[Sequence[Size]]:
        shape = self.shape(node.inputs[0])
        for size, dim in zip(shape, node.attr("shape").shape.dim, strict=True):
            self._symbols.equate(size, self._size(dim.size))
        return [shape]

    def _elementwise(self, node: Node) -> list[Sequence[Size]]:
        return [self._broadcast([self.shape(tensor) for tensor in node.inputs])]

    def _select(self, node: Node) -> list[Sequence[Size]]:
        condition, *branches = map(self.shape, node.inputs)
        return [self._broadcast([*branches, condition + (1,) * (len(branches[0]) - len(condition))])]

    def _reshape(self, node: Node) -> list[Sequence[Size]]:
        total, wanted = product(self.shape(node.inputs[0])), list(vector(self.value(node.inputs[1])))
        open_axes = [axis for axis, size in enumerate(wanted) if size in (-1, UNDETERMINED)]
        if len(open_axes) == 1:
            (axis,) = open_axes
            wanted[axis] = quotient(total, product(wanted[:axis] + wanted[axis + 1 :]))
        shape = [self._size(size) for size in wanted]
        self._symbols.equate(total, product(shape))
        return [shape]

    def _expand_dims(self, node: Node) -> list[Sequence[Size]]:
        shape = self.shape(node.inputs[0])
        (axis,) = self.axes(node.inputs[1], len(shape) + 1)
        return [(*shape[:axis], 1, *shape[axis:])]

    def _squeeze(self, node: Node) -> list[Sequence[Size]]:
        shape = self.shape(node.inputs[0])
        axes = [range(len(shape))[axis] for axis in node.attr("squeeze_dims").list.i]
        if not axes and not all(isinstance(size, int) for size in shape):
            raise UnsupportedError
        for axis in axes:
            self._symbols.equate(shape[axis], 1)
        return [[size for axis, size in enumerate(shape) if (axis not in axes if axes else size != 1)]]

    def _transpose(self, node: Node) -> list[Sequence[Size]]:
        shape = self.shape(node.inputs[0])
        return [[shape[axis] for axis in self.axes(node.inputs[1], len(shape))]]

    def _contract(self, node: Node) -> list[Sequence[Size]]:
        shapes = [self.shape(tensor) for tensor in node.inputs]
        inputs, output = ops.contraction(node, shapes)
        met: dict[str, list[Size]] = {}
        for labels, shape in zip(inputs, shapes, strict=True):
            for label, size in zip(labels, shape, strict=True):
                met.setdefault(label, []).append(size)
        sizes = {label: self._meet(each) for label, each in met.items()}
        return [[sizes[label] for label in output]]

    def _reduce(self, node: Node) -> list[Sequence[Size]]:
        shape = self.shape(node.inputs[0])
        axes, keeps = self.axes(node.inputs[1], len(shape)), node.attr("keep_dims").b
        return [[1 if axis in axes else size for axis, size in enumerate(shape) if keeps or axis not in axes]]

    def _slice(self, node: Node) -> list[Sequence[Size]]:
        sizes, shape = list(self.shape(node.inputs[0])), []
        for index in self.indices(node):
            size = 1 if index is None else sizes.pop(0)
            if index is None or isinstance(index, slice):
                shape.append(self._length(size, index or WHOLE))
        return [shape]

    def _length(self, size: Size, index: slice) -> Size:
        if index.step == 1 and index.start in (None, 0):
            if index.stop in (None, size):
                return size
            if index.stop == 1:
                return 1
        with suppress(UnsupportedError, TypeError):
            return len(range(known(size))[index])
        return self._symbols.fresh()

    def _split(self, node: Node) -> list[Sequence[Size]]:
        tensor, axis_tensor = (node.inputs[1], node.inputs[0]) if node.op == "Split" else node.inputs[::2]
        shape, count = self.shape(tensor), node.attr("num_split").i
        (axis,) = self.axes(axis_tensor, len(shape))
        if node.op == "Split":
            lengths = [self._size(quotient(shape[axis], count))] * len(node.ports())
        else:
            stated = integers(self.value(node.inputs[1]))
            total = known(shape[axis])
            lengths = [total - sum(stated) - 1 if length < 0 else length for length in stated]
        return [(*shape[:axis], length, *shape[axis + 1 :]) for length in lengths]

    def _unpack(self, node: Node) -> list[Sequence[Size]]:
        shape = list(self.shape(node.inputs[0]))
        self._symbols.equate(shape.pop(node.attr("axis").i), node.attr("num").i)
        return [shape] * len(node.ports())

    def _pack(self, node: Node) -> list[Sequence[Size]]:
        shape = self._broadcast(map(self.shape, node.inputs))
        shape.insert(range(len(shape) + 1)[node.attr("axis").i], len(node.inputs))
        return [shape]

    def _concat(self, node: Node) -> list[Sequence[Size]]:
        columns = list(zip(*map(self.shape, node.inputs[:-1]), strict=True))
        (axis,) = self.axes(node.inputs[-1], len(columns))
        factors, symbols = zip(*map(parts, columns[axis]), strict=True)
        unit = Unknown(1, symbols[0]) if symbols[0] else 1
        joined = unit * sum(factors) if len(set(symbols)) == 1 else self._symbols.fresh()
        return [[joined if position == axis else self._meet(sizes) for position, sizes in enumerate(columns)]]

    def _gather(self, node: Node) -> list[Sequence[Size]]:
        table = (self._variable_shape if node.op == "ResourceGather" else self.shape)(node.inputs[0])
        batch_dims = node.attr("batch_dims").i
        (axis,) = self.axes(node.inputs[2], len(table)) if node.op == "GatherV2" else (batch_dims,)
        return [table[:axis] + self.shape(node.inputs[1])[batch_dims:] + table[axis + 1 :]]

    def _one_hot(self, node: Node) -> list[Sequence[Size]]:
        shape = list(self.shape(node.inputs[0]))
        shape.insert(range(len(shape) + 1)[node.attr("axis").i], self._size(self.value(node.inputs[1])))
        return [shape]

    def _given(self, node: Node) -> list[Sequence[Size]]:
        return [[self._size(size) for size in self.value(node.inputs[node.op == "BroadcastTo"])]]

    def _broadcast_to(self, node: Node) -> list[Sequence[Size]]:
        return [self._broadcast([tuple(self._given(node)[0]), self.shape(node.inputs[0])])]

    def _tile(self, node: Node) -> list[Sequence[Size]]:
        pairs = zip(self.shape(node.inputs[0]), self.value(node.inputs[1]), strict=True)
        return [[size * self._size(count) for size, count in pairs]]

    def _range(self, node: Node) -> list[Sequence[Size]]:
        start, stop, step = map(self.value, node.inputs)
        return [[self._size(stop) if (start, step) == (0, 1) else len(range(*integers((start, stop, step))))]]


def _is_sane(size: Size) -> bool:
    factor, symbols = parts(size)
    return 0 <= factor < 2**62 and len(symbols) <= MAX_RANK


def _slice_of(start: Small, length: Small) -> slice:
    if length == -1 or start == 0:
        return slice(start, None if length == -1 else length, 1)
    return slice(start, start + length if type(start) is int and type(length) is int else UNDETERMINED, 1)


_MEASURES: dict[str, Callable[[Shape], Small]] = {"Shape": tuple, "Size": product, "Rank": len}
_RULES: dict[str, Callable[[Shapes, Node], Sequence[Sequence[Size] | None]]] = {
    **dict.fromkeys(ops.SHAPE_KEEPING, Shapes._kept),
    **dict.fromkeys(ops.ELEMENTWISE, Shapes._elementwise),
    **dict.fromkeys(ops.CONTRACTIONS, Shapes._contract),
    **dict.fromkeys(ops.REDUCTIONS, Shapes._reduce),
    **dict.fromkeys(ops.GATHERS, Shapes._gather),
    "BroadcastTo": Shapes._broadcast_to,
    "ConcatV2": Shapes._concat,
    "Const": Shapes._constant,
    "EnsureShape": Shapes._ensured,
    "ExpandDims": Shapes._expand_dims,
    "Fill": Shapes._given,
    "IdentityN": Shapes._all_kept,
    "OneHot": Shapes._one_hot,
    "Pack": Shapes._pack,
    "RandomUniform": Shapes._given,
    "Range": Shapes._range,
    "ReadVariableOp": Shapes._read,
    "Reshape": Shapes._reshape,
    "Select": Shapes._select,
    "Slice": Shapes._slice,
    "Split": Shapes._split,
    "SplitV": Shapes._split,
    "Squeeze": Shapes._squeeze,
    "StridedSlice": Shapes._slice,
    "Tile": Shapes._tile,
    "Transpose": Shapes._transpose,
    "Unpack": Shapes._unpack,
}
