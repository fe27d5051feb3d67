"""Decides whether a model may be written to a path."""

import os
from pathlib import Path

from model_modifier.errors import RefusalError
from model_modifier.model.contents import carried_files, have_same_bytes, other_files
from model_modifier.model.paths import check_loadable, check_writable, real_path
from model_modifier.model.reading import read_model
from model_modifier.model.stored import FINGERPRINT_FILE, GRAPH_FILES, KERAS_FILE, graph_file_in, names_a_graph_file
from model_modifier.model.warm_up import WARM_UP_FILE, fitted_requests, read_records


def check_destination(source: str | os.PathLike[str], out: str | os.PathLike[str], *, force: bool = False) -> None:
    """Refuses an `out` whose writing would harm the model at `source`, or destroy anything but an older model."""
    source, out = Path(source), Path(out)
    target = real_path(out)
    _protect_source(source, out, target)
    check_writable(out)
    if not names_a_graph_file(out):
        check_loadable(out)
    if os.path.exists(target):
        if not force:
            raise RefusalError(f"{out} exists. Choose another path, or pass --force to replace it.")
        if cause := _other_file(target) if names_a_graph_file(out) else _other_contents(target, source):
            raise RefusalError(f"{out} {cause}, and --force replaces only a model. Move that, or choose another path.")


def _protect_source(source: Path, out: Path, target: Path) -> None:
    root = real_path(source)
    # A folder's entries may be links to other places; a graph file alone relies on the variables beside it.
    entries = list(source.iterdir()) if source.is_dir() else [source.parent / "variables"]
    # A new graph file may lie beside the old one, to be linked in its place.
    is_part = target.name in (*GRAPH_FILES, FINGERPRINT_FILE, KERAS_FILE)
    is_sibling = target.parent == root and names_a_graph_file(out) and not is_part
    if is_sibling:
        parts = [real_path(source / name) for name in GRAPH_FILES]
    else:
        parts = [root, *(real_path(entry) for entry in entries if entry.exists())]
    for part in parts:
        if target.is_relative_to(part) or part.is_relative_to(target):
            relation = "is" if target == root else "holds" if root.is_relative_to(target) else "is inside"
            raise RefusalError(
                f"{out} {relation} the model {source}, which is never changed. Choose a path outside it."
            )


def _other_file(target: Path) -> str | None:
    if not target.is_file():
        return "is not a file"
    try:
        if target.stat().st_size:
            read_model(target)
    except RefusalError:
        return "is not a model"
    return None


def _other_contents(target: Path, source: Path) -> str | None:
    if not target.is_dir():
        return "is not a folder"
    if any(target.iterdir()) and not graph_file_in(target):
        return "is not a SavedModel"
    # A frozen graph takes nothing along.
    carried = carried_files(source) if source.is_dir() or not read_model(source).is_frozen else {}
    for name in other_files(target):
        if name not in carried:
            return f"also holds {name}"
        if not have_same_bytes(target / name, carried[name]) and not _is_fitted_copy(target, name, carried[name]):
            return f"holds a {name} that differs from {carried[name]}"
    return None


def _is_fitted_copy(target: Path, name: str, original: Path) -> bool:
    return name == WARM_UP_FILE and read_records(target / name) == fitted_requests(original, read_model(target))
