"""Gives a node its values: now if its inputs are known, part by part if they are sizes, and else as TensorFlow ops."""

import dataclasses

import numpy as np
import tensorflow as tf

from model_modifier.export.from_onnx import arithmetic, movement
from model_modifier.export.from_onnx.values import Node, Size, Sizes, Value, is_same

RULES = arithmetic.RULES | movement.RULES
_MOVES_SIZES = ("Concat", "Gather", "Reshape", "Slice", "Squeeze", "Unsqueeze")
_COMPUTES_SIZES = ("Abs", "Add", "Div", "Equal", "Max", "Min", "Mod", "Mul", "Neg", "Sub", "Where")


def evaluate(node: Node) -> list[Value]:
    if node.op in ("Cast", "CastLike") and _dtype(node.inputs[0]) == _wanted_dtype(node):
        return [node.inputs[0]]
    if node.op == "CastLike":
        node = dataclasses.replace(node, op="Cast", inputs=node.inputs[:1], attributes={"to": _wanted_dtype(node)})
    if is_constant(node):
        with tf.init_scope():
            return [_known(result) for result in _listed(RULES[node.op](node))]
    if all(map(_is_short, node.inputs)):
        if node.op in _COMPUTES_SIZES:
            return [_computed(node)]
        if node.op in _MOVES_SIZES and (moved := _moved(node)) is not None:
            return [moved]
    return [_known(result) if isinstance(result, Sizes) else result for result in _listed(RULES[node.op](node))]


def is_constant(node: Node) -> bool:
    return all(value is None or isinstance(value, np.ndarray) for value in node.inputs)


def _wanted_dtype(node: Node) -> tf.DType:
    return node.attributes["to"] if node.op == "Cast" else _dtype(node.inputs[1])


def _dtype(value: Value) -> tf.DType:
    return tf.as_dtype((next(filter(tf.is_tensor, value.items)) if isinstance(value, Sizes) else value).dtype)


def _listed(results: Value) -> list[Value]:
    return results if isinstance(results, list) else [results]


def _known(value: Value) -> Value:
    if isinstance(value, list):
        return list(map(_known, value))
    if not isinstance(value, Sizes):
        return np.asarray(value)
    if any(map(tf.is_tensor, value.items)):
        return value
    array = np.array(value.items, bool if value.items and isinstance(value.items[0], bool) else np.int32)
    return array.reshape(()) if value.is_scalar else array


def _is_short(value: Value) -> bool:
    is_array = isinstance(value, np.ndarray) and value.ndim < 2 and value.size <= 16 and value.dtype.kind in "ib"
    return is_array or value is None or isinstance(value, Sizes)


def _moved(node: Node) -> Value | None:
    """Runs the op on the positions of the sizes."""
    items: list[Size] = []
    inputs = list(node.inputs)
    for position in range(len(inputs) if node.op == "Concat" else 1):
        sizes = node.sizes(position)
        inputs[position] = np.arange(len(items), len(items) + len(sizes), dtype=np.int32).reshape(node.shape(position))
        items += sizes
    on_positions = dataclasses.replace(node, inputs=inputs, result_shape=None)
    if not is_constant(on_positions) or (picked := evaluate(on_positions)[0]).ndim > 1:
        return None
    return _known(Sizes(tuple(items[position] for position in picked.ravel()), is_scalar=not picked.ndim))


def _computed(node: Node) -> Value:
    operands = [node.sizes(position) for position in range(len(node.inputs))]
    (count,) = np.broadcast_shapes(*((len(sizes),) for sizes in operands))
    items = (_computed_size(node, [sizes[index % len(sizes)] for sizes in operands]) for index in range(count))
    return _known(Sizes(tuple(items), is_scalar=not any(map(node.rank, range(len(operands))))))


def _computed_size(node: Node, sizes: list[Size]) -> Size:
    if node.op == "Where" and not tf.is_tensor(sizes[0]):
        return sizes[1] if sizes[0] else sizes[2]
    lengths = [size for size in sizes if id(size) in node.scope.axis_lengths]
    # Exporters test each size that is given to `expand` for -1, and take the largest of those that broadcast.
    if lengths and node.op == "Equal" and any(is_same(size, -1) for size in sizes):
        return False
    if lengths and node.op in ("Abs", "Max") and all(size is lengths[0] or is_same(size, 1) for size in sizes):
        return lengths[0]
    inputs = [size if tf.is_tensor(size) else _known(Sizes((size,), is_scalar=True)) for size in sizes]
    (result,) = evaluate(dataclasses.replace(node, inputs=inputs))
    return result.item() if isinstance(result, np.ndarray) else result
