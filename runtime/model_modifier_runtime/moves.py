"""The steps, free of arithmetic, that may lie between a signature's tensors and its op's."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np

DTYPES = ("bool", "uint8", "int8", "int16", "int32", "int64", "float16", "float32", "float64")

Move = Mapping[str, Any]
Mover = Callable[[np.ndarray], np.ndarray]


def _cast(dtype: str) -> Mover:
    if dtype not in DTYPES:
        raise ValueError(f"{dtype!r} is not a type of number")
    return lambda array: array.astype(dtype)


def _index(items: Sequence[Any]) -> Mover:
    """As NumPy indexes: an item is a position, null for a new axis, or [start, stop, step]."""

    def parsed(item: Any) -> Any:
        return item if item is None or type(item) is int else slice(*item)

    key = tuple(map(parsed, items))
    return lambda array: array[key]


_MOVES: Mapping[str, Callable[..., Mover]] = {
    "cast": _cast,
    "index": _index,
    "expand_dims": lambda axis: lambda array: np.expand_dims(array, axis),
    "squeeze": lambda axes: lambda array: np.squeeze(array, tuple(axes) or None),
    "reshape": lambda shape: lambda array: array.reshape(shape),
    "transpose": lambda order: lambda array: array.transpose(order),
    "fill": lambda value: lambda array: np.full_like(array, value),
}


def mover(moves: Sequence[Move]) -> Mover:
    steps = [_MOVES[move["op"]](**{key: value for key, value in move.items() if key != "op"}) for move in moves]

    def apply(array: np.ndarray) -> np.ndarray:
        for step in steps:
            array = step(array)
        return np.ascontiguousarray(array) if array.ndim else np.asarray(array)

    return apply
