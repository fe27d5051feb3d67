"""Replaces the BERT encoder of a SavedModel or a frozen graph by one fast op, or applies a recipe of your own."""

import argparse
from collections.abc import Sequence
from pathlib import Path

import tensorflow as tf

from model_modifier import cli
from model_modifier.bert.replacing import replace
from model_modifier.errors import RefusalError

__all__ = ["replace"]


def _shape(text: str) -> tuple[int, ...]:
    try:
        return tuple(int(size) for size in text.split(","))
    except ValueError:
        raise argparse.ArgumentTypeError(f"{text!r} is not a list of sizes, such as 1,64") from None


def main(argv: Sequence[str] | None = None) -> None:
    parser = argparse.ArgumentParser(prog="model-modifier replace", description=__doc__)
    add = parser.add_argument
    add("model", metavar="MODEL", type=Path, help="a SavedModel folder or a frozen .pb file; it is never changed")
    add(
        *("-o", "--output"),
        metavar="OUT",
        type=Path,
        required=True,
        help="the SavedModel to write or, if it ends in .pb, the graph file alone, which uses the original variables",
    )
    add("--force", action="store_true", help="replace OUT if it is a model")
    add("-q", "--quantization", action="store_true", help="compute the encoder's products in int8")
    add("-b", "--bfloat16", action="store_true", help="compute them in bfloat16; with -q, those that are not int8")
    add("--compact", action="store_true", help="for serving only: store the encoder's weights in that precision")
    add("--standalone", action="store_true", help="write a folder for the runtime, which needs no TensorFlow")
    add("--skip-padding", action="store_true", help="give zeros at padded positions, for callers that ignore them")
    add("--outputs", metavar="NAME", nargs="+", help="keep only these outputs, which often lets padding be dropped")
    add("--static-shape", metavar="BATCH,LENGTH", type=_shape, help="pin the shape of the inputs, such as 1,64")
    add("-r", "--recipe", type=Path, help="apply this recipe, from make_recipe, instead of the built-in one for BERT")
    add("--op-library", metavar="PATH", type=Path, help="load the library that holds the recipe's target op")
    add("--no-check", dest="check", action="store_false", help="do not run the replacement against the original")
    add("--json", action="store_true", help="print the report as JSON")
    options = vars(parser.parse_args(argv))
    as_json, library = options.pop("json"), options.pop("op_library")
    if library:
        try:
            tf.load_op_library(str(library.absolute()))
        except tf.errors.OpError as error:
            raise RefusalError(f"Cannot load {library}: {error.message}. Build it for this TensorFlow.") from error
    report = replace(**options)
    print(report.to_json() if as_json else report)


if __name__ == "__main__":
    cli.run(main)
