"""Families of TensorFlow ops that the analysis treats alike."""

import re

from model_modifier.graph.body import Node

IDENTITIES = frozenset({"Identity", "StopGradient", "Snapshot", "PreventGradient", "DeepCopy"})
RESHAPES = frozenset({"Reshape", "ExpandDims", "Squeeze"})
MATRIX_PRODUCTS = frozenset({"MatMul", "BatchMatMul", "BatchMatMulV2", "BatchMatMulV3"})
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
SHAPE_KEEPING = IDENTITIES | {
    *("BertOp", "BiasAdd", "CheckNumerics", "Cumsum", "LogSoftmax", "MatrixBandPart", "OnesLike", "ReverseV2"),
    *("Softmax", "ZerosLike", *BATCH_NORMS),
}
"""Their first output has the shape of their first input."""


class UnsupportedError(Exception):
    """This use of an op is outside what the analysis models, so its result is taken as given."""


def contraction(node: Node, ranks: list[int]) -> tuple[list[list[str]], list[str]]:
    """The labels of the axes of each operand and of the result, for a matrix product or an `Einsum`."""
    if node.op == "Einsum":
        equation = node.attr("equation").s.decode(errors="replace").replace(" ", "")
    else:
        left, right = ("transpose_a", "transpose_b") if node.op == "MatMul" else ("adj_x", "adj_y")
        equation = f"...{'ki' if node.attr(left).b else 'ik'},...{'jk' if node.attr(right).b else 'kj'}->...ij"
    operands, _, result = equation.partition("->")
    written = [re.findall(r"\.\.\.|.", each) for each in (*operands.split(","), result)]
    spans = [rank - len(labels) + 1 for rank, labels in zip(ranks, written[:-1], strict=True)]
    widest = max((span for span, labels in zip(spans, written, strict=False) if "..." in labels), default=0)
    *inputs, output = (_expanded(labels, span) for labels, span in zip(written, [*spans, widest], strict=True))
    if [len(set(labels)) for labels in inputs] != ranks or [len(labels) for labels in inputs] != ranks:
        raise UnsupportedError
    if len(set(output)) != len(output):
        raise UnsupportedError
    return inputs, output


def _expanded(labels: list[str], span: int) -> list[str]:
    """The axes of an ellipsis are numbered from the right, as they broadcast."""
    dots = [f".{position}" for position in reversed(range(span))]
    return [each for label in labels for each in (dots if label == "..." else [label])]
