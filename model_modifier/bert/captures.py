"""Reads what a pattern has captured as parameters, norms, numbers and sizes."""

import math
from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from tensorflow.core.framework.attr_value_pb2 import AttrValue

from model_modifier.bert.draft import Draft, Parameter
from model_modifier.graph.unsupported import UnsupportedError
from model_modifier.match.outcomes import Bindings, Captured, SizeOf
from model_modifier.match.pattern_pb2 import Capture
from model_modifier.normal.form import NormalForm
from model_modifier.normal.terms import CONSTANT, LEAF, SUM, Ref, operands
from model_modifier.shapes.sizes import known


class Captures:
    """A match's bindings, as the fields of a description. `declared` are the pattern's captures, if it has heads."""

    def __init__(self, form: NormalForm, bindings: Bindings, declared: Mapping[str, Capture] | None = None) -> None:
        sizes = {name: list(capture.size) for name, capture in (declared or {}).items()}
        self._groups = {name: own.index("group") for name, own in sizes.items() if "group" in own}
        """The place of the axis that runs over a group of heads. It follows the axis of the groups."""
        self._form = form
        self._bindings = bindings
        self.unread = {name for name, value in bindings.items() if isinstance(value, Captured) and name != "input"}

    def parameter(self, name: str, rank: int) -> Parameter | None:
        """The groups, and the heads within each, become one axis."""
        return self._parameter(name, self.take(name), rank)

    def take(self, name: str) -> Captured | None:
        self.unread.discard(name)
        return self._bindings.get(name)

    def over_heads(self, name: str, captured: Captured) -> Captured:
        """With one axis for all heads. Raises `UnsupportedError` if it has two, or varies along only one of them."""
        group = self._groups.get(name)
        if group is None:
            return captured
        if {group - 1, group} & {*captured.slots} and min(self.size("heads"), self.size("group")) > 1:
            raise UnsupportedError(f"its {name} differs between heads that share their keys")
        return Captured(captured.term, tuple(slot - (slot >= group) for slot in captured.slots))

    def _parameter(self, name: str, captured: Captured | None, rank: int) -> Parameter | None:
        group = self._groups.get(name)
        if captured is None or group is None:
            return captured and Parameter.of(self._form, captured, rank)
        parameter = Parameter.of(self._form, captured, rank + 1)
        strides, size = list(parameter.strides), 1 if name.startswith("key_") else self.size("group")
        if size > 1 and self.size("heads") > 1 and strides[group - 1] != size * strides[group]:
            raise UnsupportedError(f"its `{name}` does not hold the heads of each group side by side")
        del strides[group - (size > 1)]
        return replace(parameter, strides=tuple(strides))

    def dense(self, part: str, inputs: int = 1, outputs: int = 1) -> Draft:
        """`inputs` and `outputs` count the kernel's axes."""
        kernel, bias = self.parameter(f"{part}kernel", inputs + outputs), self.parameter(f"{part}bias", outputs)
        return {"kernel": kernel, "bias": bias}

    def norm(self, part: str, rank: int = 1) -> Draft | None:
        is_rms = f"{part}rms_epsilon" in self._bindings
        if not is_rms and f"{part}epsilon" not in self._bindings:
            return None
        scale, offset = _without_offset(self.take(f"{part}scale"))
        return {
            "kind": "rms" if is_rms else None,
            "epsilon": self.number(f"{part}{'rms_' * is_rms}epsilon", least=0),
            "scale": self._parameter(f"{part}scale", scale, rank),
            "scale_offset": offset,
            "shift": self.parameter(f"{part}shift", rank),
        }

    def number(self, name: str, least: float = -math.inf) -> float:
        number = float(self.label(name))
        if not math.isfinite(number) or number < least:
            raise UnsupportedError(f"its {name} is {number:.6g}, which BertOp does not take")
        return number

    def size(self, name: str) -> int:
        return int(self.label(name)) if name in self._bindings else known(self._bindings.get(SizeOf(name), 1))

    def label(self, name: str, default: Any = None) -> Any:
        value = self._bindings.get(name, default)
        if value is None:
            raise UnsupportedError(f"the recipe does not say what its `{name}` is")
        if not isinstance(value, AttrValue):
            return value
        return value.s.decode(errors="replace") if value.HasField("s") else getattr(value, value.WhichOneof("value"))


def _without_offset(scale: Captured | None) -> tuple[Captured | None, float | None]:
    """1 + w is left to the op, so that it reads the stored w."""
    if scale and scale.term.op == SUM and scale.term.weights == (1, 1):
        weight, offset = operands(Ref(*scale))
        if offset.term.op == CONSTANT and math.isfinite(offset.term.number) and weight.term.op == LEAF:
            return Captured(*weight), offset.term.number
    return scale, None
