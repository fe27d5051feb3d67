"""Drops the clips, maxima and tests that cannot act, as the ranges of their operands show."""

import math
from collections.abc import Callable, Sequence

from model_modifier.normal.ranges import Range, range_of
from model_modifier.normal.terms import Ref

Outcome = int | float | None
"""The position of the operand that a function always gives, as an int; or the number that it gives, as a float."""


def outcome_of(function: str, refs: Sequence[Ref]) -> Outcome:
    rule = _CLIPS.get(function) or _TESTS.get(function)
    return rule(*(range_of(ref.term, trusts_softmax=function in _CLIPS) for ref in refs)) if rule else None


def _maximum(first: Range, second: Range) -> Outcome:
    return 0 if first.low >= second.high else 1 if second.low >= first.high else None


def _clip(x: Range, low: Range, high: Range) -> Outcome:
    return 0 if low.high <= x.low and x.high <= high.low else None


def _greater(first: Range, second: Range) -> Outcome:
    return 1.0 if first.exceeds(second) else 0.0 if second.reaches(first) else None


def _greater_equal(first: Range, second: Range) -> Outcome:
    return 1.0 if first.reaches(second) else 0.0 if second.exceeds(first) else None


def _are_apart(first: Range, second: Range) -> bool:
    return first.exceeds(second) or second.exceeds(first)


def _floor(x: Range) -> Outcome:
    is_within_one = math.isfinite(x.low) and x.high < math.floor(x.low) + 1
    return float(math.floor(x.low)) if is_within_one else None


_CLIPS: dict[str, Callable[..., Outcome]] = {
    "abs": lambda x: 0 if x.low >= 0 else None,
    "clipbyvalue": _clip,
    "maximum": _maximum,
    "minimum": lambda first, second: 0 if first.high <= second.low else 1 if second.high <= first.low else None,
    "relu": lambda x: 0 if x.low >= 0 else None,
    "relu6": lambda x: _clip(x, Range(0, 0), Range(6, 6)),
}
_TESTS: dict[str, Callable[..., Outcome]] = {
    "equal": lambda first, second: 0.0 if _are_apart(first, second) else None,
    "floor": _floor,
    "greater": _greater,
    "greaterequal": _greater_equal,
    "less": lambda first, second: _greater(second, first),
    "lessequal": lambda first, second: _greater_equal(second, first),
    "notequal": lambda first, second: 1.0 if _are_apart(first, second) else None,
}
