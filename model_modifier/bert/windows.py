"""Rewrites a mask over queries and keys as masks that each take memory in proportion to the length."""

from collections.abc import Iterator
from dataclasses import replace
from functools import reduce
from itertools import groupby, permutations

import numpy as np

from model_modifier.bert.draft import Draft, Formula, Operand, call
from model_modifier.bert.positions import (
    DISTANCES,
    axes_of,
    folded,
    is_boolean,
    is_number,
    is_whole,
    op_of,
    values_at,
    with_distances,
    without_distances,
)

_MOST_EDGES = 8


def linear_masks(kind: str, formula: Formula) -> list[Draft]:
    """Each has a formula and perhaps a window. A mask that cannot be taken apart stays as it is."""
    formula = with_distances(formula)
    if masks := _linear(kind, formula):
        return masks
    mask = _window(formula) or {"formula": formula}
    return [mask | {"formula": without_distances(mask["formula"])}]


def with_plain_minima(formula: Formula) -> tuple[Formula, list[Draft]]:
    """minimum(padding mask, causal mask) is a window only if the first is never negative, which the op then checks."""
    if op_of(formula) is None:
        return formula, []
    of, found = zip(*map(with_plain_minima, formula["of"]), strict=True)
    checks = [check for some in found for check in some]
    for mask, other in permutations(of) if formula["op"] == "minimum" else ():
        is_padding = isinstance(mask, Operand) and is_whole(mask) and axes_of(mask) <= {"batch", "key"}
        if is_padding and not is_boolean(mask) and is_boolean(other) and axes_of(other) == {"query", "key"}:
            axes, term_axes = (
                tuple("token" if axis == "key" else axis for axis in own) for own in (mask.axes, mask.term_axes)
            )
            holds = call("less_equal", 0, replace(mask, axes=axes, term_axes=term_axes))
            checks.append({"holds": holds, "message": "a padding mask must not be negative"})
            return call("and", call("not_equal", mask, 0), other), checks
    return formula | {"of": list(of)}, checks


def _linear(kind: str, formula: Formula) -> list[Draft] | None:
    axes = axes_of(formula)
    if "distance" not in axes and not {"query", "key"} <= axes:
        return [{"formula": formula}]
    if (window := _window(formula)) and axes_of(window["formula"]) <= {"batch", "head", "key"}:
        return [window]
    if axes <= {"distance", "head"}:
        return [{"formula": formula}]
    if kind == "add":
        parts = list(_addends(formula))
    elif kind == "select" or is_boolean(formula):
        parts = _by_queries(list(_conditions(formula)))
    else:
        return None
    masks = [_linear(kind, part) for part in parts] if len(parts) > 1 else [None]
    return [mask for some in masks for mask in some or ()] if all(masks) else None


def _window(formula: Formula) -> Draft | None:
    """One formula in a run of distances around 0, and one number everywhere else."""
    edges = sorted(
        {int(edge) + 1 for column in _columns(formula) for edge in np.flatnonzero(column[1:] != column[:-1])}
    )
    if not 0 < len(edges) <= _MOST_EDGES:
        return None
    starts = DISTANCES[[0, *edges]].tolist()
    runs = [(next(run), piece) for piece, run in groupby(starts, lambda start: _at(formula, start))]
    own = max(number for number, (start, _) in enumerate(runs) if start <= 0)
    before, (start, inside), after = runs[:own], runs[own], runs[own + 1 :]
    outside = [piece for _, piece in before + after]
    if len(before) > 1 or len(after) > 1 or not outside:
        return None
    if not is_number(outside[0]) or outside[0] != outside[-1]:
        return None
    sides = {"before": -start if before else None, "after": after[0][0] - 1 if after else None}
    return {"formula": inside, "window": sides | {"outside": float(outside[0])}}


def _columns(formula: Formula) -> Iterator[np.ndarray]:
    """The values, at each distance, of the largest parts that depend on nothing else."""
    if "distance" in axes_of(formula):
        values = values_at(formula, "distance", DISTANCES)
        yield from [values] if values.size else (column for part in formula["of"] for column in _columns(part))


def _at(formula: Formula, distance: int) -> Formula:
    if "distance" not in axes_of(formula):
        return formula
    values = values_at(formula, "distance", np.array([distance]))
    return (
        float(values[0]) if values.size else folded(formula | {"of": [_at(part, distance) for part in formula["of"]]})
    )


def _addends(formula: Formula) -> Iterator[Formula]:
    if op_of(formula) != "add":
        yield formula
        return
    for part in formula["of"]:
        yield from _addends(part)


def _conditions(formula: Formula) -> Iterator[Formula]:
    """The formula is not 0 where none of these is."""
    match formula:
        case {"op": "not", "of": [{"op": "not", "of": [inner]}]} | {"op": "not_equal", "of": [inner, 0]}:
            yield from _conditions(inner)
        case {"op": "and" | "multiply", "of": parts} if formula["op"] == "and" or is_whole(formula):
            for part in parts:
                yield from _conditions(part)
        case _:
            yield formula if is_boolean(formula) else call("not_equal", formula, 0)


def _by_queries(conditions: list[Formula]) -> list[Formula]:
    """Those on the queries, and the rest. Nothing unless there are both."""
    of_queries = [part for part in conditions if "query" in axes_of(part)]
    others = [part for part in conditions if "query" not in axes_of(part)]
    if not of_queries or not others:
        return []
    return [reduce(lambda x, y: call("and", x, y), parts) for parts in (others, of_queries)]
