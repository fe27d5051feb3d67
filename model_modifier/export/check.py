"""Checks an export against its source, on made-up inputs of several shapes."""

from collections.abc import Callable, Iterable, Mapping
from typing import Any, TypeAlias

import numpy as np
import tensorflow as tf

from model_modifier.errors import RefusalError, first_line

Arrays: TypeAlias = Mapping[str, np.ndarray]

TOLERANCE = 5e-4
"""As a share of an output's largest value."""
# Batch size and length. The last is longer than the usual attention windows and buckets of relative positions.
_SHAPES = ((3, 19), (1, 2), (1, 300))
_SOUND_SAMPLES_A_TOKEN = 400


def samples(specs: Mapping[str, tf.TensorSpec], config: Mapping[str, Any]) -> list[Arrays]:
    """The first batch has a whole row, one that is padded on the right and one that is padded on the left."""
    random = np.random.default_rng(0)
    longest = max(config.get("max_position_embeddings") or 0, 0) or _SHAPES[-1][1]
    shapes = ((batch, min(length, max(longest - 2, 2))) for batch, length in _SHAPES)
    return [{name: _sample(name, spec, shape, config, random) for name, spec in specs.items()} for shape in shapes]


def _sample(
    name: str, spec: tf.TensorSpec, sizes: tuple[int, int], config: Mapping[str, Any], random: np.random.Generator
) -> np.ndarray:
    batch, length = sizes
    length *= _SOUND_SAMPLES_A_TOKEN if name == "input_values" else 1
    shape = [size or (length if axis else batch) for axis, size in enumerate(spec.shape)]
    values = np.zeros(shape, spec.dtype.as_numpy_dtype)
    if "mask" in name:
        values[...] = 1
        if values.ndim == 2:
            values[1:2, (shape[1] + 1) // 2 :] = values[2:3, : shape[1] // 3] = 0
    elif spec.dtype.is_floating:
        values[...] = random.normal(size=shape)
    elif "position" in name:
        values[...] = np.arange(shape[-1])
    elif "type" in name or "segment" in name:
        values[...] = random.integers(max(config.get("type_vocab_size") or 1, 1), size=shape)
    elif name != "bbox":
        words = config.get("vocab_size") or config.get("text_config", {}).get("vocab_size") or 10
        values[...] = random.integers(min(4, words - 1), words, shape)
    return values


def check(signature: Callable[[Arrays], Mapping[str, tf.Tensor]], cases: Iterable[tuple[Arrays, Arrays]]) -> None:
    """Each case has inputs and the source's outputs. Padded positions are not compared."""
    for inputs, answers in cases:
        shape = list(next(iter(inputs.values())).shape)
        try:
            outputs = signature(tf.nest.map_structure(tf.constant, inputs))
        except tf.errors.OpError as error:
            cause = error.message.partition("\t [[")[0].strip().rpartition("\n")[2] or first_line(error)
            raise RefusalError(
                f"the export fails on an input of shape {shape}, which its source takes: {cause}"
            ) from error
        for name in answers.keys() & outputs.keys():
            for expected, actual in zip(*(tf.nest.flatten(side[name]) for side in (answers, outputs)), strict=True):
                error_share = _difference(np.asarray(expected), np.asarray(actual), inputs.get("attention_mask"))
                if not error_share <= TOLERANCE:
                    raise RefusalError(
                        f"the export's {name} differs from its source's by {error_share:.2g} of its largest value, "
                        f"on an input of shape {shape}"
                    )


def _difference(expected: np.ndarray, actual: np.ndarray, mask: np.ndarray | None) -> float:
    if expected.shape != actual.shape:
        return np.inf
    if mask is not None and mask.ndim == 2 and expected.shape[:2] == mask.shape:
        expected, actual = expected[mask != 0], actual[mask != 0]
    is_finite = np.isfinite(expected)
    expected, actual = expected[is_finite].astype(float), actual[is_finite].astype(float)
    return float(np.abs(expected - actual).max(initial=0) / np.abs(expected).max(initial=1e-30))
