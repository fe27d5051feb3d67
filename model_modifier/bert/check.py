"""Test input that suits an encoder, for the numeric check."""

from collections.abc import Sequence
from functools import partial

import numpy as np

from model_modifier.bert.layers import Layer, Mask
from model_modifier.graph.body import Tensor
from model_modifier.graph.normal_form import NormalForm
from model_modifier.match.samples import Fill, Trial

_LENGTHS = {0: 2, 1: 8}
"""For the batch and the positions."""


def trial_of(form: NormalForm, run: Sequence[Layer], replacements: Sequence[Tensor]) -> Trial:
    first = run[0]
    given = set().union(*(layer.occurrence.given for layer in run)) - {layer.occurrence.term for layer in run}
    fills: dict[Tensor, Fill] = {each.tensor: _weight for layer in run for each in layer.parameters if each}
    fills |= {form.source(mask.captured.term).tensor: partial(_mask, mask) for mask in first.masks}
    sizes = zip(first.input.slots, first.input.term.sizes, strict=True)
    lengths = {size: _LENGTHS[slot] for slot, size in sizes if slot in _LENGTHS}
    return Trial(form, run[-1].occurrence.results[0], given, replacements, fills, lengths)


def _weight(random: np.random.Generator, shape: tuple[int, ...]) -> np.ndarray:
    """For a weight that the graph computes, as the nodes that do so are not replaced, and so are not run."""
    return random.normal(0, max(shape, default=1) ** -0.5, shape)


def _mask(mask: Mask, random: np.random.Generator, shape: tuple[int, ...]) -> np.ndarray:
    """Hides every third key, and a different third for each sequence and query."""
    is_hidden = sum(np.indices(shape, sparse=True), np.zeros(shape, int)) % 3 == 2
    if mask.kind == "add":
        return (random.standard_normal(shape) - 30 * is_hidden) / (mask.value or 1)
    return is_hidden if mask.is_negated else ~is_hidden
