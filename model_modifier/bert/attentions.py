"""Finds the attentions of a graph by its edges alone, whether or not their layers match."""

from collections.abc import Collection, Iterable, Iterator
from dataclasses import dataclass

from tensorflow.core.framework.types_pb2 import DT_RESOURCE

from model_modifier.graph import ops
from model_modifier.graph.body import ARGUMENT, SHAPE_READERS, Node, reachable


@dataclass(frozen=True)
class Attention:
    scores: Node
    """The product of the queries and the keys."""
    context: Node
    """The product with the values."""


def data_sources(node: Node) -> Iterable[Node]:
    if node.op in SHAPE_READERS:
        return ()
    return (tensor.node for tensor in node.inputs[: 1 if node.op in ops.RESHAPES else None])


def following(nodes: Iterable[Node], starts: Collection[Node]) -> set[Node]:
    """`starts`, and those of `nodes`, which are in order, whose elements depend on theirs."""
    found = set(starts)
    for node in nodes:
        if not found.isdisjoint(data_sources(node)):
            found.add(node)
    return found


def activations(nodes: Collection[Node]) -> set[Node]:
    """The nodes that depend on what a caller passes."""
    given = (node for node in nodes if node.op == ARGUMENT and node.constant is None)
    inputs = [*(node for node in given if node.output.dtype != DT_RESOURCE), *(node for node in nodes if node.is_fed)]
    return following(nodes, inputs)


def attentions(nodes: Collection[Node]) -> list[Attention]:
    """Each is two products of activations with each other, the second of which reads the first."""
    products = [node for node in nodes if node.op in ops.CONTRACTIONS]
    projected = following(nodes, activations(nodes).intersection(products))
    unpaired: set[Node] = set()
    found = []
    for node in products:
        if len(node.inputs) != 2 or not projected.issuperset(node.producers()):
            continue
        scores = next((other for other in _earlier_products(node) if other in unpaired), None) if unpaired else None
        if scores:
            unpaired.remove(scores)
            found.append(Attention(scores, node))
        else:
            unpaired.add(node)
    return found


def _earlier_products(node: Node) -> Iterator[Node]:
    nearest = _products_behind([node])
    yield from nearest
    # With talking heads, one more product lies between the two.
    yield from _products_behind(nearest)


def _products_behind(nodes: Iterable[Node]) -> list[Node]:
    starts = (source for node in nodes for source in data_sources(node))
    behind = reachable(starts, lambda node: () if node.op in ops.CONTRACTIONS else data_sources(node))
    return [node for node in behind if node.op in ops.CONTRACTIONS]
