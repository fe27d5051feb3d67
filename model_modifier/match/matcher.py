"""Matches a pattern's expressions against terms, in any order and grouping of sums and products.

An expression matches up to a constant factor, which its parent then accounts for, so a scale may stand anywhere. A
step's matches do not depend on the rest of the pattern: each is worked out once, and parents join those that agree.
"""

import math
import operator
import sys
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from dataclasses import replace
from functools import partial
from itertools import islice, permutations, repeat
from typing import Any

from model_modifier.errors import RefusalError
from model_modifier.graph.unsupported import UnsupportedError
from model_modifier.match import expressions as ex
from model_modifier.match.expressions import Alternative, Expression, Step
from model_modifier.match.named_ops import op_inputs
from model_modifier.match.outcomes import (
    MOST_MATCHES,
    MOST_TRIES,
    TOLERANCE,
    Bindings,
    Captured,
    Match,
    Miss,
    Outcome,
    SizeOf,
    best,
    exactly,
    is_close,
    joined,
    merged,
    then,
    times,
)
from model_modifier.match.pattern_pb2 import Capture, Definition
from model_modifier.match.sharing import Sharing
from model_modifier.normal.algebra import Part, Weighted, distributes, is_multiple, power, weighted
from model_modifier.normal.arithmetic import function_detail
from model_modifier.normal.emit import Slots
from model_modifier.normal.form import NormalForm
from model_modifier.normal.layout import Value
from model_modifier.normal.terms import CONSTANT, PRODUCT, SUM, Ref, Term, operands
from model_modifier.shapes.sizes import Size, product

_RECURSION_LIMIT = 15_000
_COMMUTATIVE = frozenset({"maximum", "minimum", "equal", "notequal", "logicaland", "logicalor"})


class Matcher:
    """A greedy one takes only the first alternative of a step that matches. It is quicker, and may miss a match."""

    def __init__(self, form: NormalForm, *, is_greedy: bool = False) -> None:
        self._is_greedy = is_greedy
        self.shortcuts = 0
        """Grows whenever an outcome rests on alternatives being left out."""
        self._cut_short: set[tuple] = set()
        self._form = form
        self._algebra = form.algebra
        self._done: dict[tuple[Step, Term, Slots, float], Outcome] = {}

    def root(self, step: Step, value: Value, *, keeps_last: bool = False) -> tuple[Slots, Bindings] | Miss:
        """Tries each way to name the axes of a tensor, starting with the order in which it holds them.

        With `keeps_last`, only those in which its last axis is the step's.
        """
        order = sorted(range(len(value.places)), key=value.places.__getitem__)
        furthest = Miss(value.term, f"`{step.name}`")
        choices = islice(permutations(range(step.rank), len(order)), MOST_TRIES)
        for choice in (choice for choice in choices if not keeps_last or choice[-1:] == (step.rank - 1,)):
            slots = tuple(choice[order.index(axis)] for axis in range(len(order)))
            with _deep_recursion():
                outcome = exactly(self._step(step, value.term, slots, 1.0), value.term, f"`{step.name}`", TOLERANCE)
            if not isinstance(outcome, Miss):
                return slots, outcome[0].bindings
            furthest = max(furthest, outcome, key=lambda miss: miss.progress)
        return furthest

    def matches(self, step: Step, term: Term, slots: Slots) -> list[Bindings]:
        """Each way in which the term, with its axes in these places, is exactly the step."""
        outcome = exactly(self._step(step, term, slots, 1.0), term, f"`{step.name}`", TOLERANCE)
        return [] if isinstance(outcome, Miss) else [match.bindings for match in outcome]

    def _tolerance(self, definition: Definition, ref: Ref) -> float:
        return max(definition.tolerance, self._form.rounding(ref.term))

    def _step(self, step: Step, term: Term, slots: Slots, scale: float) -> Outcome:
        key = (step, term, slots, scale)
        if key in self._done:
            self.shortcuts += key in self._cut_short
            return self._done[key]
        # This stands while the step is worked out, so a definition that refers to itself comes to an end.
        self._done[key] = untouched = Miss(term, f"`{step.name}`", 0, step.summary)
        heads, outcomes, before = _heads(term), list[Outcome]([untouched]), self.shortcuts
        for alternative in (fitting for fitting in step.alternatives if not heads.isdisjoint(fitting.body.heads)):
            if self._is_greedy and outcomes[-1] and not isinstance(outcomes[-1], Miss):
                self.shortcuts += 1
                break
            outcomes.append(self._alternative(step, alternative, term, slots, scale))
        if self.shortcuts > before:
            self._cut_short.add(key)
        self._done[key] = best(outcomes)
        return self._done[key]

    def _alternative(self, step: Step, alternative: Alternative, term: Term, slots: Slots, scale: float) -> Outcome:
        definition = alternative.definition
        ref = Ref(term, tuple([alternative.axes[slot] for slot in slots]))
        outcome = self._match(alternative.body, ref, scale, definition)
        if isinstance(outcome, Miss):
            return outcome if outcome.context else replace(outcome, context=f"`{definition.formula}`")
        lists = {other.definition.collect: () for other in step.alternatives if other.definition.collect}
        if not lists and not definition.label:
            return outcome
        return best(_labelled(match, alternative, lists, term) for match in outcome)

    def _match(self, expression: Expression, ref: Ref, scale: float, definition: Definition) -> Outcome:
        """Matches `scale` times `ref`."""
        if scale != 1 and not expression.takes_scale:
            return times(self._match(expression, ref, 1.0, definition), scale)
        if not isinstance(expression, ex.Take | ex.Use | ex.Scaled) and is_multiple(ref.term):
            return self._match(expression, operands(ref)[0], scale * ref.term.number, definition)
        outcome = _RULES[type(expression)](self, expression, ref, scale, definition)
        return outcome or Miss(ref.term, f"`{expression.text}`")

    def _literal(self, literal: ex.Literal, ref: Ref, _: float, __: Definition) -> Outcome:
        number = ref.term.number
        if ref.term.op != CONSTANT:
            return []
        if number == literal.value:
            return [Match(1.0, {})]
        return [Match(number / literal.value, {})] if 0 < abs(number * literal.value) < math.inf else []

    def _number(self, number: ex.Number, ref: Ref, scale: float, _: Definition) -> Outcome:
        return [Match(1.0, {number.name: scale * ref.term.number})] if ref.term.op == CONSTANT else []

    def _take(self, take: ex.Take, ref: Ref, _: float, __: Definition) -> Outcome:
        """Both a multiple of a tensor and the tensor itself may be what is meant."""
        capture, matches, factor = take.capture, [], 1.0
        absent: dict[int, Size] = dict.fromkeys(range(len(take.axes)), 1) if capture.kind == Capture.TENSOR else {}
        while all(axis in take.axes for axis in ref.axes):
            slots = tuple(map(take.axes.index, ref.axes))
            sizes = absent | dict(zip(slots, ref.term.sizes, strict=True))
            named = [{SizeOf(capture.size[slot]): size} for slot, size in sizes.items()]
            bindings = merged({capture.name: Captured(ref.term, slots)}, *named)
            if self._form.home(ref.term) and isinstance(bindings, dict):
                matches.append(Match(factor, bindings))
            if not is_multiple(ref.term):
                break
            factor, ref = factor * ref.term.number, operands(ref)[0]
        return matches

    def _use(self, use: ex.Use, ref: Ref, scale: float, _: Definition) -> Outcome:
        if not all(axis in use.axes for axis in ref.axes):
            return []
        return self._step(use.step, ref.term, tuple(map(use.axes.index, ref.axes)), scale)

    def _times(self, scaled: ex.Scaled, ref: Ref, scale: float, definition: Definition) -> Outcome:
        scale /= scaled.coefficient
        if scaled.number is None:
            return self._match(scaled.operand, ref, scale, definition)
        return then(
            self._match(scaled.operand, ref, 1.0, definition),
            lambda match: joined(match._replace(factor=1.0), Match(1.0, {scaled.number: scale * match.factor}), ref),
        )

    def _add(self, add: ex.Add, ref: Ref, scale: float, definition: Definition) -> Outcome:
        def group(expression: Expression, addends: list[Weighted]) -> Outcome:
            if len(addends) == 1:
                return self._match(expression, addends[0][0], scale * addends[0][1], definition)
            return self._match(expression, self._algebra.sum_of(addends), scale, definition)

        def agree(first: float, second: float) -> float | None:
            return first if is_close(first, second, self._tolerance(definition, ref)) else None

        addends = weighted(ref) if ref.term.op == SUM else [(ref, 1.0)]
        return Sharing(ref, add.operands, [operand.addends for operand in add.operands], group, agree).share(addends)

    def _multiply(self, multiply: ex.Multiply, ref: Ref, scale: float, definition: Definition) -> Outcome:
        room = [operand.factors for operand in multiply.operands]
        taker = next((operand for operand in multiply.operands if operand.takes_scale), None)

        def attempt(factors: list[Weighted], coefficient: float) -> Outcome:
            def group(expression: Expression, some: list[Weighted]) -> Outcome:
                share = coefficient if expression is taker else 1.0
                return self._match(expression, self._algebra.product_of(some), share, definition)

            if not all(any(_may_take(operand, factor) for operand in multiply.operands) for factor, _ in factors):
                return []
            outcome = Sharing(ref, multiply.operands, room, group, operator.mul).share(factors)
            return outcome if taker else times(outcome, coefficient)

        furthest: Outcome = []
        for factors, coefficient in islice(self._openings(ref, sum(room)), MOST_MATCHES):
            furthest = best([furthest, attempt(factors, scale * coefficient)])
            if furthest and not isinstance(furthest, Miss):
                break
        return furthest

    def _openings(self, ref: Ref, room: int) -> Iterator[tuple[list[Weighted], float]]:
        """A product's factors and coefficient: as they stand, then with more and more of the inner products opened."""
        queue = [ref]
        for opened in queue:
            factors, coefficient = _as_product(opened)
            if len(factors) <= room and coefficient:
                yield factors, coefficient
                for inner, exponent in factors:
                    if inner.term.op == PRODUCT and distributes(inner.term, exponent):
                        parts = [Part(factor, weight, is_open=factor is inner) for factor, weight in factors]
                        queue.append(self._algebra.multiply(parts, coefficient))

    def _power(self, raised: ex.Power, ref: Ref, _: float, definition: Definition) -> Outcome:
        for factors, coefficient in islice(self._openings(ref, 1), MOST_MATCHES):
            base, exponent = factors[0]
            if math.isclose(exponent, raised.exponent):
                return then(
                    self._match(raised.operands[0], base, 1.0, definition),
                    partial(_raised, coefficient=coefficient, exponent=raised.exponent),
                )
        return []

    def _function(self, function: ex.Function, ref: Ref, _: float, definition: Definition) -> Outcome:
        term = ref.term
        detail = function_detail(definition.attr) if term.detail else None
        if (term.op, term.detail, len(term.operands)) != (function.name, detail, len(function.operands)):
            return []
        refs = operands(ref)
        orders = [refs, refs[::-1]] if function.name in _COMMUTATIVE else [refs]
        return best(self._all(zip(function.operands, order, repeat(1.0)), definition) for order in orders)

    def _where(self, where: ex.Where, ref: Ref, scale: float, definition: Definition) -> Outcome:
        if ref.term.op != "where":
            return []
        return self._all(zip(where.operands, operands(ref), (1.0, scale, scale), strict=True), definition)

    def _all(self, pairs: Iterable[tuple[Expression, Ref, float]], definition: Definition) -> Outcome:
        """Each operand, times its scale, matches its own expression with no factor left over."""
        matches = [Match(1.0, {})]
        for expression, ref, scale in pairs:
            own = self._match(expression, ref, scale, definition)
            own = exactly(own, ref.term, f"`{expression.text}`", self._tolerance(definition, ref))
            if isinstance(own, Miss):
                return own.after(matches[0].progress)
            outcome = best(joined(first, second, ref) for first in matches for second in own)
            if isinstance(outcome, Miss):
                return outcome
            matches = outcome
        return matches

    def _reduce(self, reduce: ex.Reduce, ref: Ref, _: float, definition: Definition) -> Outcome:
        term = ref.term
        if term.op != reduce.kind and (term.op, reduce.kind) != ("sum", "mean"):
            return []
        sizes = term.reduced_sizes()
        count = product(sizes) if term.op != reduce.kind else 1
        if not isinstance(count, int) or any(axis in reduce.axes for axis in ref.axes):
            return []
        namings = islice(permutations(reduce.axes, len(sizes)), MOST_TRIES)
        outcome = best(self._match(reduce.operands[0], operands(ref, names)[0], 1.0, definition) for names in namings)
        if isinstance(outcome, Miss):
            return outcome.after(1)
        kept = [match for match in outcome if match.factor > 0 or reduce.kind != "max"]
        return [Match(match.factor * count, match.bindings, match.progress + 1) for match in kept]

    def _op(self, op: ex.Op, ref: Ref, _: float, definition: Definition) -> Outcome:
        inputs = op_inputs(self._form, op, ref, definition)
        return [] if inputs is None else self._all([(*pair, 1.0) for pair in inputs], definition)


_RULES: dict[type, Callable[[Matcher, Any, Ref, float, Definition], Outcome]] = {
    ex.Literal: Matcher._literal,
    ex.Number: Matcher._number,
    ex.Take: Matcher._take,
    ex.Use: Matcher._use,
    ex.Scaled: Matcher._times,
    ex.Add: Matcher._add,
    ex.Multiply: Matcher._multiply,
    ex.Power: Matcher._power,
    ex.Function: Matcher._function,
    ex.Where: Matcher._where,
    ex.Reduce: Matcher._reduce,
    ex.Op: Matcher._op,
}


def _heads(term: Term) -> set[str]:
    heads = {ex.ANY, term.op}
    while is_multiple(term):
        term = term.operands[0].term
    return heads | {term.op}


def _may_take(expression: Expression, factor: Ref) -> bool:
    return not isinstance(expression, ex.Take | ex.Use) or all(axis in expression.axes for axis in factor.axes)


def _as_product(ref: Ref) -> tuple[list[Weighted], float]:
    return (weighted(ref), ref.term.number) if ref.term.op == PRODUCT else ([(ref, 1.0)], 1.0)


def _raised(match: Match, coefficient: float, exponent: float) -> Outcome:
    try:
        return [Match(coefficient * power(match.factor, exponent), match.bindings, match.progress + 1)]
    except UnsupportedError:
        return []


def _labelled(match: Match, alternative: Alternative, lists: Bindings, term: Term) -> Outcome:
    """Records an alternative's labels, and moves its own bindings to the end of its list if it has one."""
    definition, bindings = alternative.definition, lists | match.bindings
    if not definition.collect:
        return joined(match._replace(bindings=bindings), Match(1.0, dict(definition.label), 0), Ref(term))
    record = {name: bindings.pop(name, None) for name in alternative.own_captures} | dict(definition.label)
    bindings[definition.collect] = (*bindings[definition.collect], record)
    return [match._replace(bindings=bindings)]


@contextmanager
def _deep_recursion() -> Iterator[None]:
    """The matcher recurses once for each level of the pattern, and an extracted pattern may be a whole model."""
    limit = sys.getrecursionlimit()
    sys.setrecursionlimit(max(limit, _RECURSION_LIMIT))
    try:
        yield
    except RecursionError as error:
        raise RefusalError("The recipe's pattern is nested too deeply to match. Split it into smaller ones.") from error
    finally:
        sys.setrecursionlimit(limit)
