"""TensorFlow 1's loops and conditionals, whose nodes lie in the graph among all others."""

from collections.abc import Collection, Hashable, Mapping
from typing import NamedTuple

from tensorflow.core.framework.node_def_pb2 import NodeDef

from model_modifier.graph.body import Node, Tensor, in_order
from model_modifier.model.edges import unused_name

SWITCHES = frozenset({"Switch", "RefSwitch"})
ENTERS = frozenset({"Enter", "RefEnter"})
MERGES = frozenset({"Merge", "RefMerge"})
ENTRANCES = SWITCHES | ENTERS
"""They pass their first input into a branch or a loop."""


class Scope(NamedTuple):
    """A branch or a loop."""

    key: Hashable
    """The predicate, or the loop's name."""
    branch: int | None = None
    is_loop: bool = False


Context = tuple[Scope, ...]
"""Outermost first."""


def contexts(nodes: Collection[Node]) -> dict[Node, Context]:
    """For those of `nodes`, which are in order, that run many times in a call or not at all."""
    found: dict[Node, Context] = {}
    if not any(node.op in SWITCHES for node in nodes):
        return found
    for node in nodes:
        given = [context_of(tensor, found) for tensor in node.inputs] + [
            found.get(other, ()) for other in node.controls
        ]
        context = max(given, key=len, default=())
        if node.op in ENTERS:
            context += (Scope(node.attr("frame_name").s, is_loop=True),)
        elif node.op in SWITCHES and not turns_a_loop(node):
            context += (Scope(tuple(map(before_identities, node.inputs[1:]))),)
        elif node.op in ("Exit", "RefExit") or (node.op in MERGES and not turns_a_loop(node)):
            context = context[:-1]
        if context:
            found[node] = context
    return found


def context_of(tensor: Tensor, found: Mapping[Node, Context]) -> Context:
    context = found.get(tensor.node, ())
    if context and tensor.node.op in SWITCHES and not context[-1].is_loop:
        return (*context[:-1], context[-1]._replace(branch=tensor.port))
    return context


def turns_a_loop(node: Node) -> bool:
    """A loop's own `Merge` and `Switch` only pass its variables round."""
    return any(earlier.op.removeprefix("Ref") in ("LoopCond", "NextIteration") for earlier in node.predecessors())


def before_identities(tensor: Tensor) -> Tensor:
    while tensor.node.op == "Identity" and tensor.node.inputs and not tensor.node.is_fed:
        tensor = tensor.node.inputs[0]
    return tensor


def entered(tensor: Tensor) -> Tensor:
    """The outer tensor that a branch or a loop has been given as this one, or else this one."""
    while (
        tensor.node.op in ENTRANCES and tensor.node.inputs and not tensor.node.is_fed and not turns_a_loop(tensor.node)
    ):
        tensor = tensor.node.inputs[0]
    return tensor


def loops_of(context: Context) -> list[Hashable]:
    """Their names, outermost first."""
    return [scope.key for scope in context if scope.is_loop]


def with_new_nodes(old: Collection[Node]) -> list[Node]:
    """`old` and the nodes that they have come to read, in order. An edge into a loop is led through an `Enter`."""
    nodes = in_order(old)
    found = contexts(nodes)
    models = {node.attr("frame_name").s: node for node in found if node.op in ENTERS}
    if not models:
        return nodes
    taken = {node.name for node in nodes}
    for node in (node for node in found if node.op not in ENTERS and not turns_a_loop(node)):
        for position, tensor in enumerate(node.inputs):
            for loop in loops_of(found[node])[len(loops_of(context_of(tensor, found))) :]:
                stated = {"T": {"type": tensor.dtype}, "is_constant": {"b": True}}
                stored = NodeDef(op="Enter", attr=models[loop].attributes() | stated)
                name = unused_name(f"{tensor.node.name}/Enter", taken)
                taken.add(name)
                node.inputs[position] = tensor = Node(name, stored.op, stored, [tensor]).output
    return in_order(nodes)


def rename_loop(node: Node, scope: str) -> None:
    """Loops are told apart by name, so each inlined copy of one needs its own."""
    if node.op in ENTERS:
        name = f"{scope}/".encode() + node.attr("frame_name").s
        node.stored = NodeDef(op=node.op, attr={**node.stored.attr, "frame_name": {"s": name}})
