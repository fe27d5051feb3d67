"""Whether arithmetic stays finite on a row of zeros. If it does not, a mask cannot hide that row: 0 · NaN is NaN."""

from collections.abc import Iterable

from model_modifier.normal.ranges import range_of
from model_modifier.normal.terms import PRODUCT, REDUCTIONS, SUM, Term

_TAME = REDUCTIONS | {SUM, "abs", "erf", "maximum", "minimum", "relu", "sigmoid", "tanh", "where"}
_SMALLEST = 1e-18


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
        return exponent <= 4 and (float(exponent).is_integer() or range_of(base).low >= 0)
    return exponent >= -1 and range_of(base).low >= _SMALLEST
