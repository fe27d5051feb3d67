"""Pins the shape of a model's inputs."""

import math
from collections.abc import Iterator, Sequence

from google.protobuf.message import Message
from tensorflow.core.framework.function_pb2 import FunctionDef
from tensorflow.core.framework.tensor_shape_pb2 import TensorShapeProto
from tensorflow.core.protobuf.saved_object_graph_pb2 import SavedObject
from tensorflow.core.protobuf.struct_pb2 import TensorSpecProto

from model_modifier.errors import RefusalError
from model_modifier.model import objects
from model_modifier.model.edges import node_of, unused_name
from model_modifier.model.stored import Graph, Model

MAX_ELEMENTS = 2**31 - 1  # Graphs compute sizes in int32.


def pin_shape(model: Model, shape: Sequence[int]) -> None:
    """Fixes the first axes, such as (batch, length), of every signature input that has that many."""
    if not shape or min(shape) < 1:
        raise RefusalError(f"The static shape {list(shape)} must have sizes of 1 or more, such as 1,64.")
    if math.prod(shape) > MAX_ELEMENTS:
        raise RefusalError(
            f"The static shape {list(shape)} has more than {MAX_ELEMENTS:,} elements. "
            "Give the batch size and the length that you serve, such as 1,64."
        )
    declarations = [
        (name, declared)
        for graph in model.graphs
        for name, declared in _declared_shapes(graph)
        if len(declared.dim) >= len(shape)
    ]
    if not declarations:
        raise RefusalError(
            f"{model.path} has no input with {len(shape)} or more axes to fix to {list(shape)}. "
            "Give one size for each axis of its inputs, or leave the static shape out."
        )
    for name, declared in declarations:
        sizes = [dim.size for dim in declared.dim]
        if any(size not in (-1, wanted) for size, wanted in zip(sizes, shape, strict=False)):
            raise RefusalError(
                f"{model.path}: the input {name} was exported with the shape {sizes}, so it cannot be {list(shape)}. "
                "Export the model with that shape, or with unknown sizes."
            )
    for _, declared in declarations:
        for dim, size in zip(declared.dim, shape, strict=False):
            dim.size = size
    for graph in model.graphs:
        for function, saved in _signature_functions(graph):
            for position in range(len(saved.bare_concrete_function.argument_keywords)):
                _enforce_shape(function, position)


def _enforce_shape(function: FunctionDef, position: int) -> None:
    """A loaded signature does not check its arguments' shapes, so a node does."""
    if "_input_shapes" not in function.attr:
        return
    argument = function.signature.input_arg[position]
    name = unused_name(f"{argument.name}_has_its_static_shape", {node.name for node in function.node_def})
    for node in function.node_def:
        node.input[:] = [f"{name}:output:0" if tensor == argument.name else tensor for tensor in node.input]
    check = function.node_def.add(name=name, op="EnsureShape", input=[argument.name])
    check.attr["T"].type = argument.type
    check.attr["shape"].shape.CopyFrom(function.attr["_input_shapes"].list.shape[position])


def _signature_functions(graph: Graph) -> Iterator[tuple[FunctionDef, SavedObject]]:
    if graph.objects:
        functions = graph.functions()
        for saved in objects.signature_objects(graph.objects).values():
            yield functions[saved.bare_concrete_function.concrete_function_name], saved


def _declared_shapes(graph: Graph) -> Iterator[tuple[str, TensorShapeProto]]:
    """Each place that states the shape of an input: for sessions, and again for `tf.saved_model.load`."""
    nodes = graph.top_level()
    fed = {} if graph.signatures else {name: node for name, node in nodes.items() if node.op == "Placeholder"}
    for signature in graph.signatures.values():
        for name, info in signature.inputs.items():
            if node_of(info.name) in nodes:
                yield name, info.tensor_shape
                fed[info.name] = nodes[node_of(info.name)]
    for node in fed.values():
        if node.op.startswith("Placeholder") and "shape" in node.attr:
            yield node.name, node.attr["shape"].shape
            if "_output_shapes" in node.attr:
                yield from ((node.name, shape) for shape in node.attr["_output_shapes"].list.shape)
    for function, saved in _signature_functions(graph):
        assert graph.objects is not None
        concrete = graph.objects.concrete_functions[function.signature.name]
        for spec in (*_specs_in(concrete.canonicalized_input_signature), *_specs_in(saved.bare_concrete_function)):
            yield spec.name, spec.shape
        for position, name in enumerate(saved.bare_concrete_function.argument_keywords):
            if "_input_shapes" in function.attr:
                yield name, function.attr["_input_shapes"].list.shape[position]
            if position in function.arg_attr and "_output_shapes" in function.arg_attr[position].attr:
                yield name, function.arg_attr[position].attr["_output_shapes"].list.shape[0]


def _specs_in(message: Message) -> Iterator[TensorSpecProto]:
    if isinstance(message, TensorSpecProto):
        yield message
        return
    for field, value in message.ListFields():
        if field.message_type is not None:
            is_map = field.message_type.GetOptions().map_entry
            for part in [value] if isinstance(value, Message) else value.values() if is_map else value:
                yield from _specs_in(part)
