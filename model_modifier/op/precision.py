"""Judges a reduced precision on a model's own weights, and keeps the layers that int8 ruins in float."""

from collections.abc import Hashable
from dataclasses import dataclass

import numpy as np

from model_modifier.errors import RefusalError
from model_modifier.op.library import native
from model_modifier.op.node import Description, as_text, precisions
from model_modifier.op.samples import Inputs
from model_modifier.op.settings import DEFAULTS, Settings
from model_modifier.op.summary import precision_name
from model_modifier.op.weights import Weights

LIMIT = 0.1
"""Of `relative_error`. An error of this size leaves a cosine of 0.995."""
_LENGTH = 32


@dataclass(frozen=True)
class Verdict:
    error: float
    """The `relative_error` of the last layer's output, once `settings` are applied."""
    settings: Settings
    ruined: tuple[int, ...] = ()
    """The layers that `settings` keep in float, though int8 was asked for."""

    @property
    def note(self) -> str | None:
        if not self.ruined:
            return None
        return (
            f"int8 would change the encoder's output by more than {LIMIT:.0%}, so these layers, counted from 0, "
            f"stay in float: {', '.join(map(str, self.ruined))}."
        )


def relative_error(expected: np.ndarray, actual: np.ndarray) -> float:
    """The root-mean-square difference, as a share of how much a channel varies from token to token.

    What all tokens have in common would hide the error, and tells a head nothing.
    """
    rows = np.isfinite(expected).all(axis=-1)
    expected, actual = expected[rows].astype(np.float64), actual[rows]
    if np.array_equal(expected, actual):
        return 0.0
    spread = max(np.linalg.norm(expected - expected.mean(axis=0)), 0.1 * np.linalg.norm(expected))
    return float(np.nan_to_num(np.linalg.norm(actual - expected) / spread, nan=np.inf))


class PrecisionCheck:
    """Remembers its verdicts, as a model's functions mostly run the same layers."""

    def __init__(self) -> None:
        self._verdicts: dict[Hashable, tuple[Verdict, Weights]] = {}

    def judge(self, description: Description, weights: Weights) -> Verdict | None:
        """None in fp32. Refuses if no choice of float layers is enough."""
        if set(precisions(description)) == {"fp32"}:
            return None
        encoder = _encoder_alone(description)
        key = (as_text(encoder), *map(id, weights))
        if key not in self._verdicts:
            self._verdicts[key] = (_Trials(encoder, weights, Inputs(description)).verdict(), weights)
        return self._verdicts[key][0]


def _encoder_alone(description: Description) -> Description:
    """With every row of the last layer as its output."""
    kept = {name: part for name, part in description.items() if name not in ("head", "rows", "checks")}
    return Settings(skip_padding=False, max_seq_len=0).applied_to(kept | {"outputs": [0]})


class _Trials:
    def __init__(self, encoder: Description, weights: Weights, inputs: Inputs) -> None:
        self._encoder, self._weights = encoder, weights
        self._inputs = inputs.all(np.random.default_rng(0), inputs.longest(_LENGTH))
        self._expected = self._run(DEFAULTS)

    def verdict(self) -> Verdict:
        error = self._error(Settings())
        if error <= LIMIT:
            return Verdict(error, Settings())
        layers = precisions(self._encoder)
        suspects = [layer for layer, precision in enumerate(layers) if precision == "int8"]
        floats = set(range(len(layers))) - set(suspects)
        suspects.sort(key=lambda suspect: -self._error(_in_float(set(range(len(layers))) - {suspect})))
        for count in range(1, len(suspects) + 1):
            settings = _in_float(floats.union(suspects[:count]))
            if (error := self._error(settings)) <= LIMIT:
                return Verdict(error, settings, tuple(sorted(suspects[:count])))
        raise RefusalError(
            f"In {precision_name(layers)} the encoder's output changes by {error:.0%} on test input, "
            f"where {LIMIT:.0%} is allowed. Leave bfloat16 out."
        )

    def _error(self, settings: Settings) -> float:
        return relative_error(self._expected, self._run(settings))

    def _run(self, settings: Settings) -> np.ndarray:
        with native() as module:
            text = as_text(settings.applied_to(self._encoder))
            return np.asarray(module.Model(text, self._weights).run(self._inputs)[0])


def _in_float(layers: set[int]) -> Settings:
    return Settings(float_layers=tuple(sorted(layers)))
