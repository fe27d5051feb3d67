"""TensorFlow's arithmetic ops, written in the algebra of terms."""

import math
from collections.abc import Callable, Mapping, Sequence
from functools import partial

import tensorflow as tf
from tensorflow.core.framework.attr_value_pb2 import AttrValue

from model_modifier.graph import ops
from model_modifier.graph.body import Node
from model_modifier.graph.unsupported import UnsupportedError
from model_modifier.normal.algebra import Algebra, Part
from model_modifier.normal.layout import Layouts, Value, axes_of, laid_out, regrouped
from model_modifier.normal.ranges import range_of
from model_modifier.normal.terms import CONSTANT, Ref

FLOATS = frozenset(dtype.as_datatype_enum for dtype in (tf.float32, tf.float64, tf.float16, tf.bfloat16))


def function_detail(attributes: Mapping[str, AttrValue]) -> tuple[tuple[str, bytes], ...] | None:
    """What tells apart two functions of one name, such as the slope of a `LeakyRelu`."""
    return tuple((name, attributes[name].SerializeToString()) for name in sorted(attributes) if name != "T") or None


class Arithmetic:
    def __init__(self, algebra: Algebra, layouts: Layouts) -> None:
        self._algebra = algebra
        self._layouts = layouts

    def constant(self, number: float) -> Value:
        return Value(self._algebra.constant(number).term, (), ())

    def elementwise(self, node: Node, values: Sequence[Value]) -> Value:
        """An op that has no rule, or whose rule does not apply, is a function of its own name."""
        if node.op == "Cast":
            return self._cast(node, *values)
        rule = _RULES.get(node.op) if node.attr("T").type in FLOATS else None
        return (rule and rule(self, values)) or self._apply(node.op.lower(), values, function_detail(node.attributes()))

    def bias_add(self, node: Node, value: Value, bias: Value) -> Value:
        return self._add([value, _along(bias, _channel(node, value), len(value.dims))], (1, 1))

    def contract(self, node: Node, values: Sequence[Value]) -> Value:
        inputs, output = ops.contraction(node, [value.shape for value in values])
        refs, dims = self._layouts.align(values, inputs)
        result = self._algebra.multiply([Part(ref, is_open=False) for ref in refs])
        summed = [label for label in dict.fromkeys(label for own in inputs for label in own) if label not in output]
        if summed:
            axes = [(label, place) for label in summed for place in range(len(dims.get(label, ())))]
            result = self._algebra.reduce("sum", result, axes)
        return laid_out(result, output, dims)

    def reduce(self, kind: str, value: Value, reduced: Sequence[int]) -> Value:
        """The reduced dimensions stay, with size 1."""
        labels = list(range(len(value.dims)))
        axes = [axis for dim in set(reduced) for axis in axes_of(value, dim)]
        dims: dict = {dim: sizes for dim, sizes in enumerate(value.dims) if dim not in reduced}
        return laid_out(self._algebra.reduce(kind, value.ref(labels), axes), labels, dims)

    def softmax(self, value: Value, *, is_logarithm: bool) -> Value:
        last = [len(value.dims) - 1]
        axes = [(-1, place) for place in range(len(value.dims[-1]))]
        scores = _closed(self._pointwise([value], lambda parts: self._algebra.without_offsets(parts[0].ref, axes)))
        shifted = _closed(self._add([scores, self.reduce("max", scores, last)], (1, -1)))
        exponential = self._apply("exp", [shifted])
        total = self.reduce("sum", exponential, last)
        if is_logarithm:
            return self._add([shifted, self._apply("log", [total])], (1, -1))
        return self._multiply([exponential, total], (1, -1))

    def batch_norm(self, node: Node, value: Value, scale: Value, offset: Value) -> Value:
        """In training mode, which is how tf-keras computes a layer norm."""
        if not node.attr("is_training").b:
            raise UnsupportedError("it normalises by stored statistics")
        rank, channel = len(value.dims), _channel(node, value)
        mean = partial(self.reduce, "mean", reduced=[dim for dim in range(rank) if dim != channel])
        centred = _closed(self._add([_closed(value), mean(value)], (1, -1)))
        variance = self._add([mean(self._multiply([centred], (2,))), self.constant(node.attr("epsilon").f)], (1, 1))
        scaled = self._multiply([centred, variance, _along(scale, channel, rank)], (1, -0.5, 1))
        return self._add([scaled, _along(offset, channel, rank)], (1, 1))

    def _cast(self, node: Node, value: Value) -> Value:
        source, target = node.attr("SrcT").type, node.attr("DstT").type
        if source == target:
            return value
        is_exact = target in (tf.float32, tf.float64) or value.term.number in (0, 1)
        return (
            value
            if value.term.op == CONSTANT and is_exact
            else self._apply("cast", [value], function_detail(node.attributes()))
        )

    def select(self, node: Node, condition: Value, *branches: Value) -> Value:
        if node.op == "Select" and len(condition.dims) == 1:
            condition = _along(condition, 0, len(branches[0].dims))
        return self._apply("where", [condition, *branches])

    def _power(self, values: Sequence[Value]) -> Value | None:
        exponent = values[1].term
        if exponent.op != CONSTANT or not 0 < abs(exponent.number) < math.inf:
            return None
        return self._pointwise(values, lambda parts: self._algebra.multiply(parts[:1]), (exponent.number, 1))

    def _unless_zero(self, values: Sequence[Value], exponent: float) -> Value | None:
        """For a product or a quotient that is 0 where its second operand is."""
        is_plain = not self._algebra.keeps_guards and range_of(values[1].term).lacks_zero
        return self._multiply(values, (1, exponent)) if is_plain else None

    def _add(self, values: Sequence[Value], coefficients: Sequence[float]) -> Value:
        return self._pointwise(values, self._algebra.add, coefficients)

    def _multiply(self, values: Sequence[Value], exponents: Sequence[float]) -> Value:
        return self._pointwise(values, self._algebra.multiply, exponents)

    def _apply(self, function: str, values: Sequence[Value], detail: tuple | None = None) -> Value:
        return self._pointwise(
            values, lambda parts: self._algebra.apply(function, [part.ref for part in parts], detail)
        )

    def _pointwise(
        self, values: Sequence[Value], rule: Callable[[list[Part]], Ref], weights: Sequence[float] = ()
    ) -> Value:
        """Broadcasts the values together, and applies a rule to their elements."""
        labels = [range(-len(value.dims), 0) for value in values]
        refs, dims = self._layouts.align(values, labels)
        weights = weights or (1,) * len(values)
        result = rule(
            [Part(*fields) for fields in zip(refs, weights, (value.is_open for value in values), strict=True)]
        )
        is_open = all(value.is_open for value in values if value.term is result.term)
        return laid_out(result, max(labels, key=len), dims, is_open)


_RULES: dict[str, Callable[[Arithmetic, Sequence[Value]], Value | None]] = {
    **dict.fromkeys(["Add", "AddV2", "AddN"], lambda self, values: self._add(values, (1,) * len(values))),
    **dict.fromkeys(["Div", "RealDiv"], partial(Arithmetic._multiply, exponents=(1, -1))),
    **dict.fromkeys(["Inv", "Reciprocal"], partial(Arithmetic._multiply, exponents=(-1,))),
    "DivNoNan": partial(Arithmetic._unless_zero, exponent=-1),
    "Erfc": lambda self, values: self._add([self.constant(1), self._apply("erf", values)], (1, -1)),
    "Mul": partial(Arithmetic._multiply, exponents=(1, 1)),
    "MulNoNan": partial(Arithmetic._unless_zero, exponent=1),
    "Neg": lambda self, values: self._multiply([*values, self.constant(-1)], (1, 1)),
    "Pow": Arithmetic._power,
    "Rsqrt": partial(Arithmetic._multiply, exponents=(-0.5,)),
    "Sqrt": partial(Arithmetic._multiply, exponents=(0.5,)),
    "Square": partial(Arithmetic._multiply, exponents=(2,)),
    "SquaredDifference": lambda self, values: self._multiply([self._add(values, (1, -1))], (2,)),
    "Sub": partial(Arithmetic._add, coefficients=(1, -1)),
}


def _closed(value: Value) -> Value:
    return value._replace(is_open=False)


def _channel(node: Node, value: Value) -> int:
    return 1 if node.attr("data_format").s.startswith(b"NC") else len(value.dims) - 1


def _along(vector: Value, dim: int, rank: int) -> Value:
    return regrouped(vector, [axes_of(vector, 0) if other == dim else [] for other in range(rank)])
