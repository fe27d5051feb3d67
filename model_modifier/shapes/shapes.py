"""Each tensor's shape, in terms of the sizes that are known only at run time."""

from collections.abc import Callable, Container, Iterable, Sequence
from itertools import zip_longest
from typing import TypeVar

from tensorflow.core.framework.tensor_pb2 import TensorProto

from model_modifier.graph.body import Node, Tensor
from model_modifier.graph.unsupported import UnsupportedError
from model_modifier.shapes.constants import (
    INDEX_FIELDS,
    NUMERIC,
    UNDETERMINED,
    Elements,
    Small,
    encoded,
    integers,
    vector,
)
from model_modifier.shapes.sizes import Shape, Size, Symbols, Unknown, parts
from model_modifier.shapes.slices import Index, slicing
from model_modifier.shapes.stated import REJECTIONS, StatedShape, inferred_shapes

T = TypeVar("T")

MAX_RANK = 16


class Shapes:
    """Shapes, and the values of the small tensors that are computed from them. `infer_shapes` fills it in.

    A node may fix an unknown size, as a `Squeeze` fixes one at 1. That holds only in the calls that run the node,
    so `trusted` can limit which nodes do, and those in a branch or a loop never do.
    """

    def __init__(
        self, assumed_rank: int | None, trusted: Container[Node] | None, conditional: Container[Node] = ()
    ) -> None:
        self.assumed_rank = assumed_rank
        """For the tensors of unknown rank that come from callers, or from ops of other libraries."""
        self.lacks_ranks = False
        """Whether there are any such tensors."""
        self.fixers: set[Node] = set()
        """The nodes that have fixed a size."""
        self._trusted = trusted
        self._conditional = conditional
        self._symbols = Symbols()
        self._shapes: dict[Tensor, Shape] = {}
        self._values: dict[Tensor, Elements] = {}
        self._settled: set[Tensor] = set()
        self.presumed: set[Tensor] = set()
        """The tensors whose values hold unless a size is 0. That does for a reshape, which is then empty."""

    def has_shape(self, tensor: Tensor) -> bool:
        return tensor in self._shapes

    def shape(self, tensor: Tensor) -> Shape:
        if tensor not in self._shapes:
            raise UnsupportedError(f"the rank of {tensor.node} is not known")
        self._shapes[tensor] = shape = tuple(map(self._symbols.resolve, self._shapes[tensor]))
        return shape

    def stated(self, tensor: Tensor) -> StatedShape:
        """The shape as TensorFlow would state it."""
        if not self.has_shape(tensor):
            return None
        return [size if isinstance(size, int) else None for size in self.shape(tensor)]

    def inferred(self, node: Node) -> list[StatedShape]:
        """What TensorFlow makes of a node, given all that is known of its inputs. Raises one of `REJECTIONS`."""
        return inferred_shapes(node, [*map(self.stated, node.inputs)], [*map(self._as_constant, node.inputs)])

    def apply(self, rule: Callable[[], T], node: Node) -> T:
        """Rules take a node to be well formed. One that fails on a node which TensorFlow accepts has a bug."""
        try:
            return rule()
        except (LookupError, TypeError, ValueError, ArithmeticError):
            try:
                self.inferred(node)
            except REJECTIONS as error:
                raise UnsupportedError(f"TensorFlow does not accept it ({str(error)[:300]})") from error
            raise

    def is_evaluated(self, tensor: Tensor) -> bool:
        """Whether it has elements, even if some of them are undetermined or presumed."""
        return tensor in self._values

    def has_value(self, tensor: Tensor) -> bool:
        """Whether it is a scalar or a short vector of integers, and each element is a number or a size."""
        return tensor in self._settled

    def elements(self, tensor: Tensor) -> Elements | None:
        """Those of a small tensor, each of which may be undetermined or presumed."""
        if tensor in self._values:
            shape, flat = self._values[tensor]
            return Elements(shape, tuple(map(self._symbols.resolve, flat)))
        return self._undetermined(tensor)

    def value(self, tensor: Tensor, *, presuming: bool = False) -> Small:
        """The elements of a scalar or a short vector, each of which may be undetermined."""
        elements = self.elements(tensor) if presuming or tensor not in self.presumed else self._undetermined(tensor)
        if elements is None or len(elements.shape) > 1:
            raise UnsupportedError(f"the length of {tensor.node} is not known")
        return elements.flat if elements.shape else elements.flat[0]

    def _undetermined(self, tensor: Tensor) -> Elements | None:
        match self.shape(tensor) if self.has_shape(tensor) else None:
            case ():
                return Elements((), (UNDETERMINED,))
            case (int(length),) if length <= MAX_RANK:
                return Elements((length,), (UNDETERMINED,) * length)
        return None

    def _as_constant(self, tensor: Tensor) -> TensorProto | None:
        elements = None if tensor in self.presumed else self.elements(tensor)
        if elements is None or not elements.is_concrete or tensor.dtype not in NUMERIC:
            return None
        return encoded(elements.array(tensor.dtype), tensor.dtype)

    def axes(self, tensor: Tensor, rank: int) -> list[int]:
        """A tensor that lists axes, with the negative ones counted from the end."""
        return [range(rank)[axis] for axis in integers(self.value(tensor))]

    def indices(self, node: Node) -> list[Index]:
        """What a `StridedSlice` or a `Slice` takes of each axis of its input."""
        shape = self.shape(node.inputs[0])
        begin, end, *strides = (vector(self.value(tensor)) for tensor in node.inputs[1:])
        if strides:
            return slicing(node, begin, end, strides[0], len(shape))
        return [_slice_of(start, length) for _, start, length in zip(shape, begin, end, strict=True)]

    def split_input(self, node: Node) -> tuple[Tensor, int]:
        """What a `Split`, a `SplitV` or an `Unpack` takes apart, and along which dimension."""
        if node.op == "Unpack":
            (tensor,) = node.inputs
            return tensor, range(len(self.shape(tensor)))[node.attr("axis").i]
        if node.op == "Split":
            axis, tensor = node.inputs
        else:
            tensor, _, axis = node.inputs
        (dim,) = self.axes(axis, len(self.shape(tensor)))
        return tensor, dim

    def set_shape(self, tensor: Tensor, shape: Sequence[Size]) -> None:
        if len(shape) <= MAX_RANK and all(map(_is_sane, shape)):
            self._shapes[tensor] = tuple(shape)

    def set_value(self, tensor: Tensor, elements: Elements, *, is_presumed: bool = False) -> None:
        self._values[tensor] = elements
        if is_presumed:
            self.presumed.add(tensor)
            return
        self._shapes[tensor] = shape = elements.shape
        is_list = len(shape) == 1 and tensor.dtype in INDEX_FIELDS
        if (is_list or (not shape and tensor.dtype in NUMERIC)) and UNDETERMINED not in elements.flat:
            self._settled.add(tensor)

    def size(self, stated: Small = None) -> Size:
        """`stated` if that is a size, and otherwise a new unknown one."""
        is_size = isinstance(stated, Unknown) or (type(stated) is int and stated >= 0)
        return stated if is_size else self._symbols.fresh()

    def equate(self, node: Node, first: Size, second: Size) -> None:
        """Records that `node` needs two sizes to be equal."""
        solution = self._symbols.solve(first, second)
        if solution is None:
            return
        symbol, size = solution
        if node in self._conditional and (isinstance(size, int) or size.factor != 1):
            return
        if isinstance(size, int):
            if self._trusted is not None and node not in self._trusted:
                return
            self.fixers.add(node)
        self._symbols.define(symbol, size)

    def meet(self, node: Node, sizes: Iterable[Size]) -> Size:
        """The size to which `node` broadcasts these."""
        first, *others = [size for size in sizes if size != 1] or [1]
        for other in others:
            if other != first:
                self.equate(node, first, other)
        return first

    def broadcast(self, node: Node, shapes: Iterable[Sequence[Size]]) -> list[Size]:
        return [self.meet(node, sizes) for sizes in zip_longest(*map(reversed, shapes), fillvalue=1)][::-1]


def _is_sane(size: Size) -> bool:
    factor, symbols = parts(size)
    return 0 <= factor < 2**62 and len(symbols) <= MAX_RANK


def _slice_of(start: Small, length: Small) -> slice:
    if length == -1:
        return slice(start, None, 1)
    if start == 0:
        return slice(start, length, 1)
    return slice(start, start + length if type(start) is int and type(length) is int else UNDETERMINED, 1)
