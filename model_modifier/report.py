"""What `replace` did, as data and as text."""

import json
from collections import defaultdict
from dataclasses import asdict, dataclass

ROWS = {
    "all": "all, padded ones included",
    "first": "the first of each sequence",
    "unmasked": "the unmasked ones",
    "first and unmasked": "the first of each sequence, and the unmasked ones",
    "attended": "those that are attended to; padded ones are zero (--skip-padding)",
}


@dataclass(frozen=True)
class Encoder:
    """One BertOp."""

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
    """Which are read: "all", "first", "unmasked", "first and unmasked" or "attended"."""
    error: float | None
    """The largest difference from the original in the numeric check, in fp32. None if it was not run."""
    precision_error: float | None
    """The same in a reduced precision."""

    def __str__(self) -> str:
        lines = [
            f"{counted(self.layers, 'layer')} in one BertOp ({self.precision}): hidden size {self.hidden_size}, "
            f"{counted(self.num_heads, 'head')} of {self.head_size}, intermediate size {self.intermediate_size}, "
            f"{self.activation}, norm {'before' if self.norm_first else 'after'} each sublayer",
            f"  masks: {', '.join(self.masks) or 'none'}",
            f"  rows read: {ROWS[self.rows]}",
            f"  numeric check: {_checked(self.error)}",
        ]
        if self.precision_error is not None:
            lines[-1] += f" in fp32, and {self.precision_error:.1e} in {self.precision}"
        return "\n".join(lines)


@dataclass(frozen=True)
class Replacement:
    """The nodes that a recipe for some other op put in."""

    op: str
    count: int
    error: float | None

    def __str__(self) -> str:
        return f"{counted(self.count, 'subgraph')} replaced by {self.op}\n  numeric check: {_checked(self.error)}"


@dataclass(frozen=True)
class FunctionReport:
    """A signature or another traced function. In a graph for sessions, all of the signatures together."""

    name: str
    encoders: tuple[Encoder, ...] = ()
    replacements: tuple[Replacement, ...] = ()
    left: tuple[str, ...] = ()
    """What stays in TensorFlow, and why."""

    @property
    def is_changed(self) -> bool:
        return bool(self.encoders or self.replacements)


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
            lines = "\n".join(map(str, (*function.encoders, *function.replacements, *function.left))).splitlines()
            names["\n".join(f"  {line}" for line in lines)].append(function.name)
        sections = [f"{', '.join(dict.fromkeys(each))}:\n{text}" for text, each in names.items()]
        return "\n".join([*sections, *(f"Note: {note}" for note in self.notes), f"Wrote {self.output}"])


def counted(number: int, noun: str) -> str:
    return f"{number} {noun}{'s' * (number != 1)}"


def _checked(error: float | None) -> str:
    return "not run" if error is None else f"largest error {error:.1e}"
