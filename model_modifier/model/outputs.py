"""Drops the outputs that a user does not need, so that nothing has to compute them."""

from collections.abc import Collection

from tensorflow.core.protobuf.meta_graph_pb2 import SignatureDef

from model_modifier.errors import RefusalError
from model_modifier.model import objects
from model_modifier.model.edges import ancestors, node_of, port_of, tensors_of, unused_name
from model_modifier.model.frozen import dtype_of, loose_ends, set_up_nodes
from model_modifier.model.pruning import keep_nodes, keep_positions
from model_modifier.model.stored import Graph, Model


def keep_outputs(model: Model, names: Collection[str]) -> None:
    """Each signature that has some of `names` keeps only those. In a frozen graph they name nodes or tensors."""
    if not names:
        return
    if model.is_frozen:
        _keep_tensors(model, names)
        return
    known = {name for graph in model.graphs for signature in graph.signatures.values() for name in signature.outputs}
    _refuse_unknown(model, set(names) - known, known)
    for graph in model.graphs:
        for signature_name, signature in graph.signatures.items():
            dropped = set(signature.outputs) - set(names)
            if dropped and dropped != set(signature.outputs):
                _drop_from_function(graph, signature_name, signature, dropped)
                for name in dropped:
                    del signature.outputs[name]


def _refuse_unknown(model: Model, unknown: Collection[str], known: Collection[str]) -> None:
    if unknown:
        raise RefusalError(
            f"{model.path} has no output named {', '.join(sorted(unknown))}. "
            f"Its outputs are: {', '.join(sorted(known)) or 'none'}."
        )


def _drop_from_function(graph: Graph, name: str, signature: SignatureDef, dropped: set[str]) -> None:
    """In TensorFlow 2 a signature is a function of its own, which one top-level node calls for sessions."""
    if graph.objects is None:
        return
    (trace,) = objects.traces(objects.signature_objects(graph.objects)[name])
    function = graph.functions()[trace]
    ports = {output: port_of(tensor) for output, tensor in tensors_of(signature.outputs).items()}
    if ports.keys() != signature.outputs.keys():
        raise RefusalError(f"The signature {name} has sparse or ragged outputs. Export it with only those you need.")
    kept = sorted(port for output, port in ports.items() if output not in dropped)

    for output in dropped:
        del graph.objects.concrete_functions[trace].output_signature.dict_value.fields[output]
        del function.ret[function.signature.output_arg[ports[output]].name]
    keep_positions(function.signature.output_arg, kept)

    call = graph.top_level()[node_of(signature.outputs[min(dropped)].name)]
    keep_positions(call.attr["Tout"].list.type, kept)
    if "_output_shapes" in call.attr:
        keep_positions(call.attr["_output_shapes"].list.shape, kept)
    for output in ports.keys() - dropped:
        signature.outputs[output].name = f"{call.name}:{kept.index(ports[output])}"


def _keep_tensors(model: Model, tensors: Collection[str]) -> None:
    (graph,) = model.graphs
    nodes = graph.top_level()
    inputs, outputs = loose_ends(graph)
    _refuse_unknown(model, {tensor for tensor in tensors if node_of(tensor) not in nodes}, outputs)
    # Placeholders stay, since callers go on feeding them.
    keep_nodes(graph, ancestors(nodes, [*tensors, *inputs, *set_up_nodes(graph)]))
    # A frozen graph's outputs are the results that nothing reads, so one that is also read needs such a node.
    _, ends = loose_ends(graph)
    for tensor in tensors:
        if node_of(tensor) not in ends:
            name = unused_name(f"{node_of(tensor)}/output", graph.top_level())
            dtype = dtype_of(nodes[node_of(tensor)], port_of(tensor))
            graph.graph_def.node.add(name=name, op="Identity", input=[tensor]).attr["T"].type = dtype
