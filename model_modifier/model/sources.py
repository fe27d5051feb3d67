"""Which variable or constant each input of a node is, however many calls lie between them."""

from collections.abc import Iterator, Mapping, Sequence
from typing import TypeAlias

from tensorflow.core.framework.node_def_pb2 import NodeDef
from tensorflow.core.framework.tensor_pb2 import TensorProto

from model_modifier.model.calls import callee
from model_modifier.model.checkpoint import Variable
from model_modifier.model.edges import is_control, node_of
from model_modifier.model.entry_points import entry_points
from model_modifier.model.stored import Graph

Source: TypeAlias = Variable | TensorProto | None
"""None stands for a value that is computed or fed."""


def input_sources(graph: Graph, op: str) -> Iterator[tuple[NodeDef, list[Source]]]:
    """Each node of `op` that an entry point calls: once for each set of values that its function is called with."""
    functions = graph.functions()
    pending: list[tuple[str | None, Mapping[str, Source]]] = [
        (entry.function, {**entry.variables, **entry.constants}) for entry in entry_points(graph)
    ]
    visited = {}
    while pending:
        name, bound = pending.pop()
        visit = (name, *((argument, id(source)) for argument, source in bound.items()))
        if visit in visited:
            continue
        visited[visit] = bound  # Keeps each source alive, and with it its id.
        nodes = {node.name: node for node in (functions[name].node_def if name else graph.graph_def.node)}
        for node in nodes.values():
            if node.op == op:
                yield node, _sources(node.input, nodes, bound)
            elif function := functions.get(callee(node)):
                arguments = (argument.name for argument in function.signature.input_arg)
                given = dict(zip(arguments, _sources(node.input, nodes, bound), strict=False))
                pending.append((function.signature.name, given))


def _sources(tensors: Sequence[str], nodes: Mapping[str, NodeDef], bound: Mapping[str, Source]) -> list[Source]:
    return [source_of(tensor, nodes, bound) for tensor in tensors if not is_control(tensor)]


def source_of(tensor: str, nodes: Mapping[str, NodeDef], bound: Mapping[str, Source]) -> Source:
    for _ in range(len(nodes) + 1):
        name = node_of(tensor)
        if name in bound or name not in nodes:
            return bound.get(name)
        if nodes[name].op == "Const":
            return nodes[name].attr["value"].tensor
        if nodes[name].op not in ("Identity", "ReadVariableOp"):
            break
        tensor = nodes[name].input[0]
    return None
