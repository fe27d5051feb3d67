"""Writes masks, indices and pooling weights as the op's formulas, as far back towards the ids as they can be proved."""

import math
from collections.abc import Callable
from contextlib import suppress

import numpy as np
import tensorflow as tf
from tensorflow.core.framework.attr_value_pb2 import AttrValue

from model_modifier.bert.distances import tabulate
from model_modifier.bert.draft import Axes, Formula, Operand, call, parts_of
from model_modifier.bert.lookups import along, dims_of, first_position, read_gather
from model_modifier.bert.positions import DISTANCES
from model_modifier.graph import ops
from model_modifier.graph.body import Node, Tensor
from model_modifier.graph.unsupported import UnsupportedError
from model_modifier.normal.algebra import weighted
from model_modifier.normal.emit import FLOAT, INT32, Emitter
from model_modifier.normal.form import NormalForm
from model_modifier.normal.terms import CONSTANT, LEAF, PRODUCT, SUM, Ref, Term, operands
from model_modifier.shapes.sizes import Size

_AXES = ("batch", "head", "query", "key", "token")
_INPUT_TYPES = frozenset(dtype.as_datatype_enum for dtype in (tf.float32, tf.int32, tf.int64, tf.bool))
_MOST_TERMS = 200


_FUNCTIONS: dict[str, Callable[..., Formula]] = {
    **dict.fromkeys(("add", "addv2"), lambda x, y: call("add", x, y)),
    "sub": lambda x, y: call("subtract", x, y),
    "mul": lambda x, y: call("multiply", x, y),
    "neg": lambda x: call("multiply", x, -1),
    "relu": lambda x: call("maximum", x, 0),
    "clipbyvalue": lambda x, low, high: call("maximum", call("minimum", x, high), low),
    "logicaland": lambda x, y: call("and", x, y),
    "logicalor": lambda x, y: call("or", x, y),
    "logicalnot": lambda x: call("not", x),
    **{name: (lambda *of, name=name: call(name, *of)) for name in ("minimum", "maximum", "abs", "log", "where")},
}
_COMPARISONS: dict[str, Callable[..., Formula]] = {
    "equal": lambda x, y: call("equal", x, y),
    "notequal": lambda x, y: call("not_equal", x, y),
    "less": lambda x, y: call("less", x, y),
    "lessequal": lambda x, y: call("less_equal", x, y),
    "greater": lambda x, y: call("less", y, x),
    "greaterequal": lambda x, y: call("less_equal", y, x),
}


class Formulas:
    """Each `Ref` names its axes as the op does. `can_feed` tells whether a node's result may become an input."""

    def __init__(
        self, form: NormalForm, emitter: Emitter, sizes: dict[str, Size], can_feed: Callable[[Node], bool]
    ) -> None:
        self.form = form
        self.emitter = emitter
        self.sizes = sizes
        """Of "batch" and "token"."""
        self.can_feed = can_feed
        self._operands: dict[Ref, Operand] = {}
        self._by_distance: dict[Ref, Formula] = {}
        self._budget = 0
        self._given: set[Term] = set()

    def of(self, ref: Ref) -> Formula:
        """Where nothing more can be proved, TensorFlow computes the rest. Raises `UnsupportedError` if it cannot."""
        self._budget, self._given = _MOST_TERMS, set()
        # What TensorFlow computes for one place, such as a count along the queries, serves for all.
        self._given = {operand.term for operand in parts_of(self._formula(ref), Operand)}
        self._budget = _MOST_TERMS
        formula = self._formula(ref)
        is_large = any({"query", "key"} <= set(operand.axes) for operand in parts_of(formula, Operand))
        return self.operand(ref) if is_large else formula

    def operand(self, ref: Ref) -> Operand:
        """The term as TensorFlow computes it."""
        if ref not in self._operands:
            if ref.term.op != LEAF and self.form.home(ref.term) is None:
                raise UnsupportedError("the graph holds no tensor with that value")
            tensor, axes = self._laid_out(ref)
            if axes == (None, "token") and self.sizes["batch"] == 1:
                axes = ("batch", "token")
            if tensor.dtype not in _INPUT_TYPES:
                tensor = self.emitter.cast(tensor, FLOAT if tf.as_dtype(tensor.dtype).is_floating else INT32)
            self._operands[ref] = Operand(tensor, axes, ref.term, ref.axes)
        if not self.can_feed(self.form.source(ref.term).tensor.node):
            raise UnsupportedError("that value is not known before the encoder runs")
        return self._operands[ref]

    def _laid_out(self, ref: Ref) -> tuple[Tensor, Axes]:
        if ref.term.op == LEAF and not {"query", "key"} <= set(ref.axes):
            with suppress(UnsupportedError):
                dims = dims_of(self.form, ref)
                if all(len(dim) <= 1 for dim in dims):
                    return ref.term.view.tensor, tuple(dim[0][0] if dim else None for dim in dims)
        axes = ("batch", "token") if set(ref.axes) <= {"batch", "token"} else _AXES[:4]
        tensor = self.emitter.gathered(ref.term, tuple(map(axes.index, ref.axes)), len(axes))
        return tensor, tuple(axis if axis in ref.axes else None for axis in axes)

    def _formula(self, ref: Ref) -> Formula:
        if ref.term.op == CONSTANT and not math.isnan(ref.term.number):
            return ref.term.number
        self._budget -= 1
        if self._budget > 0 and ref.term not in self._given and (rule := _RULES.get(ref.term.op)):
            with suppress(UnsupportedError):
                return rule(self, ref)
        return self.operand(ref)

    def _sum(self, ref: Ref) -> Formula:
        return call("add", *(_times(self._formula(addend), weight) for addend, weight in weighted(ref)))

    def _product(self, ref: Ref) -> Formula:
        bases = [(self._formula(base), exponent) for base, exponent in weighted(ref)]
        factors = [base if exponent == 1 else call("power", base, exponent) for base, exponent in bases]
        return _times(factors[0] if len(factors) == 1 else call("multiply", *factors), ref.term.number)

    def _function(self, ref: Ref) -> Formula:
        return _FUNCTIONS[ref.term.op](*map(self._formula, operands(ref)))

    def _comparison(self, ref: Ref) -> Formula:
        return _COMPARISONS[ref.term.op](*map(self._exact, operands(ref)))

    def _cast(self, ref: Ref) -> Formula:
        (operand,) = operands(ref)
        attributes: dict[str, bytes] = dict(ref.term.detail)  # type: ignore[call-overload]
        source, target = (tf.as_dtype(AttrValue.FromString(attributes[name]).type) for name in ("SrcT", "DstT"))
        if source in (tf.float16, tf.bfloat16) and not target.is_floating:
            raise UnsupportedError(f"rounding to {source.name} may change the whole number")
        if target.as_datatype_enum not in {*_INPUT_TYPES, tf.float64.as_datatype_enum, *self.form.halves}:
            raise UnsupportedError(f"a cast to {target.name} may round or wrap")
        if target.is_bool:
            return call("not_equal", self._exact(operand), 0)
        if source.is_floating and target.is_integer:
            return call("truncate", self._exact(operand))
        return self._formula(operand)

    def _reduction(self, ref: Ref) -> Formula:
        """Over the tokens of a sequence, as in the count of those that a mean takes."""
        if ref.term.reduced_sizes() != (self.sizes["token"],) or set(ref.axes) - {"batch"}:
            raise UnsupportedError("it reduces another axis than the tokens")
        return call(ref.term.op, self._formula(operands(ref, ["token"])[0]))

    def _exact(self, ref: Ref) -> Formula:
        """The op computes in float64, so a value that float32 rounds could fall on the other side of a threshold."""
        return self._formula(ref) if _is_exact(ref.term) else self.operand(ref)

    def _leaf(self, ref: Ref) -> Formula:
        tensor, shapes = ref.term.view.tensor, self.form.shapes
        if not ref.axes and shapes.has_value(tensor):
            for axis, size in self.sizes.items():
                if shapes.value(tensor) == size:
                    return {"size": axis}
        if len(ref.axes) == 1 and ref.axes[0] in _AXES[2:] and not ref.term.view.is_slice:
            start = first_position(self.form, tensor, self.sizes["token"])
            if start is not None:
                return _plus({"position": ref.axes[0]}, start)
        if tensor.node.is_fed or tensor.node.op not in _LEAF_RULES:
            raise UnsupportedError(f"{tensor.node} has no formula")
        return _LEAF_RULES[tensor.node.op](self, ref, tensor.node)

    def _cumulative_sum(self, ref: Ref, node: Node) -> Formula:
        dims = dims_of(self.form, ref)
        (dim,) = self.form.shapes.axes(node.inputs[1], len(dims))
        addend = along(self.form, node.inputs[0], dims)
        axis = dims[dim][0][0] if len(dims[dim]) == 1 else None
        if node.attr("reverse").b or axis not in _AXES[2:]:
            raise UnsupportedError("it sums along another axis than the tokens")
        if addend.term.op == CONSTANT:
            return _times(_plus({"position": axis}, int(not node.attr("exclusive").b)), addend.term.number)
        if axis == "query" or axis not in addend.axes or not _is_exact(addend.term):
            raise UnsupportedError("the op cannot sum it alike")
        formula = self._formula(addend)
        return (
            call("subtract", call("cumsum", formula), formula) if node.attr("exclusive").b else call("cumsum", formula)
        )

    def _integer_reduction(self, ref: Ref, node: Node) -> Formula:
        """The normal form leaves these alone."""
        batch, length = self.sizes["batch"], self.sizes["token"]
        is_per_sequence = self.form.shapes.has_shape(node.inputs[0]) and set(ref.axes) <= {"batch"}
        if not is_per_sequence or self.form.shapes.shape(node.inputs[0]) != (batch, length) or ref.term.view.is_slice:
            raise UnsupportedError("it is not one number for each sequence")
        if self.form.shapes.axes(node.inputs[1], 2) != [1]:
            raise UnsupportedError("it reduces another axis than the tokens")
        tokens = along(self.form, node.inputs[0], [[("batch", batch)], [("token", length)]])
        return call(node.op.lower(), self._exact(tokens))

    def _reshaped(self, ref: Ref, node: Node) -> Formula:
        """A mask that is given the shape of the ids, which it must then have had: the op refuses any other."""
        axes = [axis for dim in dims_of(self.form, ref) for axis in dim]
        shape = self.form.shapes.shape(node.inputs[0]) if self.form.shapes.has_shape(node.inputs[0]) else ()
        if [axis for axis, _ in axes] not in (["batch", "key"], ["batch", "token"]) or len(shape) != 2:
            raise UnsupportedError("its axes cannot be told")
        if any(isinstance(size, int) and size != wanted for size, (_, wanted) in zip(shape, axes, strict=True)):
            raise UnsupportedError("it regroups its elements")
        dims = [[(axis, size)] for (axis, _), size in zip(axes, shape, strict=True)]
        return self._formula(along(self.form, node.inputs[0], dims))

    def _band(self, ref: Ref, node: Node) -> Formula:
        dims = dims_of(self.form, ref)
        below, above = map(self._band_width, node.inputs[1:])
        names = [[axis for axis, _ in dim] for dim in dims[-2:]]
        if sorted(names) != [["key"], ["query"]] or below is None or above is None:
            raise UnsupportedError("it is no band of queries and keys")
        row, column = ({"position": name} for (name,) in names)
        formula = self._formula(along(self.form, node.inputs[0], dims))
        for width, distance in ((below, call("subtract", row, column)), (above, call("subtract", column, row))):
            if width >= 0:
                formula = call("where", call("less_equal", distance, width), formula, 0)
        return formula

    def _band_width(self, tensor: Tensor) -> int | None:
        """TensorFlow refuses a band that is wider than its matrix, so graphs clip the width, which changes nothing."""
        formula, length = self._formula(along(self.form, tensor, [])), {"size": "token"}
        match formula:
            case {"op": "minimum", "of": of} if length in of:
                formula = of[1 - of.index(length)]
        return int(formula) if isinstance(formula, float) else None

    def _position_bias(self, ref: Ref, _: Node) -> Formula:
        """A table's row for each distance from the query to the key."""
        gather = read_gather(self.form, self.emitter, ref, "head")
        index = self.by_distance(along(self.form, gather.indices, gather.index_dims))
        return call("lookup", index, table=gather.table, rows=gather.rows)

    def by_distance(self, index: Ref) -> Formula:
        """Whole numbers that depend on nothing but the distance from the query to the key."""
        if index not in self._by_distance:
            values = tabulate(self.form, self.emitter, index, self._afresh)
            edges = np.flatnonzero(np.diff(values)) + 1
            fields = {"thresholds": DISTANCES[edges].tolist(), "values": values[[0, *edges]].tolist()}
            self._by_distance[index] = call("steps", {"position": "distance"}, **fields)
        return self._by_distance[index]

    def _afresh(self, ref: Ref) -> Formula:
        self._budget = _MOST_TERMS
        return self._formula(ref)


_RULES: dict[str, Callable[[Formulas, Ref], Formula]] = {
    LEAF: Formulas._leaf,
    SUM: Formulas._sum,
    PRODUCT: Formulas._product,
    "cast": Formulas._cast,
    **dict.fromkeys(("sum", "max"), Formulas._reduction),
    **dict.fromkeys(_FUNCTIONS, Formulas._function),
    **dict.fromkeys(_COMPARISONS, Formulas._comparison),
}
_LEAF_RULES: dict[str, Callable[[Formulas, Ref, Node], Formula]] = {
    "Cumsum": Formulas._cumulative_sum,
    "Reshape": Formulas._reshaped,
    "MatrixBandPart": Formulas._band,
    **dict.fromkeys(("Sum", "Max", "Min", "ArgMax"), Formulas._integer_reduction),
    **dict.fromkeys(ops.GATHERS, Formulas._position_bias),
}


def _times(formula: Formula, factor: float) -> Formula:
    if math.isnan(factor):
        raise UnsupportedError("it is NaN")
    return formula if factor == 1 else call("multiply", formula, factor)


def _plus(formula: Formula, addend: float) -> Formula:
    return call("add", formula, addend) if addend else formula


def _is_exact(term: Term, depth: int = 20) -> bool:
    """Whether float32 computes it from whole numbers without rounding."""
    if term.op in (LEAF, CONSTANT) or term.op in _COMPARISONS:
        return True
    numbers = (*term.weights, *([term.number] if term.op == PRODUCT else []))
    is_whole = all(float(number).is_integer() and abs(number) < 2**16 for number in numbers)
    divides = term.op == PRODUCT and min(term.weights) < 0
    if not depth or not is_whole or divides or term.op not in _RULES or term.op == "log":
        return False
    return all(_is_exact(operand.term, depth - 1) for operand in term.operands)
