"""Goes from a Hub name or a folder to a stock SavedModel or a frozen graph."""

import json
import sys
from dataclasses import asdict
from pathlib import Path

from model_modifier.export.cache import cache_folder
from model_modifier.export.folder import FROZEN_GRAPH, check_folder, holds
from model_modifier.export.keras_classes import load_pretrained, save
from model_modifier.export.source import Source
from model_modifier.export.variant import Variant


def export(
    name: str | Path | Source, output: Path | None = None, variant: Variant | None = None, force: bool = False
) -> Path:
    """Exports the model with its tokenizer and configuration, and returns the SavedModel's folder or the frozen graph.

    `output` defaults to a folder in the cache. The same export, if it is there already, is reused; another one is
    replaced only in the cache or with `force`.
    """
    variant = variant or Variant()
    source = name if isinstance(name, Source) else Source.find(name)
    folder = output or cache_folder() / "exports" / (Path(source.name).name + variant.suffix)
    record = json.dumps(asdict(source) | asdict(variant), indent=2) + "\n"
    model_path = folder / FROZEN_GRAPH if variant.frozen else folder
    if holds(folder, record, variant.frozen):
        return model_path
    check_folder(folder, force or output is None)
    print(f"Exporting {source.name} to {folder}", file=sys.stderr)
    model, tokenizer = load_pretrained(source, "none" if variant.pooling else variant.head)
    save(model, tokenizer, folder, variant, record)
    return model_path
