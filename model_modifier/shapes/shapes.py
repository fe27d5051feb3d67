"""Each tensor's shape, in terms of the sizes that are known only at run time."""

from collections.abc import Container, Sequence

from model_modifier.graph.body import Node, Tensor
from model_modifier.graph.unsupported import UnsupportedError
from model_modifier.shapes.constants import UNDETERMINED, Small, integers, vector
from model_modifier.shapes.sizes import Shape, Size, Symbols, Unknown, parts
from model_modifier.shapes.slices import Index, slicing
from model_modifier.shapes.stated import StatedShape

MAX_RANK = 16


class Shapes:
    """Shapes, and the values of the small tensors that are computed from them. `infer_shapes` fills it in.

    A node may fix an unknown size, as a `Squeeze` fixes one at 1. That holds only in the calls that run the node,
    so `trusted` can limit which nodes do.
    """

    def __init__(self, assumed_rank: int | None, trusted: Container[Node] | None) -> None:
        self.assumed_rank = assumed_rank
        """For the tensors of unknown rank that come from callers, or from ops of other libraries."""
        self.lacks_ranks = False
        """Whether there are any such tensors."""
        self.fixers: set[Node] = set()
        """The nodes that have fixed a size."""
        self._trusted = trusted
        self._symbols = Symbols()
        self._shapes: dict[Tensor, Shape] = {}
        self._values: dict[Tensor, Small] = {}

    def has_shape(self, tensor: Tensor) -> bool:
        return tensor in self._shapes

    def shape(self, tensor: Tensor) -> Shape:
        self._shapes[tensor] = shape = tuple(map(self._symbols.resolve, self._shapes[tensor]))
        return shape

    def stated(self, tensor: Tensor) -> StatedShape:
        """The shape as TensorFlow would state it."""
        if not self.has_shape(tensor):
            return None
        return [size if isinstance(size, int) else None for size in self.shape(tensor)]

    def is_evaluated(self, tensor: Tensor) -> bool:
        """Whether it has a value, even if some of the elements are undetermined."""
        return tensor in self._values

    def has_value(self, tensor: Tensor) -> bool:
        return tensor in self._values and UNDETERMINED not in vector(self._values[tensor])

    def value(self, tensor: Tensor) -> Small:
        """The elements of a scalar or a short vector, each of which may be undetermined."""
        if tensor in self._values:
            value, resolve = self._values[tensor], self._symbols.resolve
            return tuple(map(resolve, value)) if isinstance(value, tuple) else resolve(value)
        match self.shape(tensor):
            case ():
                return UNDETERMINED
            case (int(length),) if length <= MAX_RANK:
                return (UNDETERMINED,) * length
        raise UnsupportedError

    def axes(self, tensor: Tensor, rank: int) -> list[int]:
        """A tensor that lists axes, with the negative ones counted from the end."""
        return [range(rank)[axis] for axis in integers(self.value(tensor))]

    def indices(self, node: Node) -> list[Index]:
        """What a `StridedSlice` or a `Slice` takes of each axis of its input."""
        shape, (begin, end, *strides) = self.shape(node.inputs[0]), map(self.value, node.inputs[1:])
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

    def set_value(self, tensor: Tensor, value: Small) -> None:
        self._values[tensor] = value
        self._shapes[tensor] = (len(value),) if isinstance(value, tuple) else ()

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
        if isinstance(size, int):
            if self._trusted is not None and node not in self._trusted:
                return
            self.fixers.add(node)
        self._symbols.define(symbol, size)


def _is_sane(size: Size) -> bool:
    factor, symbols = parts(size)
    return 0 <= factor < 2**62 and len(symbols) <= MAX_RANK


def _slice_of(start: Small, length: Small) -> slice:
    if length == -1:
        return slice(start, None, 1)
    if start == 0:
        return slice(start, length, 1)
    return slice(start, start + length if type(start) is int and type(length) is int else UNDETERMINED, 1)
