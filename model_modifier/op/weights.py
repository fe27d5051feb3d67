"""Finds the weights of a stored model's BertOps, however many calls, branches and loops lie between them."""

from collections.abc import Callable, Iterator
from functools import partial

import numpy as np
from tensorflow.core.framework.node_def_pb2 import NodeDef

from model_modifier.graph.body import Body, Node, Tensor
from model_modifier.graph.inline import Library, read_function, read_top_level
from model_modifier.model import Graph, Model
from model_modifier.model.calls import function_attributes
from model_modifier.op.node import OP, bert_ops, weight_count
from model_modifier.rewrite.branches import FUNCTIONAL_OPS, MAX_DEPTH, read_branch
from model_modifier.rewrite.graphs import serving_entries
from model_modifier.verify.stored_values import StoredValues, is_stored

Weights = list[np.ndarray]


def weight_tensors(op: Node) -> list[Tensor]:
    return op.inputs[-weight_count(op.stored) :]


def stored_weights(model: Model) -> list[tuple[NodeDef, Callable[[], Weights] | None]]:
    """Each BertOp with a function that reads its weights, or with None if one of them comes from the caller."""
    nodes = bert_ops(model)
    readers: dict[int, Callable[[], Weights]] = {}
    for graph in model.graphs:
        values = StoredValues(graph.checkpoint)
        for op in (node for node in _serving_nodes(graph) if node.op == OP):
            if all(map(is_stored, weight_tensors(op))):
                readers.setdefault(id(op.stored), partial(values.of, weight_tensors(op)))
    return [(node, readers.get(id(node))) for node in nodes]


def with_branches(library: Library, nodes: list[Node], depth: int = 0) -> Iterator[Node]:
    """The nodes, with those of their functions in the place of conditionals and loops."""
    for node in nodes:
        names = [branch.name for branch in function_attributes(node.stored)] if node.op in FUNCTIONAL_OPS else []
        if not names or depth == MAX_DEPTH or not library.functions.keys() >= set(names):
            yield node
            continue
        for name in names:
            yield from with_branches(library, read_branch(library, node, name).live(), depth + 1)


def _serving_nodes(graph: Graph) -> Iterator[Node]:
    library, entries = Library(graph), serving_entries(graph)
    functions = {entry.function: entry for entry in entries if entry.function}
    bodies: list[Body] = [read_function(library, name, entry) for name, entry in functions.items()]
    if entries and not functions:
        bodies = [read_top_level(library, graph, entries)]
    for body in bodies:
        yield from with_branches(library, body.live())
