"""Reads a sum, a mean or a maximum over the tokens of each sequence."""

from contextlib import suppress

from model_modifier.bert.draft import Draft, Formula, call
from model_modifier.bert.formulas import Formulas
from model_modifier.graph.body import Node
from model_modifier.graph.unsupported import UnsupportedError
from model_modifier.normal.algebra import Weighted, weighted
from model_modifier.normal.terms import CONSTANT, LEAF, PRODUCT, REDUCTIONS, Ref, Term, operands


class Pooling:
    """Any factor that does not come from `encoder` is a weight, however the graph groups it with the others."""

    def __init__(self, formulas: Formulas, encoder: Node) -> None:
        self._formulas = formulas
        self._algebra = formulas.form.algebra
        self._from_encoder: set[Term] = set()
        for term in self._algebra:
            is_output = term.op == LEAF and term.view.tensor.node is encoder
            if is_output or any(operand.term in self._from_encoder for operand in term.operands):
                self._from_encoder.add(term)

    def of(self, ref: Ref) -> tuple[Draft, Ref] | None:
        """The step that gives `ref`, and the rows that it pools."""
        with suppress(UnsupportedError):
            total, divisor = self._without_divisor(ref)
            if total.term.op not in REDUCTIONS or total.term.reduced_sizes() != (self._formulas.sizes["token"],):
                return None
            rows, keep, fill = self._without_selection(operands(total, ["token"])[0])
            if total.term.op == "max":
                return ({"op": "pool", "kind": "max", "keep": keep, "fill": fill}, rows) if divisor is None else None
            if total.term.op == "mean":
                divisor = call("multiply", {"size": "token"}, 1 if divisor is None else divisor)
            rows, weight = self._without_weight(rows) if keep is None else (rows, keep)
            return None if fill else ({"op": "pool", "kind": "sum", "weight": weight, "divisor": divisor}, rows)
        return None

    def _without_divisor(self, ref: Ref) -> tuple[Ref, Formula | None]:
        if ref.term.op == "divnonan":
            total, count = operands(ref)
            divisor = self._formula(count)
            return total, call("where", divisor, divisor, float("inf"))
        own, others = self._factors(ref)
        if not others or not ref.term.number:
            return ref, None
        inverse = self._algebra.product_of([(factor, -exponent) for factor, exponent in others], 1 / ref.term.number)
        return self._algebra.product_of(own), self._formula(inverse)

    def _without_weight(self, ref: Ref) -> tuple[Ref, Formula | None]:
        own, others = self._factors(ref)
        if not others:
            return ref, None
        return self._algebra.product_of(own, ref.term.number), self._formula(self._algebra.product_of(others))

    def _without_selection(self, ref: Ref) -> tuple[Ref, Formula | None, float | None]:
        """where(keep, rows, fill)"""
        if ref.term.op != "where":
            return ref, None, None
        condition, yes, no = operands(ref)
        if no.term.op == CONSTANT:
            return yes, self._formula(condition), no.term.number
        if yes.term.op == CONSTANT:
            return no, call("not", self._formula(condition)), yes.term.number
        return ref, None, None

    def _factors(self, ref: Ref) -> tuple[list[Weighted], list[Weighted]]:
        """Those that come from the encoder or scale its channels, as the last factor of a norm does, and the others."""
        factors = weighted(ref) if ref.term.op == PRODUCT else []
        own = [factor for factor in factors if factor[0].term in self._from_encoder or "channel" in factor[0].axes]
        return own, [factor for factor in factors if factor not in own]

    def _formula(self, ref: Ref) -> Formula:
        if "channel" in ref.axes or ref.term in self._from_encoder:
            raise UnsupportedError("it weights channels, or depends on the rows")
        return self._formulas.of(ref)
