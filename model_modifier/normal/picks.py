"""Leads a pick from a stack to the tensor that it picks. ELECTRA stacks all layers' outputs, and takes the last."""

from contextlib import suppress

from model_modifier.graph import branching
from model_modifier.graph.body import Body, Node
from model_modifier.graph.control_flow import with_new_nodes
from model_modifier.graph.unsupported import UnsupportedError
from model_modifier.shapes.constants import INDEX_FIELDS, Elements, small_constant
from model_modifier.shapes.slices import WHOLE, slicing


def fold_picks(body: Body) -> None:
    live = body.live()
    picks = {node: index for node in live if (index := _index(node)) is not None}
    for node, index in picks.items():
        stack = node.inputs[0].node
        node.controls += stack.controls
        branching.pass_on(node, stack.inputs[index])
    if picks:
        body.nodes = with_new_nodes(body.nodes)
        branching.sweep(body, live)


def _index(node: Node) -> int | None:
    """For `stack(tensors)[index]`, where they are floats and the index is a constant."""
    if node.op not in ("StridedSlice", "GatherV2") or node.is_fed or len(node.inputs) != 3 + (node.op != "GatherV2"):
        return None
    stack, *bounds = node.producers()
    if stack.op != "Pack" or stack.is_fed or stack.attr("axis").i or stack.attr("T").type in INDEX_FIELDS:
        return None
    known = [elements for bound in bounds if (elements := _elements(bound))]
    if len(known) != len(bounds) or len({elements.shape for elements in known}) != 1:
        return None
    if node.op == "GatherV2":
        index, *others = known[0].flat if known[1] == ((), (0,)) else [None]
    else:
        begin, end, strides = (elements.flat for elements in known)
        index, *others = slicing(node, begin, end, strides, len(begin)) or [None]
    is_pick = not node.attr("ellipsis_mask").i and all(other == WHOLE for other in others)
    return index if is_pick and type(index) is int and -len(stack.inputs) <= index < len(stack.inputs) else None


def _elements(node: Node) -> Elements | None:
    with suppress(UnsupportedError):
        return None if node.constant is None else small_constant(node.constant)
    return None
