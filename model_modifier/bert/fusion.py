"""Replaces each run of matched layers in a body, with what can be proved around it, by one BertOp."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace

from model_modifier.bert.check import trial_of
from model_modifier.bert.draft import Parameter, parts_of
from model_modifier.bert.layers import Layer, join_runs, read_layer
from model_modifier.bert.names import hide_changed
from model_modifier.bert.plan import Plan
from model_modifier.bert.refusals import explain
from model_modifier.bert.report import Encoder
from model_modifier.errors import RefusalError
from model_modifier.graph.body import SHAPE_READERS, Body, Node, Tensor, reachable
from model_modifier.graph.edit import anchors, data_ends, redirected, substitute
from model_modifier.graph.ops import STAND_IN
from model_modifier.graph.unsupported import UnsupportedError
from model_modifier.match.recipes import CheckedRecipe
from model_modifier.match.search import search_body
from model_modifier.model.saver import REFERENCE_OPS
from model_modifier.normal.emit import Emitter, Lengths
from model_modifier.normal.form import NormalForm
from model_modifier.op.node import Description
from model_modifier.op.precision import PrecisionCheck
from model_modifier.op.settings import Settings
from model_modifier.rewrite.target import Ledger
from model_modifier.verify.check import NumericCheck
from model_modifier.verify.stored_values import is_stored


@dataclass(frozen=True)
class BertTarget:
    recipe: CheckedRecipe
    settings: Settings
    check: NumericCheck | None
    precision_check: PrecisionCheck

    def reference_weights(self, body: Body) -> list[str]:
        if not any(node.op in REFERENCE_OPS for node in body.nodes):
            return []
        plans = self._plan(body, *self._runs(body, Ledger(), explains=False), Ledger(), has_extras=True)
        weights = (parameter.tensor.node for plan in plans for parameter in parts_of(plan.draft, Parameter))
        return [node.name for node in reachable(weights, Node.producers) if node.op in REFERENCE_OPS]

    def rewrite(self, body: Body, ledger: Ledger) -> None:
        form, runs = self._runs(body, ledger, explains=True)
        plans = self._plan(body, form, runs, ledger, has_extras=True)
        try:
            errors = self._errors(form, plans)
        except RefusalError as refusal:
            plans = self._plan(body, form, runs, Ledger(), has_extras=False)
            errors = self._errors(form, plans)
            ledger.left.append(f"The embeddings, the masks and the head stay in TensorFlow. With them: {refusal}")
        if plans:
            ops = [self._written(plan, error, ledger) for plan, error in zip(plans, errors, strict=True)]
            _commit(body, plans, ops)
        if rank := form.shapes.assumed_rank:
            ledger.notes.append(
                f"The graph does not state the rank of every input, so those were taken to have {rank} axes. "
                "If one has not, BertOp will refuse it: state its shape in the graph, and run `replace` again."
            )

    def _runs(self, body: Body, ledger: Ledger, *, explains: bool) -> tuple[NormalForm, list[list[Layer]]]:
        form, findings = search_body(body, self.recipe.pattern.root)
        if explains:
            ledger.left += explain(form, findings, self.recipe.pattern.root)
        ledger.record(replace(findings, leaks=[leak for leak in findings.leaks if not leak.is_circular]), "layer")
        layers = []
        for occurrence in findings.occurrences:
            with ledger.or_left(occurrence, "layer"):
                layers.append(read_layer(form, self.recipe, occurrence))
        return form, join_runs(form, layers)

    def _plan(
        self, body: Body, form: NormalForm, runs: Sequence[Sequence[Layer]], ledger: Ledger, *, has_extras: bool
    ) -> list[Plan]:
        """Leaves the body as it is."""
        emitter, plans = Emitter(body, form), []
        for run in runs:
            with ledger.or_left(run[-1].occurrence, "layer"):
                asserting = body.behind([run[-1].occurrence.results[0].node]) if body.is_session else form.nodes
                plans.append(Plan(form, emitter, run, has_extras, asserting))
        if not plans:
            return []
        stand_ins = {node: tensor for plan in plans for node, tensor in plan.stand_ins.items()}
        layers = {node: plan for plan in plans for layer in plan.run for node in layer.occurrence.nodes}
        with redirected(body, stand_ins | dict(_shape_readers(body, stand_ins, layers))) as fused:
            encoders = [plan.stand_in for plan in plans]
            trusted, rank = reachable(encoders, Node.predecessors), form.shapes.assumed_rank
            later = NormalForm(fused.nodes, _fetched(fused), halves=form.halves, assumed_rank=rank, trusted=trusted)
            later_emitter, too_late = Emitter(fused, later, scope="fused/head"), fused.after(encoders)
            ends = [*data_ends(fused), *anchors(fused)]
            for plan in plans:
                can_feed = _feeders(fused, plan.stand_in, too_late)
                plan.finish(later, later_emitter, ends, fused.after([plan.stand_in]), can_feed)
        return plans

    def _errors(self, form: NormalForm, plans: Sequence[Plan]) -> list[float | None]:
        """Checks each node as it will be written, but in fp32 and without what the user states about padding."""
        if self.check is None:
            return [None] * len(plans)
        errors: list[float | None] = []
        for plan in plans:
            op = plan.wired.emit(plan.emitter, _without_messages(plan.wired.description))
            others = (output.tensor.node for other in plans if other is not plan for output in other.outputs)
            trial = trial_of(form, plan, plan.replacements(op), others)
            errors.append(self.check.error(trial) if trial.results else None)
        return errors

    def _written(self, plan: Plan, error: float | None, ledger: Ledger) -> Node:
        description, weights, verdict = self.settings.applied_to(plan.wired.description), plan.wired.weights, None
        is_reduced = self.settings.quantization or self.settings.bfloat16
        if self.check and is_reduced and all(map(is_stored, weights)):
            verdict = self.precision_check.judge(description, self.check.values.of(weights))
        if verdict:
            description = verdict.settings.applied_to(description)
            ledger.notes += filter(None, [verdict.note])
        ledger.changes.append(Encoder.of(description, error, verdict.error if verdict else None, plan.graph_precision))
        return plan.wired.emit(plan.emitter, description)


def _without_messages(description: Description) -> Description:
    """They name a function's own tensors, and would make one trial look like several."""
    checks = [check | {"message": "an assertion of the graph failed"} for check in description.get("checks", ())]
    return description | {"checks": checks} if checks else description


def _commit(body: Body, plans: Sequence[Plan], ops: Sequence[Node]) -> None:
    replacements = {
        node: tensor for plan, op in zip(plans, ops, strict=True) for node, tensor in plan.replacements(op).items()
    }
    inside = {node: plan for plan in plans for node in plan.inside}
    checks = [node for plan in plans for node in plan.checks]
    readers = dict(_shape_readers(body, replacements, inside, skipped=checks))
    substitute(body, replacements | readers, dropped=checks)
    if body.is_session:
        hide_changed(body, set(inside) - set(replacements), plans)


def _shape_readers(
    body: Body, replacements: Mapping[Node, Tensor], owners: Mapping[Node, Plan], skipped: Sequence[Node] = ()
) -> Iterator[tuple[Node, Tensor]]:
    """A mask may be built from the shape of the scores, say. That alone must not keep the old nodes running."""

    def owner(node: Node) -> Plan | None:
        if node.op not in SHAPE_READERS or node.is_fed or len(node.inputs) != 1:
            return None
        return None if node.inputs[0].node in replacements else owners.get(node.inputs[0].node)

    def producers(node: Node) -> Iterator[Node]:
        if node in replacements:
            yield replacements[node].node
        elif not owner(node) and node not in skipped:
            yield from node.producers()

    for node in reachable(data_ends(body), producers):
        if (plan := owner(node)) and plan.form.shapes.has_shape(node.inputs[0]):
            lengths: Lengths = plan.shaped_input[1]
            sources = (tensor.node for tensor, _ in lengths.values())
            with suppress(UnsupportedError):
                if node not in reachable(sources, Node.producers):
                    yield node, plan.emitter.shape_reader(node, lengths)


def _feeders(body: Body, op: Node, too_late: set[Node]) -> Callable[[Node], bool]:
    """Tells which nodes the op may wait for. A session must not need more placeholders for a fetch than it did."""
    if not body.is_session:
        return lambda node: node not in too_late
    needed = reachable([op], Node.predecessors)
    fetches = {node for node in body.after([op]).intersection(anchors(body)) if node.op != STAND_IN}

    def can_feed(node: Node) -> bool:
        behind = (source for source in reachable([node], Node.predecessors) if source not in needed)
        new = (source for source in behind if not source.is_pure and not is_stored(source.output))
        return node not in too_late and all(fetches <= body.after([source]) for source in new)

    return can_feed


def _fetched(body: Body) -> list[Tensor]:
    """A node that must keep its name must keep all of its outputs too."""
    if not body.is_session:
        return list(body.outputs.values())
    named = [*body.pinned, *(tensor.node for tensor in body.outputs.values())]
    return [*body.outputs.values(), *(tensor for node in named for tensor in node.outputs)]
