"""Scores a question-answering model on SQuAD 1.1 or 2.0, and appends the results to CSV files."""

import argparse
import itertools
import json
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from model_modifier import cli
from model_modifier.evaluate import options, squad
from model_modifier.evaluate.conversion import Conversion, open_model
from model_modifier.evaluate.results import append_result, check_file, read_results, write_text
from model_modifier.evaluate.spans import find_answers
from model_modifier.evaluate.text_model import SQUAD_LENGTH, TextModel

MODEL = "distilbert/distilbert-base-cased-distilled-squad"
SUMMARIES = ("f1", "exact", "samples_per_second")


@dataclass(frozen=True)
class Run:
    """`scores` has the official scores, and `samples_per_second`: questions, over the time spent in the model."""

    batch_size: int
    length: int
    scores: dict[str, float]
    answers: dict[str, str]


def evaluate(model: TextModel, data: squad.Squad, batch_size: int, length: int, pad: bool = False) -> Run:
    windows = model.windows(data.questions, length)
    logits = model.span_logits([window.tokens for window in windows], batch_size, length if pad else None)
    answers = find_answers(data.questions, windows, logits.rows)
    scores = squad.score(data, answers) | {"windows": len(windows), "samples_per_second": len(answers) / logits.seconds}
    texts = {one.id: answer.final_text(data.may_abstain) for one, answer in zip(data.questions, answers, strict=True)}
    return Run(model.predictor.batch_size or batch_size, length, scores, texts)


def parse_arguments(argv: Sequence[str] | None) -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("-m", "--model", default=MODEL, help="a Hub name or a model on disk (default: %(default)s)")
    parser.add_argument(
        "--data", type=Path, required=True, metavar="FILE", help="SQuAD's dev-v1.1.json or dev-v2.0.json"
    )
    parser.add_argument(
        "-s",
        "--lengths",
        type=options.positive_int,
        nargs="+",
        metavar="LENGTH",
        help=f"tokens a window (default: {SQUAD_LENGTH})",
    )
    parser.add_argument(
        "-b",
        "--batch_sizes",
        type=options.positive_int,
        nargs="+",
        default=[16],
        metavar="BATCH",
        help="windows a call (default: 16)",
    )
    parser.add_argument(
        "-t",
        "--total",
        type=options.non_negative_int,
        default=0,
        help="questions, spread over the file (default: 0, all)",
    )
    parser.add_argument("--original", action="store_true", help="run the Hub model as it is, not fused")
    parser.add_argument("--pad", action="store_true", help="pad to LENGTH, and not to each batch's longest window")
    parser.add_argument("--out_dir", type=Path, default=Path(), help="where the CSV files are (default: here)")
    parser.add_argument("--predictions", type=Path, metavar="FILE", help="write the last run's answers as JSON")
    options.add_precision_flags(parser)
    options.add_wiring_flags(parser)
    return parser.parse_args(argv)


def main(argv: Sequence[str] | None = None) -> None:
    args = parse_arguments(argv)
    data = squad.read_squad(args.data).sample(args.total)
    for name in ("detail", *SUMMARIES):
        read_results(args.out_dir / f"{name}.csv")
    if args.predictions:
        check_file(args.predictions)
    conversion = Conversion(args.original, args.quantization, args.bfloat16, skip_padding=True)
    model = open_model(args.model, conversion, options.wiring(args), args.tokenizer)
    lengths = [model.window_length(length) for length in args.lengths or [None]]

    runs = []
    context = {"encoder": model.encoder, "data": args.data.name, "questions": len(data.questions)}
    for batch_size, length in itertools.product(args.batch_sizes, lengths):
        runs.append(run := evaluate(model, data, batch_size, length, args.pad))
        detail = {**context, "batch_size": run.batch_size, "length": run.length, **run.scores}
        print(json.dumps(detail, indent=2))
        append_result(args.out_dir / "detail.csv", args.model, detail)
    for name in SUMMARIES:
        columns = {f"batch_{run.batch_size}_length_{run.length}": run.scores[name] for run in runs}
        append_result(args.out_dir / f"{name}.csv", args.model, context | columns)
    if args.predictions:
        write_text(args.predictions, json.dumps(runs[-1].answers, indent=2) + "\n")


if __name__ == "__main__":
    cli.run(main)
