"""Goes from a Hub name, a folder or an ONNX file to a stock SavedModel or a frozen graph."""

import shutil
import sys
import tempfile
from contextlib import suppress
from pathlib import Path

from model_modifier.bert.recipe import has_layers
from model_modifier.errors import RefusalError
from model_modifier.export.cache import cache_folder
from model_modifier.export.folder import FROZEN_GRAPH, check_folder, holds, new_export
from model_modifier.export.keras_classes import export_through_keras
from model_modifier.export.onnx_routes import export_from_onnx, export_through_pytorch
from model_modifier.export.plan import Plan
from model_modifier.export.pytorch import has_pytorch
from model_modifier.export.source import Source
from model_modifier.export.text_input import TextInput, write_tokenizer
from model_modifier.export.variant import Variant
from model_modifier.model import read_model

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
            if name == "keras" and not only and has_pytorch():
                return _write_fusable(plan, text, folder)
            return _ROUTES[name](plan, text, folder)
        except RefusalError as error:
            causes.append(f"\n  by the route {name}: {error}")
    if "auto_map" in plan.config and not plan.variant.trust_remote_code:
        causes.append("\nIt brings code of its own: read that, and pass --trust-remote-code to run it.")
    raise RefusalError(f"cannot load {plan.source.name}{''.join(causes)}")


def _write_fusable(plan: Plan, text: TextInput, folder: Path) -> None:
    """Takes the route keras, unless no layer of its graph can be fused and those of PyTorch's can."""
    with tempfile.TemporaryDirectory(dir=folder.parent) as scratch:

        def written(route: str) -> tuple[Path, bool]:
            (own := Path(scratch, route)).mkdir()
            _ROUTES[route](plan, text, own)
            return own, has_layers(read_model(own / FROZEN_GRAPH if plan.variant.frozen else own))

        chosen, fuses = written("keras")
        if not fuses:
            with suppress(RefusalError):
                traced, fuses = written("pytorch")
                chosen = traced if fuses else chosen
        for part in chosen.iterdir():
            part.replace(folder / part.name)
