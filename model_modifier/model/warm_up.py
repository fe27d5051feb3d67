"""Fits TensorFlow Serving's warm-up requests to edited signatures. One that fails keeps the model from loading."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np
import tensorflow as tf
from google.protobuf import descriptor_pool, message_factory
from google.protobuf.descriptor_pb2 import FieldDescriptorProto, FileDescriptorProto
from google.protobuf.message import DecodeError
from tensorflow.core.framework.tensor_pb2 import TensorProto
from tensorflow.core.protobuf.meta_graph_pb2 import SignatureDef

from model_modifier.model.stored import Model

WARM_UP_FILE = "assets.extra/tf_serving_warmup_requests"

# The fields of Serving's PredictionLog that matter here, with their numbers. Protobuf keeps the others as they are.
_MESSAGES: dict[str, dict[str, tuple[int, str | None]]] = {
    "PredictionLog": {"logs": (6, "PredictLog"), "streamed_logs": (7, "PredictLog")},
    "PredictLog": {"requests": (1, "PredictRequest")},
    "PredictRequest": {"specs": (1, "ModelSpec"), "inputs": (2, "Input"), "output_filter": (3, None)},
    "ModelSpec": {"signature_names": (3, None)},
    "Input": {"keys": (1, None), "values": (2, None)},
}


def fitted_requests(file: Path, model: Model) -> list[bytes] | None:
    """The file's records, with dropped outputs left out and inputs cut or repeated to a pinned shape.

    None if they fit as they are, or are not requests.
    """
    signatures = {name: signature for graph in model.graphs for name, signature in graph.signatures.items()}
    records = read_records(file)
    try:
        logs = list(map(_prediction_log().FromString, records))
        requests = [request for log in logs for entry in (*log.logs, *log.streamed_logs) for request in entry.requests]
        changes = [_fit(request, signatures) for request in requests]
    except (DecodeError, IndexError, TypeError, ValueError):
        return None
    return [log.SerializeToString() for log in logs] if any(changes) else None


def read_records(file: Path) -> list[bytes]:
    """Empty if the file is not a TFRecord file."""
    try:
        return list(tf.compat.v1.io.tf_record_iterator(bytes(file)))
    except tf.errors.OpError:
        return []


def write_records(file: Path, records: list[bytes]) -> None:
    try:
        with tf.io.TFRecordWriter(bytes(file)) as writer:
            for record in records:
                writer.write(record)
    except tf.errors.OpError as error:
        raise OSError(error.message) from error


def _fit(request: Any, signatures: Mapping[str, SignatureDef]) -> bool:
    """Returns whether the request changed."""
    name = b"".join(name for spec in request.specs for name in spec.signature_names).decode() or "serving_default"
    if name not in signatures:
        return False
    signature, before = signatures[name], request.SerializeToString()
    # An empty filter asks for all outputs.
    request.output_filter[:] = [output for output in request.output_filter if output.decode() in signature.outputs]
    for entry in request.inputs:
        if entry.values and (declared := signature.inputs.get(b"".join(entry.keys).decode())):
            value = tf.make_ndarray(TensorProto.FromString(entry.values[0]))
            sizes = [dim.size for dim in declared.tensor_shape.dim]
            if len(sizes) == value.ndim and not tf.TensorShape(declared.tensor_shape).is_compatible_with(value.shape):
                for axis, size in enumerate(sizes):
                    value = value if size < 0 else value.take(np.arange(size) % max(value.shape[axis], 1), axis)
                entry.values[0] = tf.make_tensor_proto(value).SerializeToString()
    return request.SerializeToString() != before


def _prediction_log() -> Any:
    """Every field is declared as repeated, which reads and writes a single value alike."""
    file = FileDescriptorProto(name="warm_up.proto", syntax="proto3")
    for message, fields in _MESSAGES.items():
        declared = file.message_type.add(name=message)
        for name, (number, type_name) in fields.items():
            kind = FieldDescriptorProto.TYPE_MESSAGE if type_name else FieldDescriptorProto.TYPE_BYTES
            declared.field.add(name=name, number=number, label="LABEL_REPEATED", type=kind, type_name=type_name)
    pool = descriptor_pool.DescriptorPool()
    pool.Add(file)
    return message_factory.GetMessageClass(pool.FindMessageTypeByName("PredictionLog"))
