"""Turns a BertOp's fp32 weights into the bytes that a compact model stores."""

import hashlib
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import tensorflow as tf
from tensorflow.core.framework.node_def_pb2 import NodeDef

from model_modifier.errors import RefusalError
from model_modifier.model import Checkpoint, Variable
from model_modifier.model.sources import Source

_ABOUT_ROWS = ("num_masks", "num_row_masks", "first_row_only", "skip_padding", "mask_kinds", "mask_values")


@dataclass(frozen=True, eq=False)
class PackedLayer:
    name: str
    """Holds a hash of the content, so that weights that were shared stay shared."""
    content: np.ndarray


class Packer:
    """Remembers what it has packed, as a model's signatures mostly run the same layers."""

    def __init__(self) -> None:
        self._packed: dict[tuple[bytes | str | Variable, ...], list[PackedLayer]] = {}

    def pack(self, node: NodeDef, weights: Sequence[Source], checkpoint: Checkpoint) -> list[PackedLayer]:
        stored = [each for each in weights if each is not None]
        if len(stored) < len(weights):
            raise RefusalError(f"{node.name} has a weight that is computed as the model runs. Leave --compact out.")
        packing = _packing_node(node)
        identities = (each if isinstance(each, Variable) else _hash(each.SerializeToString()) for each in stored)
        job = (packing.SerializeToString(deterministic=True), *identities)
        if job not in self._packed:
            values = [
                checkpoint.value(each) if isinstance(each, Variable) else tf.make_ndarray(each) for each in stored
            ]
            self._packed[job] = [PackedLayer(f"bert_layer_{_hash(each.data)}", each) for each in _run(packing, values)]
        return self._packed[job]


def _packing_node(op: NodeDef) -> NodeDef:
    attributes = {name: value for name, value in op.attr.items() if name not in _ABOUT_ROWS and name[0] != "_"}
    packing = NodeDef(op="CompactBertWeights", attr=attributes)
    types = packing.attr["weight_types"].list.type
    types[:] = [tf.float32.as_datatype_enum] * len(types)
    return packing


def _hash(content: bytes | memoryview) -> str:
    return hashlib.sha256(content).hexdigest()[:16]


def _run(node: NodeDef, values: list[np.ndarray]) -> list[np.ndarray]:
    with tf.Graph().as_default() as graph, tf.compat.v1.Session() as session:
        inputs = [tf.compat.v1.placeholder(tf.float32) for _ in values]
        op = graph.create_op(node.op, inputs, attrs=dict(node.attr))
        return list(session.run(op.outputs, dict(zip(inputs, values, strict=True))))
