"""CSV files that collect a row for each run."""

import csv
import io
from collections.abc import Mapping
from pathlib import Path

from model_modifier.errors import RefusalError
from model_modifier.evaluate.tables import read_text
from model_modifier.model.staging import staged

_FORMULA_STARTS = ("=", "+", "-", "@", "\t", "\r")


def read_results(path: Path) -> list[dict[str, str]]:
    """The rows so far. Call it before a long run, to learn early that the file is not ours to extend."""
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
    with staged(path) as new, new.open("w", encoding="utf-8", newline="") as file:
        writer = csv.DictWriter(file, list(dict.fromkeys(name for row in rows for name in row)))
        writer.writeheader()
        writer.writerows(rows)


def _as_cell(value: str | float) -> str:
    if not isinstance(value, str):
        return str(round(value, 4))
    return f"'{value}" if value.startswith(_FORMULA_STARTS) else value
