"""Shares out the operands of a sum or a product among the expressions that the pattern has in their place."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from itertools import combinations

from model_modifier.match import expressions as ex
from model_modifier.match.expressions import Expression
from model_modifier.match.outcomes import MOST_TRIES, Match, Miss, Outcome, best, joined, misscaled, then
from model_modifier.normal.algebra import Weighted
from model_modifier.normal.terms import Ref


@dataclass
class Sharing:
    whole: Ref
    expressions: Sequence[Expression]
    room: Sequence[int]
    """The most operands that each expression can take."""
    match: Callable[[Expression, list[Weighted]], Outcome]
    combine: Callable[[float, float], float | None]
    """The factor of two matches together, or None if theirs do not fit."""
    tries_left: int = MOST_TRIES

    def share(self, left: list[Weighted], position: int = 0, so_far: Match | None = None) -> Outcome:
        """Gives the operands that are `left` to the expressions from `position` on."""
        if position == len(self.expressions):
            return [so_far] if so_far and not left else []
        needs = [0 if ex.is_optional(expression) else 1 for expression in self.expressions[position:]]
        most = min(self.room[position], len(left) - sum(needs[1:]))
        fewest = max(needs[0], len(left) - sum(self.room[position + 1 :]))
        choices = (chosen for count in range(most, fewest - 1, -1) for chosen in combinations(range(len(left)), count))
        return best(self._give(chosen, left, position, so_far) for chosen in choices if self.tries_left > 0)

    def _give(self, chosen: tuple[int, ...], left: list[Weighted], position: int, so_far: Match | None) -> Outcome:
        self.tries_left -= 1
        expression, rest = self.expressions[position], [operand for at, operand in enumerate(left) if at not in chosen]
        if not chosen:
            others = self.share(rest, position + 1, so_far)
            return then(others, lambda match: joined(match, _absent(expression), self.whole))
        outcome = self.match(expression, [left[at] for at in chosen])
        if isinstance(outcome, Miss):
            return outcome.after(so_far.progress if so_far else 0)
        if so_far:
            outcome = best(self._joined(so_far, match, expression, left[chosen[0]][0]) for match in outcome)
        return then(outcome, lambda match: self.share(rest, position + 1, match))

    def _joined(self, first: Match, second: Match, expression: Expression, where: Ref) -> Outcome:
        factor = self.combine(first.factor, second.factor)
        if factor is None:
            ratio = second.factor / first.factor if first.factor else math.inf
            return misscaled(where.term, f"`{expression.text}`", ratio, first.progress + second.progress)
        return joined(first._replace(factor=factor), second, where)


def _absent(expression: Expression) -> Match:
    assert isinstance(expression, ex.Take | ex.Number)
    return Match(1.0, {expression.name: 0.0} if isinstance(expression, ex.Number) else {expression.capture.name: None})
