"""Reads text and JSON as people save them."""

import json
from pathlib import Path
from typing import Any

from model_modifier.errors import RefusalError


def read_text(path: Path) -> str:
    """The file's UTF-8 text, with no byte-order mark and one kind of line end."""
    try:
        return path.read_text(encoding="utf-8-sig")
    except UnicodeDecodeError as error:
        line = error.object[: error.start].count(b"\n") + 1
        raise RefusalError(f"{path}:{line}: this is not UTF-8 text; save the file with the encoding UTF-8") from error


def read_json(path: Path) -> Any:
    try:
        return json.loads(read_text(path))
    except json.JSONDecodeError as error:
        raise RefusalError(f"{path}:{error.lineno}:{error.colno}: this is not valid JSON: {error.msg}") from error
