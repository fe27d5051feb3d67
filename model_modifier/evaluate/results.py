"""Writes results, chiefly CSV files that collect a row for each run."""

import csv
import io
from collections.abc import Mapping
from contextlib import AbstractContextManager
from pathlib import Path

from model_modifier.errors import RefusalError
from model_modifier.model.paths import check_writable
from model_modifier.model.staging import staged
from model_modifier.model.text_files import read_text

_FORMULA_STARTS = ("=", "+", "-", "@", "\t", "\r")


def read_results(path: Path) -> list[dict[str, str]]:
    """The rows so far. Call it before a long run, to learn early that the file is not ours to extend."""
    check_file(path)
    if not path.exists():
        return []
    reader = csv.DictReader(io.StringIO(read_text(path)))
    columns, rows = reader.fieldnames or ["model"], list(reader)
    if columns[0] != "model" or len(set(columns)) < len(columns) or any(None in row for row in rows):
        raise RefusalError(f"{path} is not a comma-separated table of earlier results: move it, or write elsewhere")
    return rows


def append_result(path: Path, model: str, cells: Mapping[str, str | float]) -> None:
    """Adds a row, and any columns that the file lacks."""
    new_row = {name: _as_cell(value) for name, value in {"model": model, **cells}.items()}
    rows = [*read_results(path), new_row]
    table = io.StringIO()
    writer = csv.DictWriter(table, list(dict.fromkeys(name for row in rows for name in row)), lineterminator="\n")
    writer.writeheader()
    writer.writerows(rows)
    write_text(path, table.getvalue())


def write_text(path: Path, text: str) -> None:
    with new_file(path) as new:
        new.write_text(text, encoding="utf-8")


def new_file(path: Path) -> AbstractContextManager[Path]:
    """A path to fill, which then takes the place of the file at `path`."""
    check_file(path)
    return staged(path)


def check_file(path: Path) -> None:
    """Refuses a path that cannot be written as a file."""
    if path.exists() and not path.is_file():
        raise RefusalError(f"{path} is not a file: name a file to write")
    check_writable(path)


def _as_cell(value: str | float) -> str:
    if not isinstance(value, str):
        return str(round(value, 4))
    return f"'{value}" if value.startswith(_FORMULA_STARTS) else value
