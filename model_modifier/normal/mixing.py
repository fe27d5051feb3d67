"""Writes a rearrangement of the last axis as a product with a matrix, one for each position, that no tensor holds.

Rotary positions are such a product, and so is a gather that takes other columns from each row. A pattern can then
capture the matrix like any other, however the graph spells the rearrangement.
"""

from collections.abc import Callable, Hashable, Iterable
from contextlib import suppress
from typing import NamedTuple

from tensorflow.core.framework.node_def_pb2 import NodeDef

from model_modifier.graph.body import Node, Tensor
from model_modifier.graph.unsupported import UnsupportedError
from model_modifier.normal.algebra import Algebra, Part
from model_modifier.normal.arithmetic import FLOATS
from model_modifier.normal.layout import Layouts, Value, laid_out
from model_modifier.normal.rotation import Rotation, read_rotation
from model_modifier.normal.terms import Ref, Term
from model_modifier.normal.tracing import JOINS, LINEAR, Trace
from model_modifier.shapes.shapes import Shapes
from model_modifier.shapes.sizes import Shape, Size, known, product

_MOST_NODES = 48


class Selection(NamedTuple):
    """1 where the column is the one that an index names. The index's axes are the row and the result's column."""

    indices: Ref


class Matrix(NamedTuple):
    """Its term has three axes: the position, the channel that it reads, and the channel that it gives."""

    meaning: Rotation | Selection
    sources: set[Tensor]
    """The tensors of the graph that it is made from."""


class Mixing:
    def __init__(
        self, nodes: Iterable[Node], shapes: Shapes, algebra: Algebra, value: Callable[[Tensor], Value]
    ) -> None:
        self._order = {node: place for place, node in enumerate(nodes)}
        self._shapes = shapes
        self._algebra = algebra
        self._layouts = Layouts(algebra)
        self._value = value
        self._after_joins: set[Node] = set()
        self._terms: dict[Hashable, Term] = {}
        self.matrices: dict[Tensor, Matrix] = {}
        """By the tensors that stand for them, which belong to no graph."""

    def mixed(self, node: Node, *, has_rule: bool) -> Value | None:
        """None unless the node ends such a rearrangement. Every node must be offered, in order."""
        is_join = node.op in JOINS and not has_rule
        follows_join = is_join or (node.op in LINEAR and not self._after_joins.isdisjoint(node.producers()))
        if not (follows_join or node.op == "GatherV2") or node.is_fed or node.output.dtype not in FLOATS:
            return None
        with suppress(UnsupportedError):
            return self._rotated(node) if follows_join else self._selected(node)
        if follows_join:
            self._after_joins.add(node)
        return None

    def _rotated(self, node: Node) -> Value:
        shape = self._shapes.shape(node.output)
        if len(node.outputs) != 1 or len(shape) < 2:
            raise UnsupportedError("it has no positions and channels")
        trace = Trace(self._shapes, self._value, shape)
        source, tensors = self._region(trace, node.output)
        rotation, dim = read_rotation(trace.addends(source, tensors), trace.tables)
        matrix = Matrix(rotation, {*trace.factors})
        return self._product(self._layouts.reshape(self._value(source), shape), dim, matrix, known(shape[-1]))

    def _region(self, trace: Trace, result: Tensor) -> tuple[Tensor, list[Tensor]]:
        """The nearest tensor that all elements of the result come from, and those in between, in order."""
        shape, pending, tensors = self._shapes.shape(result), {result}, list[Tensor]()
        while len(tensors) < _MOST_NODES:
            tensor = max(pending, key=lambda tensor: (self._order[tensor.node], tensor.port))
            is_whole = len(pending) == 1 and product(self._shapes.shape(tensor)) == product(shape)
            is_past_products = is_whole and sum(passed.node.op == "Mul" for passed in tensors) > 1
            if is_past_products and len(self._layouts.reshape(self._value(tensor), shape).dims[-1]) == 1:
                return tensor, tensors[::-1]
            if tensor.node.op not in LINEAR or tensor.node.is_fed:
                break
            tensors.append(tensor)
            pending = pending - {tensor} | {*trace.followed(tensor.node)}
        raise UnsupportedError("its elements do not come from one tensor")

    def _selected(self, node: Node) -> Value:
        rows, indices = self._value(node.inputs[0]), self._value(node.inputs[1])
        rank = len(rows.dims)
        last = {node.attr("batch_dims").i % max(rank, 1), *self._shapes.axes(node.inputs[2], rank)} == {rank - 1}
        if not last or len(indices.dims) != rank or sorted(indices.places) != [(rank - 2, 0), (rank - 1, 0)]:
            raise UnsupportedError("it does not take other columns from each row")
        if any(len(sizes) != 1 for sizes in indices.dims[-2:]) or indices.shape[-2] != rows.shape[-2]:
            raise UnsupportedError("its indices repeat")
        index = Ref(indices.term, tuple(dim - rank + 2 for dim, _ in indices.places))
        return self._product(rows, rank - 2, Matrix(Selection(index), {node.inputs[1]}), indices.shape[-1])

    def _product(self, rows: Value, dim: int, matrix: Matrix, width: Size) -> Value:
        last = len(rows.dims) - 1
        if len(rows.dims[dim]) != 1 or len(rows.dims[last]) != 1:
            raise UnsupportedError("its positions or its channels are made up of several axes")
        sizes = (rows.shape[dim], rows.shape[last], width)
        labels, read = [*range(last), "read"], ("read", 0)
        factors = [rows.ref(labels), Ref(self._term(matrix, sizes), ((dim, 0), read, (last, 0)))]
        summed = self._algebra.reduce("sum", self._algebra.multiply([Part(ref, 1, False) for ref in factors]), [read])
        return laid_out(summed, range(last + 1), {**dict(enumerate(rows.dims)), last: sizes[2:]})

    def _term(self, matrix: Matrix, sizes: Shape) -> Term:
        """Equal matrices are one term, so that a pattern can ask for the same one in two places."""
        key = (matrix.meaning, sizes)
        if key not in self._terms:
            origin = self._algebra.origin
            holder = Node(origin.name, origin.op, NodeDef()) if origin else Node("", "", NodeDef())
            self._terms[key] = self._layouts.given(holder.output, sizes).term
            self._algebra.homes[self._terms[key]] = self._terms[key].view
            self.matrices[holder.output] = Matrix(matrix.meaning, set())
        self.matrices[self._terms[key].view.tensor].sources.update(matrix.sources)
        return self._terms[key]
