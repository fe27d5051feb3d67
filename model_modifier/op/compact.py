"""Makes a fused model small: its encoder's weights are stored once, in the precision in which they run."""

from collections.abc import Iterable, Iterator, Mapping, Sequence

import tensorflow as tf
from tensorflow.core.framework.node_def_pb2 import NodeDef

from model_modifier.errors import RefusalError
from model_modifier.model import Graph, Model
from model_modifier.model.edges import ancestors, is_control
from model_modifier.model.frozen import loose_ends, set_up_nodes
from model_modifier.model.op_defs import attribute
from model_modifier.model.pruning import keep_nodes
from model_modifier.model.serving import ServingGraph, serving_model
from model_modifier.model.sources import Source, source_of
from model_modifier.op.packing import PackedLayer, Packer
from model_modifier.settings import OP, bert_ops, is_compact

_ABOUT_FP32_WEIGHTS = ("weight_views", "channel_means", "channel_deviations")


def compact(model: Model) -> Model:
    """A model for serving only, to be given to `write_model`. It takes over the protos of `model`."""
    if any(is_compact(node) for node in bert_ops(model)):
        raise RefusalError(f"{model.path} is compact already.")
    if any(attribute(node, "calibrate").b for node in bert_ops(model)):
        raise RefusalError(f"{model.path} is still calibrating. Finish that with `configure_bert_op -C` first.")
    packer = Packer()
    if model.is_frozen:
        _compact_frozen(model.graphs[0], packer)
    else:
        graphs = [ServingGraph(graph) for graph in model.graphs if graph.signatures and not graph.for_training]
        for graph in graphs:
            _compact_signatures(graph, packer)
        model = serving_model(model, graphs)
    if not bert_ops(model) or not all(is_compact(node) for node in bert_ops(model)):
        raise RefusalError(f"{model.path} has no {OP} that a signature runs directly. Leave --compact out.")
    return model


def _compact_frozen(graph: Graph, packer: Packer) -> None:
    inputs, outputs = loose_ends(graph)
    ends = [*inputs, *outputs, *set_up_nodes(graph)]
    layers = {each.name: each for each in _compact_ops(graph, graph.graph_def.node, {}, packer, tf.uint8)}
    for layer in layers.values():
        node = graph.graph_def.node.add(name=layer.name, op="Const")
        node.attr["dtype"].type = tf.uint8.as_datatype_enum
        node.attr["value"].tensor.CopyFrom(tf.make_tensor_proto(layer.content))
    keep_nodes(graph, ancestors(graph.top_level(), ends))


def _compact_signatures(serving: ServingGraph, packer: Packer) -> None:
    graph, functions = serving.graph, serving.graph.functions()
    for entry in serving.signatures:
        function = functions[entry.function] if entry.function else None
        nodes = function.node_def if function else graph.graph_def.node
        for layer in _compact_ops(graph, nodes, {**entry.variables, **entry.constants}, packer, tf.resource):
            serving.add_weight(layer.name, layer.content, function)


def _compact_ops(
    graph: Graph, nodes: Iterable[NodeDef], bound: Mapping[str, Source], packer: Packer, dtype: tf.DType
) -> Iterator[PackedLayer]:
    """Makes each BertOp among `nodes` read packed layers. The caller adds each as a tensor of `dtype`, by its name."""
    scope = {node.name: node for node in nodes}
    for node in (node for node in scope.values() if node.op == OP and not is_compact(node)):
        weights = node.input[_weight_inputs(node)]
        layers = packer.pack(node, [source_of(tensor, scope, bound) for tensor in weights], graph.checkpoint)
        _read_packed(node, layers, dtype)
        yield from layers


def _weight_inputs(node: NodeDef) -> slice:
    end = sum(not is_control(tensor) for tensor in node.input)
    return slice(end - len(node.attr["weight_types"].list.type), end)


def _read_packed(node: NodeDef, layers: Sequence[PackedLayer], dtype: tf.DType) -> None:
    shapes = {layer.name: tf.TensorShape(layer.content.shape).as_proto() for layer in layers}
    names = list(shapes)
    node.input[_weight_inputs(node)] = names
    node.attr["weight_types"].list.type[:] = [dtype.as_datatype_enum] * len(names)
    del node.attr["weight_shapes"].list.shape[:]
    node.attr["weight_shapes"].list.shape.extend(shapes.values())
    node.attr["compact_layers"].list.i[:] = [names.index(layer.name) for layer in layers]
    for name in _ABOUT_FP32_WEIGHTS:
        node.attr.pop(name, None)
