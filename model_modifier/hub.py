"""Exports a `transformers` model, from the Hugging Face Hub or a folder, as a stock SavedModel or a frozen graph."""

from model_modifier.export.exporter import export
from model_modifier.export.folder import FROZEN_GRAPH, RECORD, check_folder
from model_modifier.export.keras_classes import import_transformers, load_pretrained, save
from model_modifier.export.source import Source
from model_modifier.export.variant import HEADS, Variant

__all__ = [
    "FROZEN_GRAPH",
    "HEADS",
    "RECORD",
    "Source",
    "Variant",
    "check_folder",
    "export",
    "import_transformers",
    "load_pretrained",
    "save",
]
