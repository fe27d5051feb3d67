"""The raw ops, which docs/op.md describes, and the counters of their work."""

import json
from collections.abc import Sequence
from typing import Any

import tensorflow as tf

from model_modifier.op.library import pack_count, raw_ops, row_count
from model_modifier.op.node import FORMAT_VERSION

__all__ = ["bert_op", "compact_bert_weights", "described_bert_op", "pack_count", "row_count"]

compact_bert_weights = raw_ops.compact_bert_weights


def bert_op(input: Any, masks: Any, row_masks: Any, weights: Any, *attributes: Any, **named_attributes: Any) -> Any:
    """A BertOp node of format 1, with its one output."""
    hidden = tf.convert_to_tensor(input, tf.float32)
    return raw_ops.bert_op([hidden], masks, row_masks, weights, *attributes, **named_attributes)[0]


def described_bert_op(inputs: Sequence[Any], weights: Sequence[Any], description: str, name: str | None = None) -> Any:
    """A BertOp node of format 2, with its list of outputs."""
    more = len(json.loads(description)["outputs"]) - 1
    tensors = [tf.convert_to_tensor(value) for value in inputs]
    first, others = raw_ops.bert_op(
        tensors,
        [],
        [],
        weights,
        format_version=FORMAT_VERSION,
        description=description,
        num_more_outputs=more,
        name=name,
    )
    return [first, *others]
