"""Puts a recipe's target in the place of one match."""

from dataclasses import dataclass

from model_modifier.graph.body import Node, Tensor
from model_modifier.graph.unsupported import UnsupportedError
from model_modifier.match.recipes import CheckedRecipe
from model_modifier.match.search import Occurrence
from model_modifier.normal.emit import Emitter
from model_modifier.normal.form import NormalForm
from model_modifier.verify.check import NumericCheck
from model_modifier.verify.samples import Trial


@dataclass(frozen=True)
class Substitute:
    tensors: dict[Node, Tensor]
    """For each node that computes the match."""
    error: float | None


def substitute_for(
    occurrence: Occurrence, form: NormalForm, emitter: Emitter, recipe: CheckedRecipe, check: NumericCheck | None
) -> Substitute:
    """Raises `UnsupportedError`, with the reason, if the target does not suit this match."""
    target, original = recipe.emit(emitter, occurrence.bindings), occurrence.results[0]
    recipe.validate(target.node)
    if target.dtype != original.dtype or not target.node.inputs:
        raise UnsupportedError("the target gives another type, or reads nothing")
    rank, near = recipe.pattern.root.rank, target.node.inputs[0]
    tensors = {
        each.node: emitter.scattered(target, occurrence.slots, rank, form.value(each), near)
        for each in occurrence.results
    }
    trial = Trial(form, original, occurrence.given, [tensors[original.node]], fills={}, lengths={})
    return Substitute(tensors, check.errors(trial)[0] if check else None)
