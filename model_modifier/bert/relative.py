"""Reads the terms of disentangled attention, which take a row of a table for each distance."""

from collections.abc import Mapping
from typing import NamedTuple

from model_modifier.bert.captures import Captures
from model_modifier.bert.draft import Draft, Parameter
from model_modifier.bert.formulas import Formulas
from model_modifier.bert.stored import stored_copy
from model_modifier.graph.unsupported import UnsupportedError
from model_modifier.match.outcomes import Captured
from model_modifier.normal.mixing import Selection
from model_modifier.normal.terms import Ref
from model_modifier.shapes.sizes import known
from model_modifier.verify.stored_values import is_stored

_AXES = {"keys": ("query", "key"), "queries": ("key", "query")}
"""For each table, along what the rows and the columns of its index run."""


class Relative(NamedTuple):
    table: Captured
    selection: Captured
    scale: float


def read_relative(captures: Captures) -> dict[str, Relative]:
    found = {}
    for part in _AXES:
        table, selection = captures.take(f"relative_{part}"), captures.take(f"relative_{part}_selection")
        if table and selection:
            found[part] = Relative(
                captures.over_heads(f"relative_{part}", table), selection, captures.number(f"relative_{part}_scale")
            )
    return found


def describe_relative(formulas: Formulas, terms: Mapping[str, Relative]) -> Draft | None:
    draft: Draft = {}
    for part, (table, selection, scale) in terms.items():
        meaning = formulas.form.meaning(*selection)
        if not isinstance(meaning, Selection):
            raise UnsupportedError("its relative attention does not take the rows of a stored table")
        rows = known(selection.term.sizes[1])
        index = formulas.by_distance(
            Ref(meaning.indices.term, tuple(_AXES[part][axis] for axis in meaning.indices.axes))
        )
        if draft.setdefault("rows", rows) != rows:
            raise UnsupportedError("the tables of its relative attention differ in their rows")
        draft[part] = {"table": _table(formulas, table), "index": index, "scale": scale}
    return draft or None


def _table(formulas: Formulas, table: Captured) -> Parameter:
    """A graph may project the table anew for each sequence. Once is enough."""
    form, emitter = formulas.form, formulas.emitter
    if is_stored(form.source(table.term).tensor):
        return Parameter.of(form, table, 3)
    sizes = dict(zip(table.slots, map(known, table.term.sizes), strict=True))
    shape = rows, heads, width = sizes.get(0, 1), sizes.get(1, 1), sizes.get(2, 1)
    tensor = stored_copy(form, emitter, emitter.gathered(*table, rank=3), {formulas.sizes["batch"]: 1})
    return Parameter(tensor, shape, 0, (heads * width * (rows > 1), width * (heads > 1), int(width > 1)))
