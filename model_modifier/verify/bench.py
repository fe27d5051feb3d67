"""The graph that the numeric check runs: the nodes that are replaced, and those that replace them."""

import hashlib
from collections.abc import Hashable

import numpy as np
import tensorflow as tf
from tensorflow.core.framework.graph_pb2 import GraphDef
from tensorflow.core.framework.node_def_pb2 import NodeDef

from model_modifier.graph.body import SHAPE_READERS, Tensor
from model_modifier.match.search import is_boundary
from model_modifier.model import Checkpoint
from model_modifier.model.sessions import unoptimized_config
from model_modifier.shapes.constants import vector
from model_modifier.shapes.sizes import Unknown
from model_modifier.verify.samples import Samples, Trial


class Bench:
    """Has a placeholder for each tensor that the nodes are given, and a constant for each shape."""

    def __init__(self, trial: Trial, checkpoint: Checkpoint) -> None:
        self._trial = trial
        self._form = trial.form
        self._samples = Samples(trial, checkpoint)
        self._graph = GraphDef(versions={"producer": tf.version.GRAPH_DEF_VERSION})
        self._names: dict[Tensor, str] = {}
        self._fed: dict[str, Tensor] = {}
        self._constants: dict[Hashable, str] = {}
        self.fetches = [self._copy(tensor) for tensor in (trial.original, *trial.replacements)]

    def fingerprint(self) -> Hashable:
        origins = [self._samples.origin(tensor) for tensor in self._fed.values()]
        return hashlib.sha256(self._graph.SerializeToString(deterministic=True)).digest(), tuple(origins)

    def session(self) -> tf.compat.v1.Session:
        with tf.Graph().as_default() as graph:
            tf.graph_util.import_graph_def(self._graph, name="")
        config = unoptimized_config()
        config.device_count["GPU"] = 0
        return tf.compat.v1.Session(graph=graph, config=config)

    def feeds(self) -> dict[str, np.ndarray]:
        return {name: self._samples.array(tensor) for name, tensor in self._fed.items()}

    def _copy(self, end: Tensor) -> str:
        pending = [end]
        while pending:
            tensor = pending[-1]
            if tensor in self._names:
                pending.pop()
            elif name := self._supplied(tensor):
                self._names[tensor] = name
            elif missing := [each for each in self._inputs(tensor) if each not in self._names]:
                pending += missing
            else:
                self._names[tensor] = self._computed(tensor)
        return self._names[end]

    def _inputs(self, tensor: Tensor) -> list[Tensor]:
        return self._form.data_inputs(tensor) if tensor.node in self._form.nodes else tensor.node.inputs

    def _supplied(self, tensor: Tensor) -> str | None:
        node, shapes = tensor.node, self._form.shapes
        if shapes.has_value(tensor):
            small = shapes.value(tensor)
            values = [self._samples.length(each) if isinstance(each, Unknown) else each for each in vector(small)]
            return self._constant(values if isinstance(small, tuple) else values[0], tensor.dtype)
        if node.op in SHAPE_READERS and shapes.has_shape(node.inputs[0]):
            (read,) = node.inputs
            fill = NodeDef(op="Fill", attr={"T": {"type": read.dtype}})
            zeros = self._add(fill, self._dimensions(read), self._constant(0, read.dtype))
            return self._add(NodeDef(op=node.op, attr=node.attributes()), zeros)
        if node in self._form.nodes and is_boundary(self._form, tensor, self._trial.given):
            dtype = tf.float32.as_datatype_enum if tensor.dtype == tf.resource else tensor.dtype
            name = self._add(NodeDef(op="Placeholder", attr={"dtype": {"type": dtype}}))
            self._fed[name] = tensor
            return name
        return None

    def _computed(self, tensor: Tensor) -> str:
        node = tensor.node
        inputs = [self._names[each] for each in self._inputs(tensor)]
        stored = NodeDef(op=node.op, attr=node.attributes())
        if len(inputs) < len(node.inputs):
            if node.op == "IdentityN":
                return inputs[0]
            if node.op in ("Reshape", "BroadcastTo", "Fill"):
                position = int(node.op != "Fill")
                inputs.insert(position, self._dimensions(tensor, node.inputs[position].dtype))
            inputs += [self._constant([], tf.float32) for _ in node.inputs[len(inputs) :]]
        # Variables are fed by value.
        for attr in stored.attr.values():
            if tf.resource.as_datatype_enum in attr.list.type:
                attr.list.type[:] = [tf.float32.as_datatype_enum] * len(attr.list.type)
        return self._add(stored, *inputs).replace(":0", f":{tensor.port}")

    def _add(self, stored: NodeDef, *inputs: str) -> str:
        stored.name, stored.input[:] = f"node_{len(self._graph.node)}", inputs
        self._graph.node.append(stored)
        return f"{stored.name}:0"

    def _constant(self, value: object, dtype: int | tf.DType) -> str:
        key = (repr(value), dtype)
        if key not in self._constants:
            proto = tf.make_tensor_proto(np.array(value, tf.as_dtype(dtype).as_numpy_dtype))
            attrs = {"dtype": {"type": proto.dtype}, "value": {"tensor": proto}}
            self._constants[key] = self._add(NodeDef(op="Const", attr=attrs))
        return self._constants[key]

    def _dimensions(self, tensor: Tensor, dtype: int | tf.DType = tf.int32) -> str:
        return self._constant(self._samples.shape(self._form.shapes.shape(tensor)), dtype)
