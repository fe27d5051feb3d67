"""Judges a reduced precision on a model's own weights, and keeps the layers that int8 ruins in float."""

from collections.abc import Hashable
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from model_modifier.errors import RefusalError
from model_modifier.op.library import native
from model_modifier.op.node import Description, as_text, precisions
from model_modifier.op.samples import Inputs
from model_modifier.op.settings import DEFAULTS, Settings
from model_modifier.op.summary import precision_name
from model_modifier.op.weights import Weights

LIMIT = 0.1
"""Of the error, as a share of the output. This leaves a cosine of 0.995. Trained BERTs have 0.02 to 0.06 in int8."""
VARIATION_LIMIT = 0.25
"""As a share of how much the output varies between tokens, since a large part that all have would hide the error."""
_LENGTH = 32


class Error(NamedTuple):
    """The root-mean-square error of a layer's rows."""

    of_output: float
    of_variation: float

    @property
    def is_acceptable(self) -> bool:
        return self.of_output <= LIMIT and self.of_variation <= VARIATION_LIMIT


@dataclass(frozen=True)
class Verdict:
    error: float
    """Of the last layer, as a share of its output, once `settings` are applied."""
    settings: Settings
    ruined: tuple[int, ...] = ()
    """The layers that `settings` keep in float, though int8 was asked for."""

    @property
    def note(self) -> str | None:
        if not self.ruined:
            return None
        return (
            "int8 would change the encoder's output too much, so these layers, counted from 0, "
            f"stay in float: {', '.join(map(str, self.ruined))}."
        )


def error_of(expected: np.ndarray, actual: np.ndarray) -> Error:
    rows = np.isfinite(expected).all(axis=-1)
    expected, actual = expected[rows].astype(np.float64), actual[rows]
    if np.array_equal(expected, actual):
        return Error(0.0, 0.0)
    difference, size = np.nan_to_num(np.linalg.norm(actual - expected), nan=np.inf), np.linalg.norm(expected)
    # Rows that hardly vary, as those of a deep untrained stack, would turn any rounding into a large share.
    variation = max(np.linalg.norm(expected - expected.mean(axis=0)), 0.1 * size)
    return Error(float(difference / size), float(difference / variation))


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
        if error.is_acceptable:
            return Verdict(error.of_output, Settings())
        layers = precisions(self._encoder)
        suspects = [layer for layer, precision in enumerate(layers) if precision == "int8"]
        floats = set(range(len(layers))) - set(suspects)
        suspects.sort(key=lambda suspect: self._error(_in_float(set(range(len(layers))) - {suspect})), reverse=True)
        for count in range(1, len(suspects) + 1):
            settings = _in_float(floats.union(suspects[:count]))
            if (error := self._error(settings)).is_acceptable:
                return Verdict(error.of_output, settings, tuple(sorted(suspects[:count])))
        raise RefusalError(
            f"In {precision_name(layers)} the encoder's output changes by {error.of_output:.0%} on test input, which "
            f"is {error.of_variation:.0%} of how much it varies between tokens. Leave bfloat16 out."
        )

    def _error(self, settings: Settings) -> Error:
        return error_of(self._expected, self._run(settings))

    def _run(self, settings: Settings) -> np.ndarray:
        with native() as module:
            text = as_text(settings.applied_to(self._encoder))
            return np.asarray(module.Model(text, self._weights).run(self._inputs)[0])


def _in_float(layers: set[int]) -> Settings:
    return Settings(float_layers=tuple(sorted(layers)))
