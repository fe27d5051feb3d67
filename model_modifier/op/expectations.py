"""Checks what a script states about a model. Nothing here changes it: sizes come from the graph."""

from collections.abc import Collection
from dataclasses import dataclass, fields

import tensorflow as tf

from model_modifier.errors import RefusalError
from model_modifier.model import Graph, Model
from model_modifier.model.calls import nodes_behind
from model_modifier.model.edges import node_of
from model_modifier.model.entry_points import session_ends
from model_modifier.model.op_defs import attribute
from model_modifier.op.node import OP, bert_ops, description_of
from model_modifier.op.summary import Summary

_ACTIVATION_NAMES = {"gelu_erf": "gelu", "gelu_new": "gelu_tanh", "quick_gelu": "gelu_sigmoid", "swish": "silu"}


@dataclass(frozen=True)
class Expectations:
    layers: int | None = None
    hidden_size: int | None = None
    num_attention_heads: int | None = None
    intermediate_size: int | None = None
    activation: str | None = None
    mask_type: str | None = None

    def check(self, model: Model) -> None:
        for name in (field.name for field in fields(self) if getattr(self, field.name) is not None):
            stated, actual = getattr(self, name), _actual(model, name)
            if _usual_spelling(name, stated) not in actual:
                raise RefusalError(
                    f"--{name.replace('_', '-')} is {stated}, but {model.path} has "
                    f"{' or '.join(map(str, sorted(actual)))}. The graph fixes this: correct the flag, or leave it out."
                )


def _usual_spelling(name: str, value: int | str) -> int | str:
    if isinstance(value, int):
        return value
    word = value.lower().replace("-", "_").removeprefix("tf.").removeprefix("dt_")
    return (_ACTIVATION_NAMES if name == "activation" else {"float": "float32"}).get(word, word)


def _actual(model: Model, name: str) -> Collection[int | str]:
    if name == "mask_type":
        return {tf.as_dtype(dtype).name for graph in model.graphs for dtype in _mask_types(graph)}
    if name == "layers":
        return {count for graph in model.graphs for count in _layer_counts(graph)}
    return {getattr(Summary.of(description_of(node)), name) for node in bert_ops(model)}


def _layer_counts(graph: Graph) -> set[int]:
    """For each signature, the layers of all of its ops: an encoder may have been cut into several."""
    return {
        sum(len(description_of(node)["layers"]) for node in nodes_behind(graph, outputs.values()) if node.op == OP)
        for _, outputs in session_ends(graph).values()
    } - {0}


def _mask_types(graph: Graph) -> set[int]:
    nodes = graph.top_level()
    fed = [pair for inputs, _ in session_ends(graph).values() for pair in inputs.items()]
    types = [(name, attribute(nodes[node_of(tensor)], "dtype").type) for name, tensor in fed]
    named = {dtype for name, dtype in types if "mask" in name.lower()}
    # Where no input says that it is the mask, as with tf.Example, any type that the graph converts from may be.
    casts = {attribute(node, "SrcT").type for node in graph.nodes() if node.op == "Cast"}
    return (named or {dtype for _, dtype in types} | casts) - {0, tf.string.as_datatype_enum}
