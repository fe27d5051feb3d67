"""Removes parts of a graph together with whatever refers to them."""

from collections.abc import Container, MutableSequence, Sequence
from copy import copy
from typing import Any

from tensorflow.core.framework.function_pb2 import FunctionDef

from model_modifier.model.calls import callee
from model_modifier.model.edges import node_of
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
        # A graph that asks for a node to be placed beside a missing one does not load.
        neighbours = node.attr["_class"].list.s if "_class" in node.attr else ()
        if any(each.decode().removeprefix("loc:@") not in names for each in neighbours):
            del node.attr["_class"]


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
