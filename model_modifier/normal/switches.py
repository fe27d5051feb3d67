"""Folds the switches that are off when a model serves: conditionals on a known value, and dropout that drops nothing.

A session can feed any tensor. So each value that a fold relies on is asserted, and another one fails with the cause.
"""

from collections.abc import Collection, Iterator
from contextlib import suppress

import numpy as np
import tensorflow as tf
from tensorflow.core.framework.node_def_pb2 import NodeDef

from model_modifier.graph import branching, ops
from model_modifier.graph.body import SHAPE_READERS, Body, Node, Tensor, reachable
from model_modifier.graph.control_flow import ENTRANCES, SWITCHES, before_identities, turns_a_loop, with_new_nodes
from model_modifier.graph.inline import Library
from model_modifier.graph.unsupported import UnsupportedError
from model_modifier.normal.emit import Builder
from model_modifier.normal.form import NormalForm
from model_modifier.normal.terms import CONSTANT
from model_modifier.shapes.constants import NUMERIC, is_number
from model_modifier.shapes.rules import infer_shapes
from model_modifier.shapes.shapes import Shapes

_SELECTS = frozenset({"Select", "SelectV2"})
_MOST_ROUNDS = 8
"""A branch that has been inlined may hold more conditionals."""


def has_switches(body: Body) -> bool:
    """Quick to tell, and false only if `Folding` would find nothing."""
    live, defaults = body.live(), set(default_inputs(body))
    if any(node.op == "RandomUniform" for node in live):
        return True
    varying: set[Node] = set()
    for node in live:
        is_given = not node.is_pure and node.constant is None and node not in defaults and node.op not in ENTRANCES
        if is_given or not varying.isdisjoint(_value_sources(node)):
            varying.add(node)
    conditions = [condition for node in live if (condition := _condition(node)) and condition.node not in varying]
    if not conditions:
        return False
    behind = body.behind(condition.node for condition in conditions)
    return not defaults.isdisjoint(behind) or any(map(infer_shapes(behind, None, ()).has_value, conditions))


def default_inputs(body: Body) -> dict[Node, Node]:
    """The scalar placeholders that no signature feeds, each with the constant that is its default."""
    found = {}
    for node in body.nodes:
        if node.op == "PlaceholderWithDefault" and not node.is_fed and node.output.dtype in NUMERIC:
            behind = reachable(node.producers(), lambda other: other.producers() if other.op in ops.IDENTITIES else ())
            default = [*behind][-1] if behind else node
            is_scalar = default.constant is not None and not default.constant.tensor_shape.dim
            if is_scalar and not any(other.is_fed for other in behind):
                found[node] = default
    return found


def _condition(node: Node) -> Tensor | None:
    if node.is_fed or not node.inputs:
        return None
    if node.op in SWITCHES and not turns_a_loop(node):
        return node.inputs[-1]
    return node.inputs[0] if node.op in _SELECTS or node.op in branching.CONDITIONALS else None


class Folding:
    """Edits `body`, taking the placeholders named in `presumed` to keep their defaults."""

    def __init__(self, body: Body, library: Library, presumed: Collection[str]) -> None:
        self._body = body
        self._library = library
        self._builder = Builder(body, "switches")
        self._guards: dict[Tensor, list[Node]] = {}
        self._defaults = {node: default for node, default in default_inputs(body).items() if node.name in presumed}
        self.folded: dict[Node, set[str]] = {}
        """The nodes that now pass on one branch, each with the placeholders on which that rests."""
        was_live = body.live()
        for node, default in self._defaults.items():
            node.constant = default.constant
        for _ in range(_MOST_ROUNDS):
            if not self._fold_conditionals():
                break
        self._fold_dropout()
        self._guard_defaults(was_live)
        self._skip_pivots()
        self._body.nodes = with_new_nodes(self._body.nodes)
        branching.sweep(body, was_live)

    def _fold_conditionals(self) -> bool:
        live = self._body.live()
        shapes = infer_shapes(live, None, ())
        known = {node: tensor for node in live if (tensor := _condition(node)) and _is_known(shapes, tensor)}
        taken = {node: int(shapes.value(tensor)) for node, tensor in known.items()}
        causes: dict[Node, Collection[Node]] = {}
        with suppress(UnsupportedError):
            causes |= branching.take_switches(self._body, {node: taken[node] for node in known if node.op in SWITCHES})
        for node in known:
            with suppress(UnsupportedError):
                if node.op in _SELECTS:
                    _take_select(shapes, node, taken[node])
                elif node.op not in SWITCHES:
                    branching.take_branch(self._library, self._body, node, taken[node])
                if node.op not in SWITCHES:
                    causes[node] = [node]
        for node, gates in causes.items():
            self._record(node, [known[gate] for gate in gates], shapes)
        self._body.nodes = with_new_nodes(self._body.nodes)
        return bool(causes)

    def _fold_dropout(self) -> None:
        """A draw on which no result depends may as well be 0."""
        live = self._body.live()
        draws = [node for node in live if node.op == "RandomUniform" and not node.is_fed and node.inputs]
        if not draws:
            return
        form = NormalForm(live, self._body.outputs.values(), trusted=())
        for draw in draws:
            steps = reachable([draw], lambda node: () if _is_uniform(form, node) else _readers(form, node))
            if all(_is_hidden(form, node) for node in steps if node is not draw) and draw.output not in form.outputs:
                scalars = [tensor for node in steps for tensor in node.inputs if _is_known(form.shapes, tensor)]
                (shape,), dtype = draw.inputs[:1], draw.output.dtype
                draw.op, draw.inputs = "Fill", [shape, self._builder.constant(0, dtype)]
                draw.stored = NodeDef(op=draw.op, attr={"T": {"type": dtype}, "index_type": {"type": shape.dtype}})
                self._body.effects = [node for node in self._body.effects if node is not draw]
                self._record(draw, scalars, form.shapes)

    def _record(self, node: Node, scalars: Collection[Tensor], shapes: Shapes) -> None:
        sources = reachable((tensor.node for tensor in scalars), _value_sources)
        defaults = [source for source in sources if source in self._defaults]
        self.folded[node] = {default.name for default in defaults}
        for default in defaults:
            node.controls += self._guard(default.output, shapes.value(default.output))
        for tensor in scalars if not defaults else ():
            node.controls += self._guard(before_identities(tensor), shapes.value(tensor))

    def _guard_defaults(self, nodes: Collection[Node]) -> None:
        """The analysis takes them for constants wherever they are read."""
        for node in nodes:
            for default in (producer for producer in node.producers() if producer in self._defaults):
                node.controls += self._guard(default.output, tf.make_ndarray(default.constant).item())

    def _skip_pivots(self) -> None:
        """A branch's constants wait for a node that nothing reads, which a frozen graph would now show as an output."""
        read = {producer for node in self._body.nodes for producer in node.producers()}
        pivots = {node for node in self.folded if node not in read and node.op == "Identity"}
        for node in self._body.nodes:
            if not pivots.isdisjoint(node.controls):
                node.controls = [
                    other
                    for control in node.controls
                    for other in (control.controls if control in pivots else [control])
                ]

    def _guard(self, tensor: Tensor, value: float) -> list[Node]:
        if self._body.is_session and tensor not in self._guards:
            build = self._builder
            message = (
                f"This model was fused for serving, with {tensor.node.name} = {value}. "
                "For another value, run the original model."
            )
            holds = build.op("Equal", tensor, build.constant(value, tensor.dtype))
            text = build.constant(np.array(message.encode(), object), tf.string.as_datatype_enum)
            stored = NodeDef(op="Assert", attr={"T": {"list": {"type": [text.dtype]}}, branching.GUARD: {"b": True}})
            self._guards[tensor] = [build.node(stored, [holds, text]).node]
        return self._guards.get(tensor, [])


def _is_known(shapes: Shapes, tensor: Tensor) -> bool:
    return shapes.has_value(tensor) and is_number(shapes.value(tensor))


def _take_select(shapes: Shapes, node: Node, condition: int) -> None:
    branch = node.inputs[1 if condition else 2] if len(node.inputs) == 3 else None
    if branch is None or shapes.shape(branch) != shapes.shape(node.output):
        raise UnsupportedError("it broadcasts the branch that it takes")
    branching.pass_on(node, branch)


def _value_sources(node: Node) -> Iterator[Node]:
    return iter(()) if node.op in SHAPE_READERS else node.producers()


def _readers(form: NormalForm, node: Node) -> list[Node]:
    return form.readers.get(node.output, [])


def _is_uniform(form: NormalForm, node: Node) -> bool:
    return form.has_value(node.output) and form.value(node.output).term.op == CONSTANT


def _is_hidden(form: NormalForm, node: Node) -> bool:
    is_plain = node not in form.opaque and len(node.outputs) == 1
    return is_plain and (_is_uniform(form, node) or node.output not in form.outputs)
