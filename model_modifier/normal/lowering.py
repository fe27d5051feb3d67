"""Picks the rule that gives a node's result its value."""

from collections.abc import Callable
from functools import partial

from model_modifier.graph import ops
from model_modifier.graph.body import Node, Tensor
from model_modifier.graph.unsupported import UnsupportedError
from model_modifier.normal.algebra import Algebra
from model_modifier.normal.arithmetic import FLOATS, Arithmetic
from model_modifier.normal.layout import Layouts, Value, axes_of, regrouped, simple_dims
from model_modifier.normal.movement import MOVES, SIMPLE_MOVES, Movement
from model_modifier.normal.terms import CONSTANT, LEAF, leaves_with
from model_modifier.shapes.constants import uniform_value
from model_modifier.shapes.shapes import Shapes
from model_modifier.shapes.sizes import known, product


class Lowering:
    """`value` gives the values of the inputs."""

    def __init__(self, shapes: Shapes, algebra: Algebra, value: Callable[[Tensor], Value], *, is_literal: bool) -> None:
        self.layouts = Layouts(algebra)
        self.arithmetic = Arithmetic(algebra, self.layouts)
        self._movement = Movement(shapes, self.layouts, value)
        self._shapes = shapes
        self._value = value
        self._is_literal = is_literal

    def lowered(self, result: Tensor) -> Value:
        """Raises `UnsupportedError`, with the reason, if the result is to be taken as given."""
        node = result.node
        rule = Lowering._constant if node.constant is not None else _RULES.get(node.op)
        if rule is None or (result.port and node.op not in MOVES):
            raise UnsupportedError("no rule describes this op")
        shape = self._shapes.shape(result)
        if 0 in shape:
            raise UnsupportedError("its result is empty")
        value = self._shapes.apply(partial(rule, self, result), node)
        if value.shape != shape:
            raise UnsupportedError("its sizes cannot be related to those of its inputs")
        return value

    def _floats(self, node: Node) -> list[Value]:
        if not all(tensor.dtype in FLOATS and tensor.dtype == node.output.dtype for tensor in node.inputs):
            raise UnsupportedError("it does not work on floats of one type")
        return [*map(self._value, node.inputs)]

    def _elementwise(self, result: Tensor) -> Value:
        return self.arithmetic.elementwise(result.node, [*map(self._value, result.node.inputs)])

    def _selected(self, result: Tensor) -> Value:
        return self.arithmetic.select(result.node, *map(self._branch, result.node.inputs))

    def _biased(self, result: Tensor) -> Value:
        return self.arithmetic.bias_add(result.node, *self._floats(result.node))

    def _contracted(self, result: Tensor) -> Value:
        return self.arithmetic.contract(result.node, self._floats(result.node))

    def _softmax(self, result: Tensor) -> Value:
        return self.arithmetic.softmax(*self._floats(result.node), is_logarithm=result.node.op == "LogSoftmax")

    def _batch_norm(self, result: Tensor) -> Value:
        return self.arithmetic.batch_norm(result.node, *map(self._value, result.node.inputs[:3]))

    def _reduced(self, result: Tensor) -> Value:
        node = result.node
        value = self._value(node.inputs[0])
        dims = self._shapes.axes(node.inputs[1], len(value.dims))
        if node.op in ("Sum", "Mean", "Max") and node.attr("T").type in FLOATS:
            value = self.arithmetic.reduce(node.op.lower(), value, dims)
        elif node.op not in ("All", "Any") or not _are_copies(value, dims):
            raise UnsupportedError("no rule describes this reduction")
        kept = [dim for dim in range(len(value.dims)) if node.attr("keep_dims").b or dim not in dims]
        return regrouped(value, [[] if dim in dims else axes_of(value, dim) for dim in kept])

    def _moved(self, result: Tensor) -> Value:
        node = result.node
        if self._is_literal and node.op not in SIMPLE_MOVES:
            raise UnsupportedError("a literal form keeps it")
        value = self._movement.moved(result)
        if node.op == "Reshape":
            before = self._value(node.inputs[0])
            regroups = [*filter(None, value.dims)] != [*filter(None, before.dims)]
            if regroups and (self._is_literal or _merges_input(before, value)):
                raise UnsupportedError("it merges axes of an input")
        return value

    def _constant(self, result: Tensor) -> Value:
        assert result.node.constant is not None
        number = uniform_value(result.node.constant)
        # Any other value may be a bias or a scale, which a recipe must be able to pass on.
        if number is None or (number not in (0, 1) and product(self._shapes.shape(result)) != 1):
            raise UnsupportedError("it is a weight")
        return self._filled(result, number)

    def _fill(self, result: Tensor) -> Value:
        term = self._value(result.node.inputs[1]).term
        if term.op != CONSTANT:
            raise UnsupportedError("its value is not known before it runs")
        return self._filled(result, term.number)

    def _filled(self, result: Tensor, number: float) -> Value:
        return self.arithmetic.constant(number)._replace(dims=simple_dims(self._shapes.shape(result)))

    def _branch(self, tensor: Tensor) -> Value:
        """In a select, a constant tensor of any one value counts as that number."""
        value = self._value(tensor)
        constant = value.term.view.tensor.node.constant if value.term.op == LEAF else None
        number = None if constant is None else uniform_value(constant)
        return value if number is None else self._filled(tensor, number)


_RULES: dict[str, Callable[[Lowering, Tensor], Value]] = {
    **dict.fromkeys(MOVES, Lowering._moved),
    **dict.fromkeys(ops.ELEMENTWISE, Lowering._elementwise),
    **dict.fromkeys(ops.REDUCTIONS, Lowering._reduced),
    **dict.fromkeys(ops.CONTRACTIONS, Lowering._contracted),
    **dict.fromkeys(ops.BATCH_NORMS, Lowering._batch_norm),
    "BiasAdd": Lowering._biased,
    "Fill": Lowering._fill,
    "LogSoftmax": Lowering._softmax,
    "OnesLike": partial(Lowering._filled, number=1.0),
    "Select": Lowering._selected,
    "SelectV2": Lowering._selected,
    "Softmax": Lowering._softmax,
    "ZerosLike": partial(Lowering._filled, number=0.0),
}


def _are_copies(value: Value, dims: list[int]) -> bool:
    """Keras joins the masks of a sum's operands with `All`, and they are mostly copies of one mask."""
    return all(dim not in dims for dim, _ in value.places) and all(known(value.shape[dim]) for dim in dims)


def _merges_input(before: Value, value: Value) -> bool:
    """Whether axes of one input, such as an image's rows and columns, become a dimension of [batch, length, width].

    Such a value starts afresh, with one axis for each dimension. Heads that are merged are axes of a kernel instead.
    """
    if not len(value.dims) == 3 < len(before.dims):
        return False
    ref = value.ref(range(3))
    batch, length, width = (axes_of(value, dim) for dim in range(3))

    def is_of_one_input(axes: list, through_reductions: bool = True) -> bool:
        return len(axes) > 1 and any(leaves_with(ref, axes, through_reductions=through_reductions))

    def has_heads(axes: list) -> bool:
        """A mask may have both the batch and the heads, but a kernel has the heads alone."""
        return any(axes[0] not in leaf.axes for leaf in leaves_with(ref, axes[1:], through_reductions=True))

    return (
        (is_of_one_input(batch) and not has_heads(batch))
        or is_of_one_input(length)
        or is_of_one_input(width, through_reductions=False)
    )
