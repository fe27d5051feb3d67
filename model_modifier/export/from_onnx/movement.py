"""The rules for ONNX's ops that make, move or pick elements."""

import itertools
import math
from collections.abc import Callable, Sequence

import numpy as np
import tensorflow as tf

from model_modifier.export.from_onnx.values import INT32, ConversionError, Node, Size, Sizes, Value, is_same


def _shape(node: Node) -> Sizes:
    return Sizes(tuple(node.shape()[node.attributes.get("start") : node.attributes.get("end")]))


def _reshape(node: Node) -> tf.Tensor:
    if node.result_shape is not None:
        return tf.reshape(node.tensor(), node.result_shape)
    copies_zeros = not node.attributes.get("allowzero")
    sizes = [
        node.shape()[axis] if copies_zeros and is_same(size, 0) else size for axis, size in enumerate(node.sizes(1))
    ]
    return tf.reshape(node.tensor(), sizes)


def _flatten(node: Node) -> tf.Tensor:
    axis, shape = node.attributes.get("axis", 1), node.shape()
    return tf.reshape(node.tensor(), [math.prod(shape[:axis]), math.prod(shape[axis:])])


def _unsqueeze(node: Node) -> tf.Tensor:
    x, axes = node.tensor(), node.constants(1, "axes") or []
    for axis in sorted(axis % (node.rank() + len(axes)) for axis in axes):
        x = tf.expand_dims(x, axis)
    return x


def _squeeze(node: Node) -> tf.Tensor:
    if not (axes := node.constants(1, "axes")) and not node.tensor().shape.is_fully_defined():
        raise ConversionError("it drops every axis of size 1, so its rank depends on the input")
    return tf.squeeze(node.tensor(), axes)


def _transpose(node: Node) -> Value:
    order = node.attributes.get("perm")
    return node.inputs[0] if order == list(range(node.rank())) else tf.transpose(node.tensor(), order)


def _expand(node: Node) -> Value:
    """Either operand may have the larger size."""

    def broadcast(own: Size, given: Size) -> Size:
        if is_same(given, 1) or is_same(own, given):
            return own
        if is_same(own, 1) or isinstance(given, int):
            return given
        return own if isinstance(own, int) else tf.maximum(own, given)

    pairs = itertools.zip_longest(reversed(node.shape()), reversed(node.sizes(1)), fillvalue=1)
    return _broadcast(node, node.inputs[0], node.result_shape or [broadcast(*pair) for pair in pairs][::-1])


def _broadcast(node: Node, value: Value, shape: Sequence[Size]) -> Value:
    own = node.scope.shape(value)
    if len(own) == len(shape) and all(map(is_same, own, shape)):
        return value
    result = tf.broadcast_to(node.scope.tensor(value), shape)
    node.scope.declare(result, shape)
    return result


def _fill(node: Node) -> tf.Tensor:
    return tf.fill(node.sizes(0), node.attributes.get("value", np.zeros(1, np.float32)).reshape(()))


def _slice(node: Node) -> Value:
    starts, ends = node.sizes(1), node.sizes(2)
    axes, steps = node.constants(3) or range(len(starts)), node.constants(4) or [1] * len(starts)
    index = [slice(None)] * node.rank()
    for axis, start, end, step in zip(axes, starts, ends, steps, strict=True):
        is_open = is_same(end, INT32.max) or is_same(end, node.shape()[axis]) if step > 0 else is_same(end, INT32.min)
        if not (is_same(start, 0) and is_open and step == 1):
            index[axis] = slice(start, None if is_open else end, step)
    return node.inputs[0] if all(part.step is None for part in index) else node.tensor()[tuple(index)]


def _split(node: Node) -> list[tf.Tensor]:
    axis, count = node.attributes.get("axis", 0), node.output_count
    if node.has(1) or "split" in node.attributes:
        return tf.split(node.tensor(), node.sizes(1) if node.has(1) else node.attributes["split"], axis)
    size = node.shape()[axis]
    parts = _parts(size, -(-size // count)) if isinstance(size, int) and size % count else count
    return tf.split(node.tensor(), parts, axis)


def _split_to_sequence(node: Node) -> list[list[tf.Tensor]]:
    axis = node.attributes.get("axis", 0)
    size = node.shape()[axis]
    if node.has(1) and node.rank(1):
        return [tf.split(node.tensor(), node.sizes(1), axis)]
    if not isinstance(size, int):
        raise ConversionError("the number of its parts depends on the input")
    if not node.has(1) and not node.attributes.get("keepdims", 1):
        return [tf.unstack(node.tensor(), axis=axis)]
    return [tf.split(node.tensor(), _parts(size, (node.constants(1) or [1])[0]), axis)]


def _parts(size: int, part: int) -> list[int]:
    return [min(part, size - start) for start in range(0, size, part)]


def _gather(node: Node) -> tf.Tensor:
    """A negative index that is computed at run time gives TensorFlow's error."""
    axis, indices = node.attributes.get("axis", 0) % node.rank(), node.inputs[1]
    if not isinstance(indices, np.ndarray):
        return tf.gather(node.tensor(), node.tensor(1), axis=axis)
    if not indices.ndim:
        return node.tensor()[(*[slice(None)] * axis, int(indices))]
    if (indices < 0).any():
        indices = tf.where(indices < 0, indices + node.shape()[axis], indices)
    return tf.gather(node.tensor(), indices, axis=axis)


def _gather_elements(node: Node) -> tf.Tensor:
    last = node.rank() - 1
    axis = node.attributes.get("axis", 0) % node.rank()
    x, indices = node.tensors()
    if axis == last:
        return tf.gather(x, indices, batch_dims=last)
    swap = [last if other == axis else axis if other == last else other for other in range(node.rank())]
    return tf.transpose(tf.gather(tf.transpose(x, swap), tf.transpose(indices, swap), batch_dims=last), swap)


def _gather_nd(node: Node) -> Value:
    """`transformers` broadcasts a mask by indexing it with ranges. That is spelled as the broadcast that it is."""
    indices, batch_dims = node.tensor(1), node.attributes.get("batch_dims", 0)
    is_joined = not tf.executing_eagerly() and indices.op.type == "ConcatV2" and not batch_dims
    ranges = [_range_along(part) for part in indices.op.inputs[:-1]] if is_joined else []
    axes = [axis for axis, _ in ranges]
    is_whole = len(ranges) == node.rank() and all(map(is_same, node.shape(), (size for _, size in ranges)))
    if not (is_whole and axes == sorted(set(axes)) and axes[-1] < node.rank(1) - 1):
        return tf.gather_nd(node.tensor(), indices, batch_dims)
    sizes = [dict(ranges).get(axis, 1) for axis in range(node.rank(1) - 1)]
    spread = node.tensor()[tuple(slice(None) if axis in axes else None for axis in range(len(sizes)))]
    node.scope.declare(spread, sizes)
    part = indices.op.inputs[0]
    shape = node.scope.shape(part.op.inputs[0]) if part.op.type == "ExpandDims" else node.shape(1)[:-1]
    return _broadcast(node, spread, shape)


def _range_along(tensor: tf.Tensor) -> tuple[int, Size]:
    """The axis along which a tensor counts from 0, and the count. The count is None for any other tensor."""
    op = tensor.op
    if op.type == "Range" and (tf.get_static_value(op.inputs[0]), tf.get_static_value(op.inputs[2])) == (0, 1):
        return 0, op.inputs[1]
    if op.type not in ("BroadcastTo", "ExpandDims"):
        return 0, None
    axis, size = _range_along(op.inputs[0])
    if op.type == "BroadcastTo":
        return axis + tensor.shape.rank - op.inputs[0].shape.rank, size
    return axis + int(tf.get_static_value(op.inputs[1]) <= axis), size


def _scatter_nd(node: Node) -> tf.Tensor:
    if node.attributes.get("reduction", b"none") != b"none":
        raise ConversionError("it reduces the elements that meet")
    return tf.tensor_scatter_nd_update(*node.tensors())


def _pad(node: Node) -> tf.Tensor:
    mode = node.attributes.get("mode", b"constant").decode()
    if mode not in ("constant", "reflect"):
        raise ConversionError(f"it pads in the mode {mode!r}")
    sizes, axes = node.sizes(1), node.constants(3) or range(node.rank())
    pads: list[tuple[Size, Size]] = [(0, 0)] * node.rank()
    for axis, before, after in zip(axes, sizes[: len(axes)], sizes[len(axes) :], strict=True):
        pads[axis] = before, after
    return tf.pad(node.tensor(), pads, mode, tf.reshape(node.tensor(2), []) if node.has(2) else 0)


def _triangle(node: Node) -> tf.Tensor:
    x, (rows, columns) = node.tensor(), node.shape()[-2:]
    distance, diagonal = tf.range(columns) - tf.range(rows)[:, None], node.sizes(1)[0] if node.has(1) else 0
    is_kept = distance >= diagonal if node.attributes.get("upper", 1) else distance <= diagonal
    return tf.where(is_kept, x, tf.zeros([], x.dtype))


RULES: dict[str, Callable[[Node], Value]] = {
    "Concat": lambda node: tf.concat(node.tensors(), node.attributes["axis"]),
    "ConstantOfShape": _fill,
    "Dropout": lambda node: node.inputs[0],
    "Expand": _expand,
    "Flatten": _flatten,
    "Gather": _gather,
    "GatherElements": _gather_elements,
    "GatherND": _gather_nd,
    "Identity": lambda node: node.inputs[0],
    "Pad": _pad,
    "Range": lambda node: tf.range(*node.tensors()),
    "Reshape": _reshape,
    "ScatterND": _scatter_nd,
    "SequenceAt": lambda node: node.inputs[0][node.sizes(1)[0]],
    "Shape": _shape,
    "Size": lambda node: Sizes((math.prod(node.shape()),), is_scalar=True),
    "Slice": _slice,
    "Split": _split,
    "SplitToSequence": _split_to_sequence,
    "Squeeze": _squeeze,
    "Tile": lambda node: tf.tile(node.tensor(), node.sizes(1)),
    "Transpose": _transpose,
    "Trilu": _triangle,
    "Unsqueeze": _unsqueeze,
}
