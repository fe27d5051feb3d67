"""Compares a fused model with its original on your own text: how much faster it is, and how far it differs."""

import argparse
import json
import math
import sys
import time
from collections.abc import Callable, Iterator, Sequence
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

import numpy as np

from model_modifier import cli
from model_modifier.errors import RefusalError
from model_modifier.evaluate import options
from model_modifier.evaluate.agreement import Agreement
from model_modifier.evaluate.labels import class_names, read_examples
from model_modifier.evaluate.predictor import Predictor, Wiring, precisions_of, progress_bar, read_any
from model_modifier.evaluate.tables import Text
from model_modifier.evaluate.tokens import Batch, Tokenizer

FP32_TOLERANCE = 1e-3
# int8 and bfloat16 err in proportion to the values, so their default is a share of an output's largest value.
REDUCED_TOLERANCE_SHARE = 0.25
PERCENTILES = (50, 90, 99)


@dataclass(frozen=True)
class Comparison:
    """`seconds` has the time of each batch, for "original" and "fused". `tolerances` is by output name.

    With `judges_quality`, an output also fails if it costs too much of what its users decide by.
    """

    texts: int
    batch_size: int
    seconds: dict[str, list[float]]
    outputs: Sequence[Agreement]
    changed_texts: int | None
    tolerances: dict[str, float]
    judges_quality: bool = False

    @property
    def speed_up(self) -> float:
        return sum(self.seconds["original"]) / sum(self.seconds["fused"])

    @property
    def failures(self) -> list[Agreement]:
        return [output for output in self.outputs if self.objections(output)]

    def objections(self, output: Agreement) -> list[str]:
        limit, difference = self.tolerances[output.name], output.largest_difference
        found = [f"differs by {difference:.2g}, past the tolerance {limit:.2g}"] if difference > limit else []
        return [*found, *output.objections()] if self.judges_quality else found

    def latency_ms(self, model: str) -> dict[str, float]:
        return {f"p{rank}": 1000 * float(np.percentile(self.seconds[model], rank)) for rank in PERCENTILES}

    def as_json(self) -> dict[str, Any]:
        """A difference that is not finite is null."""
        return {
            "texts": self.texts,
            "batch_size": self.batch_size,
            "speed_up": self.speed_up,
            "latency_ms": {model: self.latency_ms(model) for model in self.seconds},
            "largest_difference": _finite(max(output.largest_difference for output in self.outputs)),
            "changed_predictions": self.changed_texts,
            "changed_share": None if self.changed_texts is None else self.changed_texts / self.texts,
            "within_tolerance": not self.failures,
            "outputs": {
                output.name: {
                    "largest_difference": _finite(output.largest_difference),
                    "rms_difference": _finite(output.rms_difference),
                    "mean_cosine": _finite(output.mean_cosine),
                    "worst_cosine": _finite(output.worst_cosine),
                    "neighbour_recall": output.neighbour_recall,
                    "rankings": output.rankings and asdict(output.rankings),
                    "accuracy": output.accuracy and asdict(output.accuracy),
                    "objections": self.objections(output),
                    "tolerance": self.tolerances[output.name],
                }
                for output in self.outputs
            },
        }

    def __str__(self) -> str:
        lines = [f"{self.texts} texts, {self.batch_size} a batch", f"speed-up: {self.speed_up:.2f}x"]
        for model in self.seconds:
            latencies = ", ".join(f"{rank} {ms:.1f}" for rank, ms in self.latency_ms(model).items())
            lines.append(f"{model}, ms a batch: {latencies}")
        lines += map(str, self.outputs)
        if self.changed_texts is not None:
            lines.append(f"texts with a changed prediction: {self.changed_texts / self.texts:.2%}")
        return "\n".join(lines)


def compare(
    original: Path,
    fused: Path,
    texts: Sequence[Text],
    *,
    labels: Sequence[str | float] | None = None,
    tokenizer: Path | None = None,
    wiring: Wiring | None = None,
    batch_size: int = 1,
    max_length: int | None = None,
    pad: bool = False,
    tolerance: float | None = None,
) -> Comparison:
    """Gives each batch to both models in turn, so that they meet the same load. Padded positions are not compared."""
    stored = {"original": read_any(original), "fused": read_any(fused)}
    is_reduced = any(precisions_of(model) - {"fp32"} for model in stored.values())
    if labels is not None and len(labels) != len(texts):
        raise RefusalError(f"there are {len(labels)} labels for {len(texts)} texts: give one for each")
    models = {label: Predictor(model, wiring) for label, model in stored.items()}
    reference, candidate = models.values()
    names = [name for name in reference.outputs if name in candidate.outputs]
    if not names:
        raise RefusalError(f"{original} and {fused} have no output in common: give a model and its own fused copy")
    if lacking := sorted(set(reference.outputs) - set(names)):
        print(f"note: {fused} lacks {', '.join(lacking)}", file=sys.stderr)

    shaped = candidate if candidate.length or candidate.batch_size else reference
    batch_size = shaped.batch_size or batch_size
    make_batch = _batch_maker(shaped, texts, tokenizer or original, max_length, pad)
    for model in models.values():
        model.call(make_batch(slice(1)), names)

    seconds: dict[str, list[float]] = {label: [] for label in models}
    agreements, changed = [Agreement(name) for name in names], 0
    with progress_bar(len(texts)) as bar:
        for start in range(0, len(texts), batch_size):
            batch, count = make_batch(slice(start, start + batch_size)), min(batch_size, len(texts) - start)
            outputs = [_timed_call(model, batch, names, seconds[label]) for label, model in models.items()]
            changed += sum(_changes(reference, batch, count, agreements, *outputs))
            bar.update(count)

    folder = Path(original) if Path(original).is_dir() else Path(original).parent
    for agreement in agreements:
        agreement.finish(texts, labels, class_names(folder) if labels else ())
    tolerances = {agreement.name: _tolerance(tolerance, agreement, is_reduced) for agreement in agreements}
    changed_texts = changed if any(agreement.predictions for agreement in agreements) else None
    return Comparison(
        len(texts), batch_size, seconds, agreements, changed_texts, tolerances, is_reduced and tolerance is None
    )


def _batch_maker(
    model: Predictor, texts: Sequence[Text], tokenizer: Path, max_length: int | None, pad: bool
) -> Callable[[slice], Batch]:
    if model.takes_text:
        if max_length or pad:
            raise RefusalError(f"{model.path} cuts and pads its text itself: leave out --max-length and --pad")
        return lambda part: model.text_batch(texts[part])
    encoder = Tokenizer.load(tokenizer)
    length = model.max_length(max_length, encoder.max_length)
    rows = encoder.encode(texts, length)
    model.pad_id, model.pads_left = encoder.pad_id, encoder.pads_left
    return lambda part: model.pad(rows[part], length if pad else None)


def _timed_call(model: Predictor, batch: Batch, names: Sequence[str], seconds: list[float]) -> dict[str, np.ndarray]:
    start = time.perf_counter()
    outputs = model.call(batch, names)
    seconds.append(time.perf_counter() - start)
    return outputs


def _changes(
    model: Predictor,
    batch: Batch,
    count: int,
    agreements: Sequence[Agreement],
    original: dict[str, np.ndarray],
    fused: dict[str, np.ndarray],
) -> Iterator[bool]:
    """Adds the first `count` rows to the agreements, and tells for each whether any prediction changed."""
    for name, value in original.items():
        if np.shape(value) != np.shape(fused[name]):
            raise RefusalError(f"the models differ in the shape of {name}: {value.shape} and {fused[name].shape}")
    for row in range(count):
        changes = [
            total.add(*(model.unpadded(total.name, outputs[total.name], batch, row) for outputs in (original, fused)))
            for total in agreements
        ]
        yield any(changes)


def _tolerance(given: float | None, output: Agreement, is_reduced: bool) -> float:
    if given is not None:
        return given
    return REDUCED_TOLERANCE_SHARE * output.largest_value if is_reduced else FP32_TOLERANCE


def _finite(value: float | None) -> float | None:
    return value if value is not None and math.isfinite(value) else None


def _tolerance_flag(text: str) -> float:
    if not 0 <= float(text) < math.inf:
        raise argparse.ArgumentTypeError(f"{text!r} is not a number of 0 or more")
    return float(text)


def main(argv: Sequence[str] | None = None) -> int:
    parser = argparse.ArgumentParser(prog="model-modifier compare", description=__doc__)
    parser.add_argument("original", type=Path, metavar="ORIGINAL", help="a SavedModel or frozen graph")
    parser.add_argument("fused", type=Path, metavar="FUSED", help="what `replace` made of it")
    parser.add_argument(
        "--text",
        type=Path,
        required=True,
        metavar="FILE",
        help="one text or tab-separated pair a line, or a table with a label column",
    )
    parser.add_argument(
        "--batch-size", type=options.positive_int, default=1, metavar="N", help="texts a call (default: 1)"
    )
    parser.add_argument(
        "--max-length", type=options.positive_int, metavar="N", help="longer texts are cut (default: the model's limit)"
    )
    parser.add_argument("--pad", action="store_true", help="pad to --max-length, and not to each batch's longest text")
    parser.add_argument(
        "--tolerance",
        type=_tolerance_flag,
        help=f"exit with 1 past this absolute difference (default: {FP32_TOLERANCE}; for int8 and bfloat16, "
        "limits on cosines, neighbours, rankings, predictions and accuracy)",
    )
    parser.add_argument("--json", action="store_true", help="print the report as JSON")
    options.add_wiring_flags(parser)
    args = parser.parse_args(argv)

    texts, labels = read_examples(args.text)
    comparison = compare(
        args.original,
        args.fused,
        texts,
        labels=labels,
        tokenizer=args.tokenizer,
        wiring=options.wiring(args),
        batch_size=args.batch_size,
        max_length=args.max_length,
        pad=args.pad,
        tolerance=args.tolerance,
    )
    print(json.dumps(comparison.as_json(), indent=2) if args.json else comparison)
    for output in comparison.failures:
        print(f"{output.name} {', and '.join(comparison.objections(output))}", file=sys.stderr)
    return 1 if comparison.failures else 0


if __name__ == "__main__":
    cli.run(main)
