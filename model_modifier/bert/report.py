"""What `replace` did, as data and as text."""

import json
from collections import defaultdict
from dataclasses import asdict, dataclass

from model_modifier.op.node import Description
from model_modifier.op.summary import ROWS, Summary, counted, precision_name
from model_modifier.rewrite.replacement import Replacement
from model_modifier.rewrite.target import Ledger


@dataclass(frozen=True)
class Encoder:
    """One BertOp. The sizes, the activation and the place of the norms are its first layer's."""

    layers: int
    hidden_size: int
    num_heads: int
    head_size: int
    intermediate_size: int
    activation: str
    norm_first: bool
    masks: tuple[str, ...]
    precision: str
    rows: str
    """Which are read: "all", "first", "unmasked", "first and unmasked", "picked" or "attended"."""
    inside: tuple[str, ...]
    """What the op computes besides the layers: "embeddings (…)", "masks" and "head (…)"."""
    error: float | None
    """In fp32, the largest difference from the original as a share of the result's largest element. None if the
    numeric check was not run.
    """
    precision_error: float | None
    """In int8 or bfloat16, the root-mean-square error of the last layer, as a share of its output."""
    graph_precision: str = "float32"
    """The type in which the original computes its layers."""

    @classmethod
    def of(
        cls, description: Description, error: float | None, precision_error: float | None, graph_precision: str
    ) -> "Encoder":
        summary, attention = Summary.of(description), description["layers"][0]["attention"]
        return cls(
            layers=summary.layers,
            hidden_size=summary.hidden_size,
            num_heads=summary.num_attention_heads,
            head_size=attention["head_size"],
            intermediate_size=summary.intermediate_size,
            activation=summary.activation,
            norm_first="norm_after" not in attention,
            masks=tuple(mask["kind"] for mask in description.get("masks", ())),
            precision=precision_name(summary.precisions),
            rows=summary.rows,
            inside=summary.inside,
            error=error,
            precision_error=precision_error,
            graph_precision=graph_precision,
        )

    def __str__(self) -> str:
        lines = [
            f"{counted(self.layers, 'layer')} in one BertOp ({self.precision}): hidden size {self.hidden_size}, "
            f"{counted(self.num_heads, 'head')} of {self.head_size}, intermediate size {self.intermediate_size}, "
            f"{self.activation}, norm {'before' if self.norm_first else 'after'} each sublayer",
            f"  also inside: {'; '.join(self.inside) or 'nothing'}",
            f"  masks: {', '.join(self.masks) or 'none'}",
            f"  rows read: {ROWS[self.rows]}",
            f"  numeric check: {_checked(self.error)}",
        ]
        if self.graph_precision != "float32":
            lines.append(
                f"  the original computes in {self.graph_precision}: the op leaves that rounding out, and outputs keep "
                "their types. The check runs the original in float32, and allows for its rounded constants."
            )
        if self.precision_error is not None:
            cosine = (1 + self.precision_error**2) ** -0.5
            lines.append(
                f"  {self.precision}: the last layer differs from fp32 by {self.precision_error:.1%} on test input "
                f"(a cosine of about {cosine:.4f})"
            )
        return "\n".join(lines)


@dataclass(frozen=True)
class FunctionReport:
    """A signature or another traced function. In a graph for sessions, all of the signatures together."""

    name: str
    encoders: tuple[Encoder, ...] = ()
    replacements: tuple[Replacement, ...] = ()
    left: tuple[str, ...] = ()
    """What stays in TensorFlow, and why."""

    @classmethod
    def of(cls, name: str, ledger: Ledger) -> "FunctionReport":
        encoders = tuple(change for change in ledger.changes if isinstance(change, Encoder))
        replacements = tuple(change for change in ledger.changes if isinstance(change, Replacement))
        return cls(name, encoders, replacements, tuple(dict.fromkeys(ledger.left)))


@dataclass(frozen=True)
class Report:
    model: str
    output: str
    functions: tuple[FunctionReport, ...]
    notes: tuple[str, ...]

    def to_json(self) -> str:
        return json.dumps(asdict(self), indent=2)

    def __str__(self) -> str:
        names: dict[str, list[str]] = defaultdict(list)
        for function in self.functions:
            parts = (*map(str, function.encoders), *map(_replaced, function.replacements), *function.left)
            lines = "\n".join(parts).splitlines()
            names["\n".join(f"  {line}" for line in lines)].append(function.name)
        sections = [f"{', '.join(dict.fromkeys(alike))}:\n{text}" for text, alike in names.items()]
        return "\n".join([*sections, *(f"Note: {note}" for note in self.notes), f"Wrote {self.output}"])


def _replaced(replacement: Replacement) -> str:
    subgraphs = counted(replacement.count, "subgraph")
    return f"{subgraphs} replaced by {replacement.op}\n  numeric check: {_checked(replacement.error)}"


def _checked(error: float | None) -> str:
    return "not run" if error is None else f"largest error {error:.1e} of the largest value"
