"""What a BertOp computes and how it is set, for a person to read."""

from collections.abc import Iterable
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

from model_modifier.op.library import kernel_path
from model_modifier.op.node import Description, precisions
from model_modifier.op.settings import Settings

ROWS = {
    "all": "all, padded ones included",
    "first": "the first of each sequence",
    "unmasked": "the unmasked ones",
    "first and unmasked": "the first of each sequence, and the unmasked ones",
    "picked": "the one of each sequence that the head picks",
    "attended": "those that are attended to; padded ones are zero (--skip-padding)",
}


@dataclass(frozen=True)
class Summary:
    """The sizes and the activation are the first layer's."""

    layers: int
    hidden_size: int
    num_attention_heads: int
    intermediate_size: int
    activation: str
    rows: str
    inside: tuple[str, ...]
    """What the op computes besides the layers."""
    settings: Settings
    precisions: tuple[str, ...]
    """In which each layer runs: fp32 while it calibrates."""
    compact: bool
    calibrated: bool
    calibrating_into: Path | None

    @classmethod
    def of(cls, description: Description) -> "Summary":
        first, calibration = description["layers"][0], description.get("calibration", {})
        return cls(
            layers=len(description["layers"]),
            hidden_size=description["hidden_size"],
            num_attention_heads=first["attention"]["heads"],
            intermediate_size=first["feed_forward"]["size"],
            activation=first["feed_forward"]["activation"],
            rows=rows_read(description),
            inside=parts_inside(description),
            settings=Settings.of(description),
            precisions=tuple(precisions(description)),
            compact=description.get("compact", False),
            calibrated="means" in calibration,
            calibrating_into=Path(calibration["record_into"]) if "record_into" in calibration else None,
        )

    def as_json(self) -> dict[str, Any]:
        kernels = {precision: kernel_path(precision) for precision in self.precisions}
        return asdict(self) | {
            "calibrating_into": self.calibrating_into and str(self.calibrating_into),
            "kernels": kernels,
        }

    def __str__(self) -> str:
        recording = self.calibrating_into and f"recording into {self.calibrating_into}"
        kernels = ", ".join(map(kernel_path, dict.fromkeys(self.precisions)))
        lines = {
            "quantization": _switch(self.settings.quantization),
            "bfloat16": _switch(self.settings.bfloat16),
            "float layers": ", ".join(map(str, self.settings.float_layers or ())) or "none",
            "skip padding": _switch(self.settings.skip_padding),
            "max seq len": self.settings.max_seq_len or "no limit",
            "calibration": recording or ("built in" if self.calibrated else "none"),
            "compact": "yes" if self.compact else "no",
            "also inside": "; ".join(self.inside) or "nothing",
            "rows read": ROWS[self.rows],
            "runs in": f"{precision_name(self.precisions)}, here on {kernels}",
        }
        heading = (
            f"BertOp: {counted(self.layers, 'layer')}, hidden size {self.hidden_size}, "
            f"{counted(self.num_attention_heads, 'head')}, intermediate size {self.intermediate_size}, "
            f"{self.activation}"
        )
        return "\n".join([heading, *(f"  {name + ':':<14}{value}" for name, value in lines.items())])


def rows_read(description: Description) -> str:
    """A key of `ROWS`: what the graph proves, or else what the user states."""
    rows = description.get("rows", {})
    proven = {"first": rows.get("first"), "unmasked": rows.get("masks")}
    stated = "attended" if Settings.of(description).skip_padding else "all"
    if "rows" in description and any(step.get("kind") == "last" for step in description.get("head", ())):
        stated = "picked"
    return " and ".join(name for name, holds in proven.items() if holds) or stated


def parts_inside(description: Description) -> tuple[str, ...]:
    parts = []
    if embeddings := description.get("embeddings"):
        steps = [counted(len(embeddings["lookups"]), "lookup"), *map(_step_name, embeddings.get("steps", ()))]
        parts.append(f"embeddings ({', '.join(steps)})")
    if any(not _is_passed_in(mask["formula"]) for mask in description.get("masks", ())):
        parts.append("masks")
    if head := description.get("head"):
        parts.append(f"head ({', '.join(map(_step_name, head))})")
    return tuple(parts)


def precision_name(layers: Iterable[str]) -> str:
    return " and ".join(dict.fromkeys(layers))


def counted(number: int, noun: str) -> str:
    return f"{number} {noun}{'s' * (number != 1)}"


def _is_passed_in(formula: object) -> bool:
    """Whether TensorFlow builds the mask, as a tensor with the axes of the scores."""
    return isinstance(formula, dict) and "input" in formula and len(formula["axes"]) > 2


def _step_name(step: Description) -> str:
    if step["op"] == "pool":
        return f"{'mean' if 'divisor' in step else step['kind']} pooling"
    return str(step.get("name", step["op"]))


def _switch(on: bool | None) -> str:
    return "on" if on else "off"
