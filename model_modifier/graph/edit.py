"""Puts new tensors in the place of old ones, and removes what is then left without a use."""

from collections.abc import Collection, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import replace

from tensorflow.core.framework.node_def_pb2 import NodeDef

from model_modifier.graph.body import ARGUMENT, VARIABLE_READERS, Body, Node, Tensor, in_order, reachable
from model_modifier.graph.control_flow import ENTRANCES, with_new_nodes
from model_modifier.graph.variables import variable_behind


def substitute(body: Body, replacements: Mapping[Node, Tensor], dropped: Collection[Node] = ()) -> None:
    """Each node keeps its name, and passes on its replacement. What had to run before or after it still does.

    `dropped` are nodes with an effect, such as assertions, that the replacements have in their place.
    """
    live = body.live()
    ends = [node for node in data_ends(body) if node not in dropped]
    ghosts = [_redirect(node, tensor) for node, tensor in replacements.items()]
    used = reachable(ends, Node.producers)
    unused = {node for node in (*live, *ghosts) if node not in used}
    body.nodes = with_new_nodes(body.nodes)
    for node in body.nodes:
        if (node in used or node in replacements) and not unused.isdisjoint(node.controls):
            node.controls = _awaited(node, unused, is_replaced=node in replacements)
            if node.op == "NoOp" and not node.controls and not body.is_session:
                unused.add(node)
    body.effects = [node for node in body.effects if node not in unused]
    _sweep(body, unused, dropped)


@contextmanager
def redirected(body: Body, replacements: Mapping[Node, Tensor]) -> Iterator[Body]:
    """The nodes that would be left by `substitute`, to be analysed. Afterwards each node is as it was."""
    ends = [*data_ends(body), *anchors(body)]
    ghosts = {node: _redirect(node, tensor) for node, tensor in replacements.items()}
    try:
        for node in ghosts:
            node.controls = []
        used = reachable(ends, Node.producers)
        yield replace(body, nodes=[node for node in in_order(body.nodes) if node in used])
    finally:
        for node, ghost in ghosts.items():
            node.op, node.stored, node.inputs, node.controls = ghost.op, ghost.stored, ghost.inputs, ghost.controls


def data_ends(body: Body) -> list[Node]:
    """The nodes that a call runs whether or not anything reads them."""
    live = body.live()
    read = {producer for node in live for producer in node.producers()}
    ends = [node for node in live if node.op not in VARIABLE_READERS and not (_is_idle(node) and node in read)]
    return [*ends, *(tensor.node for tensor in body.outputs.values())]


def _redirect(node: Node, tensor: Tensor) -> Node:
    """Returns a copy of the node as it was. The node waits for that copy, and so for all that it waited for."""
    ghost = replace(node)
    stored = NodeDef(op="Identity", attr={"T": {"type": tensor.dtype}})
    if "_output_shapes" in node.stored.attr:
        stored.attr["_output_shapes"].list.shape.extend(node.attr("_output_shapes").list.shape[:1])
    node.op, node.stored, node.inputs, node.controls = "Identity", stored, [tensor], [ghost]
    return ghost


def _awaited(node: Node, unused: set[Node], is_replaced: bool) -> list[Node]:
    """A node that waited for an unused one waits for whatever that one waited for, or read."""
    behind = reachable(node.controls, lambda earlier: earlier.predecessors() if earlier in unused else ())
    controls = {control for earlier in behind if earlier in unused for control in earlier.controls} | set(node.controls)
    # A replacement reads what the old nodes read, and a node without inputs is ready from the start.
    return [
        earlier
        for earlier in behind
        if earlier not in unused and (earlier in controls or (earlier.inputs and not is_replaced))
    ]


def _sweep(body: Body, unused: set[Node], dropped: Collection[Node]) -> None:
    if not body.is_session:
        body.nodes = body.behind([*body.ends(), *(node for node in body.nodes if node.op == ARGUMENT)])
        return
    kept = (node for node in anchors(body) if node not in dropped)
    remove(body, unused - set(reachable(kept, Node.predecessors)))


def anchors(body: Body) -> list[Node]:
    """The nodes that must go on working. In a session those include a graph's training, saving and summaries."""
    if not body.is_session:
        return body.ends()
    snapshots = (node for node in body.nodes if node.op == "Identity" and node.inputs and _is_variable(node.inputs[0]))
    return [*body.ends(), *body.pinned, *snapshots, *(node for node in body.nodes if not _is_idle(node))]


def _is_idle(node: Node) -> bool:
    """Whether it is of no use unless something reads it."""
    return node.is_pure or (node.op in ENTRANCES and not node.is_fed)


def _is_variable(tensor: Tensor) -> bool:
    return variable_behind(tensor) is not None


def remove(body: Body, nodes: set[Node]) -> None:
    """Removes `nodes` and their descendants, so that fetching one by its name fails rather than misleads."""
    removed = body.after(nodes)
    body.nodes = [node for node in body.nodes if node not in removed]
