"""Traces an export's signature, and writes it as a SavedModel or a frozen graph."""

from collections.abc import Callable, Iterable, Mapping
from pathlib import Path
from typing import Any

import tensorflow as tf
from tensorflow.python.framework.convert_to_constants import convert_variables_to_constants_v2

from model_modifier.export.check import Arrays, check
from model_modifier.export.folder import FROZEN_GRAPH
from model_modifier.export.plan import Plan
from model_modifier.export.text_input import TextInput
from model_modifier.model.edges import ancestors
from model_modifier.model.pruning import keep_positions


def checked_signature(
    encoder: Callable[[Any], Mapping[str, tf.Tensor]],
    specs: Mapping[str, tf.TensorSpec],
    cases: Iterable[tuple[Arrays, Arrays]],
    plan: Plan,
    text: TextInput,
    *,
    autograph: bool = False,
) -> Any:
    """The encoder with the plan's pooling. Each case has inputs, and what the source's encoder gives for them."""
    finish = tf.autograph.experimental.do_not_convert(plan.outputs)

    def serve(inputs: dict[str, tf.Tensor]) -> dict[str, tf.Tensor]:
        return finish(inputs, encoder(inputs), text)

    signature = tf.function(serve, autograph=autograph).get_concrete_function(dict(specs))
    check(signature, ((inputs, plan.outputs(inputs, answers, text)) for inputs, answers in cases))
    return signature


def write_signature(signature: Any, folder: Path, frozen: bool) -> None:
    if frozen:
        (folder / FROZEN_GRAPH).write_bytes(_freeze(signature).SerializeToString())
        return
    holder = tf.Module()
    holder.weights = list(signature.variables)
    tf.saved_model.save(holder, str(folder), signatures=signature)


def _freeze(function: Any) -> tf.compat.v1.GraphDef:
    """The function as a graph of constants, whose last nodes have the names of its outputs."""
    frozen = convert_variables_to_constants_v2(function)
    graph = frozen.graph.as_graph_def()
    outputs = tf.nest.pack_sequence_as(function.structured_outputs, frozen.outputs)
    names = {tensor.op.name: name for name, tensor in outputs.items()}
    for node in graph.node:
        node.name = names.get(node.name, node.name)
    # A result that nothing reads would pass for an output. Unused weights hang on the control edges of their reads.
    reads = {f"^{node.name}" for node in graph.node if node.op == "Identity"}
    for node in graph.node:
        node.input[:] = [tensor for tensor in node.input if tensor not in reads]
    needed = ancestors({node.name: node for node in graph.node}, [*(x.op.name for x in frozen.inputs), *names.values()])
    keep_positions(graph.node, [position for position, node in enumerate(graph.node) if node.name in needed])
    return graph
