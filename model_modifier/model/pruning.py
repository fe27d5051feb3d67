"""Removes parts of a graph together with whatever refers to them."""

from collections.abc import Container, MutableSequence, Sequence
from copy import copy
from typing import Any

from tensorflow.core.framework.function_pb2 import FunctionDef

from model_modifier.model.calls import callee
from model_modifier.model.edges import colocated_with, node_of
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
    keep_positions(functions, [position for position, each in enumerate(functions) if each.signature.name not in names])


def drop_unused_arguments(graph: Graph, function: FunctionDef) -> None:
    """For a function that only the top level calls."""
    used = {node_of(tensor) for node in function.node_def for tensor in node.input} | set(function.ret.values())
    arguments = function.signature.input_arg
    kept = [position for position, argument in enumerate(arguments) if argument.name in used]
    for call in graph.graph_def.node:
        if callee(call) == function.signature.name:
            keep_positions(call.input, [*kept, *range(len(arguments), len(call.input))])
            keep_positions(call.attr["Tin"].list.type, kept)
            call.attr.pop("_read_only_resource_inputs", None)
    attributes = [copy(function.arg_attr.get(position)) for position in kept]
    function.ClearField("arg_attr")
    function.ClearField("resource_arg_unique_id")
    for position, stored in enumerate(attributes):
        if stored is not None:
            function.arg_attr[position].CopyFrom(stored)
    if "_input_shapes" in function.attr:
        keep_positions(function.attr["_input_shapes"].list.shape, kept)
    keep_positions(arguments, kept)
