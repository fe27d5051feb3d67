"""What an ONNX value is while its graph is converted, and how an op's rule reads its node."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, TypeAlias

import numpy as np
import onnx
import tensorflow as tf
from tensorflow.python.ops.resource_variable_ops import ResourceVariable

Size: TypeAlias = Any
"""A Python int, or a scalar tensor if it is known only at run time."""

INT32 = np.iinfo(np.int32)


class ConversionError(Exception):
    """A node has no counterpart here."""


@dataclass(frozen=True, eq=False)
class Sizes:
    """A scalar or a short vector that was computed from shapes. It is kept in parts, so that known sizes stay known."""

    items: tuple[Size, ...]
    is_scalar: bool = False


Value: TypeAlias = Any
"""An array if it is constant, `Sizes`, a tensor, a list of tensors for a sequence, or None for a left-out input."""


def dtype_of(onnx_type: int) -> tf.DType:
    """ONNX computes ids and sizes in int64, and TensorFlow in int32."""
    name = onnx.TensorProto.DataType.Name(onnx_type)
    if name not in _DTYPES:
        raise ConversionError(f"it computes in {name.lower()}; use the model's float32 file")
    return _DTYPES[name]


_DTYPES = {"FLOAT": tf.float32, "DOUBLE": tf.float64, "INT64": tf.int32, "INT32": tf.int32, "BOOL": tf.bool}
_DTYPES |= {"UINT8": tf.uint8, "INT8": tf.int8}


def narrowed(array: np.ndarray) -> np.ndarray:
    """The int64 constants that do not fit are bounds that mean "to the end"."""
    return np.asarray(array.clip(INT32.min, INT32.max), np.int32) if array.dtype == np.int64 else array


class Scope:
    """What the conversion knows beside the values: which constants are weights, and the sizes of tensors."""

    def __init__(self) -> None:
        self.variables: dict[int, tf.Variable] = {}
        self.axis_lengths: set[int] = set()
        """The ids of the scalars that are the length of an axis, and so are not negative."""
        self._weights: dict[int, tuple[str, np.ndarray]] = {}
        self._shapes: dict[int, tuple[tf.Tensor, list[Size]]] = {}

    def mark_weight(self, array: np.ndarray, name: str) -> None:
        if array.dtype.kind == "f" and array.size > 1:
            self._weights.setdefault(id(array), (name, array))

    def weight_name(self, value: Value) -> str | None:
        return self._weights[id(value)][0] if id(value) in self._weights else None

    def tensor(self, value: Value) -> tf.Tensor:
        """A weight becomes a variable when the first op that runs reads it."""
        if isinstance(value, Sizes):
            return tf.convert_to_tensor(value.items[0]) if value.is_scalar else tf.stack(value.items)
        if (name := self.weight_name(value)) is None or tf.executing_eagerly():
            return tf.convert_to_tensor(value)
        if id(value) not in self.variables:
            with tf.init_scope():  # `tf.Variable` would make `tf.function` trace the whole graph a second time.
                self.variables[id(value)] = ResourceVariable(value, name=name)
        return self.variables[id(value)]

    def shape(self, value: Value) -> list[Size]:
        if isinstance(value, Sizes):
            return [] if value.is_scalar else [len(value.items)]
        if isinstance(value, np.ndarray):
            return list(value.shape)
        if value.shape.rank is None:
            raise ConversionError("the number of axes of its input is not known")
        sizes = self._shapes.setdefault(id(value), (value, value.shape.as_list()))[1]
        for axis, size in enumerate(sizes):
            if size is None:
                sizes[axis] = tf.shape(value)[axis]
                self.axis_lengths.add(id(sizes[axis]))
        return list(sizes)

    def known_shape(self, value: Value) -> list[Size | None]:
        """As `shape`, but with None for the sizes that would take new ops."""
        if tf.is_tensor(value):
            return list(self._shapes[id(value)][1] if id(value) in self._shapes else value.shape)
        return self.shape(value)

    def declare(self, tensor: tf.Tensor, sizes: Sequence[Size | None]) -> None:
        tensor.set_shape([size if isinstance(size, int) else None for size in sizes])
        known = self._shapes.setdefault(id(tensor), (tensor, tensor.shape.as_list()))[1]
        known[:] = [new if old is None else old for old, new in zip(known, sizes, strict=True)]


@dataclass(frozen=True)
class Node:
    op: str
    inputs: Sequence[Value]
    attributes: Mapping[str, Any]
    scope: Scope
    opset: int
    output_count: int = 1
    result_shape: Sequence[Size] | None = None
    """If the file states every size of the result, as a number or as a size of the model's inputs."""

    def tensor(self, position: int = 0) -> tf.Tensor:
        return self.scope.tensor(self.inputs[position])

    def tensors(self) -> list[tf.Tensor]:
        return list(map(self.scope.tensor, self.inputs))

    def shape(self, position: int = 0) -> list[Size]:
        return self.scope.shape(self.inputs[position])

    def rank(self, position: int = 0) -> int:
        value = self.inputs[position]
        return len(self.shape(position) if isinstance(value, Sizes) else value.shape)

    def has(self, position: int) -> bool:
        return position < len(self.inputs) and self.inputs[position] is not None

    def sizes(self, position: int) -> list[Size]:
        """The elements of a short integer input."""
        value = self.inputs[position]
        if isinstance(value, Sizes):
            return list(value.items)
        return value.ravel().tolist() if isinstance(value, np.ndarray) else tf.unstack(tf.reshape(value, [-1]))

    def constants(self, position: int, attribute: str = "") -> list[Any] | None:
        """A list that must be known now. Older operator sets have it as an attribute."""
        if not self.has(position):
            return self.attributes.get(attribute)
        if not isinstance(self.inputs[position], np.ndarray):
            raise ConversionError(f"its input {position} is computed at run time")
        return self.sizes(position)


def is_same(first: Size, second: Size) -> bool:
    return first == second if isinstance(first, int) and isinstance(second, int) else first is second
