"""Makes new nodes, and lays out a term's tensor as a new node needs it."""

from collections.abc import Hashable, Mapping, Sequence
from contextlib import suppress
from itertools import pairwise
from typing import Any

import numpy as np
import tensorflow as tf
from tensorflow.core.framework.node_def_pb2 import NodeDef

from model_modifier.graph.body import ARGUMENT, Body, Node, Tensor, reachable
from model_modifier.graph.unsupported import UnsupportedError
from model_modifier.model.edges import unused_name
from model_modifier.normal.form import NormalForm
from model_modifier.normal.layout import Value
from model_modifier.normal.terms import Term, View
from model_modifier.shapes.sizes import Shape, Size, parts, quotient

INT32 = tf.int32.as_datatype_enum
FLOAT = tf.float32.as_datatype_enum
BOOL = tf.bool.as_datatype_enum

Slots = tuple[int, ...]
"""For each axis of a term, its dimension in the tensor that a new node takes or gives."""
Lengths = Mapping[Size, tuple[Tensor, int]]
"""For sizes that are known only at run time, a tensor and its dimension to read them from."""


class Builder:
    """Its nodes join the body once something there reads them."""

    def __init__(self, body: Body, scope: str) -> None:
        self._scope = scope
        self._taken = {node.name for node in body.nodes}
        self._count = 0

    def node(self, stored: NodeDef, inputs: Sequence[Tensor]) -> Tensor:
        self._count += 1
        name = unused_name(f"{self._scope}/{stored.op}_{self._count}", self._taken)
        return Node(name, stored.op, stored, list(inputs)).output

    def op(self, op: str, *inputs: Tensor, **attrs: Any) -> Tensor:
        """`T` is the first input's type unless it is given."""
        return self.node(NodeDef(op=op, attr={"T": {"type": inputs[0].dtype}} | attrs), inputs)

    def constant(self, value: Any, dtype: int = INT32) -> Tensor:
        proto = tf.make_tensor_proto(np.array(value, tf.as_dtype(dtype).as_numpy_dtype))
        tensor = self.node(NodeDef(op="Const", attr={"dtype": {"type": dtype}, "value": {"tensor": proto}}), [])
        tensor.node.constant = proto
        return tensor

    def cast(self, tensor: Tensor, dtype: int) -> Tensor:
        if tensor.dtype == dtype:
            return tensor
        return self.node(NodeDef(op="Cast", attr={"SrcT": {"type": tensor.dtype}, "DstT": {"type": dtype}}), [tensor])


class Emitter(Builder):
    def __init__(self, body: Body, form: NormalForm, scope: str = "fused") -> None:
        super().__init__(body, scope)
        self._form = form

    def gathered(self, term: Term, slots: Slots, rank: int) -> Tensor:
        """A tensor of that rank with the term's elements. Its other dimensions have size 1."""
        home = self._form.home(term)
        if home is None or home.is_slice:
            raise UnsupportedError("one of its inputs is not a whole tensor of the graph")
        tensor, shape = home.tensor, self._form.shapes.shape(home.tensor)
        dims = [_axes_within(home, term.sizes, dim, size) for dim, size in enumerate(shape)]
        held = [axis for axes in dims for axis in axes or [(None, 1)]]
        if len(held) > len(dims):
            tensor = self._reshaped(tensor, tuple(size for _, size in held), near=tensor)
        if repeated := [dim for dim, (axis, size) in enumerate(held) if axis is None and size != 1]:
            # All are equal, and unlike a slice this copes with an empty batch.
            op, types = ("Any", {}) if tensor.dtype == BOOL else ("Max", {"T": {"type": tensor.dtype}})
            stored = NodeDef(op=op, attr={"keep_dims": {"b": True}, **types})
            tensor = self.node(stored, [tensor, self.constant(repeated)])
        wanted = [slots.index(dim) if dim in slots else None for dim in range(rank)]
        return self._permuted(tensor, [axis for axis, _ in held], wanted)

    def scattered(self, tensor: Tensor, slots: Slots, rank: int, value: Value, near: Tensor) -> Tensor:
        """Undoes `gathered`: lays out `tensor` as `value` is. `near` is an earlier tensor with the same axes."""
        held = [slots.index(dim) if dim in slots else None for dim in range(rank)]
        dims = [[value.places.index((dim, at)) for at in range(len(sizes))] for dim, sizes in enumerate(value.dims)]
        tensor = self._permuted(tensor, held, [axis for axes in dims for axis in axes or (None,)])
        if any(len(axes) > 1 for axes in dims):
            return self._reshaped(tensor, value.shape, near)
        return tensor

    def shape(self, sizes: Shape, lengths: Lengths) -> Tensor:
        if all(isinstance(size, int) for size in sizes):
            return self.constant(sizes)
        return self.op("Pack", *(self._size(size, lengths) for size in sizes), N={"i": len(sizes)})

    def shape_reader(self, reader: Node, lengths: Lengths) -> Tensor:
        """What a node such as `Shape` gives, without the tensor that it reads."""
        (tensor,) = reader.inputs
        shape = self.shape(self._form.shapes.shape(tensor), lengths)
        if reader.op == "Shape":
            return self.cast(shape, reader.output.dtype)
        zeros = self.op("Fill", shape, self.constant(0, tensor.dtype), T={"type": tensor.dtype})
        return self.node(NodeDef(op=reader.op, attr=reader.attributes()), [zeros])

    def _size(self, size: Size, lengths: Lengths) -> Tensor:
        if isinstance(size, int):
            return self.constant(size)
        for length, (tensor, dim) in lengths.items():
            if not isinstance(length, int) and (rest := quotient(size, length)):
                types = {"Tparams": {"type": INT32}, "Tindices": {"type": INT32}, "Taxis": {"type": INT32}}
                inputs = [self.op("Shape", tensor), self.constant(dim), self.constant(0)]
                measured = self.node(NodeDef(op="GatherV2", attr=types), inputs)
                return measured if rest == 1 else self.op("Mul", measured, self._size(rest, lengths))
        raise UnsupportedError("one of its sizes cannot be read from an earlier tensor")

    def _reshaped(self, tensor: Tensor, sizes: Shape, near: Tensor) -> Tensor:
        """One size is left to TensorFlow: if possible the first, as a batch that seems fixed may only be broadcast."""
        unknown = [dim for dim, size in enumerate(sizes) if dim and not isinstance(size, int)]
        lengths = self._lengths_near(near) if unknown else {}
        for dim in (0, *unknown):
            with suppress(UnsupportedError):
                return self.op("Reshape", tensor, self.shape((*sizes[:dim], -1, *sizes[dim + 1 :]), lengths))
        raise UnsupportedError("two of its sizes cannot be read from an earlier tensor")

    def _lengths_near(self, tensor: Tensor) -> Lengths:
        """For each size, the nearest earlier tensor that has it, or else an input."""
        earlier = (source for node in reachable([tensor.node], Node.producers) for source in node.inputs)
        inputs = (node.output for node in self._form.nodes if node.op == ARGUMENT or node.is_fed)
        lengths: dict[Size, tuple[Tensor, int]] = {}
        for source in filter(self._form.shapes.has_shape, (tensor, *earlier, *inputs)):
            if not self._form.can_read(tensor, source):
                continue
            for dim, size in enumerate(self._form.shapes.shape(source)):
                lengths.setdefault(size, (source, dim))
        return lengths

    def _permuted(self, tensor: Tensor, held: Sequence[Hashable], wanted: Sequence[Hashable]) -> Tensor:
        """Both list a name for each dimension, or None where its size is 1."""
        if list(held) == list(wanted):
            return tensor
        if ones := [dim for dim, axis in enumerate(held) if axis is None]:
            tensor = self.op("Squeeze", tensor, squeeze_dims={"list": {"i": ones}})
        present = [axis for axis in held if axis is not None]
        order = [present.index(axis) for axis in wanted if axis is not None]
        if any(first > second for first, second in pairwise(order)):
            tensor = self.op("Transpose", tensor, self.constant(order))
        for dim in (dim for dim, axis in enumerate(wanted) if axis is None):
            tensor = self.op("ExpandDims", tensor, self.constant(dim))
        return tensor


def _axes_within(view: View, sizes: Shape, dim: int, size: Size) -> list[tuple[int | None, Size]]:
    """The axes that make up a dimension, outermost first, with None for those along which the term repeats."""
    strides = {axis: stride for axis, (own, stride) in enumerate(view.steps) if own == dim}
    axes: list[tuple[int | None, Size | None]] = []
    for axis in sorted(strides, key=lambda axis: (len(parts(strides[axis])[1]), parts(strides[axis])[0]), reverse=True):
        axes += [(None, quotient(size, strides[axis] * sizes[axis])), (axis, sizes[axis])]
        size = strides[axis]
    return [(axis, length) for axis, length in (*axes, (None, size)) if length not in (1, None)]
