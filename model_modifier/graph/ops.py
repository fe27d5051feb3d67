"""Families of TensorFlow ops that the analysis treats alike."""

import re
from collections.abc import Sequence

from model_modifier.graph.body import Node
from model_modifier.graph.unsupported import UnsupportedError

IDENTITIES = frozenset({"Identity", "StopGradient", "Snapshot", "PreventGradient", "DeepCopy"})
RESHAPES = frozenset({"Reshape", "ExpandDims", "Squeeze"})
CONTRACTIONS = frozenset({"MatMul", "BatchMatMul", "BatchMatMulV2", "BatchMatMulV3", "Einsum", "Conv2D"})
REDUCTIONS = frozenset({"Sum", "Mean", "Max", "Min", "Prod", "All", "Any", "EuclideanNorm"})
BATCH_NORMS = frozenset({"FusedBatchNorm", "FusedBatchNormV2", "FusedBatchNormV3"})
GATHERS = frozenset({"Gather", "GatherV2", "ResourceGather"})
ELEMENTWISE = frozenset(
    """
    Abs Add AddN AddV2 Cast Ceil ClipByValue Cos Div DivNoNan Elu Equal Erf Erfc Exp Expm1 Floor FloorDiv FloorMod
    Greater GreaterEqual Inv LeakyRelu Less LessEqual Log Log1p LogicalAnd LogicalNot LogicalOr Maximum Minimum Mul
    MulNoNan Neg NotEqual Pow RealDiv Reciprocal Relu Relu6 Round Rsqrt SelectV2 Selu Sigmoid Sign Sin Softplus
    Softsign Sqrt Square SquaredDifference Sub Tanh
    """.split()  # noqa: SIM905
)
STAND_IN = "_StandIn"
"""No op of TensorFlow's: it stands for a run of layers while the graph after them is analysed."""
SHAPE_KEEPING = IDENTITIES | {
    *("BiasAdd", "CheckNumerics", "Cumsum", "LogSoftmax", "MatrixBandPart", "OnesLike", "ReverseV2"),
    *("Softmax", "ZerosLike", *BATCH_NORMS),
}
"""Their first output has the shape of their first input."""


def contraction(node: Node, shapes: Sequence[tuple]) -> tuple[list[list[str]], list[str]]:
    """The labels of the axes of each operand and of the result."""
    ranks = [len(shape) for shape in shapes]
    operands, _, result = _equation(node, shapes).partition("->")
    written = [re.findall(r"\.\.\.|.", tensor) for tensor in (*operands.split(","), result)]
    spans = [rank - len(labels) + 1 for rank, labels in zip(ranks, written[:-1], strict=True)]
    widest = max((span for span, labels in zip(spans, written, strict=False) if "..." in labels), default=0)
    *inputs, output = (_expanded(labels, span) for labels, span in zip(written, [*spans, widest], strict=True))
    if [len(set(labels)) for labels in inputs] != ranks or [len(labels) for labels in inputs] != ranks:
        raise UnsupportedError("it takes a diagonal")
    if len(set(output)) != len(output):
        raise UnsupportedError("it makes a diagonal")
    return inputs, output


def _equation(node: Node, shapes: Sequence[tuple]) -> str:
    if node.op == "Einsum":
        return node.attr("equation").s.decode(errors="replace").replace(" ", "")
    if node.op != "Conv2D":
        left, right = ("transpose_a", "transpose_b") if node.op == "MatMul" else ("adj_x", "adj_y")
        return f"...{'ki' if node.attr(left).b else 'ik'},...{'jk' if node.attr(right).b else 'kj'}->...ij"
    # A convolution of width 1 is a dense layer, unless it is strided, padded or grouped.
    is_plain = set(node.attr("strides").list.i) == {1} and not any(node.attr("explicit_paddings").list.i)
    if not is_plain or node.attr("data_format").s != b"NHWC" or shapes[1][:3] != (1, 1, shapes[0][-1]):
        raise UnsupportedError("it is a convolution over more than one position")
    return "...i,xyio->...o"


def _expanded(labels: list[str], span: int) -> list[str]:
    """The axes of an ellipsis are numbered from the right, as they broadcast."""
    dots = [f".{position}" for position in reversed(range(span))]
    return [axis for label in labels for axis in (dots if label == "..." else [label])]
