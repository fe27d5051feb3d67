"""Puts rewritten functions into a graph's library, without changing what any other function computes."""

from collections.abc import Iterable, Mapping

from tensorflow.core.framework.function_pb2 import FunctionDef
from tensorflow.core.framework.node_def_pb2 import NodeDef
from tensorflow.core.protobuf.saved_object_graph_pb2 import CapturedTensor

from model_modifier.model import Graph
from model_modifier.model.calls import called_by, functions_reached
from model_modifier.model.edges import unused_name


def install(graph: Graph, new: Mapping[str, FunctionDef]) -> None:
    """A function that called one of those that are replaced, such as a training function, calls a copy of the old."""
    if not new:
        return
    library, functions = graph.graph_def.library, graph.functions()
    was_needed = _needed(graph)
    copies = {name: unused_name(f"{name}_unfused", functions) for name in new if name in functions}
    for name, function in new.items():
        if name in copies:
            library.function.append(functions[name])
            library.function[-1].signature.name = copies[name]
            functions[name].CopyFrom(function)
        else:
            library.function.append(function)
    for function in library.function:
        for node in function.node_def:
            if not copies.keys().isdisjoint(called_by(node)):
                _redirect(node, copies)
    for captured in _captured_by_gradients(graph):
        captured.concrete_function = copies.get(captured.concrete_function, captured.concrete_function)
    unneeded = {*was_needed, *copies.values()} - _needed(graph, also=functions.keys() - was_needed)
    for position in reversed(range(len(library.function))):
        if library.function[position].signature.name in unneeded:
            del library.function[position]


def _needed(graph: Graph, also: Iterable[str] = ()) -> set[str]:
    library = graph.graph_def.library
    names = [*also, *(graph.objects.concrete_functions if graph.objects else ())]
    names += (name for each in library.gradient for name in (each.function_name, each.gradient_func))
    names += (each.gradient_func for each in library.registered_gradients)
    names += (captured.concrete_function for captured in _captured_by_gradients(graph))
    return functions_reached(graph, [*graph.graph_def.node, *(NodeDef(op=name) for name in names)])


def _captured_by_gradients(graph: Graph) -> list[CapturedTensor]:
    """The tensors that custom gradients read. The loader looks each up by its name within a function."""
    saved = graph.objects.nodes if graph.objects else ()
    return [each.captured_tensor for each in saved if each.HasField("captured_tensor")]


def _redirect(node: NodeDef, names: Mapping[str, str]) -> None:
    node.op = names.get(node.op, node.op)
    for attr in node.attr.values():
        for reference in [attr.func] if attr.HasField("func") else attr.list.func:
            reference.name = names.get(reference.name, reference.name)
