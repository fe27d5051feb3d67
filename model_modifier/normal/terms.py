"""Terms: formulas for one element of a tensor, as a function of its position on a few axes.

Terms are interned, so two that are spelled alike are one object. They have no layout, and no axes of size 1.
"""

from collections.abc import Collection, Hashable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

from model_modifier.graph.body import Node, Tensor
from model_modifier.shapes.sizes import Shape, Size

Axis = Any
"""Any hashable name: a number within a term, a dimension's label in an op, a letter in a pattern."""

CONSTANT = "constant"
"""`number`."""
LEAF = "leaf"
"""Elements of a tensor that is taken as given; `detail` is their `View`."""
SUM = "+"
"""The sum of each operand times its weight."""
PRODUCT = "*"
"""`number` times each operand to the power of its weight."""
REDUCTIONS = frozenset({"sum", "max", "mean"})
"""Over the axes of the operand that the term itself lacks. Any other op is a function of each element."""


class View(NamedTuple):
    """Where a term's elements lie in a tensor."""

    tensor: Tensor
    steps: tuple[tuple[int, Size], ...]
    """For each axis of the term, the dimension that it moves along and its stride there."""
    offsets: tuple[int, ...]
    is_slice: bool = False


class Ref(NamedTuple):
    """A term, with a name for each of its axes."""

    term: "Term"
    axes: tuple[Axis, ...] = ()


@dataclass(frozen=True, eq=False, slots=True, repr=False)
class Term:
    op: str
    operands: tuple[Ref, ...]
    """Their axes are numbered: first the term's own, then any that it reduces."""
    weights: tuple[float, ...]
    number: float
    detail: Hashable
    sizes: Shape
    origin: Node | None
    """The first node that computed it, for messages."""

    @property
    def view(self) -> View:
        assert isinstance(self.detail, View)
        return self.detail

    def reduced_sizes(self) -> Shape:
        (operand,) = self.operands
        sizes = dict(zip(operand.axes, operand.term.sizes, strict=True))
        return tuple(sizes[axis] for axis in range(len(self.sizes), len(sizes)))


def operands(ref: Ref, reduced: Sequence[Axis] = ()) -> list[Ref]:
    """The operands of `ref`, with its names for the axes. `reduced` names those that a reduction runs over."""
    names = (*ref.axes, *reduced)
    return [Ref(term, tuple([names[axis] for axis in axes])) for term, axes in ref.term.operands]


def leaves_with(ref: Ref, axes: Collection[Axis], *, through_reductions: bool) -> Iterator[Ref]:
    """The tensors that are taken as given and have all of these axes of `ref`."""
    found = [ref] if {*axes} <= {*ref.axes} else []
    seen = {ref}
    for outer in found:
        if outer.term.op == LEAF:
            yield outer
        elif through_reductions or outer.term.op not in REDUCTIONS:
            reduced = [None] * len(outer.term.reduced_sizes()) if outer.term.op in REDUCTIONS else []
            new = [inner for inner in operands(outer, reduced) if {*axes} <= {*inner.axes} and inner not in seen]
            seen.update(new)
            found += new


class Terms:
    """Makes terms exactly as they are asked for. `Algebra` adds the rules that give them one spelling."""

    def __init__(self) -> None:
        self._interned: dict[Hashable, Term] = {}
        self.homes: dict[Term, View] = {}
        """The first tensor of the graph that holds each term. A term made in passing has none."""
        self.origin: Node | None = None
        """The node that is being lowered. Without one, a new term takes the origin of its last operand."""

    def __len__(self) -> int:
        return len(self._interned)

    def __iter__(self) -> Iterator[Term]:
        """Each comes after its operands."""
        return iter(self._interned.values())

    def constant(self, number: float) -> Ref:
        return self.make(CONSTANT, (), number=number)

    def leaf(self, view: View, sizes: Shape) -> Term:
        key = (view, sizes)
        if key not in self._interned:
            self._interned[key] = Term(LEAF, (), (), 0.0, view, sizes, view.tensor.node)
        return self._interned[key]

    def sum_of(self, addends: Sequence[tuple[Ref, float]]) -> Ref:
        if len(addends) == 1:
            return self.product_of([(addends[0][0], 1.0)], addends[0][1])
        refs, weights = zip(*addends, strict=True)
        return self.make(SUM, refs, weights)

    def product_of(self, factors: Sequence[tuple[Ref, float]], coefficient: float = 1.0) -> Ref:
        if not factors:
            return self.constant(coefficient)
        if len(factors) == 1 and factors[0][1] == 1 and coefficient == 1:
            return factors[0][0]
        refs, exponents = zip(*factors, strict=True)
        return self.make(PRODUCT, refs, exponents, coefficient)

    def make(
        self,
        op: str,
        refs: Iterable[Ref],
        weights: tuple[float, ...] = (),
        number: float = 0.0,
        detail: Hashable = None,
        reduced: Sequence[Axis] = (),
    ) -> Ref:
        refs = tuple(refs)
        sizes: dict[Axis, Size] = {}
        for term, axes in refs:
            sizes.update(zip(axes, term.sizes, strict=True))
        free = tuple([axis for axis in sizes if axis not in reduced])
        order = (*free, *(axis for axis in sizes if axis in reduced)) if reduced else free
        numbered = tuple([Ref(term, tuple(map(order.index, axes))) for term, axes in refs])
        key = (op, numbered, weights, number, detail, len(free))
        if key not in self._interned:
            own_sizes = tuple([sizes[axis] for axis in free])
            origin = self.origin or next((term.origin for term, _ in reversed(refs) if term.op != CONSTANT), None)
            self._interned[key] = Term(op, numbered, weights, number, detail, own_sizes, origin)
        return Ref(self._interned[key], free)
