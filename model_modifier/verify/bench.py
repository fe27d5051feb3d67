"""The graph that the numeric check runs: the nodes that are replaced, and those that replace them."""

import hashlib
from collections.abc import Hashable, Mapping

import numpy as np
import tensorflow as tf
from tensorflow.core.framework.graph_pb2 import GraphDef
from tensorflow.core.framework.node_def_pb2 import NodeDef

from model_modifier.graph.body import SHAPE_READERS, Node, Tensor
from model_modifier.match.search import is_boundary
from model_modifier.model.sessions import unoptimized_config
from model_modifier.shapes.constants import vector
from model_modifier.shapes.sizes import Unknown
from model_modifier.verify.samples import Samples, Trial
from model_modifier.verify.stored_values import StoredValues, cpu_session, is_stored


class Bench:
    """Has a placeholder for each tensor that the nodes are given, and a constant for each shape.

    16-bit arithmetic runs in float32, since its rounding, layer upon layer, would hide a real difference.
    """

    def __init__(self, trial: Trial, values: StoredValues) -> None:
        self._trial = trial
        self._form = trial.form
        self._samples = Samples(trial, values)
        self._graph = GraphDef(versions={"producer": tf.version.GRAPH_DEF_VERSION})
        self._added: dict[bytes, str] = {}
        self._constants: dict[Hashable, str] = {}
        self._fed: dict[Tensor, str] = {}
        self.original = self._copy({})
        self.replaced = self._copy(trial.replacements)

    def fingerprint(self) -> Hashable:
        origins = [self._samples.origin(tensor) for tensor in self._fed]
        return hashlib.sha256(self._graph.SerializeToString(deterministic=True)).digest(), tuple(origins)

    def session(self) -> tf.compat.v1.Session:
        return cpu_session(self._graph, unoptimized_config())

    def feeds(self) -> dict[str, np.ndarray]:
        return dict(zip(self._fed.values(), self._samples.arrays(list(self._fed)), strict=True))

    def _copy(self, replacements: Mapping[Node, Tensor]) -> list[str]:
        """The names of the trial's results. What both copies compute alike is added once."""
        names: dict[Tensor, str] = {}
        pending = list(self._trial.results)
        while pending:
            tensor = pending[-1]
            replacement = replacements.get(tensor.node)
            if tensor in names:
                pending.pop()
            elif not replacement and (name := self._supplied(tensor)):
                names[tensor] = name
            elif missing := [source for source in self._inputs(tensor, replacement) if source not in names]:
                pending += missing
            elif replacement:
                names[tensor] = names[replacement]
            else:
                names[tensor] = self._computed(tensor, [names[source] for source in self._inputs(tensor, None)])
        return [names[tensor] for tensor in self._trial.results]

    def _inputs(self, tensor: Tensor, replacement: Tensor | None) -> list[Tensor]:
        if replacement:
            return [replacement]
        return self._form.data_inputs(tensor) if tensor.node in self._form.nodes else tensor.node.inputs

    def _supplied(self, tensor: Tensor) -> str | None:
        node, shapes = tensor.node, self._form.shapes
        if shapes.has_value(tensor):
            small = shapes.value(tensor)
            values = [self._samples.length(size) if isinstance(size, Unknown) else size for size in vector(small)]
            return self._constant(values if isinstance(small, tuple) else values[0], tensor.dtype)
        if node.op in SHAPE_READERS and shapes.has_shape(node.inputs[0]):
            (read,) = node.inputs
            fill = NodeDef(op="Fill", attr={"T": {"type": read.dtype}})
            zeros = self._add(fill, self._dimensions(read), self._constant(0, read.dtype))
            return self._add(NodeDef(op=node.op, attr=node.attributes()), zeros)
        if node.op == "ReadVariableOp" and is_stored(tensor):
            return self._placeholder(node.inputs[0], tensor.dtype)
        if tensor.dtype == tf.resource:
            return self._placeholder(tensor, tf.float32.as_datatype_enum)
        if node in self._form.nodes and is_boundary(self._form, tensor, self._trial.given):
            is_looked_up = node.op == "ResourceGather" and self._form.value(tensor).term not in self._trial.given
            return None if is_looked_up else self._placeholder(tensor, tensor.dtype)
        return None

    def _placeholder(self, tensor: Tensor, dtype: int) -> str:
        """Variables are fed by value."""
        if tensor not in self._fed:
            node = self._graph.node.add(
                name=f"fed_{len(self._fed)}", op="Placeholder", attr={"dtype": {"type": self._widened(dtype)}}
            )
            self._fed[tensor] = f"{node.name}:0"
        return self._fed[tensor]

    def _computed(self, tensor: Tensor, inputs: list[str]) -> str:
        node = tensor.node
        if node.op == "Identity":
            return inputs[0]
        if node.constant is not None:
            return self._constant(tf.make_ndarray(node.constant), tensor.dtype)
        stored = NodeDef(op=node.op, attr=node.attributes())
        if node.op == "ResourceGather":
            stored = NodeDef(op="Gather", attr={"Tparams": node.attr("dtype"), "Tindices": node.attr("Tindices")})
        if len(inputs) < len(node.inputs):
            if node.op == "IdentityN":
                return inputs[0]
            if node.op in ("Reshape", "BroadcastTo", "Fill"):
                position = int(node.op != "Fill")
                inputs.insert(position, self._dimensions(tensor, node.inputs[position].dtype))
            inputs += [self._constant([], tf.float32) for _ in node.inputs[len(inputs) :]]
        return self._add(stored, *inputs).replace(":0", f":{tensor.port}")

    def _add(self, stored: NodeDef, *inputs: str) -> str:
        stored.input[:] = inputs
        for attr in (attr for attr in stored.attr.values() if attr.type in self._form.halves):
            attr.type = self._widened(attr.type)
        key = stored.SerializeToString(deterministic=True)
        if key not in self._added:
            stored.name = f"node_{len(self._added)}"
            self._graph.node.append(stored)
            self._added[key] = f"{stored.name}:0"
        return self._added[key]

    def _widened(self, dtype: int) -> int:
        return tf.float32.as_datatype_enum if dtype in self._form.halves else dtype

    def _constant(self, value: object, dtype: int | tf.DType) -> str:
        array = np.array(value, tf.as_dtype(self._widened(tf.as_dtype(dtype).as_datatype_enum)).as_numpy_dtype)
        key = (array.dtype, array.shape, tuple(array.flat))
        if key not in self._constants:
            proto = tf.make_tensor_proto(array)
            stored = NodeDef(op="Const", attr={"dtype": {"type": proto.dtype}, "value": {"tensor": proto}})
            self._constants[key] = self._add(stored)
        return self._constants[key]

    def _dimensions(self, tensor: Tensor, dtype: int | tf.DType = tf.int32) -> str:
        return self._constant(self._samples.shape(self._form.shapes.shape(tensor)), dtype)
