"""Writes the BertOp for a run of layers."""

from collections.abc import Sequence

import tensorflow as tf
from tensorflow.core.framework.node_def_pb2 import NodeDef

from model_modifier.bert.layers import Layer, Parameter
from model_modifier.graph.body import Node, Tensor
from model_modifier.graph.variables import variable_behind
from model_modifier.match.outcomes import Captured
from model_modifier.normal.emit import BOOL, FLOAT, Emitter
from model_modifier.normal.form import NormalForm

FORMAT_VERSION = 1
_ABSENT = (-1, 0, 0, 0, 0)


def emit_bert_op(emitter: Emitter, form: NormalForm, run: Sequence[Layer]) -> Node:
    first = run[0]
    masks = [emit_mask(emitter, mask.captured, 4, is_negated=mask.is_negated) for mask in first.masks]
    positions: dict[Tensor, int] = {}
    shapes = []
    views: list[int] = []
    for parameter in (each for layer in run for each in layer.parameters):
        if parameter is None:
            views += _ABSENT
            continue
        weight = _weight(form, parameter)
        if weight not in positions:
            positions[weight] = len(positions)
            shapes.append(tf.TensorShape(parameter.shape).as_proto())
        views += (positions[weight], parameter.offset, *parameter.strides)
    stored = NodeDef(
        op=first.target.op,
        attr={
            **first.target.attr,
            "format_version": {"i": FORMAT_VERSION},
            "num_layers": {"i": len(run)},
            "num_masks": {"i": len(masks)},
            "num_row_masks": {"i": 0},
            "mask_kinds": {"list": {"s": [mask.kind.encode() for mask in first.masks]}},
            "mask_values": {"list": {"f": [mask.value for mask in first.masks]}},
            "weight_types": {"list": {"type": [weight.dtype for weight in positions]}},
            "weight_shapes": {"list": {"shape": shapes}},
            "weight_views": {"list": {"i": views}},
        },
    )
    return emitter.node(stored, [emitter.gathered(*first.input, rank=3), *masks, *positions]).node


def emit_mask(emitter: Emitter, captured: Captured, rank: int, *, is_negated: bool) -> Tensor:
    mask = emitter.gathered(*captured, rank)
    if is_negated:
        mask = emitter.node(NodeDef(op="LogicalNot"), [emitter.cast(mask, BOOL)])
    return emitter.cast(mask, FLOAT)


def _weight(form: NormalForm, parameter: Parameter) -> Tensor:
    """A variable's handle saves a read. Where the graph may write variables, the read says which value is meant."""
    handle = variable_behind(parameter.tensor)
    is_known = handle is not None and handle.variable is not None and handle.variable.key is not None
    return handle.output if handle and is_known and not form.writes_variables else parameter.tensor
