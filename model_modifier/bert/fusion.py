"""Replaces each run of matched layers in a body by one BertOp."""

from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace

from tensorflow.core.framework.node_def_pb2 import NodeDef
from tensorflow.core.framework.types_pb2 import DT_RESOURCE

from model_modifier.bert.check import trial_of
from model_modifier.bert.layers import Layer
from model_modifier.bert.node import emit_bert_op
from model_modifier.bert.trimming import trim_rows
from model_modifier.graph.body import SHAPE_READERS, Body, Node, Tensor, reachable
from model_modifier.graph.edit import data_ends, substitute
from model_modifier.graph.unsupported import UnsupportedError
from model_modifier.match.recipes import CheckedRecipe
from model_modifier.normal.emit import Emitter
from model_modifier.normal.form import NormalForm
from model_modifier.report import Encoder
from model_modifier.settings import DEFAULTS, Settings, precision_name, precisions, rows_read
from model_modifier.verify.check import NumericCheck


@dataclass(frozen=True)
class _Fused:
    run: Sequence[Layer]
    op: Node
    errors: Sequence[float]


class Fusion:
    def __init__(self, body: Body, form: NormalForm, recipe: CheckedRecipe, settings: Settings) -> None:
        self._body = body
        self._form = form
        self._recipe = recipe
        self._settings = settings
        self._emitter = Emitter(body, form)
        self._fused: list[_Fused] = []
        self._replacements: dict[Node, Tensor] = {}

    def add(self, run: Sequence[Layer], check: NumericCheck | None) -> None:
        """Raises `UnsupportedError` if the run's tensors cannot be laid out as the op needs them."""
        op = emit_bert_op(self._emitter, self._form, run)
        self._settings.apply(op.stored)
        self._recipe.validate(op)
        results = {each.node: self._in_place_of(each, op, run) for each in run[-1].occurrence.results}
        errors = []
        if check:
            is_reduced = set(precisions(op.stored)) != {"fp32"}
            variants = [DEFAULTS, *[Settings(skip_padding=False, max_seq_len=0)] * is_reduced]
            original = run[-1].occurrence.results[0]
            tensors = [self._in_place_of(original, _with_settings(op, each), run) for each in variants]
            errors = check.errors(trial_of(self._form, run, tensors))
        self._fused.append(_Fused(run, op, errors))
        self._replacements |= results

    def commit(self) -> list[Encoder]:
        if not self._fused:
            return []
        substitute(self._body, self._replacements | dict(self._shape_readers()))
        ops = [each.op for each in self._fused]
        trim_rows(self._body, ops)
        if not self._body.is_session:
            # A caller's next write of a variable waits for a function's effects, and not for its results.
            self._body.effects += (op for op in ops if DT_RESOURCE in op.attr("weight_types").list.type)
        return list(map(_described, self._fused))

    def _in_place_of(self, result: Tensor, op: Node, run: Sequence[Layer]) -> Tensor:
        near = self._form.source(run[0].input.term).tensor
        return self._emitter.scattered(op.output, run[-1].occurrence.slots, 3, self._form.value(result), near)

    def _shape_readers(self) -> Iterator[tuple[Node, Tensor]]:
        """A mask may be built from the shape of the scores, say. That alone must not keep the old layers running."""
        owners = {node: each for each in self._fused for layer in each.run for node in layer.occurrence.nodes}

        def owner(node: Node) -> _Fused | None:
            if node.op not in SHAPE_READERS or node.is_fed or len(node.inputs) != 1:
                return None
            return None if node.inputs[0].node in self._replacements else owners.get(node.inputs[0].node)

        def producers(node: Node) -> Iterator[Node]:
            if node in self._replacements:
                yield self._replacements[node].node
            elif not owner(node):
                yield from node.producers()

        for node in reachable(data_ends(self._body), producers):
            if fused := owner(node):
                captured, source = fused.run[0].input, fused.op.inputs[0]
                lengths = {size: (source, slot) for size, slot in zip(captured.term.sizes, captured.slots, strict=True)}
                with suppress(UnsupportedError):
                    if node not in reachable([source.node], Node.producers):
                        yield node, self._emitter.shape_reader(node, lengths)


def _with_settings(op: Node, settings: Settings) -> Node:
    stored = NodeDef(op=op.op, attr=op.stored.attr)
    settings.apply(stored)
    return replace(op, stored=stored)


def _described(fused: _Fused) -> Encoder:
    op = fused.op
    error, precision_error, *_ = *fused.errors, None, None
    return Encoder(
        layers=len(fused.run),
        **{name: op.attr(name).i for name in ("hidden_size", "num_heads", "head_size", "intermediate_size")},
        activation=op.attr("activation").s.decode(errors="replace"),
        norm_first=op.attr("norm_first").b,
        masks=tuple(mask.kind for mask in fused.run[0].masks),
        precision=precision_name(precisions(op.stored)),
        rows=rows_read(op.stored),
        error=error,
        precision_error=precision_error,
    )
