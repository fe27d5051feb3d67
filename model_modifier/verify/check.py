"""Runs a replacement against the nodes that it replaces, and judges the difference."""

from collections.abc import Hashable, Sequence

import numpy as np
import tensorflow as tf

from model_modifier.errors import RefusalError
from model_modifier.normal.form import HALF_ROUNDING
from model_modifier.shapes.stated import REJECTIONS
from model_modifier.verify.bench import Bench
from model_modifier.verify.samples import Trial
from model_modifier.verify.stored_values import StoredValues

TOLERANCE = 1e-3
"""As a share of a result's largest element."""
WIDEST_TOLERANCE = 1e-2
"""For an original that amplifies its own rounding, as a deep stack of untrained layers does."""
_ROUNDINGS = 4
"""A graph in a 16-bit type has rounded its constants, such as GELU's. This many roundings are allowed for that."""


class NumericCheck:
    """Remembers its trials, as the functions of a model mostly share their weights and their arithmetic."""

    def __init__(self, values: StoredValues) -> None:
        self.values = values
        self._errors: dict[Hashable, float] = {}
        self._session: tf.compat.v1.Session | None = None
        """The last one stays open, so that the next op finds its weights packed."""

    def error(self, trial: Trial) -> float:
        """The largest difference from the original, as a share of the result's largest element. Refuses a large one."""
        bench = Bench(trial, self.values)
        key = bench.fingerprint()
        if key not in self._errors:
            try:
                session = bench.session()
                self._errors[key] = _measure(bench, trial, session)
                self._session = session
            except REJECTIONS as error:
                cause = str(getattr(error, "message", error)).strip()[:500]
                raise RefusalError(
                    f"The replacement of {trial.results[0].node} could not be checked, as it or the original fails on "
                    f"test input: {cause}. Check the recipe's target."
                ) from error
        return self._errors[key]


def _measure(bench: Bench, trial: Trial, session: tf.compat.v1.Session) -> float:
    feeds, allowed = bench.feeds(), max([TOLERANCE, *(_ROUNDINGS * HALF_ROUNDING[half] for half in trial.form.halves)])
    expected, actual = session.run([bench.original, bench.replaced], feeds)
    error = _largest_error(expected, actual)
    if error > allowed:
        nudged = session.run(bench.original, {name: _nudged(array) for name, array in feeds.items()})
        allowed = max(allowed, min(10 * _largest_error(expected, nudged), WIDEST_TOLERANCE))
    if error > allowed:
        raise RefusalError(
            f"The replacement of {trial.results[0].node} differs from the original by {error:.3g} of the result's "
            f"largest element on test input, where {allowed:.3g} is allowed. "
            "If the recipe is your own, its target computes something else."
        )
    return error


def _nudged(array: np.ndarray) -> np.ndarray:
    """Whole numbers stay, since they may be ids or masks."""
    return np.where(array == array.round(), array, np.nextafter(array, np.inf)) if array.dtype.kind == "f" else array


def _largest_error(expected: Sequence[np.ndarray], actual: Sequence[np.ndarray]) -> float:
    return max(map(_error, map(np.asarray, expected), map(np.asarray, actual)))


def _error(expected: np.ndarray, actual: np.ndarray) -> float:
    if expected.shape != actual.shape:
        return np.inf
    if expected.dtype.kind in "OS":
        return 0.0 if np.array_equal(expected, actual) else np.inf
    expected, actual = np.asarray(expected, np.float64), np.asarray(actual, np.float64)
    # Where the original has no answer, as on a row that it masks with -inf, any will do.
    differs = (expected != actual) & ~np.isnan(expected)
    if not differs.any():
        return 0.0
    difference = np.nan_to_num(np.abs(expected[differs] - actual[differs]), nan=np.inf, posinf=np.inf).max()
    largest = np.abs(expected[np.isfinite(expected)]).max(initial=0)
    return float(difference / largest) if largest else np.inf
