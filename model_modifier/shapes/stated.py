"""What TensorFlow knows of a node's shapes, for the ops that have no symbolic rule."""

from collections.abc import Sequence
from typing import NamedTuple

import tensorflow as tf
from tensorflow.core.framework.graph_pb2 import GraphDef
from tensorflow.core.framework.node_def_pb2 import NodeDef
from tensorflow.core.framework.tensor_pb2 import TensorProto
from tensorflow.core.framework.tensor_shape_pb2 import TensorShapeProto

from model_modifier.graph.body import Node
from model_modifier.model.op_defs import op_def

StatedShape = list[int | None] | None
REJECTIONS = (ValueError, TypeError, tf.errors.OpError)
"""What TensorFlow raises for a node that it does not accept."""


class Input(NamedTuple):
    """What is known of a node's input."""

    dtype: int
    shape: StatedShape
    constant: TensorProto | None = None


def recorded_shapes(node: Node) -> list[StatedShape] | None:
    """The shapes that the exporter recorded. None where TensorFlow must infer them, as in frozen graphs."""
    if node.foreign_ports is not None and len(node.attr("_output_shapes").list.shape) > 1:
        return []
    if node.op.startswith("Placeholder") and "shape" in node.stored.attr and node.attr("shape").shape.dim:
        return [_from_proto(node.attr("shape").shape)]
    if recorded := node.attr("_output_shapes").list.shape:
        return [_from_proto(shape) for shape in recorded]
    definition = op_def(node.op)
    return [] if definition is None or not definition.output_arg or node.op.startswith("_") else None


def _from_proto(shape: TensorShapeProto) -> StatedShape:
    return None if shape.unknown_rank else [dim.size if dim.size >= 0 else None for dim in shape.dim]


def inferred_shapes(
    node: Node, inputs: Sequence[StatedShape], constants: Sequence[TensorProto | None] = ()
) -> list[StatedShape]:
    """Runs the node's shape function and nothing else. `constants` has the inputs that the graph computes."""
    known = []
    for tensor, shape, computed in zip(node.inputs, inputs, constants or [None] * len(inputs), strict=True):
        constant = tensor.node.constant
        is_index = constant is not None and len(constant.tensor_shape.dim) <= 2 and tensor.dtype in (tf.int32, tf.int64)
        known.append(Input(tensor.dtype, shape, constant if is_index else computed))
    imported = imported_alone(NodeDef(op=node.op, attr=node.attributes()), known)
    return [None if output.shape.rank is None else output.shape.as_list() for output in imported.outputs]


def imported_alone(stored: NodeDef, inputs: Sequence[Input]) -> tf.Operation:
    """The node, in an empty graph. Raises one of `REJECTIONS` if it is malformed."""
    alone = GraphDef(versions={"producer": tf.version.GRAPH_DEF_VERSION})
    for position, (dtype, shape, constant) in enumerate(inputs):
        stand_in = alone.node.add(name=f"input_{position}", op="Placeholder", attr={"dtype": {"type": dtype}})
        if constant is None:
            stand_in.attr["shape"].shape.CopyFrom(tf.TensorShape(shape).as_proto())
        else:
            stand_in.op = "Const"
            stand_in.attr["value"].tensor.CopyFrom(constant)
    alone.node.add(name="node", op=stored.op, input=[stand_in.name for stand_in in alone.node], attr=stored.attr)
    with tf.Graph().as_default():
        (imported,) = tf.graph_util.import_graph_def(alone, return_elements=["node"], name="")
    return imported
