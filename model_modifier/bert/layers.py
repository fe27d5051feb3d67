"""Reads matches as encoder layers, and joins those that one BertOp can compute into runs."""

import math
from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import tensorflow as tf
from tensorflow.core.framework.attr_value_pb2 import AttrValue
from tensorflow.core.framework.node_def_pb2 import NodeDef

from model_modifier.graph.body import Tensor
from model_modifier.graph.unsupported import UnsupportedError
from model_modifier.match.outcomes import Captured
from model_modifier.match.pattern_pb2 import Capture
from model_modifier.match.recipes import CheckedRecipe
from model_modifier.match.search import Occurrence
from model_modifier.normal.emit import FLOAT
from model_modifier.normal.form import NormalForm
from model_modifier.normal.terms import Term
from model_modifier.settings import OP
from model_modifier.shapes.sizes import known

PARAMETER_RANKS = (3, 2, 3, 2, 3, 2, 3, 1, 1, 1, 2, 1, 2, 1, 1, 1)
_NO_LABEL = AttrValue()


@dataclass(frozen=True)
class Mask:
    captured: Captured
    kind: str
    value: float
    is_negated: bool


@dataclass(frozen=True)
class Parameter:
    """A strided view of a tensor, counted in its elements."""

    tensor: Tensor
    shape: tuple[int, ...]
    offset: int
    strides: tuple[int, int, int]


@dataclass(frozen=True, eq=False)
class Layer:
    occurrence: Occurrence
    input: Captured
    masks: tuple[Mask, ...]
    parameters: tuple[Parameter | None, ...]
    target: NodeDef
    """With the attributes that the recipe binds."""


def check_target(recipe: CheckedRecipe) -> None:
    """A recipe for BertOp describes one layer, as `recipes/bert_op.textproto` does."""
    if recipe.target.op != OP:
        return
    names, pattern = list(recipe.target.input), recipe.pattern
    captures = [pattern.captures.get(name) for name in names[:1] + names[2:]]
    ranks = tuple(len(each.size) if each and each.kind != Capture.NUMBER else None for each in captures)
    if ranks != (3, *PARAMETER_RANKS) or names[1] not in pattern.lists or pattern.root.rank != 3:
        raise recipe.refusal(
            "a BertOp must read a layer's input, its list of masks and its sixteen parameters, "
            "as util/fused_bert_node_def.pbtxt does"
        )


def read_layer(form: NormalForm, recipe: CheckedRecipe, occurrence: Occurrence) -> Layer:
    """Raises `UnsupportedError`, with the reason, if BertOp cannot compute it."""
    dtype = occurrence.results[0].dtype
    if dtype != FLOAT:
        raise UnsupportedError(f"it computes in {tf.as_dtype(dtype).name}, and BertOp takes float32")
    layer_input, records, *parameters = map(occurrence.bindings.get, recipe.target.input)
    if not isinstance(layer_input, Captured) or layer_input.term.sizes != _permuted(occurrence, layer_input):
        raise UnsupportedError("its result does not have the shape of its input")
    target = recipe.bound_target(occurrence.bindings)
    for name, attr in target.attr.items():
        if not math.isfinite(attr.f) or (name.endswith("epsilon") and attr.f < 0):
            raise UnsupportedError(f"its {name} is {attr.f:.6g}, which BertOp does not take")
    return Layer(
        occurrence,
        layer_input,
        tuple(map(_mask, records or ())),
        tuple(each and _parameter(form, each) for each in parameters),
        target,
    )


def _permuted(occurrence: Occurrence, captured: Captured) -> tuple | None:
    sizes = dict(zip(occurrence.slots, occurrence.term.sizes, strict=True))
    return tuple(map(sizes.get, captured.slots)) if len(sizes) == len(captured.slots) else None


def _mask(record: Mapping) -> Mask:
    tensors = [each for each in record.values() if isinstance(each, Captured)]
    if len(tensors) != 1 or max(tensors[0].slots, default=0) > 3:
        raise UnsupportedError("each of its masks must be one tensor over batch, heads, queries and keys")
    value = next((each for each in record.values() if isinstance(each, float)), 1.0)
    kind, negated = (
        each if isinstance(each, AttrValue) else _NO_LABEL for each in map(record.get, ("kind", "negated"))
    )
    return Mask(tensors[0], kind.s.decode(errors="replace"), value, negated.b)


def _parameter(form: NormalForm, captured: Captured) -> Parameter:
    view = form.source(captured.term)
    shape = tuple(map(known, form.shapes.shape(view.tensor)))
    spans = [math.prod(shape[dim + 1 :]) for dim in range(len(shape))]
    strides = {slot: spans[dim] * known(stride) for slot, (dim, stride) in zip(captured.slots, view.steps, strict=True)}
    offset = sum(span * each for span, each in zip(spans, view.offsets, strict=True))
    return Parameter(view.tensor, shape, offset, (strides.get(0, 0), strides.get(1, 0), strides.get(2, 0)))


def join_runs(form: NormalForm, layers: Sequence[Layer]) -> list[list[Layer]]:
    """A run is cut where the layers differ, and where something else reads one's result."""
    holders: dict[Term, list[Tensor]] = defaultdict(list)
    for tensor, value in form.computed():
        holders[value.term].append(tensor)
    runs: list[list[Layer]] = []
    ending_in: dict[Term, list[Layer]] = {}
    for layer in layers:
        run = ending_in.pop(layer.input.term, None)
        if run is None or not _continues(run[-1], layer) or _is_read(form, holders[layer.input.term], layer):
            runs.append(run := [])
        run.append(layer)
        ending_in[layer.occurrence.term] = run
    return runs


def _continues(previous: Layer, layer: Layer) -> bool:
    has_same_layout = previous.occurrence.slots == layer.input.slots
    return has_same_layout and previous.masks == layer.masks and previous.target == layer.target


def _is_read(form: NormalForm, holders: list[Tensor], layer: Layer) -> bool:
    """Whether anything but `layer` reads the tensors that hold its input."""
    own = {tensor.node for tensor in holders}
    readers = (reader for tensor in holders for reader in form.readers.get(tensor, ()))
    return not form.outputs.isdisjoint(holders) or any(
        reader not in own and reader not in layer.occurrence.nodes for reader in readers
    )
