"""Which nodes a signature runs."""

from collections.abc import Iterable, Iterator
from functools import cache

from tensorflow.core.framework.attr_value_pb2 import NameAttrList
from tensorflow.core.framework.node_def_pb2 import NodeDef

from model_modifier.model.edges import ancestors
from model_modifier.model.op_defs import op_def
from model_modifier.model.stored import Graph


def callee(node: NodeDef) -> str:
    """The name that the node calls outright, if the library has it."""
    return node.attr["f"].func.name if node.op in ("PartitionedCall", "StatefulPartitionedCall") else node.op


def top_level_calls(graph: Graph, function: str) -> list[NodeDef]:
    return [node for node in graph.graph_def.node if callee(node) == function]


def function_attributes(node: NodeDef) -> Iterator[NameAttrList]:
    """Each place at which the node's attributes name a function."""
    plain = _plain_attributes(node.op)
    for attr in (node.attr[name] for name in node.attr if name not in plain):
        yield from [attr.func] if attr.HasField("func") else attr.list.func


@cache
def _plain_attributes(op: str) -> frozenset[str]:
    """Those that cannot name a function."""
    definition = op_def(op)
    declared = (attr.name for attr in (definition.attr if definition else ()) if "func" not in attr.type)
    return frozenset({"_output_shapes", *declared})


def functions_reached(graph: Graph, nodes: Iterable[NodeDef]) -> set[str]:
    functions = graph.functions()
    reached: set[str] = set()
    pending = list(nodes)
    while pending:
        node = pending.pop()
        for name in (node.op, *(called.name for called in function_attributes(node))):
            if name in functions and name not in reached:
                reached.add(name)
                pending.extend(functions[name].node_def)
    return reached


def nodes_behind(graph: Graph, tensors: Iterable[str]) -> list[NodeDef]:
    """The top-level nodes that `tensors` need, and the nodes of every function that those call."""
    top_level, functions = graph.top_level(), graph.functions()
    nodes = [top_level[name] for name in sorted(ancestors(top_level, tensors))]
    return nodes + [node for name in sorted(functions_reached(graph, nodes)) for node in functions[name].node_def]
