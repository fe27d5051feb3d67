"""Stores once what a function library holds several times.

`tf.saved_model.load` builds a Python object for each node of each function, whether or not it is ever called. Once the
encoder is fused, most of those nodes are in the training functions, and over half of them are duplicates.
"""

import re

from tensorflow.core.framework.function_pb2 import FunctionDef
from tensorflow.core.framework.node_def_pb2 import NodeDef

from model_modifier.model import Graph
from model_modifier.model.edges import colocated_with, is_control, node_of
from model_modifier.model.library import captured_by_gradients, named_functions, redirect
from model_modifier.model.pruning import drop_functions, keep_positions


def merge_duplicates(graph: Graph) -> None:
    while twins := _twins(graph):
        redirect(graph.nodes(), twins)
        drop_functions(graph, twins)
    read_by_name = {captured.concrete_function for captured in captured_by_gradients(graph)}
    for name, function in graph.functions().items():
        if name not in read_by_name:
            _merge_constants(function)


def _twins(graph: Graph) -> dict[str, str]:
    """For each function that is only called, an equal trace of the same Python function that can take its place."""
    functions, named = graph.functions(), named_functions(graph)
    first: dict[bytes, str] = {}
    twins = {}
    for name in sorted(functions, key=lambda name: name not in named):
        twin = first.setdefault(_without_trace_number(functions[name]), name)
        if twin != name and name not in named:
            twins[name] = twin
    return twins


def _without_trace_number(function: FunctionDef) -> bytes:
    unnumbered = FunctionDef()
    unnumbered.CopyFrom(function)
    unnumbered.signature.name = re.sub(r"_\d+$", "", function.signature.name)
    return unnumbered.SerializeToString(deterministic=True)


def _merge_constants(function: FunctionDef) -> None:
    nodes = function.node_def
    kept = {node_of(tensor) for tensor in (*function.ret.values(), *function.control_ret.values())}
    kept |= {name for node in nodes for name in colocated_with(node)}
    first: dict[bytes, str] = {}
    twins = {}
    for node in (node for node in nodes if node.op == "Const" and node.name not in kept):
        unnamed = NodeDef(input=node.input, device=node.device, attr=node.attr)
        twins[node.name] = first.setdefault(unnamed.SerializeToString(deterministic=True), node.name)
    for node in nodes:
        for position, tensor in enumerate(node.input):
            if twin := twins.get(node_of(tensor)):
                node.input[position] = f"^{twin}" if is_control(tensor) else f"{twin}:output:0"
    keep_positions(nodes, [at for at, node in enumerate(nodes) if twins.get(node.name, node.name) == node.name])
