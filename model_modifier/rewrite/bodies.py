"""Applies a recipe to one function or top-level graph."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field

from model_modifier.bert.fusion import Fusion
from model_modifier.bert.layers import Layer, join_runs, read_layer
from model_modifier.graph.body import Body, Node, Tensor, reachable
from model_modifier.graph.edit import substitute
from model_modifier.graph.emit import Emitter
from model_modifier.graph.normal_form import NormalForm
from model_modifier.graph.unsupported import UnsupportedError
from model_modifier.match.check import NumericCheck
from model_modifier.match.outcomes import Miss
from model_modifier.match.recipes import CheckedRecipe
from model_modifier.match.samples import Trial
from model_modifier.match.search import Findings, Occurrence, search, search_body
from model_modifier.model.saver import REFERENCE_OPS
from model_modifier.report import Encoder, Replacement
from model_modifier.settings import OP, Settings

_NEAR_MISS = 4
"""A residual sum and a dense layer get this far, so an attempt that gets further is worth a mention."""


@dataclass
class Outcome:
    """What became of a body, and of the branches and loops within it."""

    encoders: list[Encoder] = field(default_factory=list)
    replacements: list[Replacement] = field(default_factory=list)
    left: list[str] = field(default_factory=list)
    misses: list[Miss] = field(default_factory=list)

    @property
    def changes(self) -> int:
        return len(self.encoders) + len(self.replacements)


@dataclass(frozen=True)
class BodyRewriter:
    recipe: CheckedRecipe
    settings: Settings
    check: NumericCheck | None

    def rewrite(self, body: Body, outcome: Outcome) -> None:
        if self.recipe.target.op == OP:
            self._fuse(body, outcome)
            return
        # The literal form finds what an extracted pattern describes even where the full one groups it otherwise.
        own = set(body.nodes)
        errors = [error for is_literal in (False, True) for error in self._replace(body, own, outcome, is_literal)]
        if errors:
            largest = max(error or 0.0 for error in errors) if self.check else None
            outcome.replacements.append(Replacement(self.recipe.target.op, len(errors), largest))

    def reference_weights(self, body: Body) -> list[str]:
        """The `VariableV2` nodes that BertOp's weights would come from."""
        if self.recipe.target.op != OP or not any(node.op in REFERENCE_OPS for node in body.nodes):
            return []
        _, layers = self._layers(body, Outcome())
        weights = (each.tensor.node for layer in layers for each in layer.parameters if each)
        return [node.name for node in reachable(weights, Node.producers) if node.op in REFERENCE_OPS]

    def _fuse(self, body: Body, outcome: Outcome) -> None:
        form, layers = self._layers(body, outcome)
        fusion = Fusion(body, form, self.recipe, self.settings)
        for run in join_runs(form, layers):
            with self._or_left(run[-1].occurrence, outcome):
                fusion.add(run, self.check)
        outcome.encoders += fusion.commit()

    def _layers(self, body: Body, outcome: Outcome) -> tuple[NormalForm, list[Layer]]:
        form, findings = search_body(body, self.recipe.pattern.root)
        self._record(findings, outcome)
        layers = []
        for occurrence in findings.occurrences:
            with self._or_left(occurrence, outcome):
                layers.append(read_layer(form, self.recipe, occurrence))
        miss = findings.miss
        is_elsewhere = miss and not any(miss.term.origin in each.nodes for each in findings.occurrences)
        if layers and miss and is_elsewhere and miss.progress > _NEAR_MISS:
            outcome.left.append(f"Something like a layer stays in TensorFlow. The match stopped {miss}.")
        return form, layers

    def _replace(self, body: Body, own: set[Node], outcome: Outcome, is_literal: bool) -> list[float | None]:
        """Replaces the matches among `own` nodes, and returns the numeric check's error for each."""
        form = NormalForm(body.live(), body.outputs.values(), is_literal=is_literal)
        emitter = Emitter(body, form, scope="replaced")
        replacements: dict[Node, Tensor] = {}
        errors: list[float | None] = []
        findings = search(form, self.recipe.pattern.root)
        self._record(findings, outcome)
        for occurrence in findings.occurrences:
            if not occurrence.nodes <= own:
                continue
            with self._or_left(occurrence, outcome):
                target, original = self.recipe.emit(emitter, occurrence.bindings), occurrence.results[0]
                self.recipe.validate(target.node)
                if target.dtype != original.dtype:
                    raise UnsupportedError("the target gives another type")
                near, rank = target.node.inputs[:1] or [original], self.recipe.pattern.root.rank
                results = {
                    each.node: emitter.scattered(target, occurrence.slots, rank, form.value(each), near[0])
                    for each in occurrence.results
                }
                trial = Trial(form, original, occurrence.given, [results[original.node]], {}, {})
                errors.append(self.check.errors(trial)[0] if self.check else None)
                replacements |= results
        if replacements:
            substitute(body, replacements)
        return errors

    def _record(self, findings: Findings, outcome: Outcome) -> None:
        outcome.misses += filter(None, [findings.miss])
        for leak in findings.leaks:
            reader = f"{leak.reader} reads" if leak.reader else "an output is"
            hint = "If you do not need that output, leave it out with --outputs."
            outcome.left.append(self._stays(leak.result, f"{reader} {leak.inner}, which is inside it. {hint}"))

    @contextmanager
    def _or_left(self, occurrence: Occurrence, outcome: Outcome) -> Iterator[None]:
        try:
            yield
        except UnsupportedError as error:
            cause = str(error) or f"its tensors cannot be laid out as {self.recipe.target.op} takes them"
            outcome.left.append(self._stays(occurrence.results[0].node, f"{cause}."))

    def _stays(self, result: Node, cause: str) -> str:
        noun = "layer" if self.recipe.target.op == OP else "match"
        return f"The {noun} that ends at {result} stays in TensorFlow: {cause}"
