"""TensorFlow 1's variables: top-level nodes, whose checkpoint keys stand in the saver's restore ops."""

from collections.abc import Mapping
from dataclasses import replace

from tensorflow.core.framework.node_def_pb2 import NodeDef

from model_modifier.model.checkpoint import Variable
from model_modifier.model.edges import ancestors, node_of, port_of
from model_modifier.model.stored import Graph

REFERENCE_OPS = ("Variable", "VariableV2")
VARIABLE_OPS = (*REFERENCE_OPS, "VarHandleOp")
HANDLE_SUFFIX = "/handle"
"""Follows a reference variable's name in that of the handle which has taken over its value."""


def node_variables(graph: Graph) -> dict[str, Variable]:
    """The variables by node name."""
    nodes = graph.top_level()
    variables = {name: _declared(node) for name, node in nodes.items() if node.op in VARIABLE_OPS}
    if graph.meta_graph is None:
        return variables
    if not graph.meta_graph.HasField("saver_def"):
        # The loader then makes a default saver, which goes by node names.
        return {name: replace(variable, key=variable.name) for name, variable in variables.items()}
    for name in sorted(ancestors(nodes, [graph.meta_graph.saver_def.restore_op_name])):
        node = nodes[name]
        if node.op in ("Assign", "AssignVariableOp") and (target := node_of(node.input[0])) in variables:
            variables[target] = _restored_from(variables[target], node.input[1], nodes)
    return variables


def _declared(node: NodeDef) -> Variable:
    shape = tuple(dim.size for dim in node.attr["shape"].shape.dim)
    return Variable(node.name.removesuffix(HANDLE_SUFFIX), node.attr["dtype"].type, shape)


def _restored_from(variable: Variable, tensor: str, nodes: Mapping[str, NodeDef]) -> Variable:
    seen = set()
    while (source := nodes[node_of(tensor)]).op == "Identity" and tensor not in seen:
        seen.add(tensor)
        tensor = source.input[0]
    if source.op != "RestoreV2":
        return variable
    key, part = (
        nodes[node_of(strings)].attr["value"].tensor.string_val[port_of(tensor)].decode()
        for strings in source.input[1:3]
    )
    return replace(variable, key=key, origin=_origin(part) if part else None)


def _origin(part: str) -> tuple[int, ...]:
    """A part is spelled as the whole shape, then `start,length` or `-` for each axis: `8 6 4,4:-`."""
    return tuple(0 if extent == "-" else int(extent.partition(",")[0]) for extent in part.split()[-1].split(":"))
