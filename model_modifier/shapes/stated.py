"""What TensorFlow knows of a node's shapes, for the ops that have no symbolic rule."""

from collections.abc import Sequence

import tensorflow as tf
from tensorflow.core.framework.graph_pb2 import GraphDef
from tensorflow.core.framework.tensor_shape_pb2 import TensorShapeProto

from model_modifier.graph.body import Node
from model_modifier.model.op_defs import op_def

StatedShape = list[int | None] | None
REJECTIONS = (ValueError, TypeError, tf.errors.OpError)
"""What TensorFlow raises for a node that it does not accept."""


def stated_shapes(node: Node, inputs: Sequence[StatedShape]) -> list[StatedShape]:
    """The shapes that the exporter recorded or, as frozen graphs have none, those that TensorFlow infers."""
    if node.foreign_ports is not None and len(node.attr("_output_shapes").list.shape) > 1:
        return []
    if node.op.startswith("Placeholder") and "shape" in node.stored.attr and node.attr("shape").shape.dim:
        return [_from_proto(node.attr("shape").shape)]
    if recorded := node.attr("_output_shapes").list.shape:
        return [_from_proto(shape) for shape in recorded]
    definition = op_def(node.op)
    if definition is None or not definition.output_arg or node.op.startswith("_"):
        return []
    try:
        return inferred_shapes(node, inputs)
    except REJECTIONS:
        return []


def _from_proto(shape: TensorShapeProto) -> StatedShape:
    return None if shape.unknown_rank else [dim.size if dim.size >= 0 else None for dim in shape.dim]


def inferred_shapes(node: Node, inputs: Sequence[StatedShape]) -> list[StatedShape]:
    """Imports the node alone into an empty graph, which runs its shape function and nothing else."""
    alone = GraphDef(versions={"producer": tf.version.GRAPH_DEF_VERSION})
    for position, (tensor, shape) in enumerate(zip(node.inputs, inputs, strict=True)):
        stand_in = alone.node.add(name=f"input_{position}", op="Placeholder", attr={"dtype": {"type": tensor.dtype}})
        constant = tensor.node.constant
        if constant is not None and len(constant.tensor_shape.dim) <= 2 and constant.dtype in (tf.int32, tf.int64):
            stand_in.op = "Const"
            stand_in.attr["value"].tensor.CopyFrom(constant)
        else:
            stand_in.attr["shape"].shape.CopyFrom(tf.TensorShape(shape).as_proto())
    alone.node.add(name="node", op=node.op, input=[stand_in.name for stand_in in alone.node], attr=node.attributes())
    with tf.Graph().as_default():
        (imported,) = tf.graph_util.import_graph_def(alone, return_elements=["node"], name="")
    return [None if output.shape.rank is None else output.shape.as_list() for output in imported.outputs]
