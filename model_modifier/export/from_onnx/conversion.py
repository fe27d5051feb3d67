"""Reads an ONNX file, and traces its graph as a TensorFlow function whose weights are variables."""

import re
from collections.abc import Hashable, Mapping
from pathlib import Path
from typing import Any

import numpy as np
import onnx
import onnx.inliner
import tensorflow as tf
from google.protobuf.message import DecodeError

from model_modifier.errors import RefusalError, first_line
from model_modifier.export.from_onnx.evaluation import RULES, evaluate, is_constant
from model_modifier.export.from_onnx.reference import run_onnx
from model_modifier.export.from_onnx.values import ConversionError, Node, Scope, Size, Value, dtype_of, narrowed

OLDEST_OPSET = 11
_LIKE_IDS = ("attention_mask", "token_type_ids")  # Exporters often give their sizes names of their own.
_STANDARD = ("", "ai.onnx")


class OnnxModel:
    """Call it once, inside a `tf.function`, on tensors of its `specs`."""

    def __init__(self, file: Path) -> None:
        self.file = file
        self._model = _read(file)
        self._opset = max((found.version for found in self._model.opset_import if found.domain in _STANDARD), default=0)
        if self._opset < OLDEST_OPSET:
            raise RefusalError(f"{file} has ONNX operator set {self._opset}: export it with {OLDEST_OPSET} or later")
        graph = self._model.graph
        stored = {tensor.name for tensor in graph.initializer}
        self.inputs = [info for info in graph.input if info.name not in stored]
        self.output_names = [info.name for info in graph.output]
        try:
            self.specs = {info.name: _spec(info) for info in self.inputs}
        except ConversionError as error:
            raise RefusalError(f"cannot convert {file}: {error}") from error
        self._declared = {info.name: info.type.tensor_type for info in (*graph.value_info, *graph.output)}
        self._scope = Scope()
        self._symbols: dict[str, Size] = {}
        self._results: dict[Hashable, tuple[Node, list[Value]]] = {}

    def __call__(self, inputs: Mapping[str, tf.Tensor]) -> dict[str, tf.Tensor]:
        for info in self.inputs:
            dims, tensor = info.type.tensor_type.shape.dim, inputs[info.name]
            if info.name in _LIKE_IDS and "input_ids" in inputs and tensor.shape == inputs["input_ids"].shape:
                self._scope.declare(tensor, self._scope.shape(inputs["input_ids"]))
            self._scope.declare(tensor, [self._symbols.get(dim.dim_param) for dim in dims])
            sizes = zip(dims, self._scope.shape(tensor), strict=True)
            self._symbols |= {dim.dim_param: size for dim, size in sizes if dim.dim_param.isidentifier()}
        results = self._graph(self._model.graph, inputs)
        return {
            name: tf.identity(self._scope.tensor(value)) for name, value in zip(self.output_names, results, strict=True)
        }

    def _graph(self, graph: onnx.GraphProto, outer: Mapping[str, Value]) -> list[Value]:
        values: dict[str, Value] = {"": None, **outer}
        for tensor in graph.initializer:
            values[tensor.name] = self._array(tensor)
            self._scope.mark_weight(values[tensor.name], _identifier(tensor.name))
        for proto in graph.node:
            try:
                if missing := [name for name in proto.input if name not in values]:
                    raise ConversionError(f"nothing gives its input {missing[0]}")
                with tf.name_scope(_identifier(proto.name)):
                    values.update(zip(proto.output, self._node(proto, values), strict=False))
            except (ConversionError, tf.errors.OpError, LookupError, TypeError, ValueError) as error:
                raise RefusalError(
                    f"cannot convert the {proto.op_type} node {proto.name!r}: {first_line(error)}"
                ) from error
        if missing := [info.name for info in graph.output if info.name not in values]:
            raise RefusalError(f"{self.file} is damaged: nothing gives its output {missing[0]}")
        return [values[info.name] for info in graph.output]

    def _node(self, proto: onnx.NodeProto, values: Mapping[str, Value]) -> list[Value]:
        inputs = [values[name] for name in proto.input]
        attributes = {attribute.name: self._attribute(attribute) for attribute in proto.attribute}
        if proto.domain not in _STANDARD:
            raise ConversionError(f"it belongs to {proto.domain}; use the file from before it was optimised")
        if proto.op_type == "If" and isinstance(inputs[0], np.ndarray):
            return self._graph(attributes["then_branch" if inputs[0].item() else "else_branch"], values)
        # Exporters repeat equal work in each layer, and a weight that layers share must stay one variable.
        key = (
            proto.op_type,
            len(proto.output),
            *map(id, inputs),
            *(part.SerializeToString() for part in proto.attribute),
        )
        if key not in self._results:
            stated = self._stated_shape(proto.output[0])
            is_whole = stated is not None and all(size is not None for size in stated)
            node = Node(
                proto.op_type,
                inputs,
                attributes,
                self._scope,
                self._opset,
                len(proto.output),
                stated if is_whole else None,
            )
            self._results[key] = node, self._evaluate(node, proto)
        results = self._results[key][1]
        for name, value in zip(proto.output, results, strict=False):
            if tf.is_symbolic_tensor(value) and (stated := self._stated_shape(name)) is not None:
                self._scope.declare(value, stated)
        return results

    def _evaluate(self, node: Node, proto: onnx.NodeProto) -> list[Value]:
        if node.op == "Constant":
            ((kind, value),) = node.attributes.items()
            return [value if kind == "value" else narrowed(np.array(value, np.int64 if "int" in kind else np.float32))]
        if node.op in RULES or node.op == "CastLike":
            results = evaluate(node)
        elif is_constant(node) and not node.op.startswith(("Random", "Bernoulli", "Multinomial")):
            results = self._run_alone(node, proto)
        else:
            raise ConversionError("TensorFlow has no counterpart for it here")
        weights = filter(None, map(self._scope.weight_name, node.inputs[: 1 if node.op == "CastLike" else None]))
        if name := next(weights, None):
            for value in tf.nest.flatten(results):
                if isinstance(value, np.ndarray):
                    self._scope.mark_weight(value, name)
        return results

    def _run_alone(self, node: Node, proto: onnx.NodeProto) -> list[Value]:
        """An op without a rule, on constants: such as the resizing of a table of positions."""
        constants = [
            onnx.numpy_helper.from_array(value.astype(np.int64) if value.dtype == np.int32 else value, name)
            for name, value in dict(zip(proto.input, node.inputs, strict=True)).items()
            if name
        ]
        graph = onnx.helper.make_graph(
            [proto], "alone", [], [onnx.ValueInfoProto(name=name) for name in proto.output], constants
        )
        model = onnx.helper.make_model(graph, opset_imports=self._model.opset_import, ir_version=self._model.ir_version)
        return [narrowed(result) for result in run_onnx(model.SerializeToString(), [{}])[0]]

    def _stated_shape(self, name: str) -> list[Size | None] | None:
        declared = self._declared.get(name)
        if declared is None or not declared.HasField("shape"):
            return None
        dims = declared.shape.dim
        return [dim.dim_value if dim.dim_value > 0 else self._symbols.get(dim.dim_param) for dim in dims]

    def _attribute(self, attribute: onnx.AttributeProto) -> Any:
        value = onnx.helper.get_attribute_value(attribute)
        if attribute.name == "to":
            return dtype_of(value)
        return self._array(value) if isinstance(value, onnx.TensorProto) else value

    def _array(self, tensor: onnx.TensorProto) -> np.ndarray:
        try:
            dtype_of(tensor.data_type)
            return narrowed(onnx.numpy_helper.to_array(tensor, str(self.file.parent)))
        except (ConversionError, onnx.checker.ValidationError, OSError, TypeError, ValueError) as error:
            raise RefusalError(f"cannot read {tensor.name!r} in {self.file}: {first_line(error)}") from error


def _read(file: Path) -> onnx.ModelProto:
    try:
        model = onnx.load(file, format="protobuf", load_external_data=False)
    except DecodeError as error:
        raise RefusalError(f"{file} is not an ONNX model, or is cut short: copy or export it again") from error
    if not model.graph.node:
        raise RefusalError(f"{file} holds no ONNX graph: copy or export it again")
    return onnx.inliner.inline_local_functions(model) if model.functions else model


def _spec(info: onnx.ValueInfoProto) -> tf.TensorSpec:
    declared = info.type.tensor_type
    if not declared.HasField("shape"):
        raise ConversionError(f"its input {info.name} is not a tensor of a stated rank")
    shape = [dim.dim_value if dim.dim_value > 0 else None for dim in declared.shape.dim]
    return tf.TensorSpec(shape, dtype_of(declared.elem_type), info.name)


def _identifier(name: str) -> str:
    return re.sub(r"[^A-Za-z0-9_.]+", "_", name).strip("_") or "node"
