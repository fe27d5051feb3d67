"""What comes of matching an expression: the ways in which it matches, or where the best attempt stopped."""

import math
from collections.abc import Callable, Hashable, Iterable
from dataclasses import dataclass
from typing import Any, NamedTuple

from model_modifier.normal.emit import Slots
from model_modifier.normal.terms import CONSTANT, Ref, Term

TOLERANCE = 1e-6
# A pattern full of interchangeable captures has very many matches. These bound the work at each expression.
MOST_MATCHES = 24
MOST_TRIES = 720

Bindings = dict[Any, Any]
"""By name: a `Captured`, None if it is absent, a number, a label, or a list of bindings. By `SizeOf`: a size."""


class Captured(NamedTuple):
    term: Term
    slots: Slots


class SizeOf(NamedTuple):
    name: str


class Match(NamedTuple):
    factor: float
    """The term is this many times the expression."""
    bindings: Bindings
    progress: int = 1
    """How many expressions have matched."""


@dataclass(frozen=True)
class Miss:
    """Where an attempt stopped."""

    term: Term
    expected: str
    progress: int = 0
    context: str = ""
    """The formula in which it did."""

    def __str__(self) -> str:
        place = (
            f"at the node {self.term.origin}" if self.term.op != CONSTANT else f"at the constant {self.term.number:.6g}"
        )
        return f"{place}, where it expected {self.expected}" + (f", as in {self.context}" if self.context else "")

    def after(self, progress: int) -> "Miss":
        return Miss(self.term, self.expected, self.progress + progress, self.context)


Outcome = list[Match] | Miss


def best(outcomes: Iterable[Outcome]) -> Outcome:
    """All of the matches or, if there are none, the miss that got furthest."""
    matches: list[Match] = []
    furthest = None
    for outcome in outcomes:
        if not isinstance(outcome, Miss):
            matches += (match for match in outcome if not any(match[:2] == other[:2] for other in matches))
        elif furthest is None or outcome.progress > furthest.progress:
            furthest = outcome
        if len(matches) >= MOST_MATCHES:
            break
    return matches or furthest or []


def misscaled(term: Term, expected: str, ratio: float, progress: int) -> Miss:
    return Miss(term, f"{expected} and not {ratio:.6g} times that", progress)


def then(outcome: Outcome, step: Callable[[Match], Outcome]) -> Outcome:
    return outcome if isinstance(outcome, Miss) else best(map(step, outcome))


def times(outcome: Outcome, scale: float) -> Outcome:
    if isinstance(outcome, Miss):
        return outcome
    return [Match(match.factor * scale, match.bindings, match.progress) for match in outcome]


def exactly(outcome: Outcome, term: Term, expected: str, tolerance: float) -> Outcome:
    def keep(match: Match) -> Outcome:
        is_exact = is_close(match.factor, 1.0, tolerance)
        return [match._replace(factor=1.0)] if is_exact else misscaled(term, expected, match.factor, match.progress)

    return then(outcome, keep) or Miss(term, expected)


def merged(first: Bindings, *others: Bindings) -> Bindings | Hashable:
    """All of the bindings, or the key on which they disagree."""
    bindings = dict(first)
    for key, value in (item for other in others for item in other.items()):
        held = bindings.setdefault(key, value)
        if (
            held is not value
            and held != value
            and not (type(held) is type(value) is float and is_close(held, value, 0))
        ):
            return key
    return bindings


def joined(first: Match, second: Match, where: Ref) -> Outcome:
    """Keeps the first one's factor."""
    bindings, progress = merged(first.bindings, second.bindings), first.progress + second.progress
    if isinstance(bindings, dict):
        return [Match(first.factor, bindings, progress)]
    name = f"size `{bindings.name}`" if isinstance(bindings, SizeOf) else f"`{bindings}`"
    return Miss(where.term, f"the same {name} as in the rest of the match", progress)


def is_close(first: float, second: float, tolerance: float) -> bool:
    return math.isclose(first, second, rel_tol=max(tolerance, TOLERANCE))
