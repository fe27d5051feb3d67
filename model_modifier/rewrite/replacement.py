"""The target that puts one node, as a recipe states it, in the place of each match."""

from dataclasses import dataclass

from model_modifier.graph.body import Body, Node, Tensor
from model_modifier.graph.edit import substitute
from model_modifier.graph.unsupported import UnsupportedError
from model_modifier.match.recipes import CheckedRecipe
from model_modifier.match.search import Occurrence, search_form
from model_modifier.normal.emit import Emitter
from model_modifier.normal.form import NormalForm
from model_modifier.rewrite.target import Ledger
from model_modifier.verify.check import NumericCheck
from model_modifier.verify.samples import Trial


@dataclass(frozen=True)
class Replacement:
    """The nodes that a recipe put into one body."""

    op: str
    count: int
    error: float | None


@dataclass(frozen=True)
class NodeTarget:
    recipe: CheckedRecipe
    check: NumericCheck | None

    def reference_weights(self, body: Body) -> list[str]:
        return []

    def rewrite(self, body: Body, ledger: Ledger) -> None:
        """The literal form comes second, and finds an extracted pattern where the full one groups it otherwise."""
        own = set(body.nodes)
        errors: list[float | None] = []
        for is_literal in (False, True):
            form, findings = search_form(body, self.recipe.pattern.root, is_literal=is_literal, halves=())
            emitter = Emitter(body, form, "replaced")
            replacements: dict[Node, Tensor] = {}
            ledger.record(findings, "match")
            for occurrence in (found for found in findings.occurrences if found.nodes <= own):
                with ledger.or_left(occurrence, "match"):
                    tensors = self._emit(occurrence, form, emitter)
                    trial = Trial(form, occurrence.results[:1], occurrence.given, tensors)
                    errors.append(self.check.error(trial) if self.check else None)
                    replacements |= tensors
            if replacements:
                substitute(body, replacements)
        if errors:
            error = max((error for error in errors if error is not None), default=None)
            ledger.changes.append(Replacement(self.recipe.target.op, len(errors), error))

    def _emit(self, occurrence: Occurrence, form: NormalForm, emitter: Emitter) -> dict[Node, Tensor]:
        """A tensor for each node that computes the match. Raises `UnsupportedError` if the target does not suit it."""
        target = self.recipe.emit(emitter, occurrence.bindings)
        self.recipe.validate(target.node)
        if target.dtype != occurrence.results[0].dtype or not target.node.inputs:
            raise UnsupportedError("the target gives another type, or reads nothing")
        rank, near = self.recipe.pattern.root.rank, target.node.inputs[0]
        return {
            result.node: emitter.scattered(target, occurrence.slots, rank, form.value(result), near)
            for result in occurrence.results
        }
