"""The values that the analysis knows before a graph runs: constants, and the small tensors that hold sizes."""

import math
from typing import Any, NamedTuple

import numpy as np
import tensorflow as tf
from tensorflow.core.framework.tensor_pb2 import TensorProto

from model_modifier.graph.unsupported import UnsupportedError

MAX_LENGTH = 64
"""The most elements of a small tensor."""
NUMERIC = frozenset(
    dtype.as_datatype_enum
    for dtype in (
        *(tf.bool, tf.int8, tf.int16, tf.int32, tf.int64, tf.uint8, tf.uint16, tf.uint32, tf.uint64),
        *(tf.float16, tf.bfloat16, tf.float32, tf.float64),
    )
)
INDEX_FIELDS = {tf.int32.as_datatype_enum: "int_val", tf.int64.as_datatype_enum: "int64_val"}


class Undetermined:
    """An element whose value the analysis cannot tell."""


UNDETERMINED = Undetermined()
Small = Any
"""A number, an unknown size or `UNDETERMINED`; or a tuple of those."""


class Elements(NamedTuple):
    """A small tensor of any rank."""

    shape: tuple[int, ...]
    flat: tuple[Small, ...]

    @classmethod
    def of(cls, array: np.ndarray) -> "Elements":
        return cls(array.shape, tuple(array.ravel().tolist()))

    @property
    def is_concrete(self) -> bool:
        return all(map(is_number, self.flat))

    def array(self, dtype: int | None = None) -> np.ndarray:
        """Of Python objects, if no type is given."""
        return np.array([*self.flat], object if dtype is None else tf.as_dtype(dtype).as_numpy_dtype).reshape(
            self.shape
        )


def is_number(element: Small) -> bool:
    return isinstance(element, int | float)


def element_count(constant: TensorProto) -> int:
    return math.prod(dim.size for dim in constant.tensor_shape.dim)


def decoded(constant: TensorProto) -> np.ndarray:
    try:
        return tf.make_ndarray(constant)
    except (ValueError, TypeError) as error:
        raise UnsupportedError(f"its constant is damaged ({error})") from error


def encoded(array: np.ndarray, dtype: int) -> TensorProto:
    return TensorProto(dtype=dtype, tensor_shape=tf.TensorShape(array.shape).as_proto(), tensor_content=array.tobytes())


def small_constant(constant: TensorProto) -> Elements | None:
    shape = tuple([dim.size for dim in constant.tensor_shape.dim])
    if constant.dtype not in NUMERIC or math.prod(shape) > MAX_LENGTH or not all(0 <= n <= MAX_LENGTH for n in shape):
        return None
    listed = getattr(constant, INDEX_FIELDS[constant.dtype]) if constant.dtype in INDEX_FIELDS else ()
    return Elements(shape, tuple(listed)) if len(listed) == math.prod(shape) else Elements.of(decoded(constant))


def uniform_value(constant: TensorProto) -> float | None:
    """The value of every element, if all are the same."""
    if constant.dtype not in NUMERIC:
        return None
    dtype = np.dtype(tf.as_dtype(constant.dtype).as_numpy_dtype)
    if content := constant.tensor_content:
        values = np.frombuffer(content, dtype, len(content) // dtype.itemsize)
    else:
        # The last listed value fills the rest, so a tensor of any size is told by those listed.
        listed = TensorProto()
        listed.CopyFrom(constant)
        fields = (value for field, value in constant.ListFields() if field.name.endswith("_val"))
        listed.tensor_shape.CopyFrom(tf.TensorShape([len(next(fields, [0]))]).as_proto())
        values = decoded(listed)
    return float(values[0]) if values.size and values[0] == values[-1] and (values == values[0]).all() else None


def vector(value: Small) -> tuple[Small, ...]:
    return value if isinstance(value, tuple) else (value,)


def integers(value: Small) -> tuple[int, ...]:
    if not all(type(element) is int for element in vector(value)):
        raise UnsupportedError("its axes or bounds are not known before it runs")
    return vector(value)
