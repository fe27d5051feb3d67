"""Proves which rows of a BertOp's output are read, so that the op can leave the others zero.

The proof works on the normal form of the graph that follows the op. There a slice of the first row has moved through
every row-wise step, up to the op's output, and a product with a mask hides the rows where the mask is zero.
"""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from itertools import islice
from typing import NamedTuple

from model_modifier.bert.signs import divisors, stays_finite
from model_modifier.graph.body import SHAPE_READERS, Node, Tensor
from model_modifier.match.outcomes import Captured
from model_modifier.normal.algebra import weighted
from model_modifier.normal.form import NormalForm
from model_modifier.normal.terms import LEAF, PRODUCT, Axis, Ref, Term, operands

RowAxes = tuple[Axis | None, ...]
"""A term's batch axis, or None if the batch is 1, and its position axis."""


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
    """Those that it needs, apart from `own_row`. None if nothing less than all rows will do."""
    own_row: RowAxes | None = None
    """Set if each of its elements needs the row at its own position too."""
    is_finite: bool = True
    """Whether it is sure to be finite where that row is zero."""

    @property
    def sufficient(self) -> Rows | None:
        """The rows with which all of the term's elements are right."""
        return None if self.own_row else self.rows


_EVERY_ROW = _Use(None)
_MOST_MASKS = 8
_MOST_FACTORS = 100


class RowProof:
    """`form` must have, as outputs or as nodes, everything that may read the op.

    `can_feed` tells whether a node's result may become an input of the op. `picked` are the nodes whose one row the
    op itself will pick, and so computes in any case.
    """

    def __init__(self, form: NormalForm, op: Node, can_feed: Callable[[Node], bool], picked: set[Node]) -> None:
        self._form = form
        self._op = op
        self._can_feed = can_feed
        self._picked = picked
        self._uses: dict[Term, _Use] = {}
        for term in form.algebra:
            if term.op == LEAF and term.view.tensor.node is op:
                self._uses[term] = self._leaf(term)
            elif any(operand.term in self._uses for operand in term.operands):
                self._uses[term] = self._combined(term)
        self.rows = self._rows_read()
        """None if all of them may be read."""

    def is_changed(self, tensor: Tensor) -> bool:
        """Whether a tensor may differ from the original once only `rows` are computed."""
        use = self._use(tensor)
        if self.rows is None or use is None:
            return False
        return use.sufficient is None or self.rows | use.sufficient != self.rows

    def _rows_read(self) -> Rows | None:
        form, rows = self._form, Rows()
        opaque = form.opaque - self._picked
        readers = (node for node in form.nodes if node in opaque and node.op not in SHAPE_READERS)
        for tensor in (*sorted(form.outputs, key=repr), *(read for node in readers for read in node.inputs)):
            if use := self._use(tensor):
                if use.sufficient is None:
                    return None
                rows |= use.sufficient
        return rows if (rows != Rows() or self._picked) and len(rows.masks) <= _MOST_MASKS else None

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
        is_finite = all(use.is_finite for use in partial.values()) and stays_finite(term, partial)
        if mask := next(self._masks(term, own_row, list(partial), is_finite), None):
            return _Use(rows | Rows(masks=(mask,)))
        # A later step can make x / 0 finite again, as tanh does, but not 0 / 0.
        return _Use(rows, own_row, is_finite and stays_finite(term, divisors(term)))

    def _masks(self, term: Term, own_row: RowAxes, partial: list[int], is_finite: bool) -> Iterator[RowMask]:
        """Masks such that the term is the same, wherever they are zero, whatever its `partial` operands hold."""
        if term.op == "where" and partial in ([1], [2]):
            candidates, is_negated = [term.operands[0]], partial == [2]
        elif term.op == PRODUCT and is_finite:
            candidates, is_negated = list(islice(_zeros_of(term), _MOST_FACTORS)), False
        else:
            return
        _, position = own_row
        for candidate, axes in candidates:
            home = self._form.home(candidate)
            is_over_rows = position in axes and all(axis in own_row for axis in axes)
            if is_over_rows and home is not None and not home.is_slice and self._can_feed(home.tensor.node):
                yield RowMask(Captured(candidate, tuple(map(own_row.index, axes))), is_negated)


def _zeros_of(term: Term) -> Iterator[Ref]:
    """Terms that make `term` zero wherever they are, outermost first."""
    queue = [Ref(term, tuple(range(len(term.sizes))))]
    for ref in queue:
        if ref.term.op == "cast":
            inner = operands(ref)
        elif ref.term.op == PRODUCT:
            inner = [factor for factor, exponent in weighted(ref) if exponent > 0]
        else:
            continue
        yield from inner
        queue += inner
