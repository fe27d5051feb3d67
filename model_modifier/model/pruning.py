"""Removes parts of a graph together with whatever refers to them."""

from collections.abc import Container, MutableSequence, Sequence
from typing import Any

from model_modifier.model.calls import functions_reached
from model_modifier.model.edges import colocated_with
from model_modifier.model.stored import Graph


def keep_positions(repeated: MutableSequence[Any], positions: Sequence[int]) -> None:
    kept = set(positions)
    for position in reversed(range(len(repeated))):
        if position not in kept:
            del repeated[position]


def keep_nodes(graph: Graph, names: Container[str]) -> None:
    nodes = graph.graph_def.node
    keep_positions(nodes, [position for position, node in enumerate(nodes) if node.name in names])
    for node in nodes:
        if any(name not in names for name in colocated_with(node)):
            del node.attr["_class"]


def drop_functions(graph: Graph, names: Container[str]) -> None:
    functions = graph.graph_def.library.function
    kept = [position for position, function in enumerate(functions) if function.signature.name not in names]
    keep_positions(functions, kept)


def drop_uncalled_functions(graph: Graph) -> None:
    """Keeps the functions that the top level reaches. Gradients go too, as they may name the others."""
    drop_functions(graph, graph.functions().keys() - functions_reached(graph, graph.graph_def.node))
    graph.graph_def.library.ClearField("gradient")
