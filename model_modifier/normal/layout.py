"""Values: terms laid out as tensors. Reshaping, transposing and broadcasting change only the layout."""

from collections.abc import Hashable, Iterable, Mapping, Sequence
from typing import NamedTuple

from model_modifier.graph.body import Tensor
from model_modifier.graph.unsupported import UnsupportedError
from model_modifier.normal.reindex import Cut, Reindexer
from model_modifier.normal.terms import Ref, Term, Terms, View
from model_modifier.shapes.sizes import Shape, Size, product, quotient, refine

Label = Hashable
"""Names a dimension while an op is worked out. Its axes are then (label, 0), (label, 1) and so on."""


class Value(NamedTuple):
    term: Term
    places: tuple[tuple[int, int], ...]
    """For each axis of the term, its dimension and its place among the axes of that dimension."""
    dims: tuple[Shape, ...]
    """The sizes of the axes that make up each dimension, outermost first. Along one that it lacks, the term repeats."""
    is_open: bool = True
    """False once several nodes read it."""

    @property
    def shape(self) -> Shape:
        return tuple(map(product, self.dims))

    @property
    def content(self) -> Hashable:
        """Equal for values that have the same elements in the same places."""
        return self.term, self.places, self.dims

    @property
    def repeats(self) -> bool:
        return len(self.places) != sum(map(len, self.dims))

    def view(self, tensor: Tensor) -> View:
        steps = tuple((dim, product(self.dims[dim][place + 1 :])) for dim, place in self.places)
        return View(tensor, steps, (0,) * len(self.dims))

    def ref(self, labels: Sequence[Label]) -> Ref:
        return Ref(self.term, tuple([(labels[dim], place) for dim, place in self.places]))


def laid_out(ref: Ref, labels: Sequence[Label], dims: Mapping[Label, Shape], is_open: bool = True) -> Value:
    places = tuple([(labels.index(label), place) for label, place in ref.axes])
    return Value(ref.term, places, tuple([dims.get(label, ()) for label in labels]), is_open)


def simple_dims(shape: Shape) -> tuple[Shape, ...]:
    return tuple([() if size == 1 else (size,) for size in shape])


def regrouped(value: Value, groups: Iterable[Sequence[tuple[int, int] | Size]]) -> Value:
    """Each new dimension is a group of old axes, given by their places, and of new ones, given by their sizes."""
    moved: dict[Hashable, tuple[int, int]] = {}
    dims = []
    for dim, group in enumerate(groups):
        members = [member for member in group if member != 1]
        moved |= {member: (dim, place) for place, member in enumerate(members)}
        dims.append(tuple([value.dims[axis[0]][axis[1]] if isinstance(axis, tuple) else axis for axis in members]))
    return Value(value.term, tuple([moved[place] for place in value.places]), tuple(dims), value.is_open)


def axes_of(value: Value, dim: int) -> list[tuple[int, int]]:
    return [(dim, place) for place in range(len(value.dims[dim]))]


class Layouts:
    """The changes of layout that may have to cut an axis."""

    def __init__(self, terms: Terms) -> None:
        self._terms = terms
        self._reindexer = Reindexer(terms)

    def given(self, tensor: Tensor, shape: Shape) -> Value:
        dims = simple_dims(shape)
        places = tuple([(dim, 0) for dim, sizes in enumerate(dims) if sizes])
        view = View(tensor, tuple([(dim, 1) for dim, _ in places]), (0,) * len(shape))
        return Value(self._terms.leaf(view, tuple([size for size in shape if size != 1])), places, dims)

    def reshape(self, value: Value, shape: Shape) -> Value:
        flat = regrouped(value, [[axis for dim in range(len(value.dims)) for axis in axes_of(value, dim)]])
        flat = self._divided(flat, 0, shape)
        groups = _runs(flat.dims[0], shape)
        return regrouped(flat, [[(0, place) for place in group] for group in groups])

    def align(self, values: Sequence[Value], labels: Sequence[Sequence[Label]]) -> tuple[list[Ref], dict[Label, Shape]]:
        """Gives the dimensions that share a label the same axes."""
        dims: dict[Label, Shape] = {}
        for value, own in zip(values, labels, strict=True):
            for label, sizes in zip(own, value.dims, strict=True):
                if sizes and dims.setdefault(label, sizes) != sizes:
                    dims[label] = _common(dims[label], sizes)
        refs = []
        for value, own in zip(values, labels, strict=True):
            for dim, label in enumerate(own):
                if value.dims[dim] and value.dims[dim] != dims[label]:
                    value = self._divided(value, dim, dims[label])
            refs.append(value.ref(own))
        return refs, dims

    def slice(self, value: Value, dim: int, start: int, length: Size) -> Value:
        """Only a dimension's outermost axis can be cut."""
        if start == 0 and length == product(value.dims[dim]):
            return value
        _, *inner = value.dims[dim]
        kept, offset = quotient(length, product(inner)), quotient(start, product(inner)) if start else 0
        if not kept or not isinstance(offset, int):
            raise UnsupportedError("it cuts across the axes that make up a dimension")
        return self._replaced(
            value, dim, [Cut(() if kept == 1 else (kept,), offset), *(Cut((size,)) for size in inner)]
        )

    def _divided(self, value: Value, dim: int, sizes: Shape) -> Value:
        """Splits the axes of a dimension so that each of `sizes` is a run of them."""
        finer = _common(value.dims[dim], sizes)
        if finer == value.dims[dim]:
            return value
        return self._replaced(value, dim, [Cut(finer[run.start : run.stop]) for run in _runs(finer, value.dims[dim])])

    def _replaced(self, value: Value, dim: int, cuts: Sequence[Cut]) -> Value:
        """Makes one cut in each axis of a dimension."""
        labels = list(range(len(value.dims)))
        ref = value.ref([label if label != dim else None for label in labels])
        sizes: Shape = ()
        for place, cut in enumerate(cuts):
            names = tuple((dim, len(sizes) + index) for index in range(len(cut.sizes)))
            if cut.sizes == (value.dims[dim][place],):
                ref = Ref(ref.term, tuple([names[0] if axis == (None, place) else axis for axis in ref.axes]))
            else:
                ref = self._reindexer.cut(ref, (None, place), cut, names)
            sizes += cut.sizes
        return laid_out(ref, labels, {**dict(enumerate(value.dims)), dim: sizes}, value.is_open)


def _common(first: Shape, second: Shape) -> Shape:
    common = refine(first, second)
    if common is None:
        raise UnsupportedError("its sizes cannot be related to those of its inputs")
    return common


def _runs(fine: Shape, coarse: Shape) -> list[range]:
    """For each coarse size, the places of the fine ones whose product it is."""
    runs, stop = [], 0
    for size in coarse:
        start = stop
        while product(fine[start:stop]) != size:
            stop += 1
        runs.append(range(start, stop))
    return runs
