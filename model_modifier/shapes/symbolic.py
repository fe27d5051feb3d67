"""Evaluates an op on small tensors, some of whose elements may be sizes that are known only at run time.

TensorFlow's own kernel does the work. An op that only moves elements is run on their numbers in a list, and an
elementwise op on the known elements, while a table gives the arithmetic of the unknown sizes.
"""

import operator
from collections.abc import Callable, Sequence
from functools import lru_cache, partial
from typing import NamedTuple

import numpy as np
import tensorflow as tf
from tensorflow.core.framework.node_def_pb2 import NodeDef

from model_modifier.graph import ops
from model_modifier.graph.body import SHAPE_READERS
from model_modifier.graph.unsupported import UnsupportedError
from model_modifier.model.op_defs import attribute, input_dtypes, output_dtypes
from model_modifier.shapes.constants import INDEX_FIELDS, MAX_LENGTH, UNDETERMINED, Elements, Small, is_number
from model_modifier.shapes.kernels import Call, run
from model_modifier.shapes.sizes import LARGEST, Size, Unknown, parts, product, quotient, total

_INT32 = tf.int32.as_datatype_enum
_HOLDS_SIZES = {*INDEX_FIELDS, tf.float32.as_datatype_enum, tf.float64.as_datatype_enum}
_FIRST, _ALL = slice(1), slice(None)
_MOVED = {
    **dict.fromkeys([*ops.IDENTITIES, *ops.RESHAPES, "EnsureShape", "Transpose", "Unpack", "SplitV"], _FIRST),
    **dict.fromkeys(["Slice", "StridedSlice", "Gather", "GatherV2", "GatherNd", "Tile", "BroadcastTo"], _FIRST),
    **dict.fromkeys(["Reverse", "ReverseV2", "Roll"], _FIRST),
    **dict.fromkeys(["Concat", "Split", "Fill"], slice(1, None)),
    **dict.fromkeys(["PadV2", "TensorScatterUpdate"], slice(0, None, 2)),
    "ConcatV2": slice(-1),
    "Pack": _ALL,
    "SparseToDense": slice(2, None),
}
"""For the ops that only move elements, the inputs that those come from."""


class Evaluated(NamedTuple):
    results: tuple[Elements, ...]
    is_presumed: bool = False
    """Whether that takes no size to be 0, and each to be exact as a float."""


@lru_cache(maxsize=1 << 14)
def evaluate(call: Call, inputs: tuple[Elements, ...]) -> Evaluated | None:
    """None where the results cannot be told."""
    stored = call.stored()
    if len(inputs) != len(input_dtypes(stored)):
        return None
    try:
        if call.op in _MOVED:
            return _moved(stored, inputs)
        if all(elements.is_concrete for elements in inputs):
            return Evaluated(_run(stored, inputs))
        rule = _RULES.get(call.op)
        return rule(stored, inputs) if rule else None
    except UnsupportedError:
        return None


def _run(stored: NodeDef, inputs: Sequence[Elements]) -> tuple[Elements, ...]:
    return _run_once(stored.SerializeToString(deterministic=True), tuple(inputs))


@lru_cache(maxsize=1 << 12)
def _run_once(serialised: bytes, inputs: tuple[Elements, ...]) -> tuple[Elements, ...]:
    stored = NodeDef.FromString(serialised)
    if not all(elements.is_concrete for elements in inputs):
        raise UnsupportedError("its positions are not known before it runs")
    try:
        arrays = [(dtype, elements.array(dtype)) for dtype, elements in zip(input_dtypes(stored), inputs, strict=True)]
    except (TypeError, ValueError, OverflowError) as error:
        raise UnsupportedError("its inputs do not have the types that it states") from error
    return tuple(map(Elements.of, run(stored, arrays, MAX_LENGTH)))


def _moved(stored: NodeDef, inputs: Sequence[Elements]) -> Evaluated:
    pool: list[Small] = []
    numbered = list(inputs)
    for position in range(len(inputs))[_MOVED[stored.op]]:
        shape, flat = inputs[position]
        numbered[position] = Elements(shape, tuple(range(len(pool), len(pool) + len(flat))))
        pool += flat
    stored.attr["Tparams" if stored.op.startswith("Gather") else "T"].type = _INT32
    moved = _run(stored, numbered)
    return Evaluated(tuple(Elements(shape, tuple(pool[number] for number in flat)) for shape, flat in moved))


def _standing_in(inputs: Sequence[Elements]) -> list[Elements]:
    return [Elements(shape, tuple(size if is_number(size) else 1 for size in flat)) for shape, flat in inputs]


def _measured(stored: NodeDef, inputs: Sequence[Elements]) -> Evaluated:
    return Evaluated(_run(stored, _standing_in(inputs)))


def _elementwise(stored: NodeDef, inputs: Sequence[Elements]) -> Evaluated:
    if stored.op == "Select" and 0 < len(inputs[0].shape) < len(inputs[1].shape):
        raise UnsupportedError("its condition lines up with the first dimension")
    ((shape, known),) = _run(stored, _standing_in(inputs))
    columns = zip(*(np.broadcast_to(elements.array(), shape).ravel() for elements in inputs), strict=True)
    (dtype,) = output_dtypes(stored)
    flat, is_presumed = [], False
    for number, operands in zip(known, columns, strict=True):
        result = number if all(map(is_number, operands)) else _element(stored.op, operands, least=0)
        if result is UNDETERMINED:
            result = _element(stored.op, operands, least=1)
            is_presumed |= result is not UNDETERMINED
        if isinstance(result, Unknown):
            is_presumed |= dtype not in INDEX_FIELDS
            result = result if dtype in _HOLDS_SIZES and _is_plain(result) else UNDETERMINED
        flat.append(type(number)(result) if is_number(result) else result)
    return Evaluated((Elements(shape, tuple(flat)),), is_presumed)


def _element(op: str, operands: Sequence[Small], least: int) -> Small:
    """Given that no unknown size is below `least`."""
    if op in ("Select", "SelectV2"):
        condition, yes, no = operands
        return (yes if condition else no) if is_number(condition) else UNDETERMINED
    sizes = [int(number) if isinstance(number, float) and number.is_integer() else number for number in operands]
    if not all(isinstance(size, int | Unknown) for size in sizes):
        return UNDETERMINED
    rule = _ORDER.get(op)
    result = rule(least, *sizes) if rule else _ARITHMETIC[op](*sizes) if op in _ARITHMETIC else None
    return UNDETERMINED if result is None else result


def _is_plain(size: Unknown) -> bool:
    return 0 < size.factor < LARGEST and len(size.symbols) < MAX_LENGTH


def _is_less(least: int, first: Size, second: Size) -> bool | None:
    """That two unknown sizes are equal may rest on a broadcast, so it counts as presumed."""
    (low, high), (other_low, other_high) = (
        (size.factor * least, LARGEST - 1) if isinstance(size, Unknown) else (size, size) for size in (first, second)
    )
    if high < other_low:
        return True
    return False if low >= other_high or (least and first == second) else None


def _is_equal(least: int, first: Size, second: Size) -> bool | None:
    orders = _is_less(least, first, second), _is_less(least, second, first)
    return False if True in orders else None if None in orders else True


def _is_greater(least: int, first: Size, second: Size) -> bool | None:
    return _is_less(least, second, first)


def _negated(compare: Callable[..., bool | None], least: int, first: Size, second: Size) -> bool | None:
    holds = compare(least, first, second)
    return None if holds is None else not holds


def _picked(loses: Callable[..., bool | None], least: int, first: Size, second: Size) -> Size | None:
    return first if loses(least, first, second) is False else second if loses(least, second, first) is False else None


def _difference(first: Size, second: Size) -> Size | None:
    return total([first, second * -1])


def _product(stored: NodeDef, inputs: Sequence[Elements]) -> Evaluated:
    (shape, flat), axes = inputs
    if len(shape) != 1 or axes.flat not in ((0,), (-1,)) or not all(isinstance(size, int | Unknown) for size in flat):
        raise UnsupportedError("it multiplies something else than a list of sizes")
    size = product(flat)
    is_sane = not parts(size)[1] or (isinstance(size, Unknown) and _is_plain(size))
    result = Elements((1,) if attribute(stored, "keep_dims").b else (), (size if is_sane else UNDETERMINED,))
    return Evaluated((result,))


_ARITHMETIC: dict[str, Callable[..., Size | None]] = {
    **dict.fromkeys(["Abs", "Cast", "Ceil", "Floor", "Relu", "Round"], lambda size: size),
    **dict.fromkeys(["Add", "AddV2", "AddN"], lambda *sizes: total(sizes)),
    **dict.fromkeys(["Div", "FloorDiv", "RealDiv", "TruncateDiv"], quotient),
    **dict.fromkeys(["FloorMod", "Mod", "TruncateMod"], lambda *pair: None if quotient(*pair) is None else 0),
    "Mul": operator.mul,
    "Square": lambda size: size * size,
    "Sub": _difference,
}
_ORDER: dict[str, Callable[..., Size | None]] = {
    "Equal": _is_equal,
    "NotEqual": partial(_negated, _is_equal),
    "Less": _is_less,
    "GreaterEqual": partial(_negated, _is_less),
    "Greater": _is_greater,
    "LessEqual": partial(_negated, _is_greater),
    "Maximum": partial(_picked, _is_less),
    "Minimum": partial(_picked, _is_greater),
}
_RULES: dict[str, Callable[[NodeDef, Sequence[Elements]], Evaluated]] = {
    **dict.fromkeys([*ops.ELEMENTWISE, *_ARITHMETIC, "Select"], _elementwise),
    **dict.fromkeys(SHAPE_READERS, _measured),
    "Prod": _product,
}
