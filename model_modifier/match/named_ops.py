"""Compares a TensorFlow op that a pattern names, as in `op.Conv2D(…)`, with a node."""

from typing import Any

from model_modifier.graph.body import Node
from model_modifier.match import expressions as ex
from model_modifier.match.outcomes import TOLERANCE, is_close
from model_modifier.match.pattern_pb2 import Definition
from model_modifier.model.op_defs import defaults
from model_modifier.normal.form import NormalForm
from model_modifier.normal.layout import Value
from model_modifier.normal.terms import LEAF, Ref


def op_inputs(form: NormalForm, op: ex.Op, ref: Ref, definition: Definition) -> list[tuple[ex.Expression, Ref]] | None:
    """The inputs that are still to be matched. None unless `ref` is that op's result, with its literal inputs."""
    if ref.term.op != LEAF:
        return None
    node, port = tensor = ref.term.view.tensor
    if (node.op, port, len(node.inputs)) != (op.name, op.port, len(op.operands)) or not node.is_pure:
        return None
    if _named(form.value(tensor), op.axes) != ref or not _has_attributes(node, definition):
        return None
    pairs: list[tuple[ex.Expression, Ref]] = []
    for expression, given in zip(op.operands, node.inputs, strict=True):
        match expression:
            case ex.Literal(value=wanted) if _is_same(form.literal(given), wanted):
                pass
            case ex.Take(axes=axes) | ex.Use(axes=axes) if form.has_value(given) and (
                named := _named(form.value(given), axes)
            ):
                pairs.append((expression, named))
            case _:
                return None
    return pairs


def _named(value: Value, axes: ex.Axes) -> Ref | None:
    """None unless each dimension of the value is one axis."""
    if len(value.dims) != len(axes) or value.repeats or any(len(sizes) > 1 for sizes in value.dims):
        return None
    return Ref(value.term, tuple(axes[dim] for dim, _ in value.places))


def _has_attributes(node: Node, definition: Definition) -> bool:
    """An attribute that the definition leaves out must have its default, unless it is a type or a count of inputs."""
    wanted = {**defaults(node.op), **definition.attr}
    return all(
        wanted[name] == value if name in wanted else value.HasField("type") or bool(value.list.type) or name == "N"
        for name, value in node.attributes().items()
    )


def _is_same(found: Any, wanted: Any) -> bool:
    if isinstance(found, list) and isinstance(wanted, list):
        return len(found) == len(wanted) and all(map(_is_same, found, wanted))
    if isinstance(found, float) and isinstance(wanted, float):
        return is_close(found, wanted, TOLERANCE)
    return bool(found == wanted)
