"""Puts rewritten functions into a graph's library, without changing what any other function computes."""

from collections.abc import Iterable, Mapping

from tensorflow.core.framework.function_pb2 import FunctionDef
from tensorflow.core.framework.node_def_pb2 import NodeDef
from tensorflow.core.protobuf.saved_object_graph_pb2 import CapturedTensor

from model_modifier.model import Graph
from model_modifier.model.calls import function_attributes, functions_reached
from model_modifier.model.edges import unused_name
from model_modifier.model.pruning import drop_functions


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
    redirect((node for function in library.function for node in function.node_def), copies)
    for captured in captured_by_gradients(graph):
        captured.concrete_function = copies.get(captured.concrete_function, captured.concrete_function)
    drop_functions(graph, {*was_needed, *copies.values()} - _needed(graph, also=functions.keys() - was_needed))


def redirect(nodes: Iterable[NodeDef], functions: Mapping[str, str]) -> None:
    """Makes the nodes that call a key of `functions` call its value."""
    for node in nodes:
        node.op = functions.get(node.op, node.op)
        for called in function_attributes(node):
            called.name = functions.get(called.name, called.name)


def named_functions(graph: Graph) -> set[str]:
    """The functions that a loader looks up by name."""
    library = graph.graph_def.library
    return {
        *(graph.objects.concrete_functions if graph.objects else ()),
        *(graph.meta_graph.meta_info_def.function_aliases if graph.meta_graph else ()),
        *(name for gradient in library.gradient for name in (gradient.function_name, gradient.gradient_func)),
        *(gradient.gradient_func for gradient in library.registered_gradients),
        *(captured.concrete_function for captured in captured_by_gradients(graph)),
    }


def captured_by_gradients(graph: Graph) -> list[CapturedTensor]:
    """The tensors that custom gradients read. The loader looks each up by its name within a function."""
    saved = graph.objects.nodes if graph.objects else ()
    return [node.captured_tensor for node in saved if node.HasField("captured_tensor")]


def _needed(graph: Graph, also: Iterable[str] = ()) -> set[str]:
    calls = (NodeDef(op=name) for name in (*named_functions(graph), *also))
    return functions_reached(graph, [*graph.graph_def.node, *calls])
