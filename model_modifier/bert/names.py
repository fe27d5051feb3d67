"""A session can fetch and feed any tensor by its name. A name that would now mislead goes, so that its use fails."""

from collections.abc import Sequence

from model_modifier.bert.plan import Plan
from model_modifier.graph.body import Body, Node
from model_modifier.graph.edit import anchors, remove
from model_modifier.model.edges import unused_name


def hide_changed(body: Body, bypassed: set[Node], plans: Sequence[Plan]) -> None:
    """`bypassed` are the nodes whose work the ops do. One that something else still needs no longer reaches them."""
    named = {*body.pinned, *(tensor.node for tensor in body.outputs.values())}
    needed = set(body.behind(anchors(body)))

    def is_partial(node: Node) -> bool:
        tensors = node.outputs if len(node.outputs) == 1 else node.inputs
        return node not in bypassed and any(plan.is_partial(tensor) for plan in plans for tensor in tensors)

    partial = {node for node in needed - named if is_partial(node)}
    remove(body, {node for node in body.nodes if node not in needed and not partial.isdisjoint(node.producers())})
    suffixes = dict.fromkeys(bypassed - named - _snapshots(body), "unfused") | dict.fromkeys(partial, "some_rows")
    taken = {node.name for node in body.nodes}
    for node in (node for node in body.nodes if node in suffixes):
        node.name = unused_name(f"{node.name}/{suffixes[node]}", taken)
        taken.add(node.name)


def _snapshots(body: Body) -> set[Node]:
    """The reads of variables, which a model's collections name."""
    return {node for node in anchors(body) if node.op in ("Identity", "ReadVariableOp")}
