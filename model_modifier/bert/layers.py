"""Reads matches as encoder layers, and joins those that one BertOp can compute into runs."""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, replace

import tensorflow as tf

from model_modifier.bert.captures import Captures
from model_modifier.bert.draft import Draft
from model_modifier.bert.masks import Mask, read_masks
from model_modifier.bert.relative import Relative, read_relative
from model_modifier.graph.body import Tensor
from model_modifier.graph.unsupported import UnsupportedError
from model_modifier.match.outcomes import Bindings, Captured
from model_modifier.match.recipes import CheckedRecipe
from model_modifier.match.search import Occurrence
from model_modifier.normal.form import NormalForm
from model_modifier.normal.terms import Term
from model_modifier.op import format_1
from model_modifier.op.node import OP

_TOKENS = 1
"""Their place among the axes of a layer's input."""
_NEEDED = {
    "input",
    *(f"{part}_kernel" for part in ("query", "key", "value", "attention", "intermediate", "output")),
}


@dataclass(frozen=True, eq=False)
class Layer:
    occurrence: Occurrence
    input: Captured
    hidden_size: int
    masks: tuple[Mask, ...]
    draft: Draft
    """All of its description but the masks, which layers share, and the fields below."""
    rotation: Captured | None
    relative: dict[str, Relative]
    row_factor: Captured | None
    """Multiplies each row of the attention's output, as a mask of the queries does."""
    is_first_only: bool
    """Whether it has the first query alone, and so gives one row."""


def check_target(recipe: CheckedRecipe) -> None:
    """A recipe for BertOp describes one layer."""
    has_captures = recipe.pattern.captures.keys() >= _NEEDED or format_1.capture_names(recipe)
    if recipe.target.op == OP and not (has_captures and recipe.pattern.root.rank == 3):
        raise recipe.refusal(
            "a BertOp needs a layer's input and its parameters, captured under the names of the built-in pattern"
        )


def read_layer(form: NormalForm, recipe: CheckedRecipe, occurrence: Occurrence) -> Layer:
    """Raises `UnsupportedError`, with the reason, if BertOp cannot compute it."""
    if not form.is_float(result := occurrence.results[0]):
        name = tf.as_dtype(result.dtype).name
        raise UnsupportedError(f"it computes in {name}, more exactly than BertOp can. Export it in float32")
    bindings = _named_bindings(recipe, occurrence.bindings)
    layer_input = bindings.get("input")
    first_row, row_factor = bindings.pop("first_row", None), bindings.pop("row_factor", None)
    if not isinstance(layer_input, Captured) or not _keeps_shape(
        occurrence, layer_input, is_first_only=bool(first_row)
    ):
        raise UnsupportedError("its result does not have the shape of its input")
    if first_row:
        occurrence = _with_slice(form, occurrence, first_row, layer_input)
    captures = Captures(form, bindings, recipe.pattern.declared)
    draft, rotation, relative = _describe(captures), captures.take("rotation"), read_relative(captures)
    if row_factor and draft["attention"]["output_norm"]:
        raise UnsupportedError("it masks the result of its attention before that is normed")
    if captures.unread:
        raise UnsupportedError(f"BertOp has no use for its `{min(captures.unread)}`")
    masks = read_masks(form, captures, bindings.get("masks") or ())
    hidden_size = captures.size("hidden")
    return Layer(occurrence, layer_input, hidden_size, masks, draft, rotation, relative, row_factor, bool(first_row))


def _describe(captures: Captures) -> Draft:
    place = "norm_before" if captures.label("norm_first", False) else "norm_after"

    def surroundings(part: str) -> Draft:
        norms = {place: captures.norm(part), "output_norm": captures.norm(f"{part}result_")}
        return norms | {"layer_scale": captures.parameter(f"{part}layer_scale", 1)}

    heads, group = captures.size("heads"), captures.size("group")
    attention = {
        "heads": heads * group,
        "key_value_heads": heads if group > 1 else None,
        "head_size": captures.size("head_size"),
        "scale": captures.number("scale"),
        **{part: captures.dense(f"{part}_", outputs=2) for part in ("query", "key", "value")},
        "output": captures.dense("attention_", inputs=2),
        **{name: captures.norm(f"{name}_", rank=2) for name in ("query_norm", "key_norm")},
        **surroundings("attention_"),
    }
    gate = captures.dense("gate_")
    feed_forward = {
        "size": captures.size("intermediate"),
        "up": captures.dense("intermediate_"),
        "gate": gate if gate["kernel"] else None,
        "activation": captures.label("activation"),
        "down": captures.dense("output_"),
        **surroundings("output_"),
    }
    if not captures.label("norm_first", False) and not (attention[place] and feed_forward[place]):
        raise UnsupportedError("the recipe does not say what its `attention_epsilon` and `output_epsilon` are")
    return {"attention": attention, "feed_forward": feed_forward}


def _named_bindings(recipe: CheckedRecipe, bindings: Bindings) -> Bindings:
    """Under the names of the built-in pattern. What the target states holds over what the pattern found."""
    if names := format_1.capture_names(recipe):
        others = {name: value for name, value in bindings.items() if not isinstance(value, Captured)}
        named = others | {name: bindings.get(own) for name, own in names.items()}
    else:
        named = dict(bindings)
    stated = recipe.bound_target(bindings).attr
    return named | {format_1.TARGET_ATTRIBUTES.get(name, name): stated[name] for name in stated}


def _keeps_shape(occurrence: Occurrence, layer_input: Captured, *, is_first_only: bool) -> bool:
    sizes = dict(zip(layer_input.slots, layer_input.term.sizes, strict=True))
    if is_first_only:
        sizes.pop(_TOKENS, None)
    return sizes == dict(zip(occurrence.slots, occurrence.term.sizes, strict=True))


def _with_slice(form: NormalForm, occurrence: Occurrence, row: Captured, rows: Captured) -> Occurrence:
    """The match, with the node that takes the first row of its input. Raises `UnsupportedError` if none does."""
    slicing = form.source(row.term).tensor
    kept = [rows.slots.index((0, 2)[slot]) for slot in row.slots]
    if form.first_elements(row.term) != (rows.term, tuple(kept)):
        raise UnsupportedError("its queries come from another row than the first, which BertOp cannot compute")
    return replace(occurrence, nodes=occurrence.nodes | {slicing.node}, given=occurrence.given - {row.term})


def join_runs(form: NormalForm, layers: Sequence[Layer]) -> list[list[Layer]]:
    """A run is cut where something else reads a layer's result."""
    holders: dict[Term, list[Tensor]] = defaultdict(list)
    for tensor, value in form.computed():
        holders[value.term].append(tensor)
    runs: list[list[Layer]] = []
    ending_in: dict[Term, list[Layer]] = {}
    for layer in layers:
        run = ending_in.pop(layer.input.term, None)
        continues = run is not None and not run[-1].is_first_only and run[-1].occurrence.slots == layer.input.slots
        if run is None or not continues or _is_read(form, holders[layer.input.term], layer):
            runs.append(run := [])
        run.append(layer)
        ending_in[layer.occurrence.term] = run
    return runs


def _is_read(form: NormalForm, holders: list[Tensor], layer: Layer) -> bool:
    """Whether anything but `layer` reads the tensors that hold its input."""
    own = {tensor.node for tensor in holders}
    readers = (reader for tensor in holders for reader in form.readers.get(tensor, ()))
    return not form.outputs.isdisjoint(holders) or any(
        reader not in own and reader not in layer.occurrence.nodes for reader in readers
    )
