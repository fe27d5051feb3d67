"""The fields of TensorFlow Serving's protocol buffers that this server uses.

Its own package of them, `tensorflow-serving-api`, imports all of TensorFlow. These have a pool of their own, so both
can be in one process. The tests check each name and number against that package.
"""

from typing import Any

from google.protobuf import descriptor_pb2, descriptor_pool, message_factory

PACKAGE = "tensorflow.serving"

# NumPy's name of a type: its name and number in TensorFlow, and the field of a TensorProto that lists such values.
DTYPES = {
    "float32": ("DT_FLOAT", 1, "float_val"),
    "float64": ("DT_DOUBLE", 2, "double_val"),
    "int32": ("DT_INT32", 3, "int_val"),
    "uint8": ("DT_UINT8", 4, "int_val"),
    "int16": ("DT_INT16", 5, "int_val"),
    "int8": ("DT_INT8", 6, "int_val"),
    "string": ("DT_STRING", 7, "string_val"),
    "int64": ("DT_INT64", 9, "int64_val"),
    "bool": ("DT_BOOL", 10, "bool_val"),
    "uint16": ("DT_UINT16", 17, "int_val"),
    "float16": ("DT_HALF", 19, "half_val"),
    "uint32": ("DT_UINT32", 22, "uint32_val"),
    "uint64": ("DT_UINT64", 23, "uint64_val"),
}
ENUMS = {
    "DataType": {"DT_INVALID": 0} | {name: number for name, number, _ in DTYPES.values()},
    "State": {"UNKNOWN": 0, "LOADING": 20, "AVAILABLE": 30, "END": 50},
    "Code": {"OK": 0, "INVALID_ARGUMENT": 3},
}
# Each field's number and type. On the wire, a map is a repeated pair of a key and a value.
MESSAGES: dict[str, dict[str, tuple[int, str]]] = {
    "Int64Value": {"value": (1, "int64")},
    "Any": {"type_url": (1, "string"), "value": (2, "bytes")},
    "Dim": {"size": (1, "int64")},
    "TensorShapeProto": {"dim": (2, "repeated Dim"), "unknown_rank": (3, "bool")},
    "TensorProto": {
        "dtype": (1, "DataType"),
        "tensor_shape": (2, "TensorShapeProto"),
        "tensor_content": (4, "bytes"),
        "float_val": (5, "repeated float"),
        "double_val": (6, "repeated double"),
        "int_val": (7, "repeated int32"),
        "string_val": (8, "repeated bytes"),
        "int64_val": (10, "repeated int64"),
        "bool_val": (11, "repeated bool"),
        "half_val": (13, "repeated int32"),
        "uint32_val": (16, "repeated uint32"),
        "uint64_val": (17, "repeated uint64"),
    },
    "TensorInfo": {"name": (1, "string"), "dtype": (2, "DataType"), "tensor_shape": (3, "TensorShapeProto")},
    "SignatureDef": {"inputs": (1, "map TensorInfo"), "outputs": (2, "map TensorInfo"), "method_name": (3, "string")},
    "SignatureDefMap": {"signature_def": (1, "map SignatureDef")},
    "ModelSpec": {
        "name": (1, "string"),
        "version": (2, "Int64Value"),
        "signature_name": (3, "string"),
        "version_label": (4, "string"),
    },
    "PredictRequest": {
        "model_spec": (1, "ModelSpec"),
        "inputs": (2, "map TensorProto"),
        "output_filter": (3, "repeated string"),
    },
    "PredictResponse": {"outputs": (1, "map TensorProto"), "model_spec": (2, "ModelSpec")},
    "GetModelMetadataRequest": {"model_spec": (1, "ModelSpec"), "metadata_field": (2, "repeated string")},
    "GetModelMetadataResponse": {"model_spec": (1, "ModelSpec"), "metadata": (2, "map Any")},
    "StatusProto": {"error_code": (1, "Code"), "error_message": (2, "string")},
    "ModelVersionStatus": {"version": (1, "int64"), "state": (2, "State"), "status": (3, "StatusProto")},
    "GetModelStatusRequest": {"model_spec": (1, "ModelSpec")},
    "GetModelStatusResponse": {"model_version_status": (1, "repeated ModelVersionStatus")},
}


def _add_field(message: descriptor_pb2.DescriptorProto, name: str, number: int, declared: str) -> None:
    label, _, kind = declared.rpartition(" ")
    field = message.field.add(name=name, number=number, label="LABEL_REPEATED" if label else "LABEL_OPTIONAL")
    if label == "map":
        entry = message.nested_type.add(name=name.title().replace("_", "") + "Entry", options={"map_entry": True})
        _add_field(entry, "key", 1, "string")
        _add_field(entry, "value", 2, kind)
        field.type_name = entry.name
    elif kind in MESSAGES or kind in ENUMS:
        field.type_name = f".{PACKAGE}.{kind}"
    else:
        field.type = field.Type.Value(f"TYPE_{kind.upper()}")


def _classes() -> dict[str, Any]:
    file = descriptor_pb2.FileDescriptorProto(name="serving.proto", package=PACKAGE, syntax="proto3")
    for name, values in ENUMS.items():
        file.enum_type.add(name=name, value=[{"name": key, "number": number} for key, number in values.items()])
    for name, fields in MESSAGES.items():
        message = file.message_type.add(name=name)
        for field, (number, declared) in fields.items():
            _add_field(message, field, number, declared)
    pool = descriptor_pool.DescriptorPool()
    pool.Add(file)
    return {name: message_factory.GetMessageClass(pool.FindMessageTypeByName(f"{PACKAGE}.{name}")) for name in MESSAGES}


CLASSES = _classes()
