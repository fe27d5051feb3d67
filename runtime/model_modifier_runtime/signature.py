"""A model's named inputs and outputs, whatever computes it."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from model_modifier_runtime.errors import InputError

DEFAULT_SIGNATURE = "serving_default"
PREDICT_METHOD = "tensorflow/serving/predict"

Arrays = dict[str, np.ndarray]


@dataclass(frozen=True)
class Spec:
    dtype: str
    """As NumPy names it, or "string"."""
    shape: tuple[int | None, ...] | None
    """None stands for any size, or any rank."""
    tensor: str = ""
    """Its name in TensorFlow's graph."""

    def size(self, axis: int) -> int | None:
        return self.shape[axis] if self.shape and axis < len(self.shape) else None

    def may_have_rank(self, rank: int) -> bool:
        return self.shape is None or len(self.shape) == rank

    def fits(self, shape: tuple[int, ...]) -> bool:
        if self.shape is None:
            return True
        return len(shape) == len(self.shape) and all(
            wanted in (None, size) for wanted, size in zip(self.shape, shape, strict=True)
        )

    def array(self, name: str, value: Any) -> np.ndarray:
        """`value` in this type, if no number changes by more than rounding."""
        try:
            array = np.asarray(value)
        except ValueError as error:
            raise InputError(f"The input {name} has rows of different lengths. Pad them.") from error
        if not self.fits(array.shape):
            raise InputError(f"The input {name} has the shape {list(array.shape)}, not {list(self.shape or ())}.")
        if self.dtype == "string" or array.dtype == self.dtype:
            return array
        if array.dtype.kind in "biuf":
            with np.errstate(invalid="ignore", over="ignore"):
                converted = array.astype(self.dtype)
            if converted.dtype.kind == "f" or np.array_equal(converted, array):
                return converted
        raise InputError(f"The input {name} holds {array.dtype} values that are not {self.dtype}.")


@dataclass(frozen=True, eq=False)
class Signature:
    inputs: Mapping[str, Spec]
    outputs: Mapping[str, Spec]
    run: Callable[[Sequence[Arrays]], list[Arrays]]
    """The outputs of each of several batches, whose shapes may differ. Each gets what it would get alone."""
    merges: bool
    """Whether rows are independent, so that batches may be split and merged."""
    method: str = PREDICT_METHOD

    def __call__(self, **inputs: Any) -> Arrays:
        return self.run([self.checked(inputs)])[0]

    def checked(self, inputs: Mapping[str, Any]) -> Arrays:
        self.check_names(inputs)
        return {name: spec.array(name, inputs[name]) for name, spec in self.inputs.items()}

    def check_names(self, names: Iterable[str]) -> None:
        if set(names) != self.inputs.keys():
            raise InputError(
                f"The model takes the inputs {', '.join(sorted(self.inputs))}, "
                f"but got {', '.join(sorted(names)) or 'none':.200}."
            )
