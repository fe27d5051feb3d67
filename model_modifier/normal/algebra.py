"""The rules that put arithmetic in one spelling.

Sums and products are flattened, but only through values that nothing else reads. A value with several readers stays
whole, as a formula would give it a name; this keeps a residual stream from growing with every layer.

No rule cancels a value against itself or regroups the large numbers of a mask, since floats would not survive that.
"""

import math
from collections.abc import Callable, Hashable, Sequence
from itertools import combinations, product
from typing import NamedTuple

from model_modifier.graph.unsupported import UnsupportedError
from model_modifier.normal.guards import outcome_of
from model_modifier.normal.terms import CONSTANT, PRODUCT, SUM, Axis, Ref, Term, Terms, operands
from model_modifier.shapes.sizes import product as size_product

MAX_OPERANDS = 12
_LARGE = 1e3

Weighted = tuple[Ref, float]
Factors = tuple[list[Weighted], float]
"""With their coefficient."""


class Part(NamedTuple):
    """An addend with its coefficient, or a factor with its exponent."""

    ref: Ref
    weight: float = 1.0
    is_open: bool = True
    """Whether it may be flattened into the result."""


class _Sum(NamedTuple):
    """The sum that an addend joins."""

    rank: int
    room: int
    constant: float
    is_alone: bool
    """Whether it has nothing else but a small constant."""


def weighted(ref: Ref) -> list[Weighted]:
    return list(zip(operands(ref), ref.term.weights, strict=True))


class Algebra(Terms):
    def __init__(self, *, keeps_guards: bool = False) -> None:
        super().__init__()
        self.keeps_guards = keeps_guards

    def add(self, parts: Sequence[Part]) -> Ref:
        variables = [part for part in parts if part.ref.term.op != CONSTANT]
        constant = sum(part.weight * part.ref.term.number for part in parts if part.ref.term.op == CONSTANT)
        rank = len({axis for part in variables for axis in part.ref.axes})
        addends: list[Weighted] = []
        for ref, weight, is_open in variables:
            outer = _Sum(rank, MAX_OPERANDS - len(addends), constant, len(variables) == 1 and abs(constant) <= _LARGE)
            opened = next(filter(None, (rule(ref, outer) for rule in _ADDEND_RULES if is_open)), [(ref, 1.0)])
            addends += [(addend, weight * coefficient) for addend, coefficient in opened]
        constant += sum(weight * ref.term.number for ref, weight in addends if ref.term.op == CONSTANT)
        addends = self._factored([addend for addend in addends if addend[0].term.op != CONSTANT])
        if not addends:
            return self.constant(constant)
        return self.sum_of(addends + ([(self.constant(constant), 1.0)] if constant else []))

    def multiply(self, parts: Sequence[Part], coefficient: float = 1.0) -> Ref:
        exponents: dict[tuple[Ref, bool], float] = {}
        for part in parts:
            factors, number = self._factors(part, room=MAX_OPERANDS - len(exponents))
            coefficient *= number
            for ref, exponent in factors:
                # Opposite powers stay apart: x / x is not 1 at zero.
                key = (ref, exponent > 0)
                exponents[key] = exponents.get(key, 0.0) + exponent
        return self.product_of([(ref, exponent) for (ref, _), exponent in exponents.items()], coefficient)

    def apply(self, function: str, refs: Sequence[Ref], detail: Hashable = None) -> Ref:
        """A function of each element."""
        outcome = None if self.keeps_guards else outcome_of(function, refs)
        if outcome is not None:
            return self.constant(outcome) if isinstance(outcome, float) else refs[outcome]
        rule = _FUNCTION_RULES.get(function)
        return (rule and rule(self, function, *refs)) or self.make(function, refs, detail=detail)

    def reduce(self, kind: str, ref: Ref, axes: Sequence[Axis]) -> Ref:
        """A reduction over no axes is kept, so that a formula still matches where one of its sizes is 1."""
        sizes = dict(zip(ref.axes, ref.term.sizes, strict=True))
        if any(axis not in sizes for axis in axes):
            raise UnsupportedError("it reduces over copies of one value")
        count = size_product(sizes[axis] for axis in axes)
        if kind == "mean" and isinstance(count, int) and count:
            return self.product_of([(self.make("sum", [ref], reduced=axes), 1.0)], 1 / count)
        return self.make(kind, [ref], reduced=axes)

    def without_offsets(self, ref: Ref, axes: Sequence[Axis]) -> Ref:
        """Drops the addends that a softmax over `axes` ignores: a small constant, and the maximum of the rest."""
        if ref.term.op != SUM:
            return ref
        kept = [
            (addend, weight) for addend, weight in weighted(ref) if addend.term.op != CONSTANT or _is_large(addend.term)
        ]
        if len(kept) == 2 and kept[0][1] == 1 and kept[1] == (self.make("max", [kept[0][0]], reduced=axes), -1):
            return kept[0][0]
        return self.sum_of(kept)

    def _factors(self, part: Part, room: int) -> Factors:
        return next(filter(None, (rule(self, part, room) for rule in _FACTOR_RULES)), ([(part.ref, part.weight)], 1.0))

    def _factored(self, addends: list[Weighted]) -> list[Weighted]:
        """a·c + b·c becomes (a + b)·c."""
        if len(addends) > MAX_OPERANDS or any(_is_large(ref.term) for ref, _ in addends):
            return addends
        for first, second in combinations(range(len(addends)), 2):
            for one, other in product(_readings(*addends[first]), _readings(*addends[second])):
                if common := _common_factors(one[0], other[0]):
                    rest = [(self.product_of(_without(factors, common)), weight) for factors, weight in (one, other)]
                    remainder = self.add([Part(ref, weight, is_open=False) for ref, weight in rest])
                    merged = self.multiply([Part(*factor, is_open=False) for factor in [*common, (remainder, 1.0)]])
                    others = addends[first + 1 : second] + addends[second + 1 :]
                    return self._factored([*addends[:first], (merged, 1.0), *others])
        return addends


def _inner_sum(ref: Ref, outer: _Sum) -> list[Weighted] | None:
    """(a + b) + c = a + b + c. But 1 - mask stays whole, as does any sum of large numbers."""
    if ref.term.op != SUM or len(ref.axes) != outer.rank or len(ref.term.operands) > outer.room:
        return None
    addends = [operand.term for operand in ref.term.operands]
    if outer.is_alone:
        return None if any(addend.op == CONSTANT and _is_large(addend) for addend in addends) else weighted(ref)
    return None if any(addend.op == CONSTANT or _is_large(addend) for addend in addends) else weighted(ref)


def _multiple_of_offset(ref: Ref, outer: _Sum) -> list[Weighted] | None:
    """c·(x + k) + l = c·x + (c·k + l), so that 1 - erfc(z) / 2 becomes (1 + erf(z)) / 2."""
    if not outer.is_alone or not outer.constant or not is_multiple(ref.term) or _is_large(ref.term):
        return None
    (inner,) = operands(ref)
    if inner.term.op != SUM or all(operand.term.op != CONSTANT for operand in inner.term.operands):
        return None
    return [(addend, weight * ref.term.number) for addend, weight in _inner_sum(inner, outer) or [(inner, 1.0)]]


def _number(_: Algebra, part: Part, __: int) -> Factors | None:
    return ([], power(part.ref.term.number, part.weight)) if part.ref.term.op == CONSTANT else None


def _inner_product(_: Algebra, part: Part, room: int) -> Factors | None:
    """(a·b)ⁿ = aⁿ·bⁿ"""
    ref, exponent, is_open = part
    if not is_open or ref.term.op != PRODUCT or len(ref.term.operands) > room or not distributes(ref.term, exponent):
        return None
    return [(factor, weight * exponent) for factor, weight in weighted(ref)], power(ref.term.number, exponent)


def _logistic(algebra: Algebra, part: Part, _: int) -> Factors | None:
    """1 / (1 + exp(z)) = sigmoid(-z)"""
    if part.weight != -1 or part.ref.term.op != SUM or part.ref.term.weights != (1, 1):
        return None
    exponential, one = operands(part.ref)
    if exponential.term.op != "exp" or not _is_constant(one.term, 1):
        return None
    return [(algebra.make("sigmoid", [algebra.multiply([Part(operands(exponential)[0])], -1.0)]), 1.0)], 1.0


def _odd(algebra: Algebra, function: str, x: Ref) -> Ref | None:
    """f(-x) = -f(x)"""
    if x.term.op != PRODUCT or not x.term.number < 0:
        return None
    positive = algebra.product_of(weighted(x), -x.term.number)
    return algebra.product_of([(algebra.make(function, [positive]), 1.0)], -1.0)


def _exponential(algebra: Algebra, _: str, x: Ref) -> Ref | None:
    """exp(a - log(b)) = exp(a) / b"""
    if x.term.op != SUM or x.term.weights != (1, -1) or x.term.operands[1].term.op != "log":
        return None
    minuend, logarithm = operands(x)
    return algebra.product_of([(algebra.make("exp", [minuend]), 1.0), (operands(logarithm)[0], -1.0)])


def _maximum(algebra: Algebra, _: str, *refs: Ref) -> Ref | None:
    """maximum(x, 0) = relu(x)"""
    others = [ref for ref in refs if not _is_constant(ref.term, 0)]
    return algebra.make("relu", others) if len(others) == 1 else None


def _clip(algebra: Algebra, _: str, x: Ref, low: Ref, high: Ref) -> Ref | None:
    """clip(x, low, inf) = maximum(x, low)"""
    is_open_ended = not algebra.keeps_guards and outcome_of("minimum", [x, high]) == 0
    return algebra.apply("maximum", [x, low]) if is_open_ended else None


def _logical(_: Algebra, function: str, *refs: Ref) -> Ref | None:
    """m and m = m and true = m or false = m"""
    others = [ref for ref in dict.fromkeys(refs) if not _is_constant(ref.term, function == "logicaland")]
    return others[0] if len(others) == 1 else None


def _where(algebra: Algebra, _: str, condition: Ref, yes: Ref, no: Ref) -> Ref | None:
    """A constant condition picks its branch, and where(x > 0, x, 0) = relu(x)."""
    if condition.term.op == CONSTANT:
        return yes if condition.term.number else no
    branches = {"greater": [yes, no], "greaterequal": [yes, no], "less": [no, yes], "lessequal": [no, yes]}
    picks_larger = condition.term.op in branches and branches[condition.term.op] == operands(condition)
    return _maximum(algebra, "maximum", yes, no) if picks_larger else None


# A rule gives None where it does not apply, and the first that applies is taken.
_ADDEND_RULES = (_multiple_of_offset, _inner_sum)
_FACTOR_RULES = (_number, _inner_product, _logistic)
_FUNCTION_RULES: dict[str, Callable[..., Ref | None]] = {
    "clipbyvalue": _clip,
    "erf": _odd,
    "exp": _exponential,
    "logicaland": _logical,
    "logicalor": _logical,
    "maximum": _maximum,
    "tanh": _odd,
    "where": _where,
}


def power(base: float, exponent: float) -> float:
    try:
        return math.pow(base, exponent)
    except (ValueError, OverflowError) as error:
        raise UnsupportedError(f"{base:.6g} has no power {exponent:.6g}") from error


def distributes(term: Term, exponent: float) -> bool:
    """Whether a power of this product is the product of its factors' powers. The root of x² is not x."""
    if float(exponent).is_integer():
        return bool(term.number) or exponent > 0
    (inner, *others) = term.weights
    return term.number > 0 and not others and (abs(inner) == 1 or not float(inner).is_integer())


def _is_constant(term: Term, number: float) -> bool:
    return term.op == CONSTANT and term.number == number


def _is_large(term: Term) -> bool:
    return term.op in (CONSTANT, PRODUCT) and not abs(term.number) <= _LARGE


def is_multiple(term: Term) -> bool:
    return term.op == PRODUCT and term.weights == (1,) and 0 < abs(term.number) < math.inf


def _readings(ref: Ref, weight: float) -> list[tuple[list[Weighted], float]]:
    """An addend as factors and a coefficient: whole, and taken apart."""
    whole = ([(ref, 1.0)], weight)
    return [whole, (weighted(ref), weight * ref.term.number)] if ref.term.op == PRODUCT else [whole]


def _common_factors(first: list[Weighted], second: list[Weighted]) -> list[Weighted]:
    return [
        (ref, min(exponent, other_exponent, key=abs))
        for (ref, exponent), (other, other_exponent) in product(first, second)
        if ref == other and exponent * other_exponent > 0 and float(exponent - other_exponent).is_integer()
    ]


def _without(factors: list[Weighted], common: list[Weighted]) -> list[Weighted]:
    taken = {(ref, exponent > 0): exponent for ref, exponent in common}
    left = [(ref, exponent - taken.get((ref, exponent > 0), 0)) for ref, exponent in factors]
    return [(ref, exponent) for ref, exponent in left if exponent]
