"""TensorFlow 1's loops and conditionals, whose nodes lie in the graph among all others."""

from collections.abc import Collection

from tensorflow.core.framework.node_def_pb2 import NodeDef

from model_modifier.graph.body import Node


def under_control_flow(nodes: Collection[Node]) -> set[Node]:
    """Those of `nodes`, which are in order, that run many times in a call or not at all."""
    if not any(node.op in ("Switch", "RefSwitch") for node in nodes):
        return set()
    depths: dict[Node, int] = {}
    for node in nodes:
        op = node.op.removeprefix("Ref")
        # A loop's own `Merge` and `Switch` only pass its variables round.
        is_in_loop = any(
            earlier.op.removeprefix("Ref") in ("LoopCond", "NextIteration") for earlier in node.predecessors()
        )
        change = 0 if is_in_loop else (op in ("Enter", "Switch")) - (op in ("Exit", "Merge"))
        depths[node] = max(0, max((depths.get(earlier, 0) for earlier in node.predecessors()), default=0) + change)
    return {node for node, depth in depths.items() if depth}


def rename_loop(node: Node, scope: str) -> None:
    """Loops are told apart by name, so each inlined copy of one needs its own."""
    if node.op in ("Enter", "RefEnter"):
        name = f"{scope}/".encode() + node.attr("frame_name").s
        node.stored = NodeDef(op=node.op, attr={**node.stored.attr, "frame_name": {"s": name}})
