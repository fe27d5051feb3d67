"""What a recipe's target must do to a function or a top-level graph, and the record of what came of it."""

from collections.abc import Hashable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Protocol

from model_modifier.graph.body import Body, Node
from model_modifier.graph.unsupported import UnsupportedError
from model_modifier.match.outcomes import Miss
from model_modifier.match.recipes import CheckedRecipe
from model_modifier.match.search import Findings, Occurrence


@dataclass
class Ledger:
    """What became of a body, and of the branches and loops within it."""

    changes: list[object] = field(default_factory=list)
    """The target's own record of each."""
    left: list[str] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)
    misses: list[Miss] = field(default_factory=list)
    _reasons: dict[Hashable, tuple[int, Node, str, int]] = field(default_factory=dict)
    """For each kind of reason: its place in `left`, its first match and cause, and how many more share it."""

    def record(self, findings: Findings, noun: str) -> None:
        """`noun` is what the target calls a match."""
        self.misses += filter(None, [findings.miss])
        for leak in findings.leaks:
            self._stays(noun, leak.result, str(leak), kind=(leak.inner.op, leak.is_circular))

    @contextmanager
    def or_left(self, occurrence: Occurrence, noun: str) -> Iterator[None]:
        """Records why the block could not replace a match."""
        try:
            yield
        except UnsupportedError as error:
            cause = str(error) or "its tensors cannot be laid out as its replacement takes them"
            self._stays(noun, occurrence.results[0].node, f"{cause}.", kind=cause)

    def _stays(self, noun: str, result: Node, cause: str, kind: Hashable) -> None:
        """A reason is given once."""
        place, result, cause, others = self._reasons.get(kind, (len(self.left), result, cause, 0))
        self._reasons[kind] = place, result, cause, others + 1
        alike = f", with {others} more like it" * bool(others)
        self.left[place : place + 1] = [f"The {noun} that ends at {result} stays in TensorFlow{alike}: {cause}"]


class Target(Protocol):
    @property
    def recipe(self) -> CheckedRecipe: ...

    def rewrite(self, body: Body, ledger: Ledger) -> None:
        """Replaces each match in the body."""

    def reference_weights(self, body: Body) -> list[str]:
        """The `VariableV2` nodes that must become resource variables first."""
