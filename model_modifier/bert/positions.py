"""Works out the parts of a formula that depend on positions alone."""

import math
from collections import defaultdict
from collections.abc import Callable
from functools import reduce

import numpy as np

from model_modifier.bert.draft import Formula, Operand, call
from model_modifier.normal.emit import BOOL, FLOAT

MAX_LENGTH = 32768
DISTANCES = np.arange(1 - MAX_LENGTH, MAX_LENGTH)
"""Every key - query that the op can meet."""
DISTANCE = {"position": "distance"}
Affine = dict[str, float]
"""The coefficient of each position, and under "" the constant. None is 0."""

_COMPARISONS = {"equal": np.equal, "not_equal": np.not_equal, "less": np.less, "less_equal": np.less_equal}
_LOGIC = {"and": np.logical_and, "or": np.logical_or, "not": np.logical_not}
_EXACT: dict[str, Callable] = {
    "add": lambda *of: reduce(np.add, of),
    "multiply": lambda *of: reduce(np.multiply, of),
    "subtract": np.subtract,
    "minimum": np.minimum,
    "maximum": np.maximum,
    "abs": np.abs,
    "truncate": np.trunc,
    "where": np.where,
    **_COMPARISONS,
    **_LOGIC,
}
"""NumPy computes these as the op does."""


def op_of(formula: Formula) -> str | None:
    return formula.get("op") if isinstance(formula, dict) else None


def is_number(formula: Formula) -> bool:
    return isinstance(formula, int | float)


def is_boolean(formula: Formula) -> bool:
    if isinstance(formula, Operand):
        return formula.tensor.dtype == BOOL
    return formula in (0, 1) or op_of(formula) in _COMPARISONS.keys() | _LOGIC.keys()


def is_whole(formula: Formula) -> bool:
    """Whether it is sure to be a finite whole number."""
    if isinstance(formula, Operand):
        return formula.tensor.dtype != FLOAT
    if is_number(formula):
        return float(formula).is_integer()
    return (
        is_boolean(formula) or op_of(formula) is None or (formula["op"] in _EXACT and all(map(is_whole, formula["of"])))
    )


def axes_of(formula: Formula) -> set[str]:
    """Any axis that it may vary along. A table's columns are heads."""
    if isinstance(formula, Operand):
        return {axis for axis in formula.axes if axis}
    if is_number(formula) or "size" in formula:
        return set()
    own = {formula["position"]} if "position" in formula else {"head"} if formula["op"] == "lookup" else set()
    return own.union(*map(axes_of, formula.get("of", ())))


def affine(formula: Formula) -> Affine | None:
    """None unless it is a sum of multiples of positions, and a constant."""
    if is_number(formula):
        return ({"": formula} if formula else {}) if math.isfinite(formula) else None
    if isinstance(formula, dict) and "position" in formula:
        return {"key": 1, "query": -1} if formula == DISTANCE else {formula["position"]: 1}
    if op_of(formula) not in ("add", "subtract", "multiply"):
        return None
    parts = [part for part in map(affine, formula["of"]) if part is not None]
    if len(parts) < len(formula["of"]):
        return None
    weights = [1.0, -1.0] if formula["op"] == "subtract" else [1.0] * len(parts)
    if formula["op"] == "multiply":
        *numbers, last = sorted(parts, key=lambda part: len(part.keys() - {""}))
        if any(number.keys() - {""} for number in numbers):
            return None
        parts, weights = [last], [math.prod(number.get("", 0) for number in numbers)]
    total: Affine = defaultdict(float)
    for part, weight in zip(parts, weights, strict=True):
        for name, coefficient in part.items():
            total[name] += weight * coefficient
    return {name: coefficient for name, coefficient in total.items() if coefficient}


def with_distances(formula: Formula) -> Formula:
    """key - query becomes the distance, and a comparison that holds at every position, or at none, a number."""
    op = op_of(formula)
    if op is None or op == "cumsum":
        return formula
    if distance := _as_distance(formula):
        return distance
    if op in _COMPARISONS and is_whole(difference := call("subtract", *formula["of"])):
        if distance := _as_distance(difference):
            return call(op, distance, 0)
        if len(axes := axes_of(formula)) == 1 and (values := values_at(formula, min(axes), np.arange(MAX_LENGTH))).size:
            return float(values[0]) if (values == values[0]).all() and axes != {"distance"} else formula
    return folded(formula | {"of": [*map(with_distances, formula["of"])]})


def without_distances(formula: Formula) -> Formula:
    if formula == DISTANCE:
        return call("subtract", {"position": "key"}, {"position": "query"})
    return formula | {"of": [*map(without_distances, formula["of"])]} if op_of(formula) else formula


def _as_distance(formula: Formula) -> Formula | None:
    terms = affine(formula) or {}
    if terms.keys() - {""} != {"query", "key"} or terms["query"] != -terms["key"]:
        return None
    multiple = DISTANCE if terms["key"] == 1 else call("multiply", DISTANCE, terms["key"])
    return call("add", multiple, terms[""]) if "" in terms else multiple


def values_at(formula: Formula, axis: str, positions: np.ndarray) -> np.ndarray:
    """Empty unless the formula is exact arithmetic on that one position."""
    if is_number(formula):
        return np.full(positions.shape, formula, np.float64)
    if formula == {"position": axis}:
        return positions.astype(np.float64)
    operands = [values_at(part, axis, positions) for part in formula["of"]] if op_of(formula) in _EXACT else []
    return _computed(formula["op"], operands) if operands and all(part.size for part in operands) else np.empty(0)


def folded(formula: Formula) -> Formula:
    """One step, if its constant operands decide it."""
    op, of = formula["op"], formula["of"]
    numbers = [part for part in of if is_number(part)]
    others = [part for part in of if not is_number(part)]
    if op in _EXACT and not others and not math.isnan(number := float(_computed(op, numbers))):
        return number
    match op, numbers, others:
        case "where", _, _ if is_number(of[0]):
            return of[1] if of[0] else of[2]
        case "where", [yes, no], _ if yes == no:
            return yes
        case "and" | "or", [number], [other]:
            if bool(number) == (op == "or"):
                return float(op == "or")
            return other if is_boolean(other) else formula
        case "multiply", _, _ if 0 in numbers and all(map(is_whole, of)):
            return 0.0
        case "minimum", [0], [other] if is_boolean(other):
            return 0.0
    return formula


def _computed(op: str, operands: list) -> np.ndarray:
    with np.errstate(all="ignore"):
        return np.asarray(_EXACT[op](*operands), np.float64)
