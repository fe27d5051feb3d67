"""A description in the making, which holds the graph's tensors where the op will have numbers of inputs."""

import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from model_modifier.graph.body import Tensor
from model_modifier.match.outcomes import Captured
from model_modifier.normal.form import NormalForm
from model_modifier.normal.terms import Term
from model_modifier.shapes.sizes import known

Draft = dict[str, Any]
Formula = Any
"""A number, an `Operand`, or an object as docs/op.md gives it."""
Axes = tuple[str | None, ...]
"""For each dimension of a tensor, the axis that it runs along. None where its size is 1."""


@dataclass(frozen=True)
class Parameter:
    """A strided view of a weight, counted in its elements."""

    tensor: Tensor
    shape: tuple[int, ...]
    offset: int
    strides: tuple[int, ...]

    @classmethod
    def of(cls, form: NormalForm, captured: Captured, rank: int) -> "Parameter":
        view = form.source(captured.term)
        shape = tuple(map(known, form.shapes.shape(view.tensor)))
        spans = [math.prod(shape[dim + 1 :]) for dim in range(len(shape))]
        steps = zip(captured.slots, view.steps, strict=True)
        strides = {slot: spans[dim] * known(stride) for slot, (dim, stride) in steps}
        offset = sum(span * start for span, start in zip(spans, view.offsets, strict=True))
        return cls(_as_read(form, view.tensor), shape, offset, tuple(strides.get(slot, 0) for slot in range(rank)))


@dataclass(frozen=True)
class Operand:
    """A tensor that a formula reads as the model runs."""

    tensor: Tensor
    axes: Axes
    term: Term
    term_axes: Axes


def call(op: str, *of: Formula, **fields: Any) -> Formula:
    return {"op": op, "of": list(of), **fields}


def _as_read(form: NormalForm, weight: Tensor) -> Tensor:
    """The last of the names under which a weight is handed on, so that a session can feed it by any of them."""
    while len(readers := form.readers.get(weight, [])) == 1 and readers[0].op == "Identity" and not readers[0].is_fed:
        weight = readers[0].output
    return weight


def parts_of(draft: Any, kind: type) -> Iterator[Any]:
    """Each `Parameter` or each `Operand` in a part of a draft, in order."""
    if isinstance(draft, kind):
        yield draft
    elif isinstance(draft, Mapping | list):
        for part in draft.values() if isinstance(draft, Mapping) else draft:
            yield from parts_of(part, kind)


def numbered(draft: Any, inputs: Sequence[Tensor], weights: Mapping[Tensor, int]) -> Any:
    """The JSON of a part of a draft, without the fields that are None."""
    match draft:
        case Parameter():
            return {"weight": weights[draft.tensor], "offset": draft.offset, "strides": list(draft.strides)}
        case Operand():
            return {"input": inputs.index(draft.tensor), "axes": list(draft.axes)}
        case dict():
            return {name: numbered(part, inputs, weights) for name, part in draft.items() if part is not None}
        case list():
            return [numbered(part, inputs, weights) for part in draft]
        case float() if math.isinf(draft):
            return str(draft)
    return draft
