"""Runs a replacement against the nodes that it replaces. Nothing else of the model is run."""

from collections.abc import Hashable

import numpy as np

from model_modifier.errors import RefusalError
from model_modifier.model import Checkpoint
from model_modifier.shapes.stated import REJECTIONS
from model_modifier.verify.bench import Bench
from model_modifier.verify.samples import Trial

TOLERANCE = 1e-3
"""Relative to the largest element of the result."""


class NumericCheck:
    """Remembers its trials, as the functions of a model mostly share their weights and their arithmetic."""

    def __init__(self, checkpoint: Checkpoint) -> None:
        self._checkpoint = checkpoint
        self._errors: dict[Hashable, list[float]] = {}

    def errors(self, trial: Trial) -> list[float]:
        """The largest difference of each replacement from the original. Refuses if the first one's is too large."""
        bench = Bench(trial, self._checkpoint)
        key = bench.fingerprint()
        if key not in self._errors:
            try:
                self._errors[key] = _measure(bench, trial)
            except REJECTIONS as error:
                cause = str(getattr(error, "message", error)).strip()[:500]
                raise RefusalError(
                    f"The replacement of {trial.original.node} could not be checked, as it or the original fails on "
                    f"test input: {cause}. Check the recipe's target."
                ) from error
        return self._errors[key]


def _measure(bench: Bench, trial: Trial) -> list[float]:
    feeds = bench.feeds()
    with bench.session() as session:
        expected, *results = session.run(bench.fetches, feeds)
        errors = [_difference(expected, result) for result in results]
        allowed = TOLERANCE * _difference(np.nan_to_num(expected, posinf=0, neginf=0), np.zeros_like(expected))
        if errors[0] > allowed:
            # A deep stack of untrained layers can amplify rounding itself past any fixed tolerance.
            nudged = {name: _nudged(array) for name, array in feeds.items()}
            allowed += 10 * min(_difference(expected, session.run(bench.fetches[0], nudged)), 100 * allowed)
    if errors[0] > allowed:
        raise RefusalError(
            f"The replacement of {trial.original.node} differs from the original by {errors[0]:.3g} on test input, "
            f"where {allowed:.3g} is allowed. If the recipe is your own, its target computes something else."
        )
    return errors


def _nudged(array: np.ndarray) -> np.ndarray:
    return np.nextafter(array, np.float32(np.inf)) * (array != 0) if array.dtype == np.float32 else array


def _difference(expected: np.ndarray, result: np.ndarray) -> float:
    if expected.shape != result.shape:
        return np.inf
    if expected.dtype.kind in "OS":
        return 0.0 if np.array_equal(expected, result) else np.inf
    expected, result = np.asarray(expected, np.float64), np.asarray(result, np.float64)
    # Where the original has no answer, as on a row that it masks with -inf, any will do.
    differs = (expected != result) & ~np.isnan(expected)
    return float(np.nan_to_num(np.abs(expected[differs] - result[differs]), nan=np.inf, posinf=np.inf).max(initial=0))
