"""Proves which rows of a BertOp's output are read, so that the op can leave the others zero.

The proof works on the normal form of the graph that follows the op. There a slice of the first row has moved through
every row-wise step, up to the op's output, and a product with a mask hides the rows where the mask is zero.
"""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace
from typing import NamedTuple

from model_modifier.bert.signs import stays_finite
from model_modifier.graph.body import SHAPE_READERS, Node, Tensor
from model_modifier.graph.normal_form import NormalForm
from model_modifier.graph.terms import LEAF, PRODUCT, Axis, Ref, Term, operands
from model_modifier.match.outcomes import Captured


class RowMask(NamedTuple):
    captured: Captured
    is_negated: bool = False


@dataclass(frozen=True)
class Rows:
    """Row 0 of each sequence, and the rows where one of some masks is not zero."""

    first: bool = False
    masks: tuple[RowMask, ...] = ()

    def __or__(self, other: "Rows") -> "Rows":
        return Rows(self.first or other.first, tuple(dict.fromkeys(self.masks + other.masks)))


@dataclass(frozen=True)
class _Use:
    """How a term depends on the op's output."""

    rows: Rows | None
    """With these computed, the term is right. None if nothing less than all rows will do."""
    own_row: tuple[Axis | None, ...] | None = None
    """The term's batch and position axes, if each of its elements needs the row at its own position too."""
    is_finite: bool = True
    """Whether it is sure to be finite where that row is zero."""

    @property
    def is_exact(self) -> bool:
        return self.rows is not None and self.own_row is None


_EVERY_ROW = _Use(None)
_MOST_MASKS = 8


class RowProof:
    """`form` must have, as outputs or as nodes, everything that may read the op.

    `too_late` are the nodes that cannot be inputs of the op.
    """

    def __init__(self, form: NormalForm, op: Node, too_late: set[Node]) -> None:
        self._form = form
        self._op = op
        self._too_late = too_late
        self._uses: dict[Term, _Use] = {}
        for term in list(form.algebra):
            if term.op == LEAF and term.view.tensor.node is op:
                self._uses[term] = self._leaf(term)
            elif any(operand.term in self._uses for operand in term.operands):
                self._uses[term] = self._combined(term)

    def rows(self) -> Rows | None:
        """None if all of them may be read."""
        form, rows = self._form, Rows()
        readers = (node for node in form.nodes if node in form.opaque and node.op not in SHAPE_READERS)
        for tensor in (*sorted(form.outputs, key=repr), *(each for node in readers for each in node.inputs)):
            if use := self._use(tensor):
                if use.rows is None or not use.is_exact:
                    return None
                rows |= use.rows
        return rows if rows != Rows() and len(rows.masks) <= _MOST_MASKS else None

    def is_changed(self, tensor: Tensor) -> bool:
        """Whether a tensor may differ from the original once only `rows()` are computed."""
        use = self._use(tensor)
        return use is not None and not use.is_exact

    def _use(self, tensor: Tensor) -> _Use | None:
        if not self._form.has_value(tensor):
            return _EVERY_ROW if tensor.node is self._op else None
        return self._uses.get(self._form.value(tensor).term)

    def _leaf(self, term: Term) -> _Use:
        view, (batch, length, _) = term.view, self._form.shapes.shape(self._op.output)
        batch_axes, row_axes = ([axis for axis, step in enumerate(view.steps) if step[0] == dim] for dim in (0, 1))
        if not row_axes:
            return _EVERY_ROW if view.offsets[1] else _Use(Rows(first=True))
        whole_batch = [] if batch == 1 else [batch]
        if [term.sizes[axis] for axis in row_axes + batch_axes] != [length, *whole_batch] or len(row_axes) != 1:
            return _EVERY_ROW
        return _Use(Rows(), (batch_axes[0] if batch_axes else None, row_axes[0]))

    def _combined(self, term: Term) -> _Use:
        rows, own_rows, partial = Rows(), set(), {}
        for position, (operand, axes) in enumerate(term.operands):
            use = self._uses.get(operand, _Use(Rows()))
            if use.rows is None:
                return _EVERY_ROW
            rows |= use.rows
            if use.own_row:
                own_rows.add(tuple(None if axis is None else axes[axis] for axis in use.own_row))
                partial[position] = use
        if not own_rows:
            return _Use(rows)
        own_row, *others = own_rows
        is_reduced = any(axis is not None and axis >= len(term.sizes) for axis in own_row)
        if others or is_reduced or len(rows.masks) > _MOST_MASKS:
            return _EVERY_ROW
        is_finite = all(each.is_finite for each in partial.values()) and stays_finite(term, partial)
        use = _Use(rows, own_row, is_finite)
        mask = next(self._masks(term, use, partial), None)
        return replace(use, rows=rows | Rows(masks=(mask,)), own_row=None) if mask else use

    def _masks(self, term: Term, use: _Use, partial: Mapping[int, _Use]) -> Iterator[RowMask]:
        """Masks such that the term is the same, wherever they are zero, whatever the row holds."""
        assert use.own_row is not None
        is_negated = term.op == "where" and list(partial) == [2]
        if term.op == "where" and list(partial) in ([1], [2]):
            candidates = [term.operands[0]]
        elif term.op == PRODUCT and use.is_finite:
            candidates = _zeros_of(Ref(term, tuple(range(len(term.sizes)))))
        else:
            return
        for candidate, axes in candidates:
            home = self._form.home(candidate)
            is_ready = home is not None and not home.is_slice and home.tensor.node not in self._too_late
            if is_ready and use.own_row[1] in axes and all(axis in use.own_row for axis in axes):
                yield RowMask(Captured(candidate, tuple(map(use.own_row.index, axes))), is_negated)


def _zeros_of(ref: Ref) -> list[Ref]:
    """Terms that make `ref` zero wherever they are, outermost first."""
    found = [ref]
    for each in found:
        if len(found) > 100:
            break
        if each.term.op == "cast":
            found += operands(each)
        elif each.term.op == PRODUCT:
            found += (
                factor for factor, exponent in zip(operands(each), each.term.weights, strict=True) if exponent > 0
            )
    return found[1:]
