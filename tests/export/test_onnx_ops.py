"""Each rule gives ONNX Runtime's answer, and a file that cannot be converted is refused with the cause."""

import numpy as np
import onnx
import onnx.parser
import pytest
import tensorflow as tf
from hypothesis import given, settings
from hypothesis import strategies as st

from model_modifier import hub
from model_modifier.errors import RefusalError
from model_modifier.export.from_onnx import evaluation
from model_modifier.export.from_onnx.conversion import OnnxModel
from model_modifier.export.from_onnx.reference import run_onnx
from tests.fixtures.archives import unpack

WEIGHTS = {"v": (6,), "u": (6,), "m": (6, 6), "kernel": (4, 3, 2), "kernel2d": (3, 1, 2, 2)}
INTEGERS = {"zero": 0, "one": 1, "two": 2, "first": [0], "second": [1], "last": [-1], "end": [2**63 - 1]}
INTEGERS |= {
    "start": [-(2**63)],
    "pair": [2, 4],
    "picks": [[0, -1], [2, 1]],
    "flat": [0, -1],
    "pads": [0, 1, 0, 0, 0, 2],
}
# Each computes y from x, a float [batch, length, 6].
PROGRAMS = [
    "y = LayerNormalization <axis = -1, epsilon = 0.1> (x, v, u)",
    'y = Gelu <approximate = "tanh"> (x)',
    "y = Softmax <axis = 1> (x)",
    "y = LogSoftmax (x)",
    "y = ReduceL2 <keepdims = 0> (x, last)",
    "y = ReduceMin (x)",
    "a = ArgMax <axis = 1> (x) y = Cast <to = 1> (a)",
    "y = CumSum <reverse = 1, exclusive = 1> (x, one)",
    "a = CastLike (zero, x) y = Clip (x, , a)",
    "y = MatMul (x, v)",
    "a = Transpose <perm = [0, 2, 1]> (x) y = MatMul (v, a)",
    "a = Flatten <axis = 2> (x) y = Gemm <transB = 1, alpha = 0.5, beta = 2.0> (a, m, v)",
    'y = Einsum <equation = "blh,hk->blk"> (x, m)',
    "a = Transpose <perm = [0, 2, 1]> (x) y = Conv <group = 2, pads = [2, 1], dilations = [2]> (a, kernel)",
    "a = Unsqueeze (x, second) y = Conv <strides = [1, 2], pads = [1, 0, 0, 1]> (a, kernel2d)",
    "a = Transpose <perm = [0, 2, 1]> (x) y = InstanceNormalization <epsilon = 0.1> (a, v, u)",
    "a = Transpose <perm = [0, 2, 1]> (x) b = Abs (u) y = BatchNormalization (a, v, u, v, b)",
    "y = Slice (x, last, start, second, last)",
    "y = Slice (x, second, end, last)",
    "a, y = Split <axis = 2> (x, pair)",
    "a, b, y = Split <axis = 2, num_outputs = 3> (x)",
    "a = SplitToSequence <axis = 2, keepdims = 0> (x) y = SequenceAt (a, two)",
    "y = Gather <axis = 2> (x, picks)",
    "a = Neg (one) y = Gather <axis = 1> (x, a)",
    "a = ArgMax <axis = 1> (x) y = GatherElements <axis = 1> (x, a)",
    "a = ArgMax <axis = 1> (x) b = Transpose <perm = [0, 2, 1]> (a) y = GatherND <batch_dims = 1> (x, b)",
    "y = Reshape (x, flat)",
    "y = Pad (x, pads)",
    "y = Trilu <upper = 0> (x, one)",
    "a = Shape (x) b = Neg (a) c = Div (b, two) d = Mod (c, two) e = Add (c, d) y = Cast <to = 1> (e)",
    "a = Shape (x) b = Equal (a, last) c = Where (b, one, a) y = Expand (v, c)",
    "a = Shape <end = 1> (x) b = Concat <axis = 0> (second, a, second) y = Tile (x, b)",
    "a = Size (x) b = Range (one, a, two) y = Cast <to = 1> (b)",
    "a = Shape (x) b = ConstantOfShape <value = float[1] {3}> (a) y = Pow (b, x)",
    "a = Log (x) b = IsNaN (a) y = Where (b, x, a)",
    "a = Sinh (v) y = Mul (x, a)",
    "a = Greater (one, zero) y = If (a) <then_branch = t () => (float[] b) { b = Tanh (x) }, "
    "else_branch = e () => (float[] c) { c = Erf (x) }>",
]


def write(program, file, opset=20):
    header = f'<ir_version: 9, opset_import: ["" : {opset}, "com.microsoft" : 1]>'
    model = onnx.parser.parse_model(f"{header} g (float[batch, length, 6] x) => (float[] y) {{ {program} }}")
    random = np.random.default_rng(0)
    arrays = {name: np.float32(random.normal(size=shape)) for name, shape in WEIGHTS.items()}
    arrays |= {name: np.array(value, np.int64) for name, value in INTEGERS.items()}
    model.graph.initializer.extend(onnx.numpy_helper.from_array(array, name) for name, array in arrays.items())
    onnx.save(model, file)
    return file


def convert(file):
    model = OnnxModel(file)
    return tf.function(model.__call__, autograph=False).get_concrete_function(model.specs)


@pytest.mark.parametrize("program", PROGRAMS)
def test_a_rule_gives_onnx_runtimes_answer(program, tmp_path):
    file = write(program, tmp_path / "model.onnx")
    function = convert(file)
    feeds = [{"x": np.float32(np.random.default_rng(1).normal(size=shape))} for shape in ((3, 5, 6), (1, 2, 6))]
    for feed, (expected,) in zip(feeds, run_onnx(file, feeds), strict=True):
        np.testing.assert_allclose(
            function({"x": tf.constant(feed["x"])})["y"].numpy(), expected, atol=1e-5, strict=True
        )


@pytest.mark.parametrize(
    ("program", "opset", "message"),
    [
        ("y = Sinh (x)", 20, "Sinh node.*no counterpart"),
        ("y = com.microsoft.FastGelu (x)", 20, "before it was optimised"),
        ("y = Cast <to = 10> (x)", 20, "float16"),
        ("y = Squeeze (x)", 20, "rank depends on the input"),
        ("y = Softmax (x)", 11, "several axes"),
        ("y = Relu (absent)", 20, "absent"),
        ("y = Relu (x)", 9, "operator set 9"),
    ],
)
def test_what_cannot_be_converted_is_refused(program, opset, message, tmp_path):
    with pytest.raises(RefusalError, match=message):
        hub.export(write(program, tmp_path / "model.onnx", opset), tmp_path / "export")
    assert [file.name for file in tmp_path.iterdir()] == ["model.onnx"]


def test_an_export_that_differs_from_its_source_is_refused(tmp_path, monkeypatch):
    monkeypatch.setitem(evaluation.RULES, "Tanh", lambda node: tf.tanh(node.tensor()) * 1.01)
    with pytest.raises(RefusalError, match=r"y differs from its source's by 0\.01"):
        hub.export(write("y = Tanh (x)", tmp_path / "model.onnx"), tmp_path / "export")


def test_a_repositorys_file_is_not_taken_for_another_head(tmp_path):
    with pytest.raises(RefusalError, match="not the outputs of the head 'classification'"):
        hub.export(unpack("onnx_qwen3", tmp_path), tmp_path / "export", hub.Variant("classification", route="onnx"))


@settings(derandomize=True, max_examples=30, deadline=None)
@given(st.integers(0, 700), st.integers(0, 255), st.booleans())
def test_a_damaged_file_is_converted_or_refused(tmp_path_factory, position, byte, is_cut):
    file = write(PROGRAMS[11], tmp_path_factory.mktemp("damaged") / "model.onnx")
    content = file.read_bytes()
    file.write_bytes(content[:position] if is_cut else content[:position] + bytes([byte]) + content[position + 1 :])
    try:
        assert len(convert(file).structured_outputs) <= 1
        assert not is_cut
    except RefusalError as error:
        assert "\n" not in str(error)
