"""Makes a fused model small: its encoder's weights are stored once, in the precision in which they run."""

import hashlib
from collections.abc import Callable, Iterable, Mapping
from functools import partial

import numpy as np
import tensorflow as tf
from tensorflow.core.framework.node_def_pb2 import NodeDef

from model_modifier.errors import RefusalError
from model_modifier.model import Graph, Model, Variable
from model_modifier.model.edges import ancestors, is_control
from model_modifier.model.frozen import loose_ends, set_up_nodes
from model_modifier.model.op_defs import attribute
from model_modifier.model.pruning import keep_nodes
from model_modifier.model.serving import ServingGraph, serving_model
from model_modifier.model.sources import Source, source_of
from model_modifier.settings import OP, bert_ops, is_compact

_ABOUT_ROWS = ("num_masks", "num_row_masks", "first_row_only", "skip_padding", "mask_kinds", "mask_values")
_ABOUT_FP32_WEIGHTS = ("weight_views", "channel_means", "channel_deviations")


def compact(model: Model) -> Model:
    """A model for serving only, to be given to `write_model`. It takes over the protos of `model`."""
    if any(is_compact(node) for node in bert_ops(model)):
        raise RefusalError(f"{model.path} is compact already.")
    if any(attribute(node, "calibrate").b for node in bert_ops(model)):
        raise RefusalError(f"{model.path} is still calibrating. Finish that with `configure_bert_op -C` first.")
    packer = _Packer()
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


def _compact_frozen(graph: Graph, packer: "_Packer") -> None:
    inputs, outputs = loose_ends(graph)
    ends = [*inputs, *outputs, *set_up_nodes(graph)]
    added = set()

    def add_constant(key: str, value: np.ndarray) -> str:
        if key not in added:
            added.add(key)
            node = graph.graph_def.node.add(name=key, op="Const", attr={"dtype": {"type": tf.uint8.as_datatype_enum}})
            node.attr["value"].tensor.CopyFrom(tf.make_tensor_proto(value))
        return key

    packer.compact_scope(graph, graph.graph_def.node, {}, add_constant, tf.uint8)
    keep_nodes(graph, ancestors(graph.top_level(), ends))


def _compact_signatures(serving: ServingGraph, packer: "_Packer") -> None:
    graph, functions = serving.graph, serving.graph.functions()
    for entry in serving.signatures:
        function = functions[entry.function] if entry.function else None
        nodes = function.node_def if function else graph.graph_def.node
        add_variable = partial(serving.add_weight, function=function)
        packer.compact_scope(graph, nodes, {**entry.variables, **entry.constants}, add_variable, tf.resource)


class _Packer:
    """Stores each layer under a hash of its bytes, so that weights that were shared stay shared."""

    def __init__(self) -> None:
        self._packed: dict[tuple[object, ...], list[tuple[str, np.ndarray]]] = {}

    def compact_scope(
        self,
        graph: Graph,
        nodes: Iterable[NodeDef],
        bound: Mapping[str, Source],
        add: Callable[[str, np.ndarray], str],
        dtype: tf.DType,
    ) -> None:
        """Rewires each BertOp among `nodes` to tensors that `add` makes."""
        scope = {node.name: node for node in nodes}
        for node in (node for node in scope.values() if node.op == OP and not is_compact(node)):
            inputs = [tensor for tensor in node.input if not is_control(tensor)]
            first = len(inputs) - len(node.attr["weight_types"].list.type)
            layers = self._layers(graph, node, [source_of(tensor, scope, bound) for tensor in inputs[first:]])
            distinct = dict(layers)
            node.input[first : len(inputs)] = [add(key, value) for key, value in distinct.items()]
            node.attr["weight_types"].list.type[:] = [dtype.as_datatype_enum] * len(distinct)
            del node.attr["weight_shapes"].list.shape[:]
            node.attr["weight_shapes"].list.shape.extend(
                tf.TensorShape(each.shape).as_proto() for each in distinct.values()
            )
            node.attr["compact_layers"].list.i[:] = [list(distinct).index(key) for key, _ in layers]
            for name in _ABOUT_FP32_WEIGHTS:
                node.attr.pop(name, None)

    def _layers(self, graph: Graph, node: NodeDef, sources: list[Source]) -> list[tuple[str, np.ndarray]]:
        if any(source is None for source in sources):
            raise RefusalError(f"{node.name} has a weight that is computed as the model runs. Leave --compact out.")
        packing = NodeDef(name="pack", op="CompactBertWeights")
        for name in (name for name in node.attr if name not in _ABOUT_ROWS and not name.startswith("_")):
            packing.attr[name].CopyFrom(node.attr[name])
        packing.attr["weight_types"].list.type[:] = [tf.float32.as_datatype_enum] * len(sources)
        identities = (
            each if isinstance(each, Variable) else _hash(each.SerializeToString()) for each in sources if each
        )
        job = (packing.SerializeToString(deterministic=True), *identities)
        if job not in self._packed:
            values = [
                graph.checkpoint.value(each) if isinstance(each, Variable) else tf.make_ndarray(each)
                for each in sources
            ]
            self._packed[job] = [(f"bert_layer_{_hash(each.data)}", each) for each in _run(packing, values)]
        return self._packed[job]


def _hash(content: bytes | memoryview) -> str:
    return hashlib.sha256(content).hexdigest()[:16]


def _run(node: NodeDef, values: list[np.ndarray]) -> list[np.ndarray]:
    with tf.Graph().as_default() as graph, tf.compat.v1.Session() as session:
        inputs = [tf.compat.v1.placeholder(tf.float32) for _ in values]
        op = graph.create_op(node.op, inputs, attrs=dict(node.attr))
        return list(session.run(op.outputs, dict(zip(inputs, values, strict=True))))
