"""Reads texts and tables as people save them. A malformed row is refused with its file and line."""

import csv
import io
import re
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

from model_modifier.errors import RefusalError
from model_modifier.model.text_files import read_text
from model_modifier_runtime.tokens import Text

_DELIMITERS = "\t,;|"
_HEADER_LINES = 10
_SWALLOWED_ROW = re.compile(r"\n[^\t\n]+\t")
_QUOTED_CELL = re.compile(r'(?<![^\t\n])"[^"\t]*(?:""[^"\t]*)*"(?![^\t\n])')


@dataclass(frozen=True)
class Row:
    place: str
    cells: Mapping[str, str]


def read_texts(path: Path) -> list[Text]:
    """One text or tab-separated pair a line. Blank lines hold no text."""
    texts: list[Text] = []
    for number, line in enumerate(read_text(path).split("\n"), 1):
        cells = [cell.strip() for cell in line.strip().split("\t")]
        if len(cells) > 2:
            raise RefusalError(f"{path}:{number}: {len(cells)} tab-separated fields; a line holds one text or a pair")
        if cells[0]:
            texts.append((cells[0], cells[1]) if len(cells) == 2 else cells[0])
    if not texts:
        raise RefusalError(f"{path} holds no text")
    return texts


def has_columns(path: Path, columns: Mapping[str, Sequence[str]]) -> bool:
    """Whether one of the first lines is a header with these columns."""
    lines = read_text(path).split("\n", _HEADER_LINES)[:_HEADER_LINES]
    return next(_headers(lines, columns), None) is not None


def read_table(path: Path, columns: Mapping[str, Sequence[str]]) -> list[Row]:
    """The rows below the header. `columns` gives, for each cell to be returned, the headings that it may have."""
    lines = read_text(path).split("\n")
    start, delimiter, positions = _find_header(path, lines, columns)
    records = _records(path, lines, start, delimiter)
    _, header = next(records)
    rows = []
    for place, cells in records:
        if any(_SWALLOWED_ROW.search(cell) for cell in cells):
            raise RefusalError(
                f"{place}: a cell holds the rows below it, as when a spreadsheet opens a file with an unbalanced "
                "quote; use the original file"
            )
        if len(cells) <= max(positions.values()) or any(cells[len(header) :]):
            raise RefusalError(f"{place}: {len(cells)} fields, but the header has {len(header)}")
        for name, position in positions.items():
            if not cells[position]:
                raise RefusalError(f"{place}: the column {header[position]!r} is empty; it must hold the {name}")
        rows.append(Row(place, {name: cells[position] for name, position in positions.items()}))
    if not rows:
        raise RefusalError(f"{path} has no rows below its header")
    return rows


def _find_header(path: Path, lines: list[str], columns: Mapping[str, Sequence[str]]) -> tuple[int, str, dict[str, int]]:
    """The header's index among the lines, its delimiter, and each column's position."""
    for index, delimiter, found in _headers(lines, columns):
        if sum(name is not None for name in found) > len(columns):
            raise RefusalError(f"{path}:{index + 1}: two columns have the same meaning; remove one")
        _check_titles(path, lines[:index], delimiter, len(columns))
        return index, delimiter, {name: found.index(name) for name in columns}
    expected = ", ".join(repr(headings[0]) for headings in columns.values())
    raise RefusalError(f"{path}:1: expected a header with the columns {expected}")


def _headers(lines: list[str], columns: Mapping[str, Sequence[str]]) -> Iterator[tuple[int, str, list[str | None]]]:
    """Each line that names all of the columns, with its delimiter and the column that each cell names."""
    names = {_plain(heading): name for name, headings in columns.items() for heading in headings}
    for index, line in enumerate(lines):
        for delimiter in _DELIMITERS:
            found = [names.get(_plain(cell)) for cell in line.split(delimiter)]
            if set(found) >= set(columns):
                yield index, delimiter, found


def _check_titles(path: Path, lines: list[str], delimiter: str, width: int) -> None:
    """Refuses a row that lies above the header, as after sorting: it has a label and fills the columns."""
    for number, line in enumerate(lines, 1):
        cells = [cell.strip(' "') for cell in line.split(delimiter) if cell.strip()]
        if len(cells) >= width and {"0", "1"} & set(cells):
            raise RefusalError(f"{path}:{number}: a row lies above the header; move the header to the top")


def _records(path: Path, lines: list[str], start: int, delimiter: str) -> Iterator[tuple[str, list[str]]]:
    """The place and cells of each row that is not blank, from line `start` on."""
    text = "\n".join(lines[start:])
    quote = None if delimiter == "\t" and _quotes_are_text(text) else '"'
    reader = csv.reader(io.StringIO(text), delimiter=delimiter, quotechar=quote, strict=True)
    line = start + 1
    try:
        for cells in reader:
            if "".join(cells).strip():
                yield f"{path}:{line}", [cell.strip() for cell in cells]
            line = start + reader.line_num + 1
    except csv.Error as error:
        raise RefusalError(f"{path}:{line}: {error}; check this row's quotes") from error


def _quotes_are_text(table: str) -> bool:
    """GLUE's quotes are text: unbalanced, or set off by spaces. A spreadsheet's enclose whole cells."""
    if table.startswith('"'):
        return False
    is_spaced = all(cell[1] == cell[-2] == " " and '""' not in cell for cell in _QUOTED_CELL.findall(table))
    return is_spaced or '"' in _QUOTED_CELL.sub("", table)


def _plain(heading: str) -> str:
    return re.sub(r"[\W_]", "", heading).casefold()
