"""Gives each tensor of a graph its value in the normal form."""

import hashlib
from collections import defaultdict
from collections.abc import Container, Hashable, Iterable, Sequence
from typing import Any

import tensorflow as tf

from model_modifier.errors import RefusalError
from model_modifier.graph import ops
from model_modifier.graph.body import SHAPE_READERS, VARIABLE_READERS, Node, Tensor
from model_modifier.graph.control_flow import under_control_flow
from model_modifier.graph.unsupported import UnsupportedError
from model_modifier.graph.variables import may_write_variables
from model_modifier.normal.algebra import Algebra
from model_modifier.normal.layout import Value
from model_modifier.normal.lowering import Lowering
from model_modifier.normal.movement import MOVES
from model_modifier.normal.terms import CONSTANT, LEAF, Term, View
from model_modifier.shapes.constants import decoded, element_count, vector
from model_modifier.shapes.rules import infer_shapes

_TERMS_FOR_EACH_NODE = 50
_LITERAL_ELEMENTS = 256
_COMPARED_ELEMENTS = 1 << 19
"""Constants up to this size are told apart by their contents, so that each layer's copy of a mask is one value."""


class NormalForm:
    """The values of the tensors of `nodes`, which are in order and include all of their ancestors.

    A literal form keeps the graph's own grouping of sums, products and axes. Any subgraph can be written down from it.
    `Shapes` explains `assumed_rank` and `trusted`.
    """

    def __init__(
        self,
        nodes: Sequence[Node],
        outputs: Iterable[Tensor],
        *,
        is_literal: bool = False,
        assumed_rank: int | None = None,
        trusted: Container[Node] | None = None,
    ) -> None:
        self.nodes = dict.fromkeys(nodes).keys()
        self.outputs = set(outputs)
        self.shapes = infer_shapes(nodes, assumed_rank, trusted)
        self.algebra = Algebra()
        self.readers: dict[Tensor, list[Node]] = defaultdict(list)
        """The nodes that read more of a tensor than its shape."""
        self.opaque = under_control_flow(nodes)
        """The nodes whose results are taken as given. Those under control flow get no values at all."""
        self.declined: dict[Node, str] = {}
        """Why no rule gave a node its value."""
        self.writes_variables = any(map(may_write_variables, nodes))
        self._is_literal = is_literal
        self._lowering = Lowering(self.shapes, self.algebra, self.value, is_literal=is_literal)
        self._values: dict[Tensor, Value] = {}
        self._first_of_kind: dict[Hashable, Node] = {}
        self._lower_all()

    def has_value(self, tensor: Tensor) -> bool:
        return tensor in self._values or self.shapes.has_value(tensor)

    def value(self, tensor: Tensor) -> Value:
        if tensor not in self._values:
            self._store(tensor, self._small_value(tensor))
        return self._values[tensor]

    def computed(self) -> list[tuple[Tensor, Value]]:
        """In order, the tensors that are more than shape arithmetic."""
        return [(tensor, value) for tensor, value in self._values.items() if not self.shapes.has_value(tensor)]

    def home(self, term: Term) -> View | None:
        return self.algebra.homes.get(term)

    def source(self, term: Term) -> View:
        """Like `home`, but for part of a tensor that is taken as given, such as a variable, that whole tensor."""
        return term.view if term.op == LEAF else self.algebra.homes[term]

    def is_move(self, node: Node) -> bool:
        return node.op in MOVES and node not in self.opaque

    def data_inputs(self, tensor: Tensor) -> list[Tensor]:
        """The inputs whose elements go into `tensor`, as opposed to those that only give it its shape."""
        node = tensor.node
        if node in self.opaque:
            return node.inputs
        if node.op in SHAPE_READERS:
            return []
        positions = {"Reshape": 0, "BroadcastTo": 0, "Fill": 1, "IdentityN": tensor.port}
        if node.op in positions:
            return [node.inputs[positions[node.op]]]
        return node.inputs[:3] if node.op in ops.BATCH_NORMS else node.inputs

    def literal(self, tensor: Tensor) -> Any:
        """The elements of a small tensor of constant numbers, as nested lists. None for any other tensor."""
        constant = tensor.node.constant
        if self.shapes.has_value(tensor):
            small = self.shapes.value(tensor)
            if all(isinstance(element, int | float) for element in vector(small)):
                return list(small) if isinstance(small, tuple) else small
        elif constant is not None and constant.dtype in (tf.int32, tf.int64):
            return decoded(constant).tolist() if 0 <= element_count(constant) <= _LITERAL_ELEMENTS else None
        return None

    def _lower_all(self) -> None:
        ports: dict[Node, set[int]] = defaultdict(set)
        for tensor in self.outputs:
            ports[tensor.node].add(tensor.port)
        for node in self.nodes:
            for tensor in node.inputs:
                ports[tensor.node].add(tensor.port)
                if node.op not in SHAPE_READERS:
                    self.readers[tensor].append(node)
        for node in self.nodes:
            if node not in self.opaque:
                self._lower(node, [Tensor(node, port) for port in sorted(ports[node])])
            if len(self.algebra) > _TERMS_FOR_EACH_NODE * (len(self.nodes) + 1000):
                raise RefusalError(
                    f"The graph cuts its axes in too many ways to analyse, at {node}. Export less of it."
                )
        self.algebra.origin = None

    def _lower(self, node: Node, results: list[Tensor]) -> None:
        if results and all(map(self.shapes.has_value, results)):
            for result in results:
                self._first_of_kind.setdefault((self.shapes.value(result), result.port), node)
            return
        self.algebra.origin = node
        values = None
        if results and not node.is_fed:
            try:
                values = list(map(self._lowering.lowered, results))
            except UnsupportedError as reason:
                self.declined[node] = str(reason)
        if values is None:
            self.opaque.add(node)
            results = [result for result in results if self.shapes.has_shape(result)]
            first = self._first_of_kind.setdefault(self._kind(node), node)
            values = [
                self._lowering.layouts.given(Tensor(first, result.port), self.shapes.shape(result))
                for result in results
            ]
        for result, value in zip(results, values, strict=True):
            self._store(result, value)

    def _store(self, tensor: Tensor, value: Value) -> None:
        is_shared = len(self.readers.get(tensor, ())) + (tensor in self.outputs) > 1
        self._values[tensor] = value._replace(is_open=False) if is_shared or self._is_literal else value
        home = self.home(value.term)
        if value.term.op != CONSTANT and (home is None or home.is_slice):
            self.algebra.homes[value.term] = value.view(tensor)

    def _small_value(self, tensor: Tensor) -> Value:
        if not self.shapes.has_value(tensor):
            raise UnsupportedError(f"the rank of {tensor.node} is not known")
        small = self.shapes.value(tensor)
        if isinstance(small, int | float):
            return self._lowering.arithmetic.constant(float(small))
        first = Tensor(self._first_of_kind.get((small, tensor.port), tensor.node), tensor.port)
        return self._lowering.layouts.given(first if first.dtype == tensor.dtype else tensor, self.shapes.shape(tensor))

    def _kind(self, node: Node) -> Hashable:
        """Equal for nodes that are sure to give the same results."""
        if node.constant is not None:
            is_small = element_count(node.constant) <= _COMPARED_ELEMENTS
            return hashlib.sha256(node.constant.SerializeToString()).digest() if is_small else node
        is_steady_read = node.op in VARIABLE_READERS and not self.writes_variables and not node.is_fed
        if not node.is_pure and not is_steady_read:
            return node
        attributes = sorted((name, value.SerializeToString()) for name, value in node.attributes().items())
        inputs = [self.value(tensor).content if self.has_value(tensor) else tensor for tensor in node.inputs]
        return node.op, tuple(attributes), tuple(inputs)
