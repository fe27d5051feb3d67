"""Finds the nodes at which a graph departs from a pattern, by leaving nodes out until it matches."""

from collections import defaultdict
from collections.abc import Collection, Hashable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import replace

from tensorflow.core.framework.node_def_pb2 import NodeDef

from model_modifier.graph.body import Node, Tensor, reachable
from model_modifier.match import expressions as ex
from model_modifier.match.expressions import Step
from model_modifier.match.search import Occurrence, search
from model_modifier.normal.form import NormalForm
from model_modifier.normal.terms import CONSTANT, PRODUCT, REDUCTIONS, SUM

_BUDGET = 50_000
"""The nodes that all attempts together may analyse, which takes a few seconds."""

Edits = Mapping[Node, tuple[str, Tensor]]
"""For some nodes, an op of one input to take the place of each, and that input."""


class Repair:
    """Looks for a match that holds `anchor`, and that ends at one of `ends`.

    `suspects` are the nodes that may be left out, in order. `shortcuts` only make each attempt quicker.
    """

    def __init__(
        self,
        form: NormalForm,
        root: Step,
        anchor: Node,
        ends: set[Node],
        suspects: Sequence[Node],
        shortcuts: Edits,
    ) -> None:
        self._form = form
        self._root = root
        self._anchor = anchor
        self._ends = ends
        self._shortcuts = shortcuts
        self._budget = _BUDGET
        among = set(suspects)
        self._bypasses = {node: self._inputs_like_result(node, among) for node in suspects if not form.is_move(node)}
        known = {SUM, PRODUCT, CONSTANT, *REDUCTIONS, *_functions(root)}
        self.foreign = [node for node in self._bypasses if self._is_foreign(node, known)]
        """The suspects whose ops the pattern does not have at all."""

    def without_foreign(self) -> Node | None:
        """The first of the foreign nodes, if they are all that is wrong."""
        return self._first_needed({node: ("Identity", self._bypasses[node][0]) for node in self._removable()})

    def with_stand_in(self, op: str) -> Node | None:
        """A foreign node in whose place the pattern takes that op."""
        attempts = (self._first_needed({node: (op, self._bypasses[node][0])}) for node in self._removable())
        return next(filter(None, attempts), None)

    def without_one(self, near: Node | None, usual: Collection[str]) -> Node | None:
        """A node that is one too many, alone or with those like it.

        Those whose ops are not `usual` are tried first, and then the closest to `near`.
        """
        order = {node: place for place, node in enumerate(self._form.nodes)}
        nodes = sorted(
            self._bypasses, key=lambda node: (node.op in usual, abs(order[node] - order.get(near or self._anchor, 0)))
        )
        singles = [{node: ("Identity", tensor)} for node in nodes for tensor in self._bypasses[node]]
        alike: dict[Hashable, dict[Node, tuple[str, Tensor]]] = defaultdict(dict)
        for node in (node for node in nodes if len(self._bypasses[node]) == 1):
            numbers = tuple(
                self._form.shapes.value(tensor) for tensor in node.inputs if self._form.shapes.has_value(tensor)
            )
            alike[node.op, numbers][node] = ("Identity", self._bypasses[node][0])
        attempts = [*singles, *(edits for edits in alike.values() if len(edits) > 1)]
        return next(filter(None, map(self._first_needed, attempts)), None)

    def _removable(self) -> list[Node]:
        return [node for node in self.foreign if self._bypasses[node]]

    def _is_foreign(self, node: Node, known: Collection[str]) -> bool:
        if node in self._form.opaque or not self._form.has_value(node.output):
            return True
        term = self._form.value(node.output).term
        return term.origin is node and term.op not in known

    def _inputs_like_result(self, node: Node, suspects: Collection[Node]) -> list[Tensor]:
        stated = self._form.shapes.stated
        result = stated(node.output)

        def is_alike(tensor: Tensor) -> bool:
            shape = stated(tensor)
            if shape is None or tensor.dtype != node.output.dtype:
                return False
            if result is None or len(shape) != len(result):
                return result is None
            return all(
                len({*pair}) == 1 or (None in pair and 1 not in pair) for pair in zip(shape, result, strict=True)
            )

        # A cast is left out together with the one that it undoes.
        inputs = node.inputs[0].node.inputs if node.op == "Cast" == node.inputs[0].node.op else node.inputs
        return [tensor for tensor in dict.fromkeys(inputs) if tensor.node in suspects and is_alike(tensor)]

    def _first_needed(self, edits: Edits) -> Node | None:
        """None unless the edits give a match. One that only changes a capture may lie outside of it."""
        if not edits or not self._ends or self._budget <= 0:
            return None
        with _edited({**self._shortcuts, **edits}):
            needed = reachable(self._ends, Node.producers)
            nodes = [node for node in self._form.nodes if node in needed]
            self._budget -= len(nodes)
            last = self._ends - {producer for node in nodes for producer in node.producers()}
            form = NormalForm(
                nodes,
                [node.output for node in last],
                assumed_rank=self._form.shapes.assumed_rank,
                halves=self._form.halves,
                mixes=bool(self._form.mixing),
            )
            found = self._match(form)
        inside = [node for node in nodes if found and node in edits and node in found.nodes]
        return min(inside, key=lambda node: bool(found and form.value(node.output).term in found.given), default=None)

    def _match(self, form: NormalForm) -> Occurrence | None:
        findings = search(form, self._root, among=self._ends, is_quick=True)
        matches = [*findings.occurrences, *(leak.occurrence for leak in findings.leaks if not leak.is_circular)]
        return next((found for found in matches if self._anchor in found.nodes), None)


@contextmanager
def _edited(edits: Edits) -> Iterator[None]:
    originals = {node: replace(node) for node in edits}
    try:
        for node, (op, tensor) in edits.items():
            node.op, node.inputs, node.stored = op, [tensor], NodeDef(op=op, attr={"T": {"type": tensor.dtype}})
        yield
    finally:
        for node, original in originals.items():
            node.op, node.inputs, node.stored = original.op, original.inputs, original.stored


def _functions(root: Step) -> set[str]:
    """The elementwise functions that a pattern names."""
    steps, names = [root], set()
    for step in steps:
        expressions = [alternative.body for alternative in step.alternatives]
        for expression in expressions:
            expressions += expression.children()
            if isinstance(expression, ex.Use) and expression.step not in steps:
                steps.append(expression.step)
            elif isinstance(expression, ex.Function | ex.Where):
                names.add(expression.name if isinstance(expression, ex.Function) else "where")
    return names
