"""Goes from a Hub name, a folder or an ONNX file to a stock SavedModel or a frozen graph."""

import shutil
import sys
from pathlib import Path

from model_modifier.errors import RefusalError
from model_modifier.export.cache import cache_folder
from model_modifier.export.folder import FROZEN_GRAPH, check_folder, holds, new_export
from model_modifier.export.keras_classes import export_through_keras
from model_modifier.export.onnx_routes import export_from_onnx, export_through_pytorch
from model_modifier.export.plan import Plan
from model_modifier.export.source import Source
from model_modifier.export.text_input import TextInput, write_tokenizer
from model_modifier.export.variant import Variant

_ROUTES = {"keras": export_through_keras, "pytorch": export_through_pytorch, "onnx": export_from_onnx}
_SETTINGS = ("config.json", "preprocessor_config.json")


def export(
    name: str | Path | Source, output: Path | None = None, variant: Variant | None = None, force: bool = False
) -> Path:
    """Exports the model with its tokenizer and configuration, and returns the SavedModel's folder or the frozen graph.

    `output` defaults to a folder in the cache. The same export, if it is there already, is reused; another one is
    replaced only in the cache or with `force`.
    """
    plan = Plan(name if isinstance(name, Source) else Source.find(name), variant or Variant())
    folder = Path(output or cache_folder() / "exports" / (plan.name + plan.suffix))
    if not holds(folder, plan.record, plan.variant.frozen):
        check_folder(folder, force or output is None)
        _ = plan.embedding  # Modules that are not known are refused before any long work.
        print(f"Exporting {plan.source.name} to {folder}", file=sys.stderr)
        with new_export(folder, plan.record) as new:
            for setting in _SETTINGS:
                if (plan.source.folder / setting).is_file():
                    shutil.copyfile(plan.source.folder / setting, new / setting)
            _write_model(plan, write_tokenizer(plan.source, plan.prompt, new), new)
    return folder / FROZEN_GRAPH if plan.variant.frozen else folder


def _write_model(plan: Plan, text: TextInput, folder: Path) -> None:
    """Takes the first route that works."""
    only = "onnx" if plan.source.is_onnx_file else "pytorch" if plan.variant.trust_remote_code else plan.variant.route
    causes = []
    for name in [only] if only else _ROUTES:
        try:
            return _ROUTES[name](plan, text, folder)
        except RefusalError as error:
            causes.append(f"\n  by the route {name}: {error}")
    raise RefusalError(f"cannot load {plan.source.name}{''.join(causes)}")
