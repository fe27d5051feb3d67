"""Between a TensorProto and an array."""

import math
from typing import Any

import numpy as np

from model_modifier_runtime.errors import InputError
from model_modifier_runtime.serve.limits import Limits
from model_modifier_runtime.serve.messages import DTYPES
from model_modifier_runtime.signature import Spec

_MOST_AXES = 32


def read_tensor(name: str, tensor: Any, spec: Spec, limits: Limits) -> np.ndarray:
    """As in TensorFlow, a short list of values is filled up with its last."""
    type_name, number, field = DTYPES.get(spec.dtype, (spec.dtype, None, ""))
    if tensor.dtype != number:
        raise InputError(f"The input {name} must be of the type {type_name}.")
    shape = [dim.size for dim in tensor.tensor_shape.dim]
    if tensor.tensor_shape.unknown_rank or len(shape) > _MOST_AXES or min(shape, default=0) < 0:
        raise InputError(f"The input {name} has no valid shape.")
    dtype, count = np.dtype(object if spec.dtype == "string" else spec.dtype), math.prod(shape)
    limits.check_body(math.prod(max(size, 1) for size in shape) * dtype.itemsize)
    if content := tensor.tensor_content:
        if dtype.hasobject or len(content) != count * dtype.itemsize:
            raise InputError(f"The input {name} has {len(content)} bytes of content, which do not fit its shape.")
        values = np.frombuffer(content, dtype)
        return (values.view(np.uint8) != 0 if spec.dtype == "bool" else values).reshape(shape)
    listed: list[Any] = list(getattr(tensor, field)) or [b"" if dtype.hasobject else 0][:count]
    if len(listed) > count:
        raise InputError(f"The input {name} has {len(listed)} values, which do not fit its shape.")
    if dtype.hasobject and listed:
        limits.check_body(len(listed[-1]) * (count - len(listed)))
    values = np.empty(count, dtype)
    values[: len(listed)] = (
        np.array(listed).astype(np.uint16).view(dtype) if field == "half_val" else _of(listed, dtype)
    )
    values[len(listed) :] = values[len(listed) - 1 : len(listed)]
    return values.reshape(shape)


def _of(listed: list[Any], dtype: np.dtype) -> np.ndarray:
    """Narrow integers are listed as int32, and TensorFlow lets them wrap."""
    return np.array(listed, np.int32).astype(dtype) if dtype.itemsize < 4 else np.array(listed, dtype)


def write_tensor(name: str, array: np.ndarray, tensor: Any) -> None:
    """Lists the values in the field for their type, as Serving does: clients read `float_val`."""
    dtype = "string" if array.dtype.kind in "OS" else array.dtype.name
    if dtype not in DTYPES:
        raise InputError(f"The output {name} is of the type {dtype}, which this server cannot send.")
    _, tensor.dtype, field = DTYPES[dtype]
    tensor.tensor_shape.SetInParent()
    for size in array.shape:
        tensor.tensor_shape.dim.add(size=size)
    getattr(tensor, field).extend((array.view(np.uint16) if field == "half_val" else array).ravel().tolist())
