"""Reads the cosines and sines of a rotation: as those of position · frequency, or as tables with a row a position."""

import math
from dataclasses import replace

import numpy as np

from model_modifier.bert.draft import Draft, Parameter
from model_modifier.bert.embeddings import Embeddings
from model_modifier.bert.formulas import Formulas
from model_modifier.bert.positions import affine
from model_modifier.bert.stored import stored_copy
from model_modifier.graph.unsupported import UnsupportedError
from model_modifier.match.outcomes import Captured
from model_modifier.normal.algebra import weighted
from model_modifier.normal.emit import FLOAT
from model_modifier.normal.rotation import Rotation, Table
from model_modifier.normal.terms import LEAF, PRODUCT, Ref, operands
from model_modifier.shapes.sizes import known
from model_modifier.verify.stored_values import evaluate, is_stored, variables_behind

_POSITIONS = "its rotary positions do not count the tokens of a sequence from 0"


class Rotations:
    """Layers with the same rotation share its parameters."""

    def __init__(self, formulas: Formulas) -> None:
        self._formulas = formulas
        self._form = formulas.form
        self._drafts: dict[Captured, Draft] = {}

    def of(self, captured: Captured) -> Draft:
        if captured not in self._drafts:
            rotation = self._form.meaning(*captured)
            if not isinstance(rotation, Rotation):
                raise UnsupportedError("it multiplies its queries and keys by a matrix that is no rotation")
            is_computed = (rotation.cos.term.op, rotation.sin.term.op) == ("cos", "sin")
            source = self._frequencies(rotation) if is_computed else self._tables(rotation)
            factor = None if rotation.factor == 1 else rotation.factor
            self._drafts[captured] = {"layout": rotation.layout, "size": rotation.size, "factor": factor, **source}
        return self._drafts[captured]

    def _frequencies(self, rotation: Rotation) -> Draft:
        angles, others = (operands(_named(table))[0] for table in (rotation.cos, rotation.sin))
        if angles != others or rotation.cos.columns != rotation.sin.columns:
            raise UnsupportedError("its rotary cosines and sines are of different angles")
        factors, number = _factors(angles)
        positions = [factor for factor in factors if "token" in factor[0].axes]
        if len(positions) != 1 or positions[0][1] != 1 or positions[0][0].axes != ("token",):
            raise UnsupportedError(_POSITIONS)
        if affine(self._formulas.of(positions[0][0])) != {"token": 1}:
            raise UnsupportedError(_POSITIONS)
        factors.remove(positions[0])
        (first, exponent), *rest = factors
        is_plain = not rest and exponent == number == 1 and first.term.op == LEAF
        if is_plain and variables_behind([first.term.view.tensor]) and is_stored(first.term.view.tensor):
            frequencies = self._columns(Parameter.of(self._form, Captured(first.term, (0,)), 1), rotation.cos)
        else:
            values = math.prod(self._constant(factor) ** exponent for factor, exponent in factors) * np.array(number)
            frequencies = self._stored(values, rotation.cos)
        return {"frequencies": frequencies}

    def _constant(self, ref: Ref) -> np.ndarray:
        """A term over the columns, or over no axis, that is the same in every call."""
        emitter = self._formulas.emitter
        tensor = stored_copy(self._form, emitter, emitter.gathered(ref.term, (0,) * len(ref.axes), 1), {})
        if variables_behind([tensor]):
            raise UnsupportedError("its rotary frequencies are computed from variables")
        return evaluate([tensor], {})[0].astype(np.float64)

    def _stored(self, values: np.ndarray, table: Table) -> Parameter:
        """A new constant, with one column for each pair."""
        first, second = (values[..., list(columns)] for columns in table.columns)
        if not np.array_equal(first, second):
            raise UnsupportedError("it turns the two channels of a pair by different angles")
        strides = (first.shape[-1], 1)[-first.ndim :]
        return Parameter(self._formulas.emitter.constant(first, FLOAT), first.shape, 0, strides)

    def _tables(self, rotation: Rotation) -> Draft:
        (cos, rows), (sin, other_rows) = self._table(rotation.cos), self._table(rotation.sin)
        return {"cos": cos, "sin": sin, "rows": min(rows, other_rows)}

    def _table(self, table: Table) -> tuple[Parameter, int]:
        """The term may be only some columns of the rows that are looked up."""
        ref = _named(table)
        if ref.term.op != LEAF:
            raise UnsupportedError("its rotary factors are neither cosines and sines nor rows of a table")
        view, whole = ref.term.view, self._form.value(ref.term.view.tensor)
        steps = dict(zip(ref.axes, view.steps, strict=True))
        names = {dim: axis for axis, (dim, _) in steps.items()}
        (row_dim, row_stride), (column_dim, column_stride) = steps["token"], steps["channel"]
        if sorted(dim for dim, _ in whole.places) != sorted(names) or (row_stride, view.offsets[row_dim]) != (1, 0):
            raise UnsupportedError(_POSITIONS)
        lookup = Embeddings(self._formulas).lookup(Ref(whole.term, tuple(names[dim] for dim, _ in whole.places)))
        stored, rows = lookup["table"], lookup["rows"]
        if affine(lookup["index"]) != {"token": 1}:
            raise UnsupportedError(_POSITIONS)
        offset = stored.offset + stored.strides[1] * view.offsets[column_dim]
        stored = replace(stored, offset=offset, strides=(stored.strides[0], stored.strides[1] * known(column_stride)))
        if len({*table.columns}) == 1 or variables_behind([stored.tensor]):
            return self._columns(stored, table), rows
        columns = np.arange(np.max(table.columns) + 1)
        places = stored.offset + np.add.outer(np.arange(rows) * stored.strides[0], columns * stored.strides[1])
        return self._stored(evaluate([stored.tensor], {})[0].ravel()[places], table), rows

    def _columns(self, parameter: Parameter, table: Table) -> Parameter:
        """A view whose last axis has one column for each pair."""
        first, second = table.columns
        steps = set(np.diff(first).tolist()) or {1}
        if first != second or len(steps) != 1 or min(steps) < 0:
            raise UnsupportedError("it may turn the two channels of a pair by different angles")
        *outer, stride = parameter.strides
        return replace(parameter, offset=parameter.offset + first[0] * stride, strides=(*outer, stride * min(steps)))


def _named(table: Table) -> Ref:
    return Ref(table.term, ("channel", "token") if table.position_axis else ("token", "channel"))


def _factors(ref: Ref) -> tuple[list[tuple[Ref, float]], float]:
    """Those of a product, with their exponents, and its coefficient. An outer product is a sum over no axes."""
    if ref.term.op == "sum" and not ref.term.reduced_sizes():
        return _factors(operands(ref)[0])
    if ref.term.op != PRODUCT or "token" not in ref.axes:
        return [(ref, 1.0)], 1.0
    factors, number = list[tuple[Ref, float]](), ref.term.number
    for factor, exponent in weighted(ref):
        inner, coefficient = _factors(factor) if exponent == 1 else ([(factor, exponent)], 1.0)
        factors, number = factors + inner, number * coefficient
    return factors, number
