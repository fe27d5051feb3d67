"""Says why layers stay in TensorFlow: the feature in the user's words, the way out, and the first node that departs."""

import re
from collections.abc import Iterator, Sequence
from functools import cached_property
from itertools import groupby
from typing import NamedTuple

import tensorflow as tf

from model_modifier.bert.attentions import Attention, activations, attentions, data_sources, following
from model_modifier.bert.recipe import feature_pattern
from model_modifier.graph import ops
from model_modifier.graph.body import Node, reachable
from model_modifier.graph.branching import CONDITIONALS
from model_modifier.graph.control_flow import MERGES, SWITCHES
from model_modifier.match.expressions import Step
from model_modifier.match.matcher import Matcher
from model_modifier.match.outcomes import Bindings, Captured, Miss
from model_modifier.match.repair import Edits, Repair
from model_modifier.match.search import Findings, search
from model_modifier.model.op_defs import op_def
from model_modifier.normal.form import NormalForm
from model_modifier.normal.terms import CONSTANT
from model_modifier.op.summary import counted

_NO_WAY = "BertOp cannot compute that, so run the original"
_FOR_INFERENCE = "Export the model for inference, with `training=False`"
_MOST_CAUSES = 3
_FEATURES = {
    "adapter": "an adapter, a small network after a sublayer",
    "rotary": "rotary positions of another kind",
    "padded_total": "a softmax that masks its exponentials and adds an epsilon to their sum",
}
"""By their definitions in recipes/features.textproto."""
_WAYS_OUT = {"padded_total": "Older versions of keras-bert do that: load the weights under 0.89, and export again"}
_PARTS = {
    **dict.fromkeys(["activate", "cubic"], "an activation that BertOp lacks"),
    **dict.fromkeys(
        ["norm", "layer_norm", "centred", "variance", "first_norm", "second_norm"], "a norm of another kind"
    ),
    **dict.fromkeys(["probabilities", "powers"], "another function than a softmax over the keys"),
    **dict.fromkeys(["attention", "context", "scores", "to_heads", "from_heads"], "an attention of another kind"),
    **dict.fromkeys(
        ["products", "queries", "keys", "rotate", "to_groups", "head_norm"], "queries or keys of another kind"
    ),
    **dict.fromkeys(["feed", "inner", "dense"], "a feed-forward layer of another kind"),
}
"""By the definition in which the best match stopped."""
_XLA = (
    "The model is one XlaCallModule, compiled from JAX, and its layers cannot be read. "
    "Export it from Keras's TensorFlow back end (KERAS_BACKEND=tensorflow). The node is {}."
)


class Cause(NamedTuple):
    feature: str
    node: Node | None
    way_out: str = _NO_WAY
    detail: str = ""


def explain(form: NormalForm, findings: Findings, root: Step) -> Iterator[str]:
    """One reason for all of the layers that share it. Of neighbouring layers that stay, the first speaks for all."""
    if module := next((node for node in form.nodes if node.op == "XlaCallModule"), None):
        yield _XLA.format(module)
    matches = [*findings.occurrences, *(leak.occurrence for leak in findings.leaks if not leak.is_circular)]
    matched = {node for found in matches for node in found.nodes}
    found = attentions(form.nodes)
    runs = [[*run] for is_matched, run in groupby(found, lambda one: one.context in matched) if not is_matched]
    causes: dict[str, tuple[Cause, int]] = {}
    for run in runs[:_MOST_CAUSES]:
        cause = _Layer(form, findings, root, found, run[0]).cause()
        first, count = causes.get(cause.feature, (cause, 0))
        causes[cause.feature] = first, count + len(run)
    for cause, count in causes.values():
        subject = f"{counted(count, 'layer')} stay{'s' * (count == 1)} in TensorFlow"
        place = f" The first node that departs from an encoder layer is {cause.node}{cause.detail}." * bool(cause.node)
        yield f"{subject} because of {cause.feature}. {cause.way_out}.{place}"


class _Layer:
    """The nodes around one attention: from the attention before it to the one after."""

    def __init__(
        self, form: NormalForm, findings: Findings, root: Step, found: Sequence[Attention], own: Attention
    ) -> None:
        self._form, self._findings, self._root, self._own = form, findings, root, own
        self._matcher = Matcher(form)
        earlier, later = reachable([own.scores], data_sources), following(form.nodes, [own.context])
        before = [other.context for other in found if other.context in earlier]
        after = following(form.nodes, [other.scores for other in found if other.scores in later])
        active = following(form.nodes, before[-1:]) if before else activations(form.nodes)
        self._later = later - after
        needed = reachable(self._later, data_sources)
        self._nodes = [node for node in form.nodes if node in active and node in needed and _is_float(node)]
        # What leads only to the layer's input is the embeddings' business, or the previous layer's.
        forks = [node for node in self._nodes if node in earlier and self._feeds_all(node)]
        self._inner = following(self._nodes, forks[-1:]) - {*forks} if forks else {*self._nodes}

    def cause(self) -> Cause:
        repair = Repair(self._form, self._root, self._own.context, self._layer_ends(), self._nodes, self._shortcuts())
        usual = {node.op for found in self._findings.occurrences for node in found.nodes}
        steps = (
            self._dropout,
            self._unknown_rank,
            lambda: self._extra(repair.without_foreign()),
            lambda: self._activation(repair.with_stand_in("Relu")),
            self._relative_bias,
            self._feature,
            lambda: self._extra(repair.without_one(self._miss.term.origin if self._miss else None, usual)),
        )
        return next(filter(None, (step() for step in steps)), None) or self._mismatch()

    def _layer_ends(self) -> set[Node]:
        """Where the layer may end: three products after the attention."""
        products = {self._own.context: -1}
        for node in (node for node in self._nodes if node in self._later):
            before = max(products.get(source, -1) for source in (node, *data_sources(node)))
            products[node] = before + (node.op in ops.CONTRACTIONS)
        return {node for node, count in products.items() if count == 3}

    def _feeds_all(self, node: Node) -> bool:
        """Whether the queries, the keys and the values all come from it."""
        later = following(self._nodes, [node])
        return later.issuperset([*self._own.scores.producers(), *self._own.context.producers()])

    def _shortcuts(self) -> Edits:
        """The layers that match are left out of each attempt."""
        form, edits, own = self._form, {}, set(self._nodes)
        for found in self._findings.occurrences:
            given, result = found.bindings.get("input"), found.results[0]
            if isinstance(given, Captured) and own.isdisjoint(found.nodes):
                source = form.source(given.term).tensor
                if (source.dtype, form.shapes.shape(source)) == (result.dtype, form.shapes.shape(result)):
                    edits[result.node] = ("Identity", source)
        return edits

    @cached_property
    def _miss(self) -> Miss | None:
        return search(self._form, self._root, among=self._later).miss

    def _dropout(self) -> Cause | None:
        nodes = self._form.nodes
        drawn = following(nodes, [node for node in nodes if re.match("(Stateless)?Random", node.op)]) - {*self._nodes}
        scored = following(self._nodes, [self._own.scores])
        for node in self._nodes:
            if node in scored and any(source in drawn for source in data_sources(node)):
                return Cause("dropout that is on, or that an input of the signature switches", node, _FOR_INFERENCE)
        return None

    def _unknown_rank(self) -> Cause | None:
        if all(map(self._form.shapes.has_shape, self._own.scores.inputs)) or self._has_rank(self._nodes[0]):
            return None
        way_out = "State the shapes of the model's inputs, and export it again"
        return Cause("tensors whose rank the graph does not state", self._nodes[0], way_out)

    def _has_rank(self, node: Node) -> bool:
        return self._form.shapes.has_shape(node.output)

    def _extra(self, node: Node | None) -> Cause | None:
        if node is None:
            return None
        if node.op in CONDITIONALS | SWITCHES | MERGES:
            return Cause("a conditional that is decided as the model runs", node, _FOR_INFERENCE)
        if node.op == "Cast":
            node = node.inputs[0].node
            name = tf.as_dtype(node.output.dtype).name
            return Cause(f"a cast to {name} between its steps", node, "Export the model without that cast")
        if "Quant" in node.op:
            return Cause("simulated quantisation", node, "Export the model without it, and pass --quantization")
        if op_def(node.op) is None:
            return Cause(f"an op of another library, {node.op}", node)
        terms = (self._form.value(tensor).term for tensor in node.inputs if self._form.has_value(tensor))
        numbers = [term.number for term in terms if term.op == CONSTANT]
        if node.op == "Mul" and numbers:
            return Cause(f"a factor of {numbers[0]:.6g} that an encoder layer does not have", node)
        return Cause(f"a step that an encoder layer does not have, {node.op}", node)

    def _activation(self, node: Node | None) -> Cause | None:
        return Cause(f"an activation that BertOp lacks, {node.op}", node) if node else None

    def _relative_bias(self) -> Cause | None:
        for leak in self._findings.leaks:
            if self._own.context in leak.occurrence.nodes:
                later = following(self._nodes, [leak.reader] if leak.reader else [])
                node = next((node for node in self._nodes if node in later and not self._form.is_move(node)), None)
                return Cause("a bias that depends on the queries or keys, as in relative attention", node)
        return None

    def _feature(self) -> Cause | None:
        causes = []
        for name, feature in _FEATURES.items():
            for bindings in self._matches(name):
                captured = {key: value.term for key, value in bindings.items() if isinstance(value, Captured)}
                (term,) = (term for key, term in captured.items() if key.startswith("departure"))
                is_computed = self._form.source(term).tensor.node in self._inner
                if is_computed or [*captured.values()].count(term) > 1:
                    continue
                readers = (other for other in self._form.algebra if any(ref.term is term for ref in other.operands))
                causes += [
                    Cause(feature, other.origin, _WAYS_OUT.get(name, _NO_WAY))
                    for other in readers
                    if other.origin in self._nodes
                ][:1]
        if not causes:
            return None
        first = next(cause for node in self._nodes for cause in causes if cause.node is node)
        return first._replace(feature=" and ".join(dict.fromkeys(cause.feature for cause in [first, *causes])))

    def _matches(self, name: str) -> Iterator[Bindings]:
        matcher, form = self._matcher, self._form
        for node in self._nodes:
            if form.has_value(node.output) and not form.is_move(node) and node in self._inner:
                outcome = matcher.root(feature_pattern(name), form.value(node.output))
                if not isinstance(outcome, Miss):
                    yield outcome[1]

    def _mismatch(self) -> Cause:
        miss = self._miss
        if miss is None:
            return Cause(_PARTS["attention"], self._own.scores)
        node = miss.term.origin if miss.term.origin in self._nodes else self._own.scores
        expected = f", where the pattern has {miss.expected}" + f", as in {miss.context}" * bool(miss.context)
        if node and node.op in ops.RESHAPES and "cannot be related" in self._form.declined.get(node, ""):
            way_out = "Take its sizes from `tf.shape` of its input, or export the model with fixed shapes"
            return Cause("a reshape whose sizes cannot be related to those of its input", node, way_out)
        if miss.expected.startswith("the same `input`"):
            return Cause("keys, values or a residual from another tensor, as in cross-attention", node, detail=expected)
        if miss.expected.startswith("the same `rotation`"):
            return Cause(_FEATURES["rotary"], node, detail=expected)
        if miss.expected.startswith("the same size"):
            return Cause("queries, keys and values that differ in their heads", node, detail=expected)
        part = _PARTS.get(
            next(iter(re.findall(r"\w+", miss.context)), ""), "another order of sublayers, sums and norms"
        )
        return Cause(part, node, detail=expected)


def _is_float(node: Node) -> bool:
    dtype = node.output.dtype
    return not dtype or tf.as_dtype(dtype).is_floating or node.op == "Cast"
