"""Gives each tensor of a graph its value in the normal form."""

import hashlib
from collections import defaultdict
from collections.abc import Collection, Container, Hashable, Iterable, Sequence
from typing import Any

import tensorflow as tf
from tensorflow.core.framework.types_pb2 import DT_BFLOAT16, DT_FLOAT, DT_HALF

from model_modifier.errors import RefusalError
from model_modifier.graph import ops
from model_modifier.graph.body import SHAPE_READERS, VARIABLE_READERS, Node, Tensor
from model_modifier.graph.control_flow import ENTRANCES, context_of, contexts, loops_of
from model_modifier.graph.unsupported import UnsupportedError
from model_modifier.graph.variables import may_write_variables
from model_modifier.normal.algebra import Algebra
from model_modifier.normal.layout import Layouts, Value
from model_modifier.normal.lowering import Lowering
from model_modifier.normal.mixing import Matrix, Mixing, Selection
from model_modifier.normal.movement import MOVES, Movement
from model_modifier.normal.rotation import Rotation
from model_modifier.normal.terms import CONSTANT, LEAF, Term, Terms, View
from model_modifier.shapes.constants import decoded, element_count, vector
from model_modifier.shapes.rules import infer_shapes

HALF_ROUNDING = {DT_HALF: 2.0**-11, DT_BFLOAT16: 2.0**-8}
"""The largest relative error of one rounding."""
_TERMS_FOR_EACH_NODE = 50
_LITERAL_ELEMENTS = 256
_COMPARED_ELEMENTS = 1 << 19
"""Constants up to this size are told apart by their contents, so that each layer's copy of a mask is one value."""


class NormalForm:
    """The values of the tensors of `nodes`, which are in order and include all of their ancestors.

    A literal form keeps the graph's own grouping of sums, products and axes. Any subgraph can be written down from it.
    With `mixes`, rotations and selections become products, as `Mixing` explains.
    `Shapes` explains `assumed_rank` and `trusted`.
    """

    def __init__(
        self,
        nodes: Sequence[Node],
        outputs: Iterable[Tensor],
        *,
        is_literal: bool = False,
        mixes: bool = False,
        halves: Collection[int] | None = None,
        assumed_rank: int | None = None,
        trusted: Container[Node] | None = None,
    ) -> None:
        self.nodes = dict.fromkeys(nodes).keys()
        self.outputs = set(outputs)
        self.shapes = infer_shapes(nodes, assumed_rank, trusted)
        self.algebra = Algebra(keeps_guards=is_literal)
        self.readers: dict[Tensor, list[Node]] = defaultdict(list)
        """The nodes that read more of a tensor than its shape."""
        self.opaque: set[Node] = set()
        """The nodes whose results are taken as given."""
        self.halves = _half_types(nodes) if halves is None else set(halves)
        """16-bit types, by default those of the matrix products. Casts between those and float32 count as exact."""
        self._contexts = contexts(nodes)
        self.declined: dict[Node, str] = {}
        """Why no rule gave a node its value."""
        self.writes_variables = any(map(may_write_variables, nodes))
        self._is_literal = is_literal
        self._lowering = Lowering(self.shapes, self.algebra, self.value, is_literal=is_literal)
        self.mixing = Mixing(nodes, self.shapes, self.algebra, self.value) if mixes else None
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

    def matrix(self, term: Term) -> Matrix | None:
        """The matrix of `Mixing` that a term is, or is a part of."""
        return self.mixing.matrices.get(term.view.tensor) if self.mixing and term.op == LEAF else None

    def meaning(self, term: Term, slots: tuple[int, ...]) -> Rotation | Selection | None:
        """That of a whole matrix, if `slots` keep its axes in their order."""
        matrix = self.matrix(term)
        return matrix.meaning if matrix and slots == (0, 1, 2) and not term.view.is_slice else None

    def is_move(self, node: Node) -> bool:
        return (node.op in MOVES and node not in self.opaque) or self._is_exact_cast(node)

    def first_elements(self, term: Term) -> tuple[Term, tuple[int, ...]] | None:
        """If `term` is another term at position 0 of some of its axes: that term, and which of its axes remain."""
        home = self.home(term)
        node = home.tensor.node if home and not home.is_slice else None
        if home is None or node is None or node.op not in ("Slice", "StridedSlice", "GatherV2") or node.is_fed:
            return None
        try:
            whole, layouts = self.value(node.inputs[0]), Layouts(Terms())
            stand_in = whole._replace(term=layouts.given(node.inputs[0], whole.term.sizes).term)
            part = Movement(self.shapes, layouts, lambda _: stand_in).moved(home.tensor)
        except UnsupportedError:
            return None
        axes = dict(zip(part.view(home.tensor).steps, (dim for dim, _ in part.term.view.steps), strict=True))
        if any(part.term.view.offsets) or axes.keys() != set(home.steps):
            return None
        return whole.term, tuple(axes[step] for step in home.steps)

    def is_float(self, tensor: Tensor) -> bool:
        """Whether float32 may stand for its type."""
        return tensor.dtype == DT_FLOAT or tensor.dtype in self.halves

    def rounding(self, term: Term) -> float:
        """How far a 16-bit type may have moved the constants in a term, relative to their size. 0 for other types."""
        dtype = term.origin.output.dtype if self.halves and term.origin else None
        return 1.5 * HALF_ROUNDING[dtype] if dtype in self.halves else 0.0

    def can_read(self, reader: Tensor, source: Tensor) -> bool:
        """Whether a new node beside `reader` may read `source`, which it may not across a branch or into a loop."""
        inner, outer = (context_of(tensor, self._contexts) for tensor in (reader, source))
        return inner[: len(outer)] == outer and loops_of(inner) == loops_of(outer)

    def _is_exact_cast(self, node: Node) -> bool:
        if node.op != "Cast" or not self.halves or node.is_fed or node in self.opaque:
            return False
        return {node.attr("SrcT").type, node.attr("DstT").type} <= {DT_FLOAT, *self.halves}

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
            self._lower(node, [Tensor(node, port) for port in sorted(ports[node])])
            if len(self.algebra) > _TERMS_FOR_EACH_NODE * (len(self.nodes) + 1000):
                raise RefusalError(
                    f"The graph cuts its axes in too many ways to analyse, at {node}. Export less of it."
                )
        self.algebra.origin = None

    def _lower(self, node: Node, results: list[Tensor]) -> None:
        if results and all(map(self.shapes.has_value, results)):
            for result in results:
                self._first_of_kind.setdefault(self._small_kind(result), node)
            return
        self.algebra.origin = node
        values = None
        if results and not node.is_fed:
            try:
                values = [*map(self.value, node.inputs[:1])] if self._is_exact_cast(node) else None
                values = values or [*map(self._lowering.lowered, results)]
            except UnsupportedError as reason:
                self.declined[node] = str(reason)
            if self.mixing and (mixed := self.mixing.mixed(node, has_rule=values is not None)):
                self.opaque.add(node)
                values = [mixed]
        if values is None:
            self.opaque.add(node)
            results = [result for result in results if self.shapes.has_shape(result)]
            first = self._first_of_kind.setdefault((self._kind(node), self._place(results)), node)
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
        first = Tensor(self._first_of_kind.get(self._small_kind(tensor), tensor.node), tensor.port)
        return self._lowering.layouts.given(first if first.dtype == tensor.dtype else tensor, self.shapes.shape(tensor))

    def _place(self, results: Sequence[Tensor]) -> Hashable:
        """A tensor stands for an equal one only within its own branch or loop."""
        return tuple(context_of(result, self._contexts) for result in results if result.node in self._contexts)

    def _small_kind(self, tensor: Tensor) -> Hashable:
        return self.shapes.value(tensor), tensor.port, self._place([tensor])

    def _kind(self, node: Node) -> Hashable:
        """Equal for nodes that are sure to give the same results."""
        if node.constant is not None:
            is_small = element_count(node.constant) <= _COMPARED_ELEMENTS
            return hashlib.sha256(node.constant.SerializeToString()).digest() if is_small else node
        is_steady_read = node.op in VARIABLE_READERS and not self.writes_variables and not node.is_fed
        if not node.is_pure and not is_steady_read and (node.op not in ENTRANCES or node.is_fed):
            return node
        attributes = sorted((name, value.SerializeToString()) for name, value in node.attributes().items())
        inputs = [self.value(tensor).content if self.has_value(tensor) else tensor for tensor in node.inputs]
        return node.op, tuple(attributes), tuple(inputs)


def _half_types(nodes: Iterable[Node]) -> set[int]:
    return {node.output.dtype for node in nodes if node.op in ops.CONTRACTIONS} & HALF_ROUNDING.keys()
