"""Joins a pattern to the node that is to take its place, as a recipe for `replace --recipe`."""

import argparse
from collections.abc import Sequence
from pathlib import Path

from tensorflow.core.framework.node_def_pb2 import NodeDef

from model_modifier import cli
from model_modifier.bert.layers import check_target
from model_modifier.match.files import FORMAT_VERSION, read_proto, write_proto
from model_modifier.match.pattern_pb2 import Pattern
from model_modifier.match.recipe_pb2 import Recipe
from model_modifier.match.recipes import check_recipe


def make_recipe(pattern: Pattern, target: NodeDef, *, source: str = "The recipe") -> Recipe:
    """Raises `RefusalError`, which calls the recipe `source`, if the target needs what the pattern does not bind."""
    recipe = Recipe(format_version=FORMAT_VERSION, pattern=pattern, target=target)
    check_target(check_recipe(recipe, source))
    return recipe


def main(argv: Sequence[str] | None = None) -> None:
    parser = argparse.ArgumentParser(prog="model-modifier make-recipe", description=__doc__)
    add = parser.add_argument
    add("pattern", metavar="PATTERN", type=Path, help="from extract_pattern, or written by hand; text or binary")
    add("node_def", metavar="NODE_DEF", type=Path, help="a NodeDef whose inputs name captures; text or binary")
    add("recipe", metavar="RECIPE", type=Path, help="the file to write: text, or binary if it ends in .pb")
    add("--force", action="store_true", help="replace RECIPE if it is a recipe")
    args = parser.parse_args(argv)
    pattern, target = read_proto(args.pattern, Pattern), read_proto(args.node_def, NodeDef)
    recipe = make_recipe(pattern, target, source=f"The recipe of {args.pattern} and {args.node_def}")
    write_proto(recipe, args.recipe, force=args.force)
    print(f"Wrote {args.recipe}")


if __name__ == "__main__":
    cli.run(main)
