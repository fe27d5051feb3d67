"""Applies a recipe to one function or top-level graph."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field

from model_modifier.bert.fusion import Fusion
from model_modifier.bert.layers import Layer, join_runs, read_layer
from model_modifier.graph.body import Body, Node, reachable
from model_modifier.graph.edit import substitute
from model_modifier.graph.unsupported import UnsupportedError
from model_modifier.match.outcomes import Miss
from model_modifier.match.recipes import CheckedRecipe
from model_modifier.match.search import Findings, Occurrence, search_body, search_form
from model_modifier.model.saver import REFERENCE_OPS
from model_modifier.normal.emit import Emitter
from model_modifier.normal.form import NormalForm
from model_modifier.report import Encoder, Replacement
from model_modifier.rewrite.replacement import substitute_for
from model_modifier.settings import OP, Settings
from model_modifier.verify.check import NumericCheck

_NEAR_MISS = 4
"""A residual sum and a dense layer get this far, so an attempt that gets further is worth a mention."""


@dataclass
class Ledger:
    """What became of a body, and of the branches and loops within it."""

    encoders: list[Encoder] = field(default_factory=list)
    replacements: list[Replacement] = field(default_factory=list)
    left: list[str] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)
    misses: list[Miss] = field(default_factory=list)

    @property
    def changes(self) -> int:
        return len(self.encoders) + len(self.replacements)


@dataclass(frozen=True)
class BodyRewriter:
    recipe: CheckedRecipe
    settings: Settings
    check: NumericCheck | None

    def rewrite(self, body: Body, ledger: Ledger) -> None:
        if self.recipe.target.op == OP:
            self._fuse(body, ledger)
        else:
            self._replace(body, ledger)

    def reference_weights(self, body: Body) -> list[str]:
        """The `VariableV2` nodes that BertOp's weights would come from."""
        if self.recipe.target.op != OP or not any(node.op in REFERENCE_OPS for node in body.nodes):
            return []
        _, layers = self._layers(body, Ledger())
        weights = (each.tensor.node for layer in layers for each in layer.parameters if each)
        return [node.name for node in reachable(weights, Node.producers) if node.op in REFERENCE_OPS]

    def _fuse(self, body: Body, ledger: Ledger) -> None:
        form, layers = self._layers(body, ledger)
        fusion = Fusion(body, form, self.recipe, self.settings)
        for run in join_runs(form, layers):
            with self._or_left(run[-1].occurrence, ledger):
                fusion.add(run, self.check)
        ledger.encoders += fusion.commit()
        if rank := form.shapes.assumed_rank:
            ledger.notes.append(
                f"The graph does not state the rank of every input, so those were taken to have {rank} axes. "
                "If one has not, BertOp will refuse it: state its shape in the graph, and run `replace` again."
            )

    def _layers(self, body: Body, ledger: Ledger) -> tuple[NormalForm, list[Layer]]:
        form, findings = search_body(body, self.recipe.pattern.root)
        self._record(findings, ledger)
        layers = []
        for occurrence in findings.occurrences:
            with self._or_left(occurrence, ledger):
                layers.append(read_layer(form, self.recipe, occurrence))
        miss = findings.miss
        is_elsewhere = miss and not any(miss.term.origin in each.nodes for each in findings.occurrences)
        if layers and miss and is_elsewhere and miss.progress > _NEAR_MISS:
            ledger.left.append(f"Something like a layer stays in TensorFlow. The match stopped {miss}.")
        return form, layers

    def _replace(self, body: Body, ledger: Ledger) -> None:
        """The literal form comes second, and finds an extracted pattern where the full one groups it otherwise."""
        own = set(body.nodes)
        done = []
        for is_literal in (False, True):
            form, findings = search_form(body, self.recipe.pattern.root, is_literal=is_literal)
            emitter = Emitter(body, form, "replaced")
            found = []
            self._record(findings, ledger)
            for occurrence in (each for each in findings.occurrences if each.nodes <= own):
                with self._or_left(occurrence, ledger):
                    found.append(substitute_for(occurrence, form, emitter, self.recipe, self.check))
            if found:
                substitute(body, {node: tensor for each in found for node, tensor in each.tensors.items()})
            done += found
        if done:
            error = max((each.error for each in done if each.error is not None), default=None)
            ledger.replacements.append(Replacement(self.recipe.target.op, len(done), error))

    def _record(self, findings: Findings, ledger: Ledger) -> None:
        ledger.misses += filter(None, [findings.miss])
        for leak in findings.leaks:
            ledger.left.append(self._stays(leak.result, str(leak)))

    @contextmanager
    def _or_left(self, occurrence: Occurrence, ledger: Ledger) -> Iterator[None]:
        try:
            yield
        except UnsupportedError as error:
            cause = str(error) or f"its tensors cannot be laid out as {self.recipe.target.op} takes them"
            ledger.left.append(self._stays(occurrence.results[0].node, f"{cause}."))

    def _stays(self, result: Node, cause: str) -> str:
        noun = "layer" if self.recipe.target.op == OP else "match"
        return f"The {noun} that ends at {result} stays in TensorFlow: {cause}"
