"""The flags that the evaluating commands share, and the model that they describe."""

import argparse
import math
from pathlib import Path

from model_modifier.evaluate.inputs import TEXT_ROLES
from model_modifier.evaluate.predictor import Wiring
from model_modifier_runtime.cli import non_negative_int, positive_int
from model_modifier_runtime.roles import ROLES

__all__ = ["non_negative_int", "positive_int"]

_ROLE_NAMES = (*reversed(ROLES), *TEXT_ROLES)


def positive_float(text: str) -> float:
    if not 0 < float(text) < math.inf:
        raise argparse.ArgumentTypeError(f"{text!r} is not a number above 0")
    return float(text)


def add_precision_flags(parser: argparse.ArgumentParser, *int8_aliases: str) -> None:
    group = parser.add_argument_group("precision (fuses the model if need be, and changes no file of it)")
    group.add_argument("--quantization", *int8_aliases, action="store_true", help="run the encoder in int8")
    group.add_argument("--bfloat16", action="store_true", help="run the encoder in bfloat16")


def add_wiring_flags(parser: argparse.ArgumentParser, tokenizer_flag: str = "--tokenizer") -> None:
    group = parser.add_argument_group("for a model whose names and files do not tell")
    group.add_argument(
        tokenizer_flag,
        dest="tokenizer",
        type=Path,
        metavar="PATH",
        help="a vocab.txt or tokenizer.json (default: the one beside the model)",
    )
    group.add_argument("--signature", metavar="NAME", help="default: serving_default, or the only one")
    group.add_argument(
        "--input",
        type=_role_and_name,
        action="append",
        default=[],
        metavar="ROLE=NAME",
        help=f"what to feed an input: {', '.join(_ROLE_NAMES)}; may be repeated",
    )
    group.add_argument(
        "--output", action="append", default=[], metavar="NAME", help="an output to read; may be repeated"
    )


def wiring(args: argparse.Namespace) -> Wiring:
    return Wiring(args.signature, {name: role for role, name in args.input}, args.output)


def _role_and_name(text: str) -> tuple[str, str]:
    role, _, name = text.partition("=")
    if role not in _ROLE_NAMES or not name:
        raise argparse.ArgumentTypeError(f"{text!r} is not ROLE=NAME, with a ROLE of {', '.join(_ROLE_NAMES)}")
    return role, name
