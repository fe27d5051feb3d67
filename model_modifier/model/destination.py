"""Decides whether a model may be written to a path."""

import os
from pathlib import Path

from model_modifier.errors import RefusalError
from model_modifier.model.reading import read_model
from model_modifier.model.stored import FINGERPRINT_FILE, GRAPH_FILES, KERAS_FILE, graph_file_in, names_a_graph_file

_MODEL_PARTS = {*GRAPH_FILES, FINGERPRINT_FILE, KERAS_FILE, "variables", "assets", "assets.extra", "debug"}


def check_destination(source: str | os.PathLike[str], out: str | os.PathLike[str], *, force: bool = False) -> None:
    """Refuses an `out` whose writing would harm the model at `source`, or destroy anything but an older model."""
    source, out = Path(source), Path(out)
    target = real_path(out)
    _protect_source(source, out, target)
    if target.exists():
        if not force:
            raise RefusalError(f"{out} exists. Choose another path, or pass --force to replace it.")
        if cause := _other_file(target) if names_a_graph_file(out) else _other_contents(target, source):
            raise RefusalError(f"{out} {cause}, and --force replaces only a model. Choose another path.")
    check_writable(out)


def check_writable(out: Path) -> None:
    folder = next(parent for parent in real_path(out).parents if parent.exists())
    if not folder.is_dir() or not os.access(folder, os.W_OK | os.X_OK):
        raise RefusalError(f"Cannot write {out}: {folder} is not a writable folder. Choose another path.")


def real_path(path: Path) -> Path:
    """Like `Path.resolve`, but a loop of links is left for the file system to report."""
    return Path(os.path.realpath(path))


def _protect_source(source: Path, out: Path, target: Path) -> None:
    root = real_path(source)
    # A folder's entries may be links to other places; a graph file alone relies on the variables beside it.
    entries = list(source.iterdir()) if source.is_dir() else [source.parent / "variables"]
    # A new graph file may lie beside the old one, to be linked in its place.
    is_sibling = target.parent == root and names_a_graph_file(out) and target.name not in _MODEL_PARTS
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
    entries = sorted(target.iterdir())
    if entries and not graph_file_in(target):
        return "is not a SavedModel"
    # What lies beside the source, such as its tokenizer, was copied here with it and will be again.
    extras = (each for entry in entries if entry.name not in _MODEL_PARTS for each in (entry, *entry.rglob("*")))
    if stray := next((each for each in extras if not (source / each.relative_to(target)).exists()), None):
        return f"also holds {stray.relative_to(target)}"
    return None
