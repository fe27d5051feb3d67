"""Changes the arguments of a function that only the top level calls, and those calls with it."""

from copy import copy

import tensorflow as tf
from tensorflow.core.framework.function_pb2 import FunctionDef
from tensorflow.core.framework.types_pb2 import DT_RESOURCE

from model_modifier.model.calls import top_level_calls
from model_modifier.model.edges import node_of
from model_modifier.model.pruning import keep_positions
from model_modifier.model.stored import Graph


def add_handle_argument(graph: Graph, function: FunctionDef, name: str, variable: tf.TensorSpec) -> None:
    """Passes the top-level node `name` to the function, under the same name."""
    held = {"dtype": variable.dtype.as_datatype_enum, "shape": variable.shape.as_proto()}
    function.signature.input_arg.add(name=name, type=DT_RESOURCE, handle_data=[held])
    if "_input_shapes" in function.attr:
        function.attr["_input_shapes"].list.shape.add()
    for call in top_level_calls(graph, function.signature.name):
        call.input.insert(len(call.attr["Tin"].list.type), name)
        call.attr["Tin"].list.type.append(DT_RESOURCE)


def drop_unused_arguments(graph: Graph, function: FunctionDef) -> None:
    used = {node_of(tensor) for node in function.node_def for tensor in node.input} | set(function.ret.values())
    arguments = function.signature.input_arg
    kept = [position for position, argument in enumerate(arguments) if argument.name in used]
    for call in top_level_calls(graph, function.signature.name):
        controls = range(len(arguments), len(call.input))
        keep_positions(call.input, [*kept, *controls])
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
