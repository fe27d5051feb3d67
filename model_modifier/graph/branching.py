"""Puts the branch that a conditional takes in the conditional's place."""

from collections.abc import Collection, Mapping

from tensorflow.core.framework.node_def_pb2 import NodeDef

from model_modifier.graph.body import ARGUMENT, Body, Node, Tensor, reachable
from model_modifier.graph.control_flow import MERGES, contexts
from model_modifier.graph.edit import remove
from model_modifier.graph.inline import Library, inline_branch, is_compiled
from model_modifier.graph.unsupported import UnsupportedError

CONDITIONALS = frozenset({"If", "StatelessIf", "Case", "StatelessCase"})
GUARD = "_guards_a_switch"
"""Marks an `Assert` that must stay in the graph, as it is there for a feed of what looks like a constant."""


def pass_on(node: Node, tensor: Tensor) -> None:
    node.op, node.inputs = "Identity", [tensor]
    node.stored = NodeDef(op=node.op, attr={"T": {"type": tensor.dtype}})


def take_branch(library: Library, body: Body, node: Node, index: int) -> None:
    """For one of TensorFlow 2's `CONDITIONALS`. An index out of range takes the last branch."""
    if node.op.endswith("If"):
        name = node.attr("then_branch" if index else "else_branch").func.name
    else:
        names = [branch.name for branch in node.attr("branches").list.func] or [""]
        name = names[index if 0 <= index < len(names) else -1]
    if is_compiled(node.stored) or node in contexts(body.nodes):
        raise UnsupportedError("its branch cannot be inlined")
    inline_branch(library, body, node, name)


def take_switches(body: Body, taken: Mapping[Node, int]) -> dict[Node, set[Node]]:
    """Leads each `Switch`'s taken output past it. Returns the nodes that change, each with the switches behind that."""
    dead = _dead_nodes(body, taken)
    if any(_causes(tensor, taken, dead) for tensor in body.outputs.values()):
        raise UnsupportedError("an output lies in a branch that is not taken")
    merges = [node for node in body.nodes if node.op in MERGES and node not in dead]
    losses = {node: {cause for tensor in node.inputs for cause in _causes(tensor, taken, dead)} for node in merges}
    read = {*body.outputs.values(), *(tensor for node in body.nodes for tensor in node.inputs)}
    for node in (node for node in merges if losses[node]):
        if sum(not _causes(tensor, taken, dead) for tensor in node.inputs) > 1 or Tensor(node, 1) in read:
            raise UnsupportedError("a merge is more than the end of a conditional")
    changed: dict[Node, set[Node]] = {}
    for node in (node for node in body.nodes if node not in dead):
        if losses.get(node):
            pass_on(node, next(tensor for tensor in node.inputs if not _causes(tensor, taken, dead)))
            node.controls = [control for control in node.controls if control not in dead]
        for position, tensor in enumerate(node.inputs):
            while tensor.node in taken:
                changed.setdefault(node, set()).add(tensor.node)
                node.controls += tensor.node.controls
                node.inputs[position] = tensor = tensor.node.inputs[0]
        if losses.get(node):
            changed.setdefault(node, set()).update(losses[node])
    body.effects = [node for node in body.effects if node not in dead]
    return changed


def _dead_nodes(body: Body, taken: Mapping[Node, int]) -> dict[Node, set[Node]]:
    """The nodes that never run, each with a switch that sees to that."""
    dead: dict[Node, set[Node]] = {}
    for node in body.nodes:
        forward = [tensor for tensor in node.inputs if not tensor.node.op.endswith("NextIteration")]
        causes = [_causes(tensor, taken, dead) for tensor in forward]
        if node.op not in MERGES:
            causes = [*filter(None, [*causes, *map(dead.get, node.controls)])]
        if causes and all(causes):
            dead[node] = causes[0]
    return dead


def _causes(tensor: Tensor, taken: Mapping[Node, int], dead: Mapping[Node, set[Node]]) -> set[Node]:
    if tensor.node in dead:
        return dead[tensor.node]
    return {tensor.node} if taken.get(tensor.node, tensor.port) != tensor.port else set()


def sweep(body: Body, was_live: Collection[Node]) -> None:
    """Removes the nodes that only the other branches needed. In a session, those that others read or name stay."""
    if not body.is_session:
        body.nodes = body.behind([*body.ends(), *(node for node in body.nodes if node.op == ARGUMENT)])
        return
    idle = set(was_live) - set(body.live())
    named = (node for node in idle if node.variable or node.is_fed or not (node.inputs or node.is_pure))
    needed = reachable([*body.pinned, *named, *(set(body.nodes) - idle)], Node.predecessors)
    remove(body, idle - needed.keys())
