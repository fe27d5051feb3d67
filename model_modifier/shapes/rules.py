"""Works out the shapes of a node's outputs from those of its inputs.

Two unknown sizes that meet in a broadcast are taken to be equal. One of them may be 1 at run time instead, so nodes
that are added to a graph take their sizes from the tensor at hand wherever they can.
"""

import itertools
from collections.abc import Callable, Collection, Container, Iterable, Sequence
from contextlib import suppress
from functools import partial

from tensorflow.core.framework.types_pb2 import DT_RESOURCE

from model_modifier.graph import ops
from model_modifier.graph.body import ARGUMENT, Node, Tensor
from model_modifier.graph.control_flow import ENTRANCES, MERGES, contexts, entered, turns_a_loop
from model_modifier.graph.unsupported import UnsupportedError
from model_modifier.shapes.constants import UNDETERMINED, integers, vector
from model_modifier.shapes.folding import Folder
from model_modifier.shapes.shapes import Shapes
from model_modifier.shapes.sizes import Shape, Size, known, product, quotient, total
from model_modifier.shapes.slices import WHOLE, taken
from model_modifier.shapes.stated import REJECTIONS, recorded_shapes

_MOST_ATTEMPTS = 4
_Varying = dict[Node, set[int]]
"""For the `Merge` of each variable of a loop that keeps its rank, the dimensions that change."""

Outputs = Sequence[Sequence[Size] | None]
"""The shape of each output of a node, or None where not even its rank is known."""


def infer_shapes(nodes: Collection[Node], assumed_rank: int | None, trusted: Container[Node] | None) -> Shapes:
    """A loop's variables are taken to keep their sizes. Where a turn shows that one does not, this starts over."""
    conditional = contexts(nodes)
    varying: _Varying = {node: set() for node in conditional if node.op in MERGES and turns_a_loop(node)}
    for attempt in itertools.count(1):
        shapes = Shapes(assumed_rank, trusted, conditional)
        _infer(shapes, nodes, varying)
        found = {node: dims | more for node, dims in varying.items() if (more := _changed(shapes, node)) is not None}
        if found == varying:
            break
        varying = found if attempt < _MOST_ATTEMPTS else {}
    return shapes


def _changed(shapes: Shapes, merge: Node) -> set[int] | None:
    """The dimensions of a loop's variable that a turn changes. None if it may change the rank."""
    tensors = [merge.output, *merge.inputs]
    if not all(map(shapes.has_shape, tensors)) or len({len(shapes.shape(tensor)) for tensor in tensors}) > 1:
        return None
    return {dim for dim, sizes in enumerate(zip(*map(shapes.shape, tensors), strict=True)) if len({*sizes}) > 1}


def _first_turn(shapes: Shapes, merge: Node, varying: set[int]) -> Outputs:
    first = _all_kept(shapes, merge)[0] if merge.inputs else None
    return [first and [shapes.size() if dim in varying else size for dim, size in enumerate(first)]]


def _have_one_shape(shapes: Shapes, tensors: Sequence[Tensor]) -> bool:
    return all(map(shapes.has_shape, tensors)) and len({*map(shapes.shape, tensors)}) == 1


def _infer(shapes: Shapes, nodes: Iterable[Node], varying: _Varying) -> None:
    folder, assumed_rank = Folder(shapes), shapes.assumed_rank
    for node in nodes:
        for tensor in node.inputs:
            if not shapes.has_shape(tensor) and _comes_from_outside(tensor):
                shapes.lacks_ranks = True
                if assumed_rank is not None:
                    shapes.set_shape(tensor, [shapes.size() for _ in range(assumed_rank)])
        if folder.fold_small(node):
            continue
        for port, shape in enumerate(
            _first_turn(shapes, node, varying[node]) if node in varying else _outputs(shapes, node)
        ):
            if shape is not None:
                shapes.set_shape(Tensor(node, port), shape)
        folder.fold_large(node)


def _comes_from_outside(tensor: Tensor) -> bool:
    node = tensor.node
    return node.is_fed or (node.op == ARGUMENT and tensor.dtype != DT_RESOURCE) or tensor.port in node.foreign_types


def _outputs(shapes: Shapes, node: Node) -> Outputs:
    if node.constant is not None:
        return [[dim.size for dim in node.constant.tensor_shape.dim]]
    if node.op in _RULES and not node.is_fed:
        with suppress(UnsupportedError):
            return shapes.apply(partial(_RULES[node.op], shapes, node), node)
    stated = recorded_shapes(node)
    if stated is None:
        with suppress(*REJECTIONS):
            stated = shapes.inferred(node)
    return [None if shape is None else [*map(shapes.size, shape)] for shape in stated or ()]


def _variable_shape(shapes: Shapes, handle: Tensor) -> Shape:
    variable = entered(handle).node.variable
    # A variable of unknown rank is recorded as a scalar.
    if variable is None or not variable.shape:
        raise UnsupportedError("the shape of its variable is not known")
    return tuple(map(shapes.size, variable.shape))


def _listed_shape(shapes: Shapes, tensor: Tensor) -> list[Size]:
    return [shapes.size(size) for size in vector(shapes.value(tensor))]


def _inserted(shape: Sequence[Size], axis: int, size: Size) -> Shape:
    """A negative axis counts from the end of the result."""
    at = range(len(shape) + 1)[axis]
    return (*shape[:at], size, *shape[at:])


def _read(shapes: Shapes, node: Node) -> Outputs:
    return [_variable_shape(shapes, node.inputs[0])]


def _kept(shapes: Shapes, node: Node) -> Outputs:
    return [shapes.shape(node.inputs[0])]


def _stand_in(shapes: Shapes, node: Node) -> Outputs:
    """`equal` has triples of an input, one of its dimensions, and the dimension of the first input that it equals."""
    shape, numbers = shapes.shape(node.inputs[0]), node.attr("equal").list.i
    for position, dim, own in zip(numbers[::3], numbers[1::3], numbers[2::3], strict=True):
        if shapes.has_shape(node.inputs[position]):
            shapes.equate(node, shapes.shape(node.inputs[position])[dim], shape[own])
    return [shape]


def _all_kept(shapes: Shapes, node: Node) -> Outputs:
    return [shapes.shape(tensor) if shapes.has_shape(tensor) else None for tensor in node.inputs]


def _passed_on(shapes: Shapes, node: Node) -> Outputs:
    return [shapes.shape(node.inputs[0])] * len(node.outputs)


def _merged(shapes: Shapes, node: Node) -> Outputs:
    if not _have_one_shape(shapes, node.inputs):
        raise UnsupportedError("its branches differ in shape")
    return [shapes.shape(node.inputs[0]), ()]


def _ensured(shapes: Shapes, node: Node) -> Outputs:
    shape = shapes.shape(node.inputs[0])
    for size, dim in zip(shape, node.attr("shape").shape.dim, strict=False):
        shapes.equate(node, size, shapes.size(dim.size))
    return [shape]


def _elementwise(shapes: Shapes, node: Node) -> Outputs:
    return [shapes.broadcast(node, map(shapes.shape, node.inputs))]


def _select(shapes: Shapes, node: Node) -> Outputs:
    """Unlike that of `SelectV2`, its condition lines up with the first dimension."""
    condition, *branches = map(shapes.shape, node.inputs)
    return [shapes.broadcast(node, [*branches, condition + (1,) * (len(branches[0]) - len(condition))])]


def _reshape(shapes: Shapes, node: Node) -> Outputs:
    count, wanted = product(shapes.shape(node.inputs[0])), list(vector(shapes.value(node.inputs[1], presuming=True)))
    open_axes = [axis for axis, size in enumerate(wanted) if size in (-1, UNDETERMINED)]
    if len(open_axes) == 1:
        (axis,) = open_axes
        wanted[axis] = quotient(count, product(wanted[:axis] + wanted[axis + 1 :]))
    shape = [shapes.size(size) for size in wanted]
    shapes.equate(node, count, product(shape))
    return [shape]


def _expand_dims(shapes: Shapes, node: Node) -> Outputs:
    (axis,) = integers(shapes.value(node.inputs[1]))
    return [_inserted(shapes.shape(node.inputs[0]), axis, 1)]


def _squeeze(shapes: Shapes, node: Node) -> Outputs:
    shape = shapes.shape(node.inputs[0])
    axes = [range(len(shape))[axis] for axis in node.attr("squeeze_dims").list.i]
    if not axes:
        return [[size for size in map(known, shape) if size != 1]]
    for axis in axes:
        shapes.equate(node, shape[axis], 1)
    return [[size for axis, size in enumerate(shape) if axis not in axes]]


def _transpose(shapes: Shapes, node: Node) -> Outputs:
    shape = shapes.shape(node.inputs[0])
    return [[shape[axis] for axis in shapes.axes(node.inputs[1], len(shape))]]


def _contract(shapes: Shapes, node: Node) -> Outputs:
    operands = [shapes.shape(tensor) for tensor in node.inputs]
    inputs, output = ops.contraction(node, operands)
    met: dict[str, list[Size]] = {}
    for labels, shape in zip(inputs, operands, strict=True):
        for label, size in zip(labels, shape, strict=True):
            met.setdefault(label, []).append(size)
    sizes = {label: shapes.meet(node, own) for label, own in met.items()}
    return [[sizes[label] for label in output]]


def _reduce(shapes: Shapes, node: Node) -> Outputs:
    shape = shapes.shape(node.inputs[0])
    axes, keeps = shapes.axes(node.inputs[1], len(shape)), node.attr("keep_dims").b
    return [[1 if axis in axes else size for axis, size in enumerate(shape) if keeps or axis not in axes]]


def _slice(shapes: Shapes, node: Node) -> Outputs:
    sizes, shape = list(shapes.shape(node.inputs[0])), []
    for index in shapes.indices(node):
        size = 1 if index is None else sizes.pop(0)
        if index is None or isinstance(index, slice):
            shape.append(shapes.size(_length(size, index or WHOLE)))
    return [shape]


def _length(size: Size, index: slice) -> Size | None:
    if index.step == 1 and index.start in (None, 0):
        if index.stop in (None, size):
            return size
        if index.stop == 1:
            return 1
    with suppress(UnsupportedError):
        return len(taken(size, index))
    return None


def _split(shapes: Shapes, node: Node) -> Outputs:
    tensor, dim = shapes.split_input(node)
    shape = shapes.shape(tensor)
    if node.op == "Split":
        lengths = [shapes.size(quotient(shape[dim], node.attr("num_split").i))] * len(node.outputs)
    else:
        stated = integers(shapes.value(node.inputs[1]))
        rest = known(shape[dim]) - sum(length for length in stated if length >= 0)
        lengths = [rest if length < 0 else length for length in stated]
    return [(*shape[:dim], length, *shape[dim + 1 :]) for length in lengths]


def _unpack(shapes: Shapes, node: Node) -> Outputs:
    tensor, dim = shapes.split_input(node)
    shape = list(shapes.shape(tensor))
    shapes.equate(node, shape.pop(dim), node.attr("num").i)
    return [shape] * len(node.outputs)


def _pack(shapes: Shapes, node: Node) -> Outputs:
    shape = shapes.broadcast(node, map(shapes.shape, node.inputs))
    return [_inserted(shape, node.attr("axis").i, len(node.inputs))]


def _concat(shapes: Shapes, node: Node) -> Outputs:
    columns = list(zip(*map(shapes.shape, node.inputs[:-1]), strict=True))
    (axis,) = shapes.axes(node.inputs[-1], len(columns))
    joined = shapes.size(total(columns[axis]))
    return [[joined if dim == axis else shapes.meet(node, sizes) for dim, sizes in enumerate(columns)]]


def _gather(shapes: Shapes, node: Node) -> Outputs:
    source, indices = node.inputs[0], shapes.shape(node.inputs[1])
    table = _variable_shape(shapes, source) if node.op == "ResourceGather" else shapes.shape(source)
    batch_dims = node.attr("batch_dims").i
    (axis,) = shapes.axes(node.inputs[2], len(table)) if node.op == "GatherV2" else (batch_dims,)
    return [table[:axis] + indices[batch_dims:] + table[axis + 1 :]]


def _one_hot(shapes: Shapes, node: Node) -> Outputs:
    depth = shapes.size(shapes.value(node.inputs[1]))
    return [_inserted(shapes.shape(node.inputs[0]), node.attr("axis").i, depth)]


def _filled(shapes: Shapes, node: Node) -> Outputs:
    return [_listed_shape(shapes, node.inputs[0])]


def _broadcast_to(shapes: Shapes, node: Node) -> Outputs:
    return [shapes.broadcast(node, [_listed_shape(shapes, node.inputs[1]), shapes.shape(node.inputs[0])])]


def _tile(shapes: Shapes, node: Node) -> Outputs:
    pairs = zip(shapes.shape(node.inputs[0]), _listed_shape(shapes, node.inputs[1]), strict=True)
    return [[size * count for size, count in pairs]]


def _range(shapes: Shapes, node: Node) -> Outputs:
    start, stop, step = map(shapes.value, node.inputs)
    if (start, step) == (0, 1) and not isinstance(stop, float):
        return [[shapes.size(stop)]]
    return [[len(range(*integers((start, stop, step))))]]


_RULES: dict[str, Callable[[Shapes, Node], Outputs]] = {
    **dict.fromkeys(ops.SHAPE_KEEPING, _kept),
    **dict.fromkeys(ops.ELEMENTWISE, _elementwise),
    **dict.fromkeys(ops.CONTRACTIONS, _contract),
    **dict.fromkeys(ops.REDUCTIONS, _reduce),
    **dict.fromkeys(ops.GATHERS, _gather),
    ops.STAND_IN: _stand_in,
    **dict.fromkeys([*ENTRANCES, "Exit", "NextIteration"], _passed_on),
    **dict.fromkeys(MERGES, _merged),
    "BroadcastTo": _broadcast_to,
    "ConcatV2": _concat,
    "EnsureShape": _ensured,
    "ExpandDims": _expand_dims,
    "Fill": _filled,
    "IdentityN": _all_kept,
    "OneHot": _one_hot,
    "Pack": _pack,
    "RandomUniform": _filled,
    "Range": _range,
    "ReadVariableOp": _read,
    "Reshape": _reshape,
    "Select": _select,
    "Slice": _slice,
    "Split": _split,
    "SplitV": _split,
    "Squeeze": _squeeze,
    "StridedSlice": _slice,
    "Tile": _tile,
    "Transpose": _transpose,
    "Unpack": _unpack,
}
