"""Runs one of TensorFlow's own ops on known inputs."""

import math
from collections.abc import Sequence
from functools import cache
from typing import NamedTuple

import numpy as np
import tensorflow as tf
from tensorflow.core.framework.attr_value_pb2 import AttrValue
from tensorflow.core.framework.node_def_pb2 import NodeDef

from model_modifier.graph.body import Node
from model_modifier.graph.unsupported import UnsupportedError
from model_modifier.model.op_defs import op_def, output_dtypes
from model_modifier.model.sessions import unoptimized_config
from model_modifier.shapes.constants import NUMERIC, encoded
from model_modifier.shapes.stated import REJECTIONS, Input, imported_alone

_TYPES = NUMERIC | {dtype.as_datatype_enum for dtype in (tf.qint8, tf.quint8, tf.qint16, tf.quint16, tf.qint32)}
_LARGEST_COUNT = 1024
"""An op whose result has a size that depends on its data, as `Bincount` does, gets no integer above this."""


class Call(NamedTuple):
    """An op with its attributes, as a key."""

    op: str
    attributes: tuple[tuple[str, bytes], ...]

    @classmethod
    def of(cls, node: Node) -> "Call":
        stated = ((name, value.SerializeToString()) for name, value in node.stored.attr.items() if name[:1] != "_")
        return cls(node.op, tuple(sorted(stated)))

    def stored(self) -> NodeDef:
        return NodeDef(op=self.op, attr={name: AttrValue.FromString(value) for name, value in self.attributes})


@cache
def is_runnable(op: str) -> bool:
    """Whether it is TensorFlow's own, and runs no function. With numbers alone as input, it cannot name a file."""
    definition = op_def(op)
    if definition is None or not definition.input_arg or op.startswith(("_", "Debug", "Collective", "BertOp")):
        return False
    return "PyFunc" not in op and not any("func" in attr.type for attr in definition.attr)


def run(stored: NodeDef, inputs: Sequence[tuple[int, np.ndarray]], limit: int) -> list[np.ndarray]:
    """`inputs` have their types, and no result may have more than `limit` elements."""
    if not _TYPES.issuperset([*output_dtypes(stored), *(dtype for dtype, _ in inputs)]):
        raise UnsupportedError("it does not work on numbers")
    config = unoptimized_config()
    config.device_count["GPU"] = 0
    try:
        constants = [Input(dtype, list(array.shape), encoded(array, dtype)) for dtype, array in inputs]
        operation = imported_alone(stored, constants)
        if not all(_fits(output.shape, inputs, limit) for output in operation.outputs):
            raise UnsupportedError("its result is too large to work out")
        with tf.compat.v1.Session(graph=operation.graph, config=config) as session:
            results = [np.asarray(result) for result in session.run(list(operation.outputs))]
    except REJECTIONS as error:
        raise UnsupportedError("TensorFlow cannot run it") from error
    if any(result.size > limit for result in results):
        raise UnsupportedError("its result is too large to work out")
    # NumPy holds a quantised number as a record of one field.
    return [result.view(result.dtype[0]) if result.dtype.names else result for result in results]


def _fits(shape: tf.TensorShape, inputs: Sequence[tuple[int, np.ndarray]], limit: int) -> bool:
    if shape.is_fully_defined():
        return math.prod(max(size, 1) for size in shape) <= limit
    counts = (array for _, array in inputs if array.dtype.kind in "iu")
    return all(np.abs(array.astype(float)).max(initial=0) <= _LARGEST_COUNT for array in counts)
