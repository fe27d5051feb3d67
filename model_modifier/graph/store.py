"""Writes an edited `Body` back into the protos that it was read from."""

from collections.abc import Callable, Container
from contextlib import suppress

from google.protobuf.message import DecodeError
from tensorflow.core.framework.function_pb2 import FunctionDef
from tensorflow.core.framework.graph_pb2 import GraphDef
from tensorflow.core.framework.node_def_pb2 import NodeDef
from tensorflow.core.protobuf.control_flow_pb2 import CondContextDef, WhileContextDef
from tensorflow.core.protobuf.meta_graph_pb2 import MetaGraphDef

from model_modifier.graph.body import ARGUMENT, Body, Node, Tensor
from model_modifier.model.edges import colocated_with, node_of


def as_function(body: Body, original: FunctionDef) -> FunctionDef:
    """A function with the name, arguments and results of `original`."""
    function = FunctionDef(
        signature=original.signature,
        attr=original.attr,
        arg_attr=original.arg_attr,
        resource_arg_unique_id=original.resource_arg_unique_id,
        ret={name: _in_function(tensor) for name, tensor in body.outputs.items()},
        control_ret={node.name: node.name for node in body.effects},
    )
    function.signature.control_output[:] = [node.name for node in body.effects]
    names = {node.name for node in body.nodes}
    for node in body.nodes:
        if node.op != ARGUMENT:
            write_node(node, function.node_def.add(), _in_function)
            _drop_lost_colocations(function.node_def[-1], names)
    return function


def update_top_level(body: Body, graph_def: GraphDef) -> None:
    """Unchanged nodes are left where they are, as a frozen graph's constants are large."""
    pending = {node.name: node for node in body.nodes}
    names = set(pending)
    for position in reversed(range(len(graph_def.node))):
        stored = graph_def.node[position]
        node = pending.get(stored.name)
        if node is None or node.op != stored.op:
            del graph_def.node[position]
            continue
        del pending[node.name]
        if node.stored is not stored:
            stored.CopyFrom(NodeDef(name=node.name, op=node.op, attr=node.stored.attr, device=node.device))
        stored.input[:] = _references(node, in_graph)
    for node in pending.values():
        write_node(node, graph_def.node.add(), in_graph)
    for stored in graph_def.node:
        _drop_lost_colocations(stored, names)


def drop_stale_contexts(meta_graph: MetaGraphDef) -> None:
    """TensorFlow 1 lists the tensors of each conditional and loop, for gradients. If one is gone, nothing loads."""
    names = {node.name for node in meta_graph.graph_def.node}

    def is_whole(context: CondContextDef | WhileContextDef) -> bool:
        listed = [*context.values_def.values, *context.values_def.external_values.values()]
        inner = (
            getattr(nested, nested.WhichOneof("ctxt")) for nested in context.nested_contexts if nested.ListFields()
        )
        return names.issuperset(map(node_of, listed)) and all(map(is_whole, inner))

    for key, kind in {"cond_context": CondContextDef, "while_context": WhileContextDef}.items():
        if key in meta_graph.collection_def:
            listed = meta_graph.collection_def[key].bytes_list.value
            with suppress(DecodeError):
                listed[:] = [context for context in listed if is_whole(kind.FromString(context))]


def write_node(node: Node, target: NodeDef, spell: Callable[[Tensor], str]) -> None:
    target.CopyFrom(node.stored)
    target.name, target.op, target.device = node.name, node.op, node.device
    target.input[:] = _references(node, spell)


def in_graph(tensor: Tensor) -> str:
    return f"{tensor.node.name}:{tensor.port}" if tensor.port else tensor.node.name


def _in_function(tensor: Tensor) -> str:
    node = tensor.node
    return node.name if node.op == ARGUMENT else f"{node.name}:{node.port_names()[tensor.port]}"


def _references(node: Node, spell: Callable[[Tensor], str]) -> list[str]:
    return [*map(spell, node.inputs), *(f"^{control.name}" for control in dict.fromkeys(node.controls))]


def _drop_lost_colocations(node: NodeDef, names: Container[str]) -> None:
    if "_class" in node.attr:
        node.attr["_class"].list.s[:] = [f"loc:@{name}".encode() for name in colocated_with(node) if name in names]
