"""Test input that suits an encoder, for the numeric check."""

from collections.abc import Sequence
from functools import partial

import numpy as np

from model_modifier.bert.layers import Layer, Mask
from model_modifier.graph.body import Tensor
from model_modifier.normal.form import NormalForm
from model_modifier.normal.terms import View
from model_modifier.verify.samples import Fill, Trial

_LENGTHS = {0: 2, 1: 8}
"""For the batch and the positions."""


def trial_of(form: NormalForm, run: Sequence[Layer], replacements: Sequence[Tensor]) -> Trial:
    first = run[0]
    given = set().union(*(layer.occurrence.given for layer in run)) - {layer.occurrence.term for layer in run}
    fills: dict[Tensor, Fill] = {each.tensor: _weight for layer in run for each in layer.parameters if each}
    for mask in first.masks:
        view = form.source(mask.captured.term)
        fills[view.tensor] = partial(_mask, mask, view)
    sizes = zip(first.input.slots, first.input.term.sizes, strict=True)
    lengths = {size: _LENGTHS[slot] for slot, size in sizes if slot in _LENGTHS}
    return Trial(form, run[-1].occurrence.results[0], given, replacements, fills, lengths)


def _weight(random: np.random.Generator, shape: tuple[int, ...]) -> np.ndarray:
    """For a weight that the graph computes, as the nodes that do so are not replaced, and so are not run."""
    return random.normal(0, max(shape, default=1) ** -0.5, shape)


def _mask(mask: Mask, view: View, random: np.random.Generator, shape: tuple[int, ...]) -> np.ndarray:
    """Hides every third key, a different third for each query, and all of the second sequence."""
    positions = np.indices(shape, sparse=True)
    is_hidden = sum(positions, np.zeros(shape, int)) % 3 == 2
    if 0 in mask.captured.slots:
        is_hidden |= positions[view.steps[mask.captured.slots.index(0)][0]] == 1
    if mask.kind == "add":
        return (random.standard_normal(shape) - 30 * is_hidden) / (mask.value or 1)
    return is_hidden if mask.is_negated else ~is_hidden
