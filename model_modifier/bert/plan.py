"""Decides what one BertOp computes: a run of layers, and whatever can be proved before and after it."""

from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property

import tensorflow as tf
from tensorflow.core.framework.node_def_pb2 import NodeDef

from model_modifier.bert.draft import Draft, Formula, Operand, Parameter, call, parts_of
from model_modifier.bert.embeddings import Embeddings, read_checks
from model_modifier.bert.formulas import Formulas
from model_modifier.bert.head import POOLED_AXES, Head, Stage
from model_modifier.bert.layers import Layer
from model_modifier.bert.masks import Mask
from model_modifier.bert.node import Wired
from model_modifier.bert.relative import describe_relative
from model_modifier.bert.rotary import Rotations
from model_modifier.bert.rows import RowProof
from model_modifier.bert.steps import ROW_AXES, named
from model_modifier.bert.windows import linear_masks, with_plain_minima
from model_modifier.graph import ops
from model_modifier.graph.body import Node, Tensor, reachable
from model_modifier.normal.emit import FLOAT, INT32, Emitter
from model_modifier.normal.form import NormalForm
from model_modifier.normal.terms import Ref, Term
from model_modifier.shapes.sizes import Size

_DIMENSIONS = {"batch": 0, "token": 1, "query": 1, "key": 1}


@dataclass(frozen=True)
class Output:
    """A tensor of the graph that the op will give."""

    tensor: Tensor
    port: int
    slots: tuple[int, ...]
    rank: int


@dataclass(eq=False)
class Plan:
    """It is made in two steps, since what follows the layers is read from a graph in which `stand_in` gives them."""

    form: NormalForm
    emitter: Emitter
    run: Sequence[Layer]
    has_extras: bool
    """Whether embeddings, masks and a head may join the layers."""
    asserting: Collection[Node]
    """The nodes whose assertions the op may make in their place, as they run whenever it does."""
    draft: Draft = field(default_factory=dict)
    checks: dict[Node, Draft] = field(default_factory=dict)
    outputs: list[Output] = field(default_factory=list)

    def __post_init__(self) -> None:
        first = self.run[0]
        formulas = Formulas(self.form, self.emitter, self._sizes(first.input.term), lambda _: True)
        self.hidden = self.emitter.cast(self.emitter.gathered(*first.input, rank=3), FLOAT)
        if self.has_extras and (embeddings := Embeddings(formulas).before(first)):
            self.draft["embeddings"] = embeddings
            ids = {operand.tensor for operand in parts_of(embeddings, Operand)}
            self.checks = read_checks(formulas, self.asserting, ids)
            self.draft["checks"] = list(self.checks.values()) or None
        masks: dict[Mask, range] = {}
        drafts: list[Draft] = []
        for mask in dict.fromkeys(mask for layer in self.run for mask in layer.masks):
            own = self._masks(formulas, mask)
            masks[mask], drafts = range(len(drafts), len(drafts) + len(own)), drafts + own
        rotations = Rotations(formulas)
        self.draft |= {
            "hidden_size": first.hidden_size,
            "masks": drafts,
            "layers": [self._layer(formulas, rotations, layer, masks) for layer in self.run],
        }
        self.stand_in = self._stand_in()
        self.stand_ins = {result.node: self._in_place_of(result) for result in self.run[-1].occurrence.results}

    def finish(
        self,
        form: NormalForm,
        emitter: Emitter,
        ends: Iterable[Node],
        after: set[Node],
        can_feed: Callable[[Node], bool],
    ) -> None:
        """`form` is of the graph with the stand-ins, and `after` are its nodes that wait for this one."""
        self._later_form, self._later_emitter = form, emitter
        batch, length, _ = form.shapes.shape(self.stand_in.output)
        formulas = Formulas(form, emitter, {"batch": batch, "token": length}, can_feed)
        head = Head(formulas, self.stand_in, self.form.nodes)
        found = head.outputs(ends if self.has_extras else self.stand_ins, after, self.stand_ins)
        given = list(dict.fromkeys(stage for stage, _ in found.values())) or [head.hidden]
        stages = list(dict.fromkeys([head.hidden, *(step for stage in given for step in stage.chain())]))
        steps = [{"from": stages.index(stage.source), **stage.step} for stage in stages if stage.source]
        self.draft["head"] = steps or None
        self.draft["outputs"] = [stages.index(stage) for stage in given]
        for tensor, (stage, ref) in found.items():
            axes = POOLED_AXES if stage.is_pooled else ROW_AXES
            slots = tuple(map(axes.index, ref.axes)) if ref else ()
            self.outputs.append(Output(tensor, given.index(stage), slots, len(axes)))
        self.proof = RowProof(form, self.stand_in, can_feed, picked=_last_rows(stages))
        if rows := self.proof.rows:
            masks = [(formulas.of(named(captured)), is_negated) for captured, is_negated in rows.masks]
            read = [call("not", mask) if is_negated else mask for mask, is_negated in masks]
            self.draft["rows"] = {"first": rows.first, "masks": read}

    @cached_property
    def wired(self) -> Wired:
        return Wired.of(self.emitter, self.draft, None if "embeddings" in self.draft else self.hidden)

    @cached_property
    def inside(self) -> set[Node]:
        """The nodes whose work the op takes over."""
        form, read = self.form, {tensor.node for tensor in (*self.wired.inputs, *self.wired.weights)}
        given = reachable(read, lambda node: () if node in form.nodes else node.producers())

        def is_work(node: Node) -> bool:
            is_computed = node.is_pure or node.op in ("ResourceGather", "ReadVariableOp")
            return is_computed and node in form.nodes and node not in given and node.constant is None

        def producers(node: Node) -> Iterator[Node]:
            tensors = (tensor for tensor in form.data_inputs(node.output) if not form.shapes.has_value(tensor))
            return filter(is_work, (tensor.node for tensor in (node.inputs if node.op == "IdentityN" else tensors)))

        return set(reachable([*self.stand_ins, *(output.tensor.node for output in self.outputs)], producers))

    def replacements(self, op: Node) -> dict[Node, Tensor]:
        """For each node that the op replaces, its result in that node's layout."""
        found = {}
        for output in self.outputs:
            result, near = Tensor(op, output.port), self.shaped_input[0]
            if output.tensor.node in self.stand_ins:
                found[output.tensor.node] = self._in_place_of(output.tensor, result, near)
            else:
                value = self._later_form.value(output.tensor)
                laid_out = self._later_emitter.scattered(result, output.slots, output.rank, value, near)
                found[output.tensor.node] = self._later_emitter.cast(laid_out, output.tensor.dtype)
        return found

    @cached_property
    def shaped_input(self) -> tuple[Tensor, dict[Size, tuple[Tensor, int]]]:
        """A tensor of the graph that the op reads and that has the batch's shape, and where its sizes are found."""
        first = self.run[0].input
        sizes = self._sizes(first.term)
        if "embeddings" not in self.draft:
            lengths = {size: (self.hidden, ROW_AXES.index(axis)) for axis, size in sizes.items()}
            return self.form.source(first.term).tensor, lengths
        ids = max(parts_of(self.draft["embeddings"], Operand), key=lambda operand: len(operand.term_axes))
        lengths = {size: (ids.tensor, ids.axes.index(axis)) for axis, size in sizes.items() if axis in ids.axes}
        return self.form.source(ids.term).tensor, lengths

    @property
    def graph_precision(self) -> str:
        products = (node for layer in self.run for node in layer.occurrence.nodes if node.op in ops.CONTRACTIONS)
        halves = {node.output.dtype for node in products} & self.form.halves
        return " and ".join(sorted(tf.as_dtype(dtype).name for dtype in halves)) or "float32"

    def is_partial(self, tensor: Tensor) -> bool:
        """Whether the tensor may differ from the original's, as some rows are no longer computed."""
        return self.proof.is_changed(tensor)

    def form_of(self, term: Term) -> NormalForm:
        return self.form if self.form.home(term) else self._later_form

    def _stand_in(self) -> Node:
        """It reads what the op will, and says which dimensions of those run along the batch and the tokens."""
        read = [part.tensor for kind in (Operand, Parameter) for part in parts_of(self.draft, kind)]
        inputs = list(dict.fromkeys([self.hidden, *read]))
        equal = [
            number
            for operand in parts_of(self.draft, Operand)
            for dim, axis in enumerate(operand.axes)
            if axis in _DIMENSIONS
            for number in (inputs.index(operand.tensor), dim, _DIMENSIONS[axis])
        ]
        node = self.emitter.node(NodeDef(op=ops.STAND_IN, attr={"equal": {"list": {"i": equal}}}), inputs).node
        node.foreign_types[0] = FLOAT
        return node

    def _sizes(self, term: Term) -> dict[str, Size]:
        sizes = dict(zip(named(self.run[0].input).axes, term.sizes, strict=True))
        return {axis: sizes.get(axis, 1) for axis in ROW_AXES[:2]}

    def _formula(self, formulas: Formulas, ref: Ref) -> Formula:
        return formulas.of(ref) if self.has_extras else formulas.operand(ref)

    def _layer(self, formulas: Formulas, rotations: Rotations, layer: Layer, masks: Mapping[Mask, range]) -> Draft:
        attention = layer.draft["attention"] | {
            "masks": [number for mask in layer.masks for number in masks[mask]],
            "row_factor": layer.row_factor and self._formula(formulas, named(layer.row_factor)),
            "rotary": layer.rotation and rotations.of(layer.rotation),
            "relative": describe_relative(formulas, layer.relative),
        }
        return layer.draft | {"attention": attention}

    def _masks(self, formulas: Formulas, mask: Mask) -> list[Draft]:
        formula = self._formula(formulas, mask.ref)
        formula, checks = with_plain_minima(call("not", formula) if mask.is_negated else formula)
        if new := [check for check in checks if check not in (self.draft.get("checks") or ())]:
            self.draft["checks"] = [*(self.draft.get("checks") or ()), *new]
        parts = linear_masks(mask.kind, formula)
        return [{"kind": mask.kind, "value": mask.value, **part} for part in parts]

    def _in_place_of(self, result: Tensor, rows: Tensor | None = None, near: Tensor | None = None) -> Tensor:
        near = near or self.form.source(self.run[0].input.term).tensor
        emitter, rows, slots = self.emitter, rows or self.stand_in.output, self.run[-1].occurrence.slots
        if self.run[-1].is_first_only:
            bounds = emitter.constant([0, 0, 0]), emitter.constant([-1, 1, -1])
            rows = emitter.op("Slice", rows, *bounds, Index={"type": INT32})
        return emitter.cast(emitter.scattered(rows, slots, 3, self.form.value(result), near), result.dtype)


def _last_rows(stages: Iterable[Stage]) -> set[Node]:
    return {stage.last_row for stage in stages if stage.last_row}
