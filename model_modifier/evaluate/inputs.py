"""Finds out which of a signature's inputs take the token ids, the mask and the segments, and feeds them."""

import re
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass

import numpy as np
import tensorflow as tf
from tensorflow.core.framework.node_def_pb2 import NodeDef

from model_modifier.errors import RefusalError
from model_modifier.evaluate.session import Signature
from model_modifier.evaluate.tokens import Batch
from model_modifier.model.edges import node_of

# What an input is fed, by its name: the first match counts. Google's exports ask for labels that they do not read.
ROLES = {
    "zeros": r"label|unique_id|is_real_example",
    "segments": r"segment|type_ids",
    "mask": r"mask",
    "ids": r"(input|token|word)_ids|^ids$|^tokens$",
}
TEXT_ROLES = ("text", "second_text")


@dataclass(frozen=True)
class Inputs:
    """`specs` and `roles` are by input name or, if the model takes serialised `tf.Example`s, by feature name."""

    specs: Mapping[str, tf.TensorSpec]
    roles: Mapping[str, str]
    example_input: str | None

    @property
    def takes_text(self) -> bool:
        return "text" in self.roles.values()

    def fixed_size(self, axis: int) -> int | None:
        """The only batch size (axis 0) or length (axis 1) that the model takes, if there is one."""
        shapes = (self.specs[name].shape for name, role in self.roles.items() if role != "zeros")
        if self.takes_text:
            return (
                None
                if axis
                else next((shape[0] if shape.rank else 1 for shape in shapes if shape.rank is not None), None)
            )
        return next((shape[axis] for shape in shapes if shape.rank and shape[axis]), None)

    def feeds(self, batch: Batch) -> dict[str, np.ndarray]:
        arrays = {name: self._array(name, batch) for name in self.specs}
        if self.example_input is None:
            return arrays
        examples = [_example({name: array[row] for name, array in arrays.items()}) for row in range(len(batch.ids))]
        return {self.example_input: np.array(examples, object)}

    def _array(self, name: str, batch: Batch) -> np.ndarray:
        spec, role = self.specs[name], self.roles[name]
        if role in TEXT_ROLES:
            return self._strings(TEXT_ROLES.index(role), spec, batch)
        if role != "zeros":
            return getattr(batch, role).astype(spec.dtype.as_numpy_dtype, copy=False)
        declared = [None] if spec.shape.rank is None else spec.shape
        shape = [size or fitted for size, fitted in zip(declared, batch.ids.shape, strict=False)]
        return np.zeros(shape, spec.dtype.as_numpy_dtype)

    def _strings(self, position: int, spec: tf.TensorSpec, batch: Batch) -> np.ndarray:
        count = sum(role in TEXT_ROLES for role in self.roles.values())
        rows = [(text,) if isinstance(text, str) else text for text in batch.texts]
        if odd := next((row for row in rows if len(row) != count), None):
            raise RefusalError(f"the model takes {'a pair of texts' if count == 2 else 'one text'}, not {odd!r:.80}")
        rank = 1 if spec.shape.rank is None else spec.shape.rank
        return np.array([row[position] for row in rows], object).reshape([-1, *[1] * rank][:rank])


def find_inputs(signature: Signature, given: Mapping[str, str]) -> Inputs:
    """`given` states the role of inputs whose names do not tell."""
    specs = {name: tf.TensorSpec(tensor.shape, tensor.dtype) for name, tensor in signature.inputs.items()}
    strings = sorted((name for name, spec in specs.items() if spec.dtype == tf.string), key=_text_order)
    example_input = strings[0] if strings and not set(TEXT_ROLES) & set(given.values()) else None
    if features := example_input and _parsed_features(signature, example_input):
        specs = features
    elif strings:
        return _text_inputs(signature, specs, strings, given)
    roles = {name: given.get(name) or _role(name) or ("ids" if len(specs) == 1 else "") for name in specs}
    counts = {role: list(roles.values()).count(role) for role in ROLES}
    is_unknown = set(given) - set(specs) or set(roles.values()) - set(ROLES)
    if is_unknown or counts["ids"] != 1 or max(counts["mask"], counts["segments"]) > 1:
        raise _unknown_roles(signature, specs, reversed(ROLES))
    for name, spec in specs.items():
        if roles[name] != "zeros" and spec.shape.rank not in (2, None):
            raise RefusalError(f"the input {name} of {signature.path} has the shape {spec.shape}, not [batch, length]")
    return Inputs(specs, roles, example_input)


def _text_order(name: str) -> tuple[bool, str]:
    return not re.search("query|question|premise|first", name.lower()), name


def _text_inputs(
    signature: Signature, specs: Mapping[str, tf.TensorSpec], strings: Sequence[str], given: Mapping[str, str]
) -> Inputs:
    """For a model that has its tokenizer inside."""
    free_roles = (role for role in TEXT_ROLES if role not in given.values())
    guessed = dict(zip((name for name in strings if name not in given), free_roles, strict=False))
    roles = {name: given.get(name) or guessed.get(name) or _role(name) or "" for name in specs}
    text_roles = sorted((role for role in roles.values() if role != "zeros"), reverse=True)
    if set(given) - set(specs) or text_roles not in (["text"], list(TEXT_ROLES)):
        raise _unknown_roles(signature, specs, ["text", "second_text", "zeros"])
    return Inputs(specs, roles, None)


def _unknown_roles(signature: Signature, names: Iterable[str], roles: Iterable[str]) -> RefusalError:
    return RefusalError(
        f"cannot tell what to feed the inputs of {signature.path} ({', '.join(names)}): "
        f"say so with --input ROLE=NAME, where ROLE is one of {', '.join(roles)}"
    )


def _role(name: str) -> str | None:
    return next((role for role, pattern in ROLES.items() if re.search(pattern, name.lower())), None)


def _parsed_features(signature: Signature, example_input: str) -> dict[str, tf.TensorSpec]:
    graph_def = signature.session.graph.as_graph_def()
    batch_size = next(iter(signature.inputs[example_input].shape.dims or [None]))
    for nodes in (graph_def.node, *(function.node_def for function in graph_def.library.function)):
        for node in nodes:
            if node.op in ("ParseExample", "ParseExampleV2"):
                shapes, dtypes = node.attr["dense_shapes"].list.shape, node.attr["Tdense"].list.type
                return {
                    key: tf.TensorSpec([batch_size, *tf.TensorShape(shape)], dtype)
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
