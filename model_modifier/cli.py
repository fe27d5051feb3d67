"""The `model-modifier` command."""

import argparse
import importlib
import sys
from collections.abc import Sequence
from typing import NoReturn

from model_modifier_runtime import __version__
from model_modifier_runtime.cli import run

__all__ = ["run"]

# Each command's module, and what it does.
COMMANDS = {
    "export": ("hub", "write a Hub model or an ONNX file as a stock SavedModel"),
    "replace": ("replace", "fuse a model's encoder, for TensorFlow or for the runtime"),
    "configure": ("configure_bert_op", "print or change a fused model's settings"),
    "compare": ("compare", "compare a fused model with its original on your text"),
    "extract-pattern": ("extract_pattern", "write a subgraph as a pattern"),
    "make-recipe": ("make_recipe", "join a pattern and a target op into a recipe"),
}


def main(argv: Sequence[str] | None = None) -> int | None:
    given = list(sys.argv[1:] if argv is None else argv)
    parser = argparse.ArgumentParser(
        "model-modifier", epilog="`model-modifier COMMAND --help` lists a command's options."
    )
    parser.add_argument("--version", action="version", version=f"%(prog)s {__version__}")
    commands = parser.add_subparsers(dest="command", metavar="COMMAND", required=True)
    for name, (module, meaning) in COMMANDS.items():
        aliases = [module] if "_" in module else []
        commands.add_parser(name, aliases=aliases, help=meaning).set_defaults(module=module)
    command = importlib.import_module(f"model_modifier.{parser.parse_args(given[:1]).module}")
    status: int | None = command.main(given[1:])
    return status


def console() -> NoReturn:
    run(main)
