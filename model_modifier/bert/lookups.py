"""Reads the ops that the normal form takes as given, where they look rows up in a table or count positions."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import tensorflow as tf
from tensorflow.core.framework.node_def_pb2 import NodeDef

from model_modifier.bert.draft import Parameter
from model_modifier.graph import ops
from model_modifier.graph.body import Node, Tensor
from model_modifier.graph.unsupported import UnsupportedError
from model_modifier.match.outcomes import Captured
from model_modifier.normal.emit import Emitter
from model_modifier.normal.form import NormalForm
from model_modifier.normal.layout import Layouts
from model_modifier.normal.terms import LEAF, Axis, Ref
from model_modifier.shapes.sizes import Size, known, parts, product
from model_modifier.verify.stored_values import is_stored, origin

Dims = list[list[tuple[Axis, Size]]]
"""For each dimension of a tensor, the axes that make it up, outermost first, each with its size."""


class Gather(NamedTuple):
    table: Parameter
    rows: int
    indices: Tensor
    index_dims: Dims


def dims_of(form: NormalForm, leaf: Ref) -> Dims:
    """How a leaf covers its tensor. Raises `UnsupportedError` if it is only a part of it."""
    view, shape = leaf.term.view, form.shapes.shape(leaf.term.view.tensor)
    dims: Dims = [[] for _ in shape]
    steps = zip(view.steps, leaf.axes, leaf.term.sizes, strict=True)
    for (dim, _), axis, size in sorted(steps, key=lambda step: (len(parts(step[0][1])[1]), parts(step[0][1])[0])):
        dims[dim].insert(0, (axis, size))
    if view.is_slice or tuple(product(size for _, size in axes) for axes in dims) != shape:
        raise UnsupportedError("only a part of a tensor is used")
    return dims


def along(form: NormalForm, tensor: Tensor, dims: Dims) -> Ref:
    """The tensor's term, with its axes named by `dims`."""
    if not form.has_value(tensor) or len(dims) != len(form.shapes.shape(tensor)):
        raise UnsupportedError(f"the shape of {tensor.node} is not known")
    axes = [axis for dim in dims for axis in dim]
    value = Layouts(form.algebra).reshape(form.value(tensor), tuple(size for _, size in axes))
    if any(len(value.dims[dim]) > 1 for dim, _ in value.places):
        raise UnsupportedError(f"{tensor.node} is laid out in another way than its reader")
    return Ref(value.term, tuple(axes[dim][0] for dim, _ in value.places))


def read_gather(form: NormalForm, emitter: Emitter, leaf: Ref, column: Axis) -> Gather:
    """A leaf that takes whole rows of a stored matrix, whose columns run along `column`."""
    node = leaf.term.view.tensor.node
    if node.op not in ops.GATHERS or node.is_fed or node.attr("batch_dims").i or not form.is_float(node.output):
        raise UnsupportedError(f"{node} is no lookup")
    *index_dims, columns = dims_of(form, leaf) or [[]]
    if [axis for axis, _ in columns] not in ([column], []) or not is_stored(node.inputs[0]):
        raise UnsupportedError(f"{node} does not take the rows of a stored table")
    if node.op == "GatherV2" and form.shapes.axes(node.inputs[2], 2) != [0]:
        raise UnsupportedError(f"{node} gathers along another axis")
    table, rows = _variable_table(emitter, node) if node.op == "ResourceGather" else _table(form, node.inputs[0])
    return Gather(table, rows, node.inputs[1], index_dims)


def read_first_rows(form: NormalForm, leaf: Ref, length: Size) -> tuple[Parameter, int, int]:
    """For a leaf `table[start : start + length]`: the table, how many rows it has, and `start`."""
    node = leaf.term.view.tensor.node
    if node.op not in ("Slice", "StridedSlice") or node.is_fed or not is_stored(node.inputs[0]):
        raise UnsupportedError(f"{node} is no lookup")
    shape, indices = form.shapes.shape(node.inputs[0]), [at for at in form.shapes.indices(node) if at is not None]
    kept = [(size, index) for size, index in zip(shape, indices, strict=True) if size != 1]
    names = [[axis for axis, _ in dim] for dim in dims_of(form, leaf) if dim]
    match kept, names:
        case [(_, slice(step=1) as rows), (width, slice(start=0 | None, step=1) as columns)], [["token"], ["channel"]]:
            start = rows.start or 0
            is_counted = type(start) is int and start >= 0 and _slice_length(form, node, rows, length) == 0
            if is_counted and columns.stop in (None, width):
                return *_table(form, node.inputs[0]), start
    raise UnsupportedError(f"{node} does not take one row for each position")


def first_position(form: NormalForm, tensor: Tensor, length: Size) -> int | None:
    """Where a tensor starts, if it counts up by one through `length` positions."""
    node = tensor.node
    if node.op == "Range" and not node.is_fed:
        start, _, step = map(form.shapes.value, node.inputs)
        if isinstance(start, int | float) and step == 1 and _past_length(form, node.inputs[1], length) == start:
            return int(start)
    counts = np.ravel(tf.make_ndarray(node.constant) if node.constant is not None else form.literal(tensor) or [])
    if counts.dtype.kind in "if" and counts.size == length and np.isfinite(counts[0]):
        return int(counts[0]) if np.array_equal(counts, int(counts[0]) + np.arange(counts.size)) else None
    return None


def _slice_length(form: NormalForm, node: Node, rows: slice, length: Size) -> int | None:
    """By how many the rows that a slice takes are more than `length`."""
    if not rows.start:
        return 0 if rows.stop == length else None
    bounds = node.inputs[2].node
    if bounds.op != "Pack":
        return None
    past = next((past for bound in bounds.inputs if (past := _past_length(form, bound, length)) is not None), None)
    return None if past is None else past - (rows.start if node.op == "StridedSlice" else 0)


def _past_length(form: NormalForm, tensor: Tensor, length: Size) -> int | None:
    """The c of a scalar `length + c`."""
    node, value = tensor.node, form.shapes.value(tensor)
    if isinstance(value, int | float) and type(length) is int and float(value).is_integer():
        return int(value) - length
    if value == length:
        return 0
    if node.op in ("Cast", *ops.IDENTITIES) and not node.is_fed:
        return _past_length(form, node.inputs[0], length)
    orders: Sequence = {"Add": [(0, 1, 1), (1, 0, 1)], "Sub": [(0, 1, -1)]}.get(node.op.removesuffix("V2"), [])
    for first, second, sign in () if node.is_fed else orders:
        addend = form.shapes.value(node.inputs[second])
        if type(addend) is int and (past := _past_length(form, node.inputs[first], length)) is not None:
            return past + sign * addend
    return None


def _table(form: NormalForm, tensor: Tensor) -> tuple[Parameter, int]:
    value = form.value(tensor) if form.has_value(tensor) else None
    dims = [dim for dim, sizes in enumerate(value.dims) if sizes] if value else []
    if value is None or value.term.op != LEAF or any(len(value.dims[dim]) > 1 for dim in dims):
        raise UnsupportedError(f"{tensor.node} is not a stored matrix")
    dims = [0, 1] if len(value.dims) == 2 else dims
    if len(dims) != 2:
        raise UnsupportedError(f"{tensor.node} is not a matrix")
    slots = tuple(dims.index(dim) for dim, _ in value.places)
    return Parameter.of(form, Captured(value.term, slots), 2), known(value.shape[dims[0]])


def _variable_table(emitter: Emitter, gather: Node) -> tuple[Parameter, int]:
    """A read of the whole variable, which waits for what the gather waited for. It copies nothing."""
    variable = origin(gather.inputs[0]).node.variable
    if variable is None or len(variable.shape) != 2 or min(variable.shape) < 1:
        raise UnsupportedError(f"{gather} does not read a matrix")
    read = emitter.node(NodeDef(op="ReadVariableOp", attr={"dtype": {"type": gather.output.dtype}}), gather.inputs[:1])
    read.node.controls = list(gather.controls)
    rows, columns = variable.shape
    return Parameter(read, variable.shape, 0, (columns, 1)), rows
