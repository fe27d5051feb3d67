"""Scores a model, original or fused, on MRPC's dev set."""

import argparse
import os
import sys
from collections.abc import Sequence
from pathlib import Path

from model_modifier import cli, op_library_path
from model_modifier.errors import RefusalError
from model_modifier.evaluate import glue, options
from model_modifier.evaluate.conversion import Conversion, open_model
from model_modifier.evaluate.results import append_result, check_file, read_results, write_text
from model_modifier.evaluate.text_model import TextModel
from model_modifier.op.validation import validate

MAX_SEQ_LENGTH = 128


def predict(model: TextModel, data: glue.LabelledTexts, length: int | None, batch_size: int) -> tuple[list[int], float]:
    """The class of each pair, and the pairs a second."""
    length = length or model.predictor.length or min(MAX_SEQ_LENGTH, model.tokenizer.max_length)
    logits = model.class_logits(model.encode(data.texts, length), batch_size)
    if len(logits.rows[0]) != 2:
        raise RefusalError(
            f"{model.predictor.path} gives {len(logits.rows[0])} scores a pair, but MRPC has two classes"
        )
    return [int(row.argmax()) for row in logits.rows], len(logits.rows) / logits.seconds


def use_op_library(library: Path, argv: Sequence[str]) -> None:
    """A process can register BertOp only once, so another build of it takes a fresh start."""
    if not library.samefile(op_library_path()):
        validate([], library)
        environment = os.environ | {"MODEL_MODIFIER_OP_LIBRARY": str(library.resolve())}
        os.execve(sys.executable, [sys.executable, __file__, *argv], environment)


def boolean(text: str) -> bool:
    if text.lower() not in ("true", "false", "1", "0"):
        raise argparse.ArgumentTypeError(f"{text!r} is neither true nor false")
    return text.lower() in ("true", "1")


def parse_arguments(argv: Sequence[str]) -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model_path", required=True, help="a SavedModel, a frozen graph or a Hub name")
    parser.add_argument("--data_dir", type=Path, required=True, help="the folder with GLUE's dev.tsv, or that file")
    parser.add_argument("--op_path", type=Path, help="another build of the op's library than the installed one")
    parser.add_argument(
        "--do_lower_case",
        type=boolean,
        nargs="?",
        const=True,
        metavar="true|false",
        help="default: as the model's tokenizer does, or true if the vocabulary has no capitals",
    )
    parser.add_argument(
        "--max_seq_length",
        type=options.positive_int,
        help=f"longer pairs are cut (default: the model's fixed length, or {MAX_SEQ_LENGTH})",
    )
    parser.add_argument("--batch_size", type=options.positive_int, default=32, help="pairs a call (default: 32)")
    parser.add_argument("--out_file", type=Path, help="a CSV file to which the scores are appended")
    parser.add_argument("--predictions", type=Path, metavar="FILE", help="write each pair's class, one a line")
    options.add_precision_flags(parser)
    options.add_wiring_flags(parser, tokenizer_flag="--vocab_file")
    return parser.parse_args(argv)


def main(argv: Sequence[str] | None = None) -> None:
    argv = sys.argv[1:] if argv is None else argv
    args = parse_arguments(argv)
    if args.op_path:
        use_op_library(args.op_path, argv)
    if args.out_file:
        read_results(args.out_file)
    if args.predictions:
        check_file(args.predictions)
    data = glue.read_mrpc(glue.dev_file(args.data_dir))
    conversion = Conversion(quantization=args.quantization, bfloat16=args.bfloat16)
    model = open_model(args.model_path, conversion, options.wiring(args), args.tokenizer, args.do_lower_case)

    predictions, speed = predict(model, data, args.max_seq_length, args.batch_size)
    score = glue.score(predictions, data.labels)
    print(f"{score}, {speed:.1f} pairs a second")
    if args.predictions:
        write_text(args.predictions, "".join(f"{prediction}\n" for prediction in predictions))
    if args.out_file:
        scores = {"correct": score.correct, "total": score.total, "accuracy": score.accuracy, "f1": score.f1}
        append_result(args.out_file, args.model_path, {"encoder": model.encoder, **scores, "pairs_per_second": speed})


if __name__ == "__main__":
    cli.run(main)
