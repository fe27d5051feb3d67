"""Tells each new BertOp which rows to compute."""

from collections.abc import Callable, Sequence

from model_modifier.bert.node import emit_mask
from model_modifier.bert.rows import RowProof
from model_modifier.graph.body import Body, Node, Tensor, in_order, reachable
from model_modifier.graph.edit import anchors, remove
from model_modifier.model.edges import unused_name
from model_modifier.normal.emit import Emitter
from model_modifier.normal.form import NormalForm


def trim_rows(body: Body, ops: Sequence[Node]) -> None:
    form = NormalForm(body.behind(anchors(body)), _fetched(body), trusted=reachable(ops, Node.predecessors))
    emitter, too_late = Emitter(body, form, scope="fused/rows"), body.after(ops)
    proofs = [RowProof(form, op, _feeders(body, op, too_late)) for op in ops]
    if body.is_session and any(proof.rows for proof in proofs):
        _hide_changed(body, form, proofs)
    for op, proof in zip(ops, proofs, strict=True):
        if rows := proof.rows:
            start = 1 + op.attr("num_masks").i
            op.inputs[start:start] = [emit_mask(emitter, mask, 2, is_negated=negated) for mask, negated in rows.masks]
            op.stored.attr["num_row_masks"].i = len(rows.masks)
            op.stored.attr["first_row_only"].b = rows.first
    body.nodes = in_order(body.nodes)


def _feeders(body: Body, op: Node, too_late: set[Node]) -> Callable[[Node], bool]:
    """Tells which nodes the op may wait for. A session must not need more placeholders for a fetch than it did."""
    if not body.is_session:
        return lambda node: node not in too_late
    needed, fetches = reachable([op], Node.predecessors), body.after([op]).intersection(anchors(body))

    def can_feed(node: Node) -> bool:
        new = (each for each in reachable([node], Node.predecessors) if not each.is_pure and each not in needed)
        return node not in too_late and all(fetches <= body.after([each]) for each in new)

    return can_feed


def _fetched(body: Body) -> list[Tensor]:
    """A node that must keep its name must keep all of its outputs too."""
    if not body.is_session:
        return list(body.outputs.values())
    named = [*body.pinned, *(tensor.node for tensor in body.outputs.values())]
    return [*body.outputs.values(), *(tensor for node in named for tensor in node.outputs)]


def _hide_changed(body: Body, form: NormalForm, proofs: Sequence[RowProof]) -> None:
    """A session can fetch any tensor by name, so one that now holds zeros loses its name, or goes."""

    def is_changed(tensor: Tensor) -> bool:
        return any(proof.is_changed(tensor) for proof in proofs)

    changed = {tensor.node for tensor, _ in form.computed() if is_changed(tensor)}
    named = {tensor.node for tensor in form.outputs}
    changed |= {node for node in form.nodes if len(node.outputs) > 1 and any(map(is_changed, node.inputs))} - named
    taken = {node.name for node in body.nodes}
    remove(body, {node for node in body.nodes if node not in form.nodes and not changed.isdisjoint(node.producers())})
    for node in body.nodes:
        if node in changed:
            node.name = unused_name(f"{node.name}/some_rows", taken)
            taken.add(node.name)
