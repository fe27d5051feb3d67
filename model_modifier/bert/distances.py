"""Tabulates a tensor over queries and keys whose elements depend on their distance alone.

TensorFlow itself computes the table, since the edge of a bucket depends on how a logarithm rounds.
"""

from collections.abc import Callable

import numpy as np
import tensorflow as tf

from model_modifier.bert.draft import Formula
from model_modifier.bert.positions import DISTANCES, affine
from model_modifier.graph import ops
from model_modifier.graph.body import Tensor
from model_modifier.graph.unsupported import UnsupportedError
from model_modifier.normal.emit import Emitter
from model_modifier.normal.form import NormalForm
from model_modifier.normal.terms import CONSTANT, Ref
from model_modifier.verify.stored_values import evaluate

_POINTWISE = ops.ELEMENTWISE | {"Select"}
_MOST_NODES = 200


def tabulate(form: NormalForm, emitter: Emitter, ref: Ref, formula_of: Callable[[Ref], Formula]) -> np.ndarray:
    """One element for each of `DISTANCES`."""
    feeds: dict[Tensor, np.ndarray] = {}
    copies: dict[tuple[Tensor, tuple], Tensor] = {}

    def copy(tensor: Tensor, axes: tuple) -> Tensor:
        """The same arithmetic on vectors. `axes` name those of the tensor's term."""
        if (tensor, axes) not in copies:
            if len(copies) > _MOST_NODES or tensor.node.is_fed:
                raise UnsupportedError("its rows do not depend on the distance alone")
            copies[tensor, axes] = tensor  # Counts towards the limit while its inputs are copied.
            copies[tensor, axes] = computed(tensor, axes)
        return copies[tensor, axes]

    def computed(tensor: Tensor, axes: tuple) -> Tensor:
        node, value = tensor.node, form.value(tensor)
        if value.term.op == CONSTANT:
            return emitter.constant(value.term.number, tensor.dtype)
        terms = affine(formula_of(Ref(value.term, axes))) if node.op == "Sub" and len(axes) == 2 else None
        if terms in ({"key": 1, "query": -1}, {"key": -1, "query": 1}):
            fed = emitter.constant(0, tensor.dtype)
            feeds[fed] = (terms["key"] * DISTANCES).astype(tf.as_dtype(tensor.dtype).as_numpy_dtype)
            return fed
        if node.op not in _POINTWISE:
            source = next(iter(form.data_inputs(tensor)), None) if form.is_move(node) else None
            if source is None or form.value(source).term is not value.term:
                raise UnsupportedError("its rows do not depend on the distance alone")
            return copy(source, axes)
        names = {(dim - len(value.dims), place): axis for (dim, place), axis in zip(value.places, axes, strict=True)}
        inputs = []
        for source, given in zip(node.inputs, map(form.value, node.inputs), strict=True):
            own = tuple(names.get((dim - len(given.dims), place)) for dim, place in given.places)
            inputs.append(copy(source, own))
        if node.op == "Select":
            return emitter.op("SelectV2", *inputs, T={"type": tensor.dtype})
        return emitter.node(node.stored, inputs)

    home = form.home(ref.term)
    if sorted(ref.axes) != ["key", "query"] or home is None or form.value(home.tensor).term is not ref.term:
        raise UnsupportedError("its rows do not depend on the distance alone")
    return np.broadcast_to(evaluate([copy(home.tensor, ref.axes)], feeds)[0], DISTANCES.shape)
