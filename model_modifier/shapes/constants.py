"""Evaluates the small tensors from which a graph computes its shapes: scalars and short vectors."""

import math
import operator
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import tensorflow as tf
from tensorflow.core.framework.tensor_pb2 import TensorProto

from model_modifier.graph.body import Node
from model_modifier.graph.ops import IDENTITIES
from model_modifier.graph.unsupported import UnsupportedError
from model_modifier.shapes.sizes import Unknown, product, quotient
from model_modifier.shapes.slices import slicing

MAX_LENGTH = 64


class Undetermined:
    """An element whose value the analysis cannot tell."""


UNDETERMINED = Undetermined()
Small = Any
"""A number, an unknown size or `UNDETERMINED`; or a tuple of those."""

_FIELDS = {tf.int32.as_datatype_enum: "int_val", tf.int64.as_datatype_enum: "int64_val"}
_NUMERIC = {dtype.as_datatype_enum for dtype in (tf.int32, tf.int64, tf.bool, tf.float32, tf.float64, tf.float16)}


def element_count(constant: TensorProto) -> int:
    return math.prod(dim.size for dim in constant.tensor_shape.dim)


def small_constant(constant: TensorProto) -> Small:
    """A scalar number, or a short vector of integers."""
    rank, count = len(constant.tensor_shape.dim), element_count(constant)
    if constant.dtype not in (_FIELDS if rank else _NUMERIC) or rank > 1 or count > MAX_LENGTH:
        raise UnsupportedError
    listed = getattr(constant, _FIELDS[constant.dtype]) if constant.dtype in _FIELDS else ()
    values = list(listed) if len(listed) == count else np.ravel(tf.make_ndarray(constant)).tolist()
    return tuple(values) if rank else values[0]


def uniform_value(constant: TensorProto) -> float | None:
    """The value of every element, if all are the same."""
    if constant.dtype not in _NUMERIC:
        return None
    if content := constant.tensor_content:
        values = np.frombuffer(content, tf.as_dtype(constant.dtype).as_numpy_dtype)
    else:
        # The last listed value fills the rest, so a tensor of any size is told by those listed.
        listed = TensorProto()
        listed.CopyFrom(constant)
        fields = (value for field, value in constant.ListFields() if field.name.endswith("_val"))
        listed.tensor_shape.CopyFrom(tf.TensorShape([len(next(fields, [0]))]).as_proto())
        values = tf.make_ndarray(listed)
    return float(values[0]) if values[0] == values[-1] and (values == values[0]).all() else None


def evaluate(node: Node, inputs: Sequence[Small]) -> list[Small]:
    """The node's outputs. Raises where they cannot be told."""
    if node.op in _ARITHMETIC:
        return [_each(_ARITHMETIC[node.op], *inputs)]
    return _RULES[node.op](node, *inputs)


def can_evaluate(op: str) -> bool:
    return op in _ARITHMETIC or op in _RULES


def vector(value: Small) -> tuple[Small, ...]:
    return value if isinstance(value, tuple) else (value,)


def integers(value: Small) -> tuple[int, ...]:
    if not all(type(each) is int for each in vector(value)):
        raise UnsupportedError
    return vector(value)


def _each(function: Callable[..., Small], *values: Small) -> Small:
    def guarded(*elements: Small) -> Small:
        try:
            result = function(*elements)
        except (TypeError, ArithmeticError):
            return UNDETERMINED
        too_large = isinstance(result, int) and abs(result) >= 2**31
        return UNDETERMINED if too_large or (isinstance(result, Unknown) and not _is_plain(result)) else result

    lengths = {len(value) for value in values if isinstance(value, tuple)}
    if not lengths:
        return guarded(*values)
    length = max(lengths) if min(lengths) else 0
    columns = (vector(value) * length if len(vector(value)) == 1 else value for value in values)
    return tuple(guarded(*elements) for elements in zip(*columns, strict=True))


def _is_plain(size: Unknown) -> bool:
    return type(size.factor) is int and 0 < size.factor < 2**31 and len(size.symbols) < MAX_LENGTH


def _integral(function: Callable[[int, int], Small]) -> Callable[[Small, Small], Small]:
    """Floats are left to the algebra."""
    return lambda *pair: function(*pair) if all(type(each) is int for each in pair) else UNDETERMINED


def _floor_divide(dividend: Small, divisor: Small) -> Small:
    if type(dividend) is int and type(divisor) is int:
        return dividend // divisor
    are_sizes = all(isinstance(each, int | Unknown) for each in (dividend, divisor))
    return (are_sizes and quotient(dividend, divisor)) or UNDETERMINED


def _multiply(first: Small, second: Small) -> Small:
    return first * second if all(isinstance(each, int | Unknown) for each in (first, second)) else UNDETERMINED


def _cast(node: Node, value: Small) -> list[Small]:
    target = node.attr("DstT").type

    def convert(element: Small) -> Small:
        if target in _FIELDS:
            return element if isinstance(element, Unknown) else int(element)
        return float(element) if target == tf.float64 else UNDETERMINED

    return [_each(convert, value)]


def _strided_slice(node: Node, value: Small, *bounds: Small) -> list[Small]:
    begin, end, strides = map(integers, bounds)
    (index,) = slicing(node, begin, end, strides, rank=1)
    return [value[index]]


def _slice(_: Node, value: Small, begin: Small, size: Small) -> list[Small]:
    (start,), (length,) = integers(begin), integers(size)
    return [value[start : None if length < 0 else start + length]]


def _pack(_: Node, *values: Small) -> list[Small]:
    if any(isinstance(value, tuple) for value in values):
        raise UnsupportedError
    return [values]


def _concat(_: Node, *values: Small) -> list[Small]:
    joined = sum(values[:-1], ())
    if len(joined) > MAX_LENGTH:
        raise UnsupportedError
    return [joined]


def _range(_: Node, *bounds: Small) -> list[Small]:
    values = range(*integers(bounds))
    if len(values) > MAX_LENGTH:
        raise UnsupportedError
    return [tuple(values)]


def _prod(node: Node, value: Small, axes: Small) -> list[Small]:
    if not vector(axes) or not all(isinstance(each, int | Unknown) for each in value):
        raise UnsupportedError
    total = _each(product, [*value])
    return [(total,) if node.attr("keep_dims").b else total]


def _reshape(_: Node, value: Small, shape: Small) -> list[Small]:
    if len(shape) > 1:
        raise UnsupportedError
    return [vector(value) if shape else vector(value)[0]]


_ARITHMETIC: dict[str, Callable[..., Small]] = {
    "Add": _integral(operator.add),
    "AddV2": _integral(operator.add),
    "Sub": _integral(operator.sub),
    "Mul": _multiply,
    "FloorDiv": _floor_divide,
    "FloorMod": _integral(operator.mod),
    "Maximum": _integral(max),
    "Minimum": _integral(min),
    "Less": _integral(operator.lt),
    "GreaterEqual": _integral(operator.ge),
    "RealDiv": operator.truediv,
    "SelectV2": lambda condition, yes, no: (yes if condition else no) if type(condition) is bool else UNDETERMINED,
}
_RULES: dict[str, Callable[..., list[Small]]] = {
    **dict.fromkeys(IDENTITIES, lambda _, value: [value]),
    "Cast": _cast,
    "StridedSlice": _strided_slice,
    "Slice": _slice,
    "GatherV2": lambda _, value, indices, axis: [_each(lambda index: value[index], indices)],
    "Pack": _pack,
    "Unpack": lambda _, value: list(value),
    "ConcatV2": _concat,
    "Range": _range,
    "Prod": _prod,
    "Reshape": _reshape,
    "ExpandDims": lambda node, value, axis: _pack(node, value),
}
