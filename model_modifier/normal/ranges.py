"""Proves bounds on a term, for any finite input: a variance plus its epsilon is positive, a probability at most 1."""

import math
from collections.abc import Callable, Sequence
from functools import cache, reduce
from typing import NamedTuple

from tensorflow.core.framework.attr_value_pb2 import AttrValue
from tensorflow.core.framework.types_pb2 import DT_BOOL, DT_DOUBLE, DT_FLOAT

from model_modifier.normal.terms import CONSTANT, LEAF, PRODUCT, SUM, Term
from model_modifier.shapes.sizes import product

_DEPTH = 10
_TINY = 1e-30
"""A number below this may have become 0 in floats."""


class Range(NamedTuple):
    low: float = -math.inf
    high: float = math.inf

    @property
    def lacks_zero(self) -> bool:
        return self.low >= _TINY or self.high <= -_TINY

    def exceeds(self, other: "Range") -> bool:
        """By more than rounding can undo."""
        return self.low - other.high > max(0.02 * min(abs(self.low), abs(other.high)), _TINY)

    def reaches(self, other: "Range") -> bool:
        """Rounding never crosses 0."""
        return self.exceeds(other) or self.low >= 0 >= other.high


_ANY, _UNIT, _NOT_NEGATIVE = Range(), Range(0, 1), Range(0)


def range_of(term: Term, *, trusts_softmax: bool = True) -> Range:
    """A softmax gives NaN on a row that is all -inf. A clip passes that on, but a test may be there to find it."""
    rules = _RULES | _SOFTMAX_RULES if trusts_softmax else _RULES

    @cache
    def bounded(term: Term, depth: int) -> Range:
        rule = rules.get(term.op)
        if rule is None:
            return _FIXED.get(term.op, _ANY)
        found = rule(term, [bounded(operand.term, depth - 1) if depth else _ANY for operand in term.operands])
        return _ANY if any(map(math.isnan, found)) else found

    return bounded(term, _DEPTH)


def _leaf(term: Term, _: Sequence[Range]) -> Range:
    tensor = term.view.tensor
    if tensor.node.op == "RandomUniform" and not tensor.node.is_fed:
        return Range(0, 1 - 2**-51)
    return _UNIT if tensor.dtype == DT_BOOL else _ANY


def _times(first: Range, second: Range) -> Range:
    corners = [one * other if one and other else 0.0 for one in first for other in second]
    return Range(min(corners), max(corners))


def _sum(term: Term, addends: Sequence[Range]) -> Range:
    scaled = [_times(addend, Range(weight, weight)) for addend, weight in zip(addends, term.weights, strict=True)]
    return Range(sum(low for low, _ in scaled), sum(high for _, high in scaled))


def _product(term: Term, factors: Sequence[Range]) -> Range:
    return reduce(_times, map(_power, factors, term.weights), Range(term.number, term.number))


def _power(base: Range, exponent: float) -> Range:
    if exponent % 2 == 0:
        base = _absolute(base)
    if base.low < 0 or (exponent < 0 and not base.low):
        return _ANY
    return Range(*sorted(_raised(bound, exponent) for bound in base))


def _raised(base: float, exponent: float) -> float:
    try:
        return base**exponent
    except (OverflowError, ZeroDivisionError):
        return math.inf


def _absolute(bounds: Range) -> Range:
    return Range(max(bounds.low, -bounds.high, 0), max(-bounds.low, bounds.high))


def _total(term: Term, operands: Sequence[Range]) -> Range:
    count = product(term.reduced_sizes())
    return _times(operands[0], Range(count, count) if isinstance(count, int) else _NOT_NEGATIVE)


def _has_own_reduction(term: Term, kind: str) -> bool:
    """Whether this is a - kind(a) or a / kind(a), where the reduction runs over that very element among others."""
    if term.weights != (1, -1):
        return False
    element, reduction = term.operands
    if reduction.term.op != kind or reduction.term.operands[0].term is not element.term:
        return False
    pairs = zip(reduction.term.operands[0].axes, element.axes, strict=True)
    return all(inner >= len(reduction.axes) or reduction.axes[inner] == outer for inner, outer in pairs)


def _is_softmax_total(term: Term) -> bool:
    """sum(exp(s - max(s))), in which one addend is exp(0)."""
    ((exponential, axes),) = term.operands
    if exponential.op != "exp":
        return False
    ((shifted, inner),) = exponential.operands
    if shifted.op != SUM or not _has_own_reduction(shifted, "max"):
        return False
    kept = {axis for axis, outer in enumerate(inner) if axes[outer] < len(term.sizes)}
    return kept <= {*shifted.operands[1].axes}


def _cast(term: Term, operands: Sequence[Range]) -> Range:
    assert isinstance(term.detail, tuple)
    target, (low, high) = AttrValue.FromString(dict(term.detail)["DstT"]).type, operands[0]
    if target == DT_BOOL:
        return _UNIT
    if target in (DT_FLOAT, DT_DOUBLE):
        return operands[0]
    # Any type holds these without wrapping round.
    return Range(math.floor(low), math.ceil(high)) if 0 <= low <= high <= 127 else _ANY


def _rising(function: Callable[..., float]) -> Callable[[Term, Sequence[Range]], Range]:
    """For a function that never falls as any of its operands rises."""
    return lambda _, operands: Range(*(function(*bounds) for bounds in zip(*operands, strict=True)))


_FIXED = {
    **dict.fromkeys(["equal", "notequal", "less", "lessequal", "greater", "greaterequal"], _UNIT),
    **dict.fromkeys(["logicaland", "logicalor", "logicalnot", "sigmoid"], _UNIT),
    **dict.fromkeys(["cos", "erf", "sign", "sin", "softsign", "tanh"], Range(-1, 1)),
    "softplus": _NOT_NEGATIVE,
}
_RULES: dict[str, Callable[[Term, Sequence[Range]], Range]] = {
    CONSTANT: lambda term, _: Range(term.number, term.number),
    LEAF: _leaf,
    SUM: _sum,
    PRODUCT: _product,
    "abs": lambda _, operands: _absolute(operands[0]),
    "cast": _cast,
    "clipbyvalue": _rising(lambda x, low, high: max(min(x, high), low)),
    "exp": _rising(lambda x: _raised(math.e, x)),
    "maximum": _rising(max),
    "mean": lambda _, operands: operands[0],
    "minimum": _rising(min),
    "relu": _rising(lambda x: max(x, 0)),
    "relu6": _rising(lambda x: min(max(x, 0), 6)),
    "sum": _total,
    "where": lambda _, operands: Range(min(low for low, _ in operands[1:]), max(high for _, high in operands[1:])),
}
_SOFTMAX_RULES: dict[str, Callable[[Term, Sequence[Range]], Range]] = {
    SUM: lambda term, addends: Range(high=0) if _has_own_reduction(term, "max") else _sum(term, addends),
    PRODUCT: lambda term, factors: (
        _times(_UNIT, Range(term.number, term.number))
        if factors[0].low >= 0 and _has_own_reduction(term, "sum")
        else _product(term, factors)
    ),
    "sum": lambda term, operands: Range(low=1) if _is_softmax_total(term) else _total(term, operands),
}
