"""Reads what follows the last layer as steps of the op, as far towards the outputs as they go."""

from collections.abc import Container, Iterable, Iterator
from contextlib import suppress
from dataclasses import dataclass, field
from itertools import permutations

from model_modifier.bert.draft import Draft
from model_modifier.bert.formulas import Formulas
from model_modifier.bert.lookups import along, dims_of
from model_modifier.bert.pooling import Pooling
from model_modifier.bert.steps import ROW_AXES, Steps
from model_modifier.graph import ops
from model_modifier.graph.body import SHAPE_READERS, Node, Tensor, reachable
from model_modifier.graph.unsupported import UnsupportedError
from model_modifier.normal.terms import LEAF, Ref
from model_modifier.shapes.slices import WHOLE

POOLED_AXES = ("batch", "channel")
_MOST_STEPS = 32


@dataclass(frozen=True, eq=False)
class Stage:
    """A value that the op can give: the last layer's output, or a step on an earlier stage."""

    step: Draft = field(default_factory=dict)
    source: "Stage | None" = None
    is_pooled: bool = False
    last_row: Node | None = None
    """The node that takes one row by its position, if this step does that in its place."""

    def chain(self) -> list["Stage"]:
        """From the first step to this one."""
        return [*self.source.chain(), self] if self.source else []


Reading = tuple[Stage, Ref | None]
"""The stage that a tensor holds, and its term with the axes named. The last layer's own output needs none."""


class Head:
    """`formulas` is of a form in which `encoder` stands for the layers. Only `original` nodes can be replaced."""

    def __init__(self, formulas: Formulas, encoder: Node, original: Container[Node]) -> None:
        self._original = original
        self._formulas = formulas
        self._form = formulas.form
        self._encoder = encoder
        self._steps = Steps(formulas)
        self._pooling = Pooling(formulas, encoder)
        self.hidden = Stage()
        self._first_row = Stage({"op": "pool", "kind": "first"}, self.hidden, is_pooled=True)
        self._stages: dict[Ref, Stage | None] = {}

    def outputs(self, ends: Iterable[Node], after: set[Node], results: Container[Node]) -> dict[Tensor, Reading]:
        """The last tensors before `ends` that the op can give.

        `after` are the nodes that wait for the encoder, and `results` those that hold the last layer's output.
        """
        found: dict[Tensor, Reading] = {}

        def sources(node: Node) -> Iterator[Node]:
            if node not in after or node.op in SHAPE_READERS:
                return
            if reading := (self.hidden, None) if node in results else self._reading(node):
                found[node.output] = reading
            else:
                yield from node.producers()

        reachable(ends, sources)
        return found

    def _reading(self, node: Node) -> Reading | None:
        """An `Identity` keeps its name and its work, as it may be all that a caller knows the output by."""
        tensor = node.output
        is_replaceable = node in self._original and node.is_pure and len(node.outputs) == 1
        if not is_replaceable or not self._form.is_float(tensor) or not self._form.has_value(tensor):
            return None
        value = self._form.value(tensor)
        if node.op in ops.IDENTITIES | {"IdentityN", "EnsureShape"} or value.repeats:
            return None
        for axes in permutations(ROW_AXES, len(value.term.sizes)):
            if stage := self._stage(Ref(value.term, axes), _MOST_STEPS):
                return stage, Ref(value.term, axes)
        return None

    def _stage(self, ref: Ref, room: int) -> Stage | None:
        if ref not in self._stages:
            self._stages[ref] = None
            with suppress(UnsupportedError):
                self._stages[ref] = self._leaf(ref, room) if ref.term.op == LEAF else self._computed(ref, room - 1)
        return self._stages[ref]

    def _computed(self, ref: Ref, room: int) -> Stage | None:
        if not room:
            return None
        if "token" not in ref.axes and (pooling := self._pooling.of(ref)):
            step, rows = pooling
            source = self._stage(rows, room)
            if source and not source.is_pooled and {*rows.axes} == {*ref.axes, "token"}:
                return Stage(step, source, is_pooled=True)
        for step, rows in self._steps.ending_in(ref):
            if source := self._stage(rows, room):
                return Stage(step, source, source.is_pooled)
        return None

    def _leaf(self, ref: Ref, room: int) -> Stage | None:
        node, view = ref.term.view.tensor.node, ref.term.view
        if node is not self._encoder:
            return self._picked_row(ref, node, room) if node.is_pure and room else None
        shape = self._form.shapes.shape(node.output)
        taken = {dim: (axis, size) for (dim, _), axis, size in zip(view.steps, ref.axes, ref.term.sizes, strict=True)}
        whole = {dim: axis for dim, axis in enumerate(zip(ROW_AXES, shape, strict=True)) if axis[1] != 1}
        if len(taken) != len(ref.axes):
            return None
        if taken == whole:
            return self.hidden
        if taken == {dim: axis for dim, axis in whole.items() if dim != 1}:
            position = view.offsets[1]
            step = {"op": "pool", "kind": "last", "position": position}
            return Stage(step, self.hidden, is_pooled=True) if position else self._first_row
        return None

    def _picked_row(self, ref: Ref, node: Node, room: int) -> Stage | None:
        """`x[:, -1]`, or `gather(x, positions, batch_dims=1)`."""
        shapes, formulas = self._form.shapes, self._formulas
        if node.op not in ("StridedSlice", "GatherV2") or not shapes.has_shape(node.inputs[0]):
            return None
        dims, shape = dims_of(self._form, ref), shapes.shape(node.inputs[0])
        if len(shape) != 3 or len(dims) != 2 or any(axis != POOLED_AXES[at] for at in (0, 1) for axis, _ in dims[at]):
            return None
        if node.op == "StridedSlice" and shapes.indices(node) == [WHOLE, -1, WHOLE]:
            position = None
        elif node.op == "GatherV2" and node.attr("batch_dims").i == 1 and shapes.axes(node.inputs[2], 3) == [1]:
            position = formulas.of(along(self._form, node.inputs[1], dims[:1]))
        else:
            return None
        rows = along(self._form, node.inputs[0], [[axis] for axis in zip(ROW_AXES, shape, strict=True)])
        source = self._stage(rows, room - 1)
        if source is None or source.is_pooled:
            return None
        return Stage({"op": "pool", "kind": "last", "position": position}, source, is_pooled=True, last_row=node)
