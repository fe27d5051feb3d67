"""Picks the rule that gives a node's result its value."""

from collections.abc import Callable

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
        """Raises one of `INAPPLICABLE` if the result is to be taken as given."""
        value, shape = self._by_rule(result), self._shapes.shape(result)
        if 0 in shape or value.shape != shape:
            raise UnsupportedError
        return value

    def _by_rule(self, result: Tensor) -> Value:
        node, op = result.node, result.node.op
        if op in MOVES:
            return self._moved(result)
        if result.port:
            raise UnsupportedError
        if node.constant is not None or op in ("Fill", "OnesLike", "ZerosLike"):
            return self._filled(result, self._fill_value(node))
        if op in ("Select", "SelectV2"):
            return self.arithmetic.elementwise(node, [*map(self._branch, node.inputs)])
        if op in ops.ELEMENTWISE:
            return self.arithmetic.elementwise(node, [*map(self._value, node.inputs)])
        if op in ops.REDUCTIONS:
            return self._reduced(node)
        if not all(tensor.dtype in FLOATS and tensor.dtype == result.dtype for tensor in node.inputs):
            raise UnsupportedError
        if op == "BiasAdd":
            return self.arithmetic.bias_add(node, *map(self._value, node.inputs))
        if op in ops.CONTRACTIONS:
            return self.arithmetic.contract(node, [*map(self._value, node.inputs)])
        if op in ("Softmax", "LogSoftmax"):
            return self.arithmetic.softmax(self._value(node.inputs[0]), is_logarithm=op == "LogSoftmax")
        if op in ops.BATCH_NORMS:
            return self.arithmetic.batch_norm(node, *map(self._value, node.inputs[:3]))
        raise UnsupportedError

    def _reduced(self, node: Node) -> Value:
        value = self._value(node.inputs[0])
        dims = self._shapes.axes(node.inputs[1], len(value.dims))
        if node.op in ("Sum", "Mean", "Max") and node.attr("T").type in FLOATS:
            value = self.arithmetic.reduce(node.op.lower(), value, dims)
        elif node.op not in ("All", "Any") or not _are_copies(value, dims):
            raise UnsupportedError
        kept = [dim for dim in range(len(value.dims)) if node.attr("keep_dims").b or dim not in dims]
        return regrouped(value, [[] if dim in dims else axes_of(value, dim) for dim in kept])

    def _moved(self, result: Tensor) -> Value:
        node = result.node
        if self._is_literal and node.op not in SIMPLE_MOVES:
            raise UnsupportedError
        value = self._movement.moved(result)
        if node.op == "Reshape":
            before = self._value(node.inputs[0])
            regroups = [*filter(None, value.dims)] != [*filter(None, before.dims)]
            if regroups and (self._is_literal or _merges_input(before, value)):
                raise UnsupportedError
        return value

    def _fill_value(self, node: Node) -> float:
        if node.op == "Fill":
            term = self._value(node.inputs[1]).term
            number = term.number if term.op == CONSTANT else None
        elif node.constant is not None:
            number = uniform_value(node.constant)
            # Any other value may be a bias or a scale, which a recipe must be able to pass on.
            if number not in (0, 1) and product(self._shapes.shape(node.output)) != 1:
                number = None
        else:
            number = float(node.op == "OnesLike")
        if number is None:
            raise UnsupportedError
        return number

    def _filled(self, result: Tensor, number: float) -> Value:
        return self.arithmetic.constant(number)._replace(dims=simple_dims(self._shapes.shape(result)))

    def _branch(self, tensor: Tensor) -> Value:
        """In a select, a constant tensor of any one value counts as that number."""
        value = self._value(tensor)
        constant = value.term.view.tensor.node.constant if value.term.op == LEAF else None
        number = None if constant is None else uniform_value(constant)
        return value if number is None else self._filled(tensor, number)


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
