"""Tensors on the wire, against TensorFlow's and TensorFlow Serving's own definitions."""

import json

import numpy as np
import pytest
import tensorflow as tf
from google.protobuf import any_pb2, wrappers_pb2
from hypothesis import given, settings
from hypothesis import strategies as st
from hypothesis.extra import numpy as arrays
from tensorflow.core.framework import tensor_pb2, tensor_shape_pb2
from tensorflow.core.protobuf import meta_graph_pb2
from tensorflow_serving.apis import get_model_metadata_pb2, get_model_status_pb2, model_pb2, predict_pb2, status_pb2

from model_modifier_runtime import InputError
from model_modifier_runtime.errors import RefusalError
from model_modifier_runtime.serve import json_tensors, messages, proto_tensors
from model_modifier_runtime.serve.limits import Limits
from model_modifier_runtime.signature import Spec

MODULES = (any_pb2, wrappers_pb2, tensor_pb2, meta_graph_pb2, get_model_metadata_pb2, get_model_status_pb2, model_pb2)
SCOPES = (*MODULES, predict_pb2, status_pb2, tensor_shape_pb2, tensor_shape_pb2.TensorShapeProto)
NUMBERS = st.sampled_from([name for name in messages.DTYPES if name != "string"])
ARRAYS = arrays.arrays(NUMBERS, arrays.array_shapes(min_dims=0, max_dims=3, min_side=1, max_side=3))
JSON = st.recursive(
    st.none() | st.booleans() | st.integers() | st.floats() | st.text(max_size=4),
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(st.sampled_from(["x", "b64"]), inner),
    max_leaves=8,
)
QUICK = settings(max_examples=150, derandomize=True, deadline=None)


@pytest.mark.parametrize("name", messages.MESSAGES)
def test_each_field_is_as_serving_declares_it(name):
    real = next(getattr(scope, name) for scope in SCOPES if hasattr(scope, name)).DESCRIPTOR
    for ours in messages.CLASSES[name].DESCRIPTOR.fields:
        theirs = real.fields_by_name[ours.name]
        assert (ours.number, ours.type, ours.is_repeated) == (theirs.number, theirs.type, theirs.is_repeated)
        assert not ours.message_type or ours.message_type.name == theirs.message_type.name
        for value in ours.enum_type.values if ours.enum_type else ():
            assert theirs.enum_type.values_by_name[value.name].number == value.number


def read(proto, dtype):
    ours = messages.CLASSES["TensorProto"].FromString(proto.SerializeToString())
    return proto_tensors.read_tensor("x", ours, Spec(dtype, None), Limits())


@QUICK
@given(ARRAYS)
def test_a_proto_is_read_and_written_as_tensorflow_does(array):
    written = messages.CLASSES["TensorProto"]()
    proto_tensors.write_tensor("x", array, written)
    listed = tensor_pb2.TensorProto.FromString(written.SerializeToString())
    assert not listed.tensor_content
    for found in (
        tf.make_ndarray(listed),
        *(read(proto, array.dtype.name) for proto in (listed, tf.make_tensor_proto(array))),
    ):
        np.testing.assert_array_equal(found, array, strict=True)


def proto(shape, dtype="DT_INT32", **fields):
    return tensor_pb2.TensorProto(dtype=dtype, tensor_shape={"dim": [{"size": size} for size in shape]}, **fields)


@pytest.mark.parametrize("tensor", [proto([2, 2], int_val=[1, 7]), proto([2]), proto([0, 3])])
def test_a_short_list_of_values_is_filled_as_tensorflow_does(tensor):
    np.testing.assert_array_equal(read(tensor, "int32"), tf.make_ndarray(tensor), strict=True)


@pytest.mark.parametrize(
    ("tensor", "message"),
    [
        (proto([1], "DT_INT64", int64_val=[1]), "must be of the type DT_INT32"),
        (proto([-1], int_val=[1]), "no valid shape"),
        (proto([1], int_val=[1, 2]), "2 values"),
        (proto([2], tensor_content=b"12345"), "5 bytes"),
        (proto([1 << 40, 1 << 40], int_val=[1]), "--max_body_bytes"),
        (proto([0, 1 << 62]), "--max_body_bytes"),
    ],
)
def test_a_bad_proto_is_refused(tensor, message):
    with pytest.raises(RefusalError, match=message):
        read(tensor, "int32")


@QUICK
@given(ARRAYS.filter(lambda array: array.ndim and array.dtype != np.float16), st.booleans(), st.booleans())
def test_json_gives_back_every_value(array, by_rows, is_named):
    outputs = {"x": array, "y": array[::-1].copy()} if is_named else {"x": array}
    (answer,) = json.loads(json_tensors.write_outputs(outputs, by_rows)).values()
    specs = dict.fromkeys(outputs, Spec(array.dtype.name, None))
    found = json_tensors.read_inputs({"instances" if by_rows else "inputs": answer}, specs)
    for name, expected in outputs.items():
        np.testing.assert_array_equal(found[name], expected, strict=True)


def test_the_example_of_servings_guide_reads_alike_by_rows_and_by_columns():
    specs = {"tag": Spec("string", None), "signal": Spec("int32", None), "sensor": Spec("float32", None)}
    columns = {"tag": ["foo", {"b64": "YmFy"}], "signal": [[1, 2], [3, 4]], "sensor": [[[1, 2]], [[4, 5.5]]]}
    rows = [{name: values[index] for name, values in columns.items()} for index in range(2)]
    for request in ({"inputs": columns}, {"instances": rows}):
        found = {name: array.tolist() for name, array in json_tensors.read_inputs(request, specs).items()}
        assert found == columns | {"tag": [b"foo", b"bar"]}


def test_binary_outputs_are_base64():
    outputs = {"image_bytes": np.array([b"bar"], object), "text": np.array(["é".encode()], object)}
    assert json.loads(json_tensors.write_outputs(outputs, True)) == {
        "predictions": [{"image_bytes": {"b64": "YmFy"}, "text": "é"}]
    }


@pytest.mark.parametrize(
    "value",
    [[[1.5]], [[1.0]], [[True]], [["1"]], [[None]], [[1 << 31]], [[1, 2], [3]], [[1], 2], [[{"b64": "AA"}]], []],
)
def test_json_that_is_not_of_the_inputs_type_is_refused(value):
    with pytest.raises(InputError):
        json_tensors.read_inputs({"instances": value}, {"x": Spec("int32", None)})


@QUICK
@given(JSON, st.sampled_from(["inputs", "instances"]), st.sampled_from(["int32", "float32", "bool", "string"]))
def test_any_json_gives_a_tensor_of_the_right_type_or_a_refusal(value, key, dtype):
    try:
        (found,) = json_tensors.read_inputs({key: value}, {"x": Spec(dtype, None)}).values()
    except InputError as error:
        assert str(error)
    else:
        assert found.dtype == (object if dtype == "string" else dtype)
