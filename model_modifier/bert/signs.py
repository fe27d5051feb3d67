"""Whether arithmetic stays finite on a row of zeros. If it does not, a mask cannot hide that row: 0 · NaN is NaN."""

import math
from collections.abc import Iterable

from model_modifier.normal.terms import CONSTANT, PRODUCT, REDUCTIONS, SUM, Term

_TAME = REDUCTIONS | {SUM, "abs", "erf", "maximum", "minimum", "relu", "sigmoid", "tanh", "where"}
_SMALLEST = 1e-18
_DEPTH = 6


def stays_finite(term: Term, positions: Iterable[int]) -> bool:
    """Given that the operands at `positions` are finite."""
    if term.op != PRODUCT:
        return term.op in _TAME
    return all(_has_power(term.operands[at].term, term.weights[at]) for at in positions)


def divisors(term: Term) -> list[int]:
    """The positions of the operands that a term divides by."""
    return [at for at, exponent in enumerate(term.weights) if term.op == PRODUCT and exponent < 0]


def _has_power(base: Term, exponent: float) -> bool:
    if exponent > 0:
        return exponent <= 4 and (float(exponent).is_integer() or _floor(base) >= 0)
    return exponent >= -1 and _floor(base) >= _SMALLEST


def _floor(term: Term, depth: int = _DEPTH) -> float:
    """A number that the term is never below; -inf where none can be told."""
    if term.op == CONSTANT:
        return term.number
    if term.op in ("abs", "relu", "sigmoid"):
        return 0.0
    if not depth or term.op not in (SUM, PRODUCT, "sum", "maximum"):
        return -math.inf
    floors = [_floor(operand.term, depth - 1) for operand in term.operands]
    if term.op == "maximum":
        return max(floors)
    if term.op == PRODUCT:
        pairs = list(zip(floors, term.weights, strict=True))
        if not term.number > 0 or any(floor < 0 and exponent % 2 for floor, exponent in pairs):
            return -math.inf
        (floor, exponent), *others = pairs
        return term.number * floor**exponent if floor > 0 and 0 < exponent <= 1 and not others else 0.0
    weights = term.weights or (1.0,)
    if min(floors) < 0 or min(weights) <= 0:
        return -math.inf
    return sum(floor * weight for floor, weight in zip(floors, weights, strict=True)) if term.op == SUM else 0.0
