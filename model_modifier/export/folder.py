"""The folder of an export. Its record says what it was made from, and lists the files that the exporter wrote."""

import hashlib
import json
import re
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from model_modifier.errors import RefusalError
from model_modifier.model.contents import other_files
from model_modifier.model.paths import check_loadable, check_writable
from model_modifier.model.staging import staged
from model_modifier.model.stored import EXPORT_RECORD as RECORD
from model_modifier.model.stored import FINGERPRINT_FILE, GRAPH_FILES
from model_modifier.model.text_files import read_json

FROZEN_GRAPH = "frozen_graph.pb"
_DIGESTS = "files"
_USUAL_FILE = re.compile(r"(config|\w*token\w*|vocab)\.json|(vocab|merges)\.txt|[\w.]+\.model")


def holds(folder: Path, record: str, frozen: bool) -> bool:
    """Whether the export is there and still stock: a rewritten SavedModel has no fingerprint, or a linked graph."""
    marks = [FROZEN_GRAPH] if frozen else [GRAPH_FILES[0], FINGERPRINT_FILE]
    is_whole = all((folder / name).is_file() and not (folder / name).is_symlink() for name in (RECORD, *marks))
    return is_whole and _stored_record(folder) | {_DIGESTS: None} == json.loads(record) | {_DIGESTS: None}


def check_folder(folder: Path, force: bool) -> None:
    """Refuses to write where something would be lost: `force` replaces nothing but an export."""
    check_writable(folder)
    check_loadable(folder)
    if (folder / RECORD).is_file():
        if not force:
            raise RefusalError(f"{folder} holds another model already: choose a new folder, or pass --force")
        _refuse_losses(folder)
    elif folder.exists() and (folder.is_file() or any(folder.iterdir())):
        raise RefusalError(f"{folder} exists and is not an export: choose a new folder")


@contextmanager
def new_export(folder: Path, record: str) -> Iterator[Path]:
    """Yields an empty folder, which then takes the place of `folder`. `record` is a JSON object."""
    with staged(folder) as new:
        new.mkdir()
        yield new
        digests = {name: _digest(new / name) for name in other_files(new) if name != FROZEN_GRAPH}
        (new / RECORD).write_text(json.dumps(json.loads(record) | {_DIGESTS: digests}, indent=2) + "\n")
        if folder.exists():  # An export or a fine-tuning takes long, and files may have arrived since it began.
            _refuse_losses(folder)


def _refuse_losses(folder: Path) -> None:
    digests = _stored_record(folder).get(_DIGESTS)
    for name in other_files(folder):
        if name != FROZEN_GRAPH and not _is_as_exported(folder, name, digests):
            held = "holds an edited" if name in (digests or ()) else "also holds"
            raise RefusalError(f"{folder} {held} {name}, which would be lost: move that, or export elsewhere")


def _is_as_exported(folder: Path, name: str, digests: dict[str, str] | None) -> bool:
    file = folder / name
    if not (file.is_file() and (folder / RECORD).is_file()):
        return False
    if digests is not None:
        return digests.get(name) == _digest(file)
    # A record without digests was written after the export's other files.
    return bool(_USUAL_FILE.fullmatch(name)) and file.stat().st_mtime_ns <= (folder / RECORD).stat().st_mtime_ns


def _stored_record(folder: Path) -> dict[str, Any]:
    record = read_json(folder / RECORD) if (folder / RECORD).is_file() else {}
    return record if isinstance(record, dict) else {}


def _digest(file: Path) -> str:
    return hashlib.sha256(file.read_bytes()).hexdigest()
