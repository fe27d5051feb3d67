"""Reads the steps that embeddings and heads are made of: norms, dense layers, activations and the like."""

from collections.abc import Iterator
from contextlib import suppress

from model_modifier.bert.captures import Captures
from model_modifier.bert.draft import Draft, Parameter, parts_of
from model_modifier.bert.formulas import Formulas
from model_modifier.bert.recipe import step_pattern
from model_modifier.graph.unsupported import UnsupportedError
from model_modifier.match.matcher import Matcher
from model_modifier.match.outcomes import Bindings, Captured
from model_modifier.normal.algebra import is_multiple
from model_modifier.normal.emit import FLOAT
from model_modifier.normal.terms import Ref, operands
from model_modifier.verify.stored_values import is_stored

ROW_AXES = ("batch", "token", "channel")


def named(captured: Captured, axes: tuple[str, ...] = ROW_AXES) -> Ref:
    return Ref(captured.term, tuple(axes[slot] for slot in captured.slots))


class Steps:
    def __init__(self, formulas: Formulas) -> None:
        self._formulas = formulas
        self._matcher = Matcher(formulas.form)

    def ending_in(self, ref: Ref) -> Iterator[tuple[Draft, Ref]]:
        """Each way to read `ref` as one step, with the rows that the step reads."""
        for bindings in self._matcher.matches(step_pattern(), ref.term, tuple(map(ROW_AXES.index, ref.axes))):
            rows = named(bindings["x"])
            with suppress(UnsupportedError):
                step = self._describe(bindings)
                has_same_rows = {*rows.axes, "channel"} == {*ref.axes, "channel"}
                if has_same_rows and all(map(self._is_weight, parts_of(step, Parameter))):
                    yield step, rows
        if is_multiple(ref.term):
            yield {"op": "scale", "factor": ref.term.number}, operands(ref)[0]

    def _describe(self, bindings: Bindings) -> Draft:
        captures = Captures(self._formulas.form, bindings)
        match op := captures.label("op"):
            case "norm":
                return {"op": op} | (captures.norm("") or {})
            case "dense":
                dense = {"op": op, "units": captures.size("units"), **captures.dense("")}
                if "constant_bias" in bindings:
                    bias = self._formulas.emitter.constant([captures.number("constant_bias")], FLOAT)
                    dense["bias"] = Parameter(bias, (1,), 0, (0,))
                return dense
            case "activation":
                return {"op": op, "name": captures.label("activation")}
        numbers = (name for name, value in bindings.items() if isinstance(value, float))
        return {"op": op, **{name: captures.number(name, least=0) for name in numbers}}

    def _is_weight(self, parameter: Parameter) -> bool:
        tensor = parameter.tensor
        return self._formulas.form.is_float(tensor) and is_stored(tensor) and self._formulas.can_feed(tensor.node)
