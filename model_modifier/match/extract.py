"""Writes down a part of a graph as a pattern."""

import re
from collections.abc import Collection, Sequence
from dataclasses import replace
from itertools import count

import numpy as np
from tensorflow.core.framework.attr_value_pb2 import AttrValue

from model_modifier.graph.body import Node, Tensor
from model_modifier.graph.unsupported import UnsupportedError
from model_modifier.match.files import FORMAT_VERSION
from model_modifier.match.formulas import MAX_AXES, RESERVED, PatternError, compile_pattern
from model_modifier.match.matcher import Matcher
from model_modifier.match.outcomes import Miss
from model_modifier.match.pattern_pb2 import Pattern
from model_modifier.model.edges import unused_name
from model_modifier.normal.form import NormalForm
from model_modifier.normal.layout import Value
from model_modifier.normal.terms import CONSTANT, LEAF, PRODUCT, REDUCTIONS, SUM, Ref, Term

_ROOT = "result"
_LETTERS = "abcdefghjklmnpqrstuvwxyz"

Order = tuple[int | None, ...]
"""For each index of a name, the axis of its term, or None for a dimension of size 1."""


def describe(nodes: Sequence[Node], seed: Tensor, barriers: Collection[Node]) -> Pattern:
    """The pattern of `seed`, back to the barriers, variables and inputs. Raises `UnsupportedError` with the reason.

    It is written from the full normal form if it can be, as it then matches other spellings too.
    """
    forms = [NormalForm(nodes, [seed], is_literal=is_literal, halves=()) for is_literal in (False, True)]
    cut_nodes, cut_seed = _cut(nodes, seed, barriers)
    cause = ""
    for is_literal in (False, True):
        try:
            pattern = _Writer(NormalForm(cut_nodes, [cut_seed], is_literal=is_literal, halves=())).pattern(cut_seed)
            root = compile_pattern(pattern).root
        except (UnsupportedError, PatternError) as error:
            cause = str(error)
            continue
        if any(not isinstance(Matcher(form).root(root, form.value(seed)), Miss) for form in forms):
            first = [node.name for node in barriers]
            pattern.capture.sort(key=lambda capture: first.index(capture.node) if capture.node in first else len(first))
            return pattern
        cause = "a barrier lies within arithmetic that the normal form folds together"
    raise UnsupportedError(cause)


def _cut(nodes: Sequence[Node], seed: Tensor, barriers: Collection[Node]) -> tuple[list[Node], Tensor]:
    """A copy of the nodes in which each barrier is an input."""
    copies: dict[Node, Node] = {}
    for node in nodes:
        inputs = [Tensor(copies.get(tensor.node, tensor.node), tensor.port) for tensor in node.inputs]
        is_input = node.is_fed or (node in barriers and node.constant is None)
        copies[node] = replace(node, inputs=inputs, controls=[], is_fed=is_input)
    return list(copies.values()), Tensor(copies[seed.node], seed.port)


class _Writer:
    def __init__(self, form: NormalForm) -> None:
        self._form = form
        self._pattern = Pattern(format_version=FORMAT_VERSION, root=_ROOT)
        self._names: dict[Term, tuple[str, Order]] = {}
        self._taken = {*RESERVED, _ROOT}
        self._pending: list[tuple[Term, list[str]]] = []
        """Each with the names of the sizes of its axes."""
        self._sizes = (f"size_{number}" for number in count())
        self._steps = (f"t{number}" for number in count(1))

    def pattern(self, seed: Tensor) -> Pattern:
        self._define_as(_ROOT, self._form.value(seed))
        for term, sizes in self._pending:
            (self._leaf if term.op == LEAF else self._arithmetic)(term, sizes)
        if not self._pattern.definition[1:]:
            raise UnsupportedError(f"nothing is computed between {seed.node} and the barriers")
        return self._pattern

    def _define_as(self, name: str, value: Value) -> None:
        """Defines a name whose indices are the dimensions of a tensor."""
        sizes = [next(self._sizes) for _ in value.places]
        ref = Ref(value.term, tuple(range(len(sizes))))
        self._pattern.definition.add(formula=f"{_indexed(name, _order(value))} = {self._mention(ref, sizes)}")

    def _mention(self, ref: Ref, sizes: Sequence[str]) -> str:
        """`sizes` are by the numbers that `ref` gives its axes."""
        term, axes = ref.term, [axis for axis in ref.axes if isinstance(axis, int)]
        if term.op == CONSTANT:
            return _number(term.number)
        if term not in self._names:
            self._names[term] = self._new_name(term)
            self._pending.append((term, [sizes[axis] for axis in axes]))
        name, order = self._names[term]
        return _indexed(name, [None if axis is None else axes[axis] for axis in order])

    def _new_name(self, term: Term) -> tuple[str, Order]:
        if term.op != LEAF:
            return self._claim(next(self._steps)), tuple(range(len(term.sizes)))
        tensor = term.view.tensor
        if self._form.value(tensor).term is not term:
            raise UnsupportedError(f"the axes of {tensor.node} are split or sliced")
        name = re.sub(r"\W|^(?=\d)", "_", tensor.node.name, flags=re.ASCII) if _is_given(tensor.node) else None
        return self._claim(name or next(self._steps)), _order(self._form.value(tensor))

    def _claim(self, wanted: str) -> str:
        name = unused_name(wanted, self._taken)
        self._taken.add(name)
        return name

    def _arithmetic(self, term: Term, sizes: list[str]) -> None:
        reduced = range(len(sizes), len(sizes) + len(term.reduced_sizes())) if term.op in REDUCTIONS else range(0)
        sizes = sizes + [next(self._sizes) for _ in reduced]
        parts = [self._mention(operand, sizes) for operand in term.operands]
        if term.op == SUM:
            body = " + ".join(map(_times, term.weights, parts))
        elif term.op == PRODUCT:
            powers = (
                part if power == 1 else f"{part} ** {_number(power)}"
                for part, power in zip(parts, term.weights, strict=True)
            )
            body = _times(term.number, " * ".join(powers))
        else:
            body = f"{term.op}({', '.join([*parts, *(_LETTERS[axis] for axis in reduced)])})"
        definition = self._pattern.definition.add(formula=f"{_indexed(*self._names[term])} = {body}")
        for name, stored in term.detail if isinstance(term.detail, tuple) else ():
            definition.attr[name].CopyFrom(AttrValue.FromString(stored))

    def _leaf(self, term: Term, sizes: list[str]) -> None:
        (node, port), (name, order) = term.view.tensor, self._names[term]
        if _is_given(node):
            size_names = [next(self._sizes) if axis is None else sizes[axis] for axis in order]
            self._pattern.capture.add(name=name, size=size_names, node=node.name)
            return
        call = f"op.{node.op}({', '.join(map(self._op_input, node.inputs))})" + (f"[{port}]" if port else "")
        self._pattern.definition.add(formula=f"{_indexed(name, order)} = {call}", attr=node.attributes())

    def _op_input(self, tensor: Tensor) -> str:
        if (literal := self._form.literal(tensor)) is not None:
            return repr(int(literal) if isinstance(literal, bool) else literal)
        value, name = self._form.value(tensor), self._claim(next(self._steps))
        self._define_as(name, value)
        return _indexed(name, range(len(value.dims)))


def _is_given(node: Node) -> bool:
    return not node.is_pure or not node.inputs


def _order(value: Value) -> Order:
    if value.repeats or any(len(sizes) > 1 for sizes in value.dims) or len(value.dims) > MAX_AXES:
        raise UnsupportedError(f"the result of {value.term.origin} is tiled, merged or of too high a rank")
    return tuple(value.places.index((dim, 0)) if sizes else None for dim, sizes in enumerate(value.dims))


def _indexed(name: str, axes: Sequence[int | None]) -> str:
    return f"{name}[{', '.join('1' if axis is None else _LETTERS[axis] for axis in axes) or '()'}]"


def _number(value: float) -> str:
    """As short as float32 allows."""
    return str(np.float32(value)) if abs(value) < 1e38 else repr(value)


def _times(coefficient: float, text: str) -> str:
    return text if coefficient == 1 else f"{_number(coefficient)} * {text}"
