"""Finds out what to feed a signature's inputs, also where it takes raw text or serialised `tf.Example`s."""

import re
from collections.abc import Iterable, Mapping
from dataclasses import dataclass

import numpy as np
import tensorflow as tf
from tensorflow.core.framework.node_def_pb2 import NodeDef

from model_modifier.model import Model
from model_modifier.model.edges import node_of
from model_modifier.op.standalone import serving_graph
from model_modifier_runtime import Model as Servable
from model_modifier_runtime.errors import InputError
from model_modifier_runtime.roles import ROLES, Inputs, find_roles, role_of, unknown_roles
from model_modifier_runtime.signature import Arrays, Signature, Spec
from model_modifier_runtime.tokens import Batch

TEXT_ROLES = ("text", "second_text")


@dataclass(frozen=True)
class ExampleInputs(Inputs):
    """`specs` and `roles` are by feature name."""

    example_input: str

    def feeds(self, batch: Batch) -> Arrays:
        arrays = super().feeds(batch)
        examples = [_example({name: array[row] for name, array in arrays.items()}) for row in range(len(batch.ids))]
        return {self.example_input: np.array(examples, object)}


@dataclass(frozen=True)
class TextInputs(Inputs):
    """Of a model that has its tokenizer inside."""

    def fixed_size(self, axis: int) -> int | None:
        shapes = (self.specs[name].shape for name, role in self.roles.items() if role != "zeros")
        return None if axis else next((shape[0] if shape else 1 for shape in shapes if shape is not None), None)

    def _array(self, name: str, batch: Batch) -> np.ndarray:
        shape, role = self.specs[name].shape, self.roles[name]
        if role not in TEXT_ROLES:
            return super()._array(name, batch)
        count = sum(role in TEXT_ROLES for role in self.roles.values())
        rows = [(text,) if isinstance(text, str) else text for text in batch.texts]
        if odd := next((row for row in rows if len(row) != count), None):
            raise InputError(f"the model takes {'a pair of texts' if count == 2 else 'one text'}, not {odd!r:.80}")
        rank = 1 if shape is None else len(shape)
        return np.array([row[TEXT_ROLES.index(role)] for row in rows], object).reshape([-1, *[1] * rank][:rank])


def find_inputs(model: Model | Servable, signature: Signature, given: Mapping[str, str]) -> Inputs:
    """`given` states the role of inputs whose names do not tell."""
    specs, advice = signature.inputs, _advice(reversed(ROLES))
    strings = sorted((name for name, spec in specs.items() if spec.dtype == "string"), key=_text_order)
    if not strings or isinstance(model, Servable):
        return Inputs(specs, find_roles(model.path, specs, given, advice))
    may_be_examples = not set(TEXT_ROLES) & set(given.values())
    if may_be_examples and (features := _parsed_features(model, specs[strings[0]].size(0))):
        return ExampleInputs(features, find_roles(model.path, features, given, advice), strings[0])
    free_roles = (role for role in TEXT_ROLES if role not in given.values())
    guessed = dict(zip((name for name in strings if name not in given), free_roles, strict=False))
    roles = {name: given.get(name) or guessed.get(name) or role_of(name) or "" for name in specs}
    text_roles = sorted((role for role in roles.values() if role != "zeros"), reverse=True)
    if set(given) - set(specs) or text_roles not in (["text"], list(TEXT_ROLES)):
        raise unknown_roles(model.path, specs, _advice([*TEXT_ROLES, "zeros"]))
    return TextInputs(specs, roles)


def _text_order(name: str) -> tuple[bool, str]:
    return not re.search("query|question|premise|first", name.lower()), name


def _advice(roles: Iterable[str]) -> str:
    return f"say so with --input ROLE=NAME, where ROLE is one of {', '.join(roles)}"


def _parsed_features(model: Model, batch_size: int | None) -> dict[str, Spec]:
    graph_def = serving_graph(model).graph_def
    for nodes in (graph_def.node, *(function.node_def for function in graph_def.library.function)):
        for node in nodes:
            if node.op in ("ParseExample", "ParseExampleV2"):
                shapes, dtypes = node.attr["dense_shapes"].list.shape, node.attr["Tdense"].list.type
                return {
                    key: Spec(tf.as_dtype(dtype).name, (batch_size, *tf.TensorShape(shape)))
                    for key, shape, dtype in zip(_dense_keys(node, nodes), shapes, dtypes, strict=True)
                }
    return {}


def _dense_keys(parser: NodeDef, nodes: Iterable[NodeDef]) -> list[str]:
    """ParseExample takes a constant for each key, and ParseExampleV2 one for all."""
    if parser.op == "ParseExample":
        tensors = parser.input[2 + parser.attr["Nsparse"].i :][: parser.attr["Ndense"].i]
    else:
        tensors = parser.input[3:4]
    constants = {node.name: node.attr["value"].tensor for node in nodes if node.op == "Const"}
    return [key.decode() for tensor in tensors for key in constants[node_of(tensor)].string_val]


def _example(values: Mapping[str, np.ndarray]) -> bytes:
    example = tf.train.Example()
    for name, value in values.items():
        feature = example.features.feature[name]
        (feature.float_list if value.dtype.kind == "f" else feature.int64_list).value.extend(value.ravel().tolist())
    return example.SerializeToString()
