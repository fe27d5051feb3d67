"""Writes the stock SavedModel of a `transformers` model, with its tokenizer and configuration beside it."""

import argparse
from collections.abc import Sequence
from pathlib import Path

from model_modifier import cli, hub


def main(argv: Sequence[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__, epilog="An export that is already there is reused.")
    parser.add_argument("model", metavar="NAME_OR_FOLDER", help="a Hub name, or a folder written by save_pretrained")
    parser.add_argument("-o", "--output", type=Path, metavar="DIR", help="default: a folder in the cache")
    parser.add_argument("--head", choices=hub.HEADS, help="default: the task head it was fine-tuned with, if any")
    parser.add_argument("--pooling", choices=["mean"], help="return the masked mean of the last layer, with no head")
    parser.add_argument("--frozen", action="store_true", help=f"write DIR/{hub.FROZEN_GRAPH} and no SavedModel")
    parser.add_argument("--force", action="store_true", help="replace another export in DIR")
    args = parser.parse_args(argv)
    print(hub.export(args.model, args.output, hub.Variant(args.head, args.pooling, args.frozen), args.force))


if __name__ == "__main__":
    cli.run(main)
