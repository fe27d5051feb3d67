"""Reads the masks and biases that a match has collected."""

import math
from collections.abc import Iterable, Iterator, Mapping
from contextlib import suppress
from dataclasses import dataclass

from model_modifier.bert.captures import Captures
from model_modifier.bert.lookups import along, dims_of
from model_modifier.graph.unsupported import UnsupportedError
from model_modifier.match.outcomes import Captured
from model_modifier.normal.form import NormalForm
from model_modifier.normal.terms import LEAF, Ref, operands

_AXES = ("batch", "head", "query", "key")


@dataclass(frozen=True)
class Mask:
    captured: Captured
    kind: str
    value: float
    is_negated: bool

    @property
    def ref(self) -> Ref:
        return Ref(self.captured.term, tuple(_AXES[slot] for slot in self.captured.slots))


def read_masks(form: NormalForm, captures: Captures, records: Iterable[Mapping]) -> tuple[Mask, ...]:
    """Without a gate that only zeroes the queries whose every key another gate has zeroed."""
    masks = [_mask(form, captures, record) for record in records]
    needed = {ref for mask in masks if mask.kind == "gate" and not mask.is_negated for ref in _needs(mask.ref)}
    return tuple(mask for mask in masks if _without_keys(form, mask) not in needed)


def _mask(form: NormalForm, captures: Captures, record: Mapping) -> Mask:
    tensors = [captures.over_heads(name, value) for name, value in record.items() if isinstance(value, Captured)]
    if len(tensors) != 1 or max(tensors[0].slots, default=0) > 3:
        raise UnsupportedError("each of its masks must be one tensor over batch, heads, queries and keys")
    value = next((value for value in record.values() if isinstance(value, float)), 1.0)
    if math.isnan(value):
        raise UnsupportedError("one of its masks is NaN")
    labels = Captures(form, dict(record))
    return Mask(tensors[0], labels.label("kind"), value, labels.label("negated", False))


def _needs(ref: Ref) -> Iterator[Ref]:
    """Terms that make `ref` zero wherever they are."""
    yield ref
    for operand in operands(ref) if ref.term.op in ("logicaland", "cast") else ():
        yield from _needs(operand)


def _without_keys(form: NormalForm, mask: Mask) -> Ref | None:
    """The x of a gate that closes where all(x == 0) over the keys."""
    node = mask.ref.term.view.tensor.node if mask.ref.term.op == LEAF else None
    if not (mask.kind == "gate" and mask.is_negated and node and node.op == "All" and not node.is_fed):
        return None
    with suppress(UnsupportedError):
        shape, dims = form.shapes.shape(node.inputs[0]), dims_of(form, mask.ref)
        if form.shapes.axes(node.inputs[1], len(shape)) == [len(shape) - 1]:
            is_zero = along(form, node.inputs[0], [*dims[: len(shape) - 1], [("key", shape[-1])]])
            if is_zero.term.op == "equal" and operands(is_zero)[1] == form.algebra.constant(0):
                return operands(is_zero)[0]
    return None
