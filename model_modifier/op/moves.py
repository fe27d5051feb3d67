"""Reads the nodes around a BertOp that compute nothing, as the runtime's moves."""

from collections.abc import Callable, Container
from typing import Any

import tensorflow as tf

from model_modifier.graph import ops
from model_modifier.graph.body import Node, Tensor
from model_modifier.graph.unsupported import UnsupportedError
from model_modifier.shapes.constants import integers
from model_modifier.shapes.shapes import Shapes
from model_modifier.shapes.sizes import known
from model_modifier.shapes.slices import Index
from model_modifier_runtime.moves import DTYPES, Move

Step = tuple[Tensor, list[Move]]
"""The tensor that is moved, and how."""


def moves_to(tensor: Tensor, shapes: Shapes, starts: Container[Node]) -> Step:
    """Goes back from `tensor` as far as there are only moves, or to one of `starts`."""
    moves: list[Move] = []
    while (node := tensor.node) not in starts and node.op in _READERS and not node.is_fed:
        try:
            tensor, earlier = _READERS[node.op](tensor, shapes)
        except UnsupportedError:
            break
        moves = earlier + moves
    return tensor, moves


def _cast(tensor: Tensor, shapes: Shapes) -> Step:
    """NumPy and TensorFlow may round or overflow differently from floats to integers."""
    (source,) = tensor.node.inputs
    before, after = tf.as_dtype(source.dtype), tf.as_dtype(tensor.dtype)
    if after.name not in DTYPES or tensor.node.attr("Truncate").b or (before.is_floating and after.is_integer):
        raise UnsupportedError("it rounds")
    return source, [{"op": "cast", "dtype": after.name}]


def _reshape(tensor: Tensor, shapes: Shapes) -> Step:
    source = tensor.node.inputs[0]
    before, after = shapes.shape(source), shapes.shape(tensor)
    if sum(not isinstance(size, int) for size in after) <= 1:
        return source, [{"op": "reshape", "shape": [size if isinstance(size, int) else -1 for size in after]}]
    if [size for size in before if size != 1] != [size for size in after if size != 1]:
        raise UnsupportedError("it mixes sizes that are known only at run time")
    dropped, added = ([axis for axis, size in enumerate(shape) if size == 1] for shape in (before, after))
    squeezes: list[Move] = [{"op": "squeeze", "axes": dropped}] if dropped else []
    return source, [*squeezes, *({"op": "expand_dims", "axis": axis} for axis in added)]


def _expand_dims(tensor: Tensor, shapes: Shapes) -> Step:
    source, axis = tensor.node.inputs
    return source, [{"op": "expand_dims", "axis": integers(shapes.value(axis))[0]}]


def _squeeze(tensor: Tensor, shapes: Shapes) -> Step:
    return tensor.node.inputs[0], [{"op": "squeeze", "axes": list(tensor.node.attr("squeeze_dims").list.i)}]


def _transpose(tensor: Tensor, shapes: Shapes) -> Step:
    source, order = tensor.node.inputs
    return source, [{"op": "transpose", "order": list(integers(shapes.value(order)))}]


def _slice(tensor: Tensor, shapes: Shapes) -> Step:
    return tensor.node.inputs[0], [{"op": "index", "items": list(map(_item, shapes.indices(tensor.node)))}]


def _part(tensor: Tensor, shapes: Shapes) -> Step:
    node = tensor.node
    source, axis = shapes.split_input(node)
    index: Index = tensor.port
    if node.op != "Unpack":
        *earlier, size = (known(shapes.shape(part)[axis]) for part in node.outputs[: tensor.port + 1])
        index = slice(sum(earlier), sum(earlier) + size)
    return source, [{"op": "index", "items": list(map(_item, [*[slice(None)] * axis, index]))}]


def _item(index: Index) -> Any:
    if isinstance(index, slice):
        return [_item(bound) for bound in (index.start, index.stop, index.step)]
    return None if index is None else integers(index)[0]


_READERS: dict[str, Callable[[Tensor, Shapes], Step]] = {
    **dict.fromkeys(
        [*ops.IDENTITIES, "IdentityN", "EnsureShape"], lambda tensor, _: (tensor.node.inputs[tensor.port], [])
    ),
    "Cast": _cast,
    "OnesLike": lambda tensor, _: (tensor.node.inputs[0], [{"op": "fill", "value": 1}]),
    "ZerosLike": lambda tensor, _: (tensor.node.inputs[0], [{"op": "fill", "value": 0}]),
    "Reshape": _reshape,
    "ExpandDims": _expand_dims,
    "Squeeze": _squeeze,
    "Transpose": _transpose,
    **dict.fromkeys(["StridedSlice", "Slice"], _slice),
    **dict.fromkeys(["Split", "SplitV", "Unpack"], _part),
}
