"""Prints or changes the settings of a fused model. Settings that are not named stay as they are."""

import argparse
import json
import logging
import os
from collections.abc import Sequence
from dataclasses import fields
from pathlib import Path
from typing import TypeVar

from model_modifier import cli
from model_modifier.errors import RefusalError
from model_modifier.model import check_destination, read_model, write_in_place, write_model
from model_modifier.op.changes import Changes, apply_changes
from model_modifier.op.compact import compact
from model_modifier.op.expectations import Expectations
from model_modifier.op.library import kernel_path
from model_modifier.op.node import OP, bert_ops, description_of
from model_modifier.op.settings import Settings
from model_modifier.op.summary import Summary
from model_modifier.op.validation import validate

__all__ = ["Changes", "configure"]

log = logging.getLogger("model_modifier.configure_bert_op")
Options = TypeVar("Options", Settings, Expectations)


def configure(
    path: str | os.PathLike[str],
    changes: Changes | None = None,
    *,
    output: str | os.PathLike[str] | None = None,
    force: bool = False,
    expected: Expectations | None = None,
    op_library: Path | None = None,
) -> list[Summary]:
    """Changes the model, in place unless `output` is given, and describes each distinct BertOp in it."""
    changes = changes or Changes()
    kernel_path()  # Refuses a bad MODEL_MODIFIER_MAX_ISA before any work.
    model = read_model(path)
    nodes = bert_ops(model)
    if not nodes:
        raise RefusalError(f"{path} holds no {OP}. Fuse it first: python -m model_modifier.replace {path} -o OUT")
    if output is not None:
        check_destination(model.path, output, force=force)
    elif changes.compact:
        raise RefusalError("A compact model drops the fp32 weights, so it is never written in place. Add -o OUT.")
    validate(nodes, op_library)
    (expected or Expectations()).check(model)

    before = [node.SerializeToString(deterministic=True) for node in nodes]
    descriptions = apply_changes(model, changes)
    changed = sum(node.SerializeToString(deterministic=True) != old for node, old in zip(nodes, before, strict=True))
    if changed:
        validate(nodes, op_library)
    log.info("Changed %d of %d %s nodes.", changed, len(nodes), OP)
    if changes.compact:
        model = compact(model)
        descriptions = [description_of(node) for node in bert_ops(model)]
    if output is not None:
        write_model(model, output, force=force)
    elif changed:
        write_in_place(model)
    return list(dict.fromkeys(map(Summary.of, descriptions)))


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(prog="model-modifier configure", description=__doc__, add_help=False)
    parser.add_argument("--help", action="help", help="show this help and exit")
    parser.add_argument("model", type=Path, metavar="MODEL", help="a fused SavedModel folder or .pb file")
    parser.add_argument(
        "-o", "--output", type=Path, metavar="OUT", help="write a folder or .pb file, and leave MODEL alone"
    )
    parser.add_argument(
        "--compact", action="store_true", help="write OUT for serving only, as `replace --compact` does"
    )
    parser.add_argument("--force", action="store_true", help="replace the model at OUT")
    parser.add_argument(
        "--bert-op-lib", type=Path, metavar="PATH", help="check that this build of the op accepts the model"
    )
    parser.add_argument("--json", action="store_true", help="print the settings as JSON")
    levels = ("DEBUG", "INFO", "WARNING", "ERROR", "CRITICAL")
    parser.add_argument(
        "--log", type=str.upper, choices=levels, default="WARNING", metavar="LEVEL", help=", ".join(levels)
    )

    group = parser.add_argument_group("settings")
    _add_switch(group, "quantization", "q", "run the dense products in int8")
    _add_switch(group, "bfloat16", "b", "run whatever is not int8 in bfloat16")
    group.add_argument(
        "--float-layers", type=_layers, metavar="N,N", help="leave these layers, counted from 0, out of int8; or none"
    )
    _add_switch(group, "skip-padding", None, "give zeros at padded positions, which the caller ignores")
    group.add_argument("-s", "--max-seq-len", type=int, metavar="N", help="refuse longer input; 0 means no limit")
    group.add_argument(
        "-r", "--reset", action="store_true", help="first go back to how `replace` leaves a model by default"
    )

    group = parser.add_argument_group(
        "calibration", "Use -c -p FILE, run the model on typical text, then use -C -q -p FILE."
    )
    _add_switch(group, "calibrate", "c", "run in fp32 and record the range of each activation in FILE")
    group.add_argument(
        "-p", "--quant-factors-path", type=Path, metavar="FILE", help="the file to record into, or to build in"
    )

    group = parser.add_argument_group("checks", "These change nothing. A model that differs is refused.")
    group.add_argument("-l", "--layers", type=int, metavar="N")
    group.add_argument("-h", "--hidden-size", type=int, metavar="N")
    group.add_argument("-a", "--num-attention-heads", type=int, metavar="N")
    group.add_argument("-i", "--intermediate-size", type=int, metavar="N")
    group.add_argument(
        "-A", "--activation", metavar="NAME", help="gelu (or gelu_erf), gelu_tanh, gelu_sigmoid, silu or relu"
    )
    group.add_argument("-m", "--mask-type", metavar="DTYPE", help="the dtype of the model's mask, such as int32")
    return parser


def _layers(text: str) -> tuple[int, ...]:
    try:
        return () if text == "none" else tuple(sorted({int(layer) for layer in text.split(",")}))
    except ValueError:
        raise argparse.ArgumentTypeError(f"{text!r} is neither a list of layers, such as 0,11, nor `none`") from None


def _add_switch(group: argparse._ArgumentGroup, name: str, letter: str | None, meaning: str) -> None:
    """Adds `-x/--name` and `-X/--no-name`."""
    on, off = ([f"-{letter}"], [f"-{letter.upper()}"]) if letter else ([], [])
    dest = name.replace("-", "_")
    group.add_argument(*on, f"--{name}", dest=dest, action="store_true", default=None, help=meaning)
    group.add_argument(*off, f"--no-{name}", dest=dest, action="store_false", default=None, help="switch that off")


def _gather(kind: type[Options], arguments: argparse.Namespace) -> Options:
    return kind(**{field.name: getattr(arguments, field.name) for field in fields(kind)})


def main(argv: Sequence[str] | None = None) -> None:
    arguments = _parser().parse_args(argv)
    logging.basicConfig(format="%(message)s")
    logging.getLogger("model_modifier").setLevel(arguments.log)
    settings = _gather(Settings, arguments)
    summaries = configure(
        arguments.model,
        Changes(settings, arguments.reset, arguments.calibrate, arguments.quant_factors_path, arguments.compact),
        output=arguments.output,
        force=arguments.force,
        expected=_gather(Expectations, arguments),
        op_library=arguments.bert_op_lib,
    )
    print(
        json.dumps([summary.as_json() for summary in summaries], indent=2)
        if arguments.json
        else "\n\n".join(map(str, summaries))
    )


if __name__ == "__main__":
    cli.run(main)
