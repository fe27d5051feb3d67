"""The test input of the numeric check: the model's own weights, and made-up values for everything else."""

import math
from collections.abc import Callable, Hashable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field

import numpy as np
import tensorflow as tf

from model_modifier.errors import RefusalError
from model_modifier.graph.body import Node, Tensor
from model_modifier.normal.form import NormalForm
from model_modifier.normal.terms import Term
from model_modifier.shapes.sizes import Size, Unknown, parts
from model_modifier.verify.stored_values import StoredValues, is_stored, origin

MAX_ELEMENTS = 2**28

Fill = Callable[[np.random.Generator, tuple[int, ...]], np.ndarray]


@dataclass(frozen=True)
class Trial:
    form: NormalForm
    results: Sequence[Tensor]
    """These are computed with and without the replacements, and compared."""
    given: set[Term]
    """Where the original's nodes begin."""
    replacements: Mapping[Node, Tensor]
    fills: Mapping[Tensor, Fill] = field(default_factory=dict)
    """How to make up the tensors that the model does not store, if not from a normal distribution."""
    lengths: Mapping[Size, int] = field(default_factory=dict)
    """For the sizes that are known only at run time. Any other is 3."""


class Samples:
    """Tensors that hold the same term get the same elements, each in its own layout."""

    def __init__(self, trial: Trial, values: StoredValues) -> None:
        self._trial = trial
        self._form = trial.form
        self._values = values
        self._made_up: dict[Tensor, np.ndarray] = {}
        self._random = np.random.default_rng(0)

    def length(self, size: Size) -> int:
        factor, symbols = parts(size)
        return factor * math.prod(self._trial.lengths.get(Unknown(1, (symbol,)), 3) for symbol in symbols)

    def shape(self, sizes: Iterable[Size]) -> tuple[int, ...]:
        shape = tuple(map(self.length, sizes))
        if math.prod(shape) > MAX_ELEMENTS:
            raise RefusalError(f"A tensor of shape {list(shape)} is too large for the numeric check. Pass --no-check.")
        return shape

    def origin(self, tensor: Tensor) -> Hashable:
        """Equal for tensors that are given the same values, in any function of the model."""
        if is_stored(tensor):
            return origin(tensor).node.variable or origin(tensor)
        return self.shape(self._form.shapes.shape(tensor))

    def arrays(self, tensors: Sequence[Tensor]) -> list[np.ndarray]:
        stored = [tensor for tensor in tensors if is_stored(tensor)]
        values = dict(zip(stored, self._values.of(stored), strict=True))
        return [values[tensor] if tensor in values else self._laid_out(tensor) for tensor in tensors]

    def _laid_out(self, tensor: Tensor) -> np.ndarray:
        value = self._form.value(tensor)
        view = self._form.source(value.term)
        if view.tensor not in self._made_up:
            self._made_up[view.tensor] = self._make_up(view.tensor)
        whole = self._made_up[view.tensor]
        dims = [self.shape(sizes) for sizes in value.dims]
        steps = dict(zip(value.places, view.steps, strict=True))
        places = [(dim, place) for dim, sizes in enumerate(dims) for place in range(len(sizes))]
        strides = [whole.strides[steps[at][0]] * self.length(steps[at][1]) if at in steps else 0 for at in places]
        start = whole[tuple(slice(offset, None) for offset in view.offsets)]
        spread = np.lib.stride_tricks.as_strided(start, [size for sizes in dims for size in sizes], strides)
        return spread.reshape([math.prod(sizes) for sizes in dims])

    def _make_up(self, tensor: Tensor) -> np.ndarray:
        shape, dtype = self.shape(self._form.shapes.shape(tensor)), tf.as_dtype(tensor.dtype)
        if tensor in self._trial.fills:
            array = self._trial.fills[tensor](self._random, shape)
        elif dtype == tf.string:
            array = np.full(shape, b"")
        else:
            array = self._random.standard_normal(shape) if dtype.is_floating else self._random.integers(0, 2, shape)
        return np.asarray(array).astype(dtype.as_numpy_dtype)
