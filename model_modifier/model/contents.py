"""Tells the files that make up a model from those that lie beside them, such as its assets and its tokenizer."""

import filecmp
import os
import re
from collections.abc import Collection, Iterator
from pathlib import Path

from model_modifier.errors import RefusalError
from model_modifier.model.paths import dangling_link, real_path
from model_modifier.model.stored import EXPORT_RECORD, FINGERPRINT_FILE, GRAPH_FILES, KERAS_FILE, graph_file_in

CHECKPOINT_FILE = re.compile(r"variables/variables\.(index|data-\d+-of-\d+)")
_DESCRIPTIONS = (FINGERPRINT_FILE, KERAS_FILE, EXPORT_RECORD, "debug/saved_model_debug_info.pb")


def carried_files(source: Path) -> dict[str, Path]:
    """What a folder that is written from the model at `source` gets a copy of, by relative name. Links are followed."""
    if source.is_dir():
        # The fingerprint is a hash of the old graph, and TensorFlow loads a model without one.
        folder, left_out = source, {*GRAPH_FILES, FINGERPRINT_FILE}
        entries = [entry for entry in sorted(folder.iterdir()) if entry.name not in left_out]
    else:
        folder = source.parent
        entries = [folder / name for name in ("variables", "assets", "assets.extra", KERAS_FILE)]
        entries = list(filter(os.path.lexists, entries))
    files = (file for entry in entries for file in _follow(entry, {real_path(folder)}))
    return {file.relative_to(folder).as_posix(): file for file in files}


def other_files(folder: Path) -> Iterator[str]:
    """The relative name of each file and link below `folder` that is not the model's graph or weights."""
    graph_file = graph_file_in(folder)
    for parent, folders, files in os.walk(folder, onerror=_raise):
        folders.sort()
        links = [name for name in folders if os.path.islink(Path(parent, name))]
        for path in (Path(parent, name) for name in sorted(files + links)):
            name = path.relative_to(folder).as_posix()
            if path != graph_file and name not in _DESCRIPTIONS and not CHECKPOINT_FILE.fullmatch(name):
                yield name


def have_same_bytes(first: Path, second: Path) -> bool:
    filecmp.clear_cache()
    return first.is_file() and second.is_file() and filecmp.cmp(first, second, shallow=False)


def _follow(path: Path, above: Collection[Path]) -> Iterator[Path]:
    if os.path.isfile(path):
        yield path
    elif not os.path.isdir(path):
        if path.is_symlink() and not os.path.exists(path):
            raise dangling_link(path)
        raise RefusalError(f"{path} is neither a file nor a folder, so it cannot be copied. Move it out of the model.")
    elif any(folder.is_relative_to(real_path(path)) for folder in above):
        raise RefusalError(f"{path} links to a folder that holds it, so it cannot be copied. Remove the link.")
    else:
        for entry in sorted(path.iterdir()):
            yield from _follow(entry, {*above, real_path(path)})


def _raise(error: OSError) -> None:
    raise error
