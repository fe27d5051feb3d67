"""Splits or slices an axis of a term by doing so to the tensors at its leaves.

So the heads of a projection become an axis of its kernel, and a third of a joint projection a third of its kernel.
"""

from typing import NamedTuple

from model_modifier.graph.unsupported import UnsupportedError
from model_modifier.normal.terms import LEAF, Axis, Ref, Term, Terms, View
from model_modifier.shapes.sizes import Shape, product

# A slice of a deep computation is rarely of interest, and an unrolled loop may take hundreds of them.
_SLICE_DEPTH = 40
_SPLIT_DEPTH = 200


class Cut(NamedTuple):
    """The axes that take the place of one, outermost first, and where on it they start."""

    sizes: Shape
    offset: int = 0


class Reindexer:
    def __init__(self, terms: Terms) -> None:
        self._terms = terms
        self._done: dict[tuple[Term, int, Cut], Ref] = {}

    def cut(self, ref: Ref, axis: Axis, cut: Cut, names: tuple[Axis, ...]) -> Ref:
        """`names` has one for each new axis."""
        if axis not in ref.axes:
            return ref
        is_split = product(cut.sizes) == ref.term.sizes[ref.axes.index(axis)]
        return self._cut(ref, axis, cut, names, _SPLIT_DEPTH if is_split else _SLICE_DEPTH)

    def _cut(self, ref: Ref, axis: Axis, cut: Cut, names: tuple[Axis, ...], depth: int) -> Ref:
        if axis not in ref.axes:
            return ref
        key = (ref.term, ref.axes.index(axis), cut)
        if key not in self._done:
            if not depth:
                raise UnsupportedError("it cuts an axis of too deep a computation")
            self._done[key] = self._rebuilt(*key, depth - 1)
        term, axes = self._done[key]
        renamed = (*ref.axes, *reversed(names))
        return Ref(term, tuple([renamed[number] for number in axes]))

    def _rebuilt(self, term: Term, position: int, cut: Cut, depth: int) -> Ref:
        """The old axes keep their numbers, and the new ones are -1, -2 and so on."""
        new = tuple(range(-1, -1 - len(cut.sizes), -1))
        if term.op == LEAF:
            axes: tuple = (*range(position), *new, *range(position + 1, len(term.sizes)))
            sizes = (*term.sizes[:position], *cut.sizes, *term.sizes[position + 1 :])
            result = Ref(self._terms.leaf(_moved(term.view, term, position, cut, axes), sizes), axes)
        else:
            refs = [self._cut(operand, position, cut, new, depth) for operand in term.operands]
            reduced = range(len(term.sizes), max(len(operand.axes) for operand in term.operands))
            self._terms.origin, current = term.origin, self._terms.origin
            result = self._terms.make(term.op, refs, term.weights, term.number, term.detail, tuple(reduced))
            self._terms.origin = current
        if home := self._terms.homes.get(term):
            self._terms.homes.setdefault(result.term, _moved(home, term, position, cut, result.axes))
        return result


def _moved(view: View, term: Term, position: int, cut: Cut, axes: tuple) -> View:
    dimension, stride = view.steps[position]
    offset = stride * cut.offset
    if not isinstance(offset, int):
        raise UnsupportedError("it starts at a position that is not known before it runs")
    strides = [stride * product(cut.sizes[index + 1 :]) for index in range(len(cut.sizes))]
    steps = (*view.steps, *((dimension, step) for step in reversed(strides)))
    offsets = tuple(start + offset * (index == dimension) for index, start in enumerate(view.offsets))
    is_slice = view.is_slice or product(cut.sizes) != term.sizes[position]
    return View(view.tensor, tuple(steps[axis] for axis in axes), offsets, is_slice)
