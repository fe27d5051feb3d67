"""The test input of the numeric check: the model's own weights, and made-up values for everything else."""

import math
from collections.abc import Callable, Hashable, Iterable, Mapping, Sequence
from dataclasses import dataclass

import numpy as np
import tensorflow as tf

from model_modifier.errors import RefusalError
from model_modifier.graph.body import Tensor
from model_modifier.graph.variables import variable_behind
from model_modifier.model import Checkpoint
from model_modifier.normal.form import NormalForm
from model_modifier.normal.terms import Term
from model_modifier.shapes.sizes import Size, Unknown, parts

MAX_ELEMENTS = 2**28

Fill = Callable[[np.random.Generator, tuple[int, ...]], np.ndarray]


@dataclass(frozen=True)
class Trial:
    form: NormalForm
    original: Tensor
    given: set[Term]
    """Where the original's nodes begin."""
    replacements: Sequence[Tensor]
    """The first must agree with the original. The others are only measured."""
    fills: Mapping[Tensor, Fill]
    """How to make up the tensors that are neither variables nor constants, if not from a normal distribution."""
    lengths: Mapping[Size, int]
    """For the sizes that are known only at run time. Any other is 3."""


class Samples:
    """Tensors that hold the same term get the same elements, each in its own layout."""

    def __init__(self, trial: Trial, checkpoint: Checkpoint) -> None:
        self._trial = trial
        self._form = trial.form
        self._checkpoint = checkpoint
        self._arrays: dict[Tensor, np.ndarray] = {}
        self._random = np.random.default_rng(0)

    def length(self, size: Size) -> int:
        factor, symbols = parts(size)
        return factor * math.prod(self._trial.lengths.get(Unknown(1, (symbol,)), 3) for symbol in symbols)

    def shape(self, sizes: Iterable[Size]) -> tuple[int, ...]:
        shape = tuple(map(self.length, sizes))
        if math.prod(shape) > MAX_ELEMENTS:
            raise RefusalError(f"A tensor of shape {list(shape)} is too large for the numeric check. Pass --no-check.")
        return shape

    def _holder(self, tensor: Tensor) -> Tensor:
        """The tensor whose elements are read or made up: a variable's handle, a constant, or a capture's source."""
        if tensor.dtype == tf.resource or tensor.node.constant is not None:
            return tensor
        source = self._form.source(self._form.value(tensor).term).tensor
        variable = variable_behind(source)
        return variable.output if variable and variable.variable and variable.variable.key else source

    def origin(self, tensor: Tensor) -> Hashable:
        """Equal for tensors that are given the same values, in any function of the model."""
        node = self._holder(tensor).node
        return node.variable or (node if node.constant is not None else self.shape(self._form.shapes.shape(tensor)))

    def array(self, tensor: Tensor) -> np.ndarray:
        holder = self._holder(tensor)
        if holder not in self._arrays:
            self._arrays[holder] = self._made(holder)
        whole = self._arrays[holder]
        if tensor.dtype == tf.resource or tensor.node.constant is not None:
            return whole
        value = self._form.value(tensor)
        view = self._form.source(value.term)
        dims = [self.shape(sizes) for sizes in value.dims]
        steps = dict(zip(value.places, view.steps, strict=True))
        places = [(dim, place) for dim, sizes in enumerate(dims) for place in range(len(sizes))]
        strides = [
            whole.strides[steps[each][0]] * self.length(steps[each][1]) if each in steps else 0 for each in places
        ]
        start = whole[tuple(slice(offset, None) for offset in view.offsets)]
        spread = np.lib.stride_tricks.as_strided(start, [size for sizes in dims for size in sizes], strides)
        return spread.reshape([math.prod(sizes) for sizes in dims])

    def _made(self, holder: Tensor) -> np.ndarray:
        node = holder.node
        if node.variable and node.variable.key:
            return self._checkpoint.value(node.variable)
        shape = self.shape(self._form.shapes.shape(holder))
        if node.constant is not None:
            return tf.make_ndarray(node.constant)
        dtype = tf.as_dtype(holder.dtype)
        if holder in self._trial.fills:
            array = self._trial.fills[holder](self._random, shape)
        elif dtype == tf.string:
            array = np.full(shape, b"")
        else:
            array = self._random.standard_normal(shape) if dtype.is_floating else self._random.integers(0, 2, shape)
        return np.asarray(array).astype(dtype.as_numpy_dtype)
