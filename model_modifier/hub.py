"""Writes the stock SavedModel of a Hub model or an ONNX file, with its tokenizer and configuration beside it."""

import argparse
from collections.abc import Sequence
from pathlib import Path

from model_modifier.export.exporter import export
from model_modifier.export.folder import FROZEN_GRAPH, RECORD, check_folder
from model_modifier.export.keras_classes import import_transformers, load_pretrained, save
from model_modifier.export.source import Source
from model_modifier.export.variant import HEADS, POOLINGS, ROUTES, Variant

__all__ = [
    "FROZEN_GRAPH",
    "HEADS",
    "POOLINGS",
    "RECORD",
    "ROUTES",
    "Source",
    "Variant",
    "check_folder",
    "export",
    "import_transformers",
    "load_pretrained",
    "main",
    "save",
]


def main(argv: Sequence[str] | None = None) -> None:
    parser = argparse.ArgumentParser(
        "model-modifier export", description=__doc__, epilog="An export that is already there is reused."
    )
    add = parser.add_argument
    add("model", metavar="NAME_OR_PATH", help="a Hub name, a folder written by save_pretrained, or an .onnx file")
    add("-o", "--output", type=Path, metavar="DIR", help="default: a folder in the cache")
    add("--head", choices=HEADS, help="default: the task head it was fine-tuned with, if any")
    add("--pooling", choices=POOLINGS, help="of the last layer (default: a sentence-transformers model's own modules)")
    add("--prompt", metavar="NAME", help="build this sentence-transformers prompt into the tokenizer, such as query")
    add("--route", choices=ROUTES, help="where the graph comes from (default: the first of these that works)")
    add("--trust-remote-code", action="store_true", help="run the model's class from its repository, in PyTorch")
    add("--frozen", action="store_true", help=f"write DIR/{FROZEN_GRAPH} and no SavedModel")
    add("--force", action="store_true", help="replace another export in DIR")
    args = parser.parse_args(argv)
    variant = Variant(args.head, args.pooling, args.frozen, args.prompt, args.route, args.trust_remote_code)
    print(export(args.model, args.output, variant, args.force))
