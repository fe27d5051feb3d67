"""The sizes of axes: whole numbers, or products of a whole number and sizes that are known only at run time."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from functools import reduce
from operator import mul

from model_modifier.graph.unsupported import UnsupportedError

LARGEST = 2**31 - 1
"""No unknown size is as large. Converters write "up to the end" as this number, or a larger one."""
_MAX_DEGREE = 8


@dataclass(frozen=True, slots=True)
class Unknown:
    factor: int
    symbols: tuple[int, ...]
    """Sorted, and never empty."""

    def __mul__(self, other: "Size") -> "Size":
        factor, symbols = parts(other)
        return _size(self.factor * factor, self.symbols + symbols)

    __rmul__ = __mul__


Size = int | Unknown
Shape = tuple[Size, ...]


def parts(size: Size) -> tuple[int, tuple[int, ...]]:
    return (size.factor, size.symbols) if isinstance(size, Unknown) else (size, ())


def known(size: Size) -> int:
    if isinstance(size, Unknown):
        raise UnsupportedError("one of its sizes is not known before it runs")
    return size


def _size(factor: int, symbols: Iterable[int]) -> Size:
    ordered = tuple(sorted(symbols))
    return Unknown(factor, ordered) if ordered and factor else factor


def product(sizes: Iterable[Size]) -> Size:
    return reduce(mul, sizes, 1)


def total(sizes: Iterable[Size]) -> Size | None:
    """None unless all are multiples of the same symbols."""
    factors, symbols = zip(*[parts(size) for size in sizes if size != 0] or [(0, ())], strict=True)
    return _size(sum(factors), symbols[0]) if len(set(symbols)) == 1 else None


def quotient(dividend: Size, divisor: Size) -> Size | None:
    """None unless the division is exact for every value of the symbols."""
    (factor, symbols), (divisor_factor, divisor_symbols) = parts(dividend), parts(divisor)
    left, unmatched = _cancel(symbols, divisor_symbols)
    if unmatched or not divisor_factor or factor % divisor_factor:
        return None
    return _size(factor // divisor_factor, left)


def _cancel(first: Sequence[int], second: Sequence[int]) -> tuple[list[int], list[int]]:
    left, right = list(first), []
    for symbol in second:
        if symbol in left:
            left.remove(symbol)
        else:
            right.append(symbol)
    return left, right


def refine(first: Sequence[Size], second: Sequence[Size]) -> Shape | None:
    """The coarsest list of sizes of which both lists are made by multiplying neighbours, if there is one."""
    left, right = ([size for size in reversed(sizes) if size != 1] for sizes in (first, second))
    common = []
    while left and right:
        one, other = left.pop(), right.pop()
        if one == other:
            common.append(one)
        elif rest := quotient(other, one):
            common.append(one)
            right.append(rest)
        elif rest := quotient(one, other):
            common.append(other)
            left.append(rest)
        else:
            return None
    return None if left or right else tuple(common)


class Symbols:
    """Hands out unknown sizes, and keeps what the graph's ops require of them."""

    def __init__(self) -> None:
        self._count = 0
        self._equals: dict[int, Size] = {}

    def fresh(self) -> Unknown:
        self._count += 1
        return Unknown(1, (self._count,))

    def resolve(self, size: Size) -> Size:
        """`size` in terms of the symbols about which nothing more is known."""
        if not isinstance(size, Unknown) or self._equals.keys().isdisjoint(size.symbols):
            return size
        factor, free, pending = size.factor, [], list(size.symbols)
        while pending:
            symbol = pending.pop()
            if symbol in self._equals:
                more, symbols = parts(self._equals[symbol])
                factor *= more
                pending += symbols
            else:
                free.append(symbol)
        return _size(factor, free)

    def solve(self, first: Size, second: Size) -> tuple[int, Size] | None:
        """A symbol, and what it must be for two sizes to be equal."""
        (factor, symbols), (other_factor, other_symbols) = parts(self.resolve(first)), parts(self.resolve(second))
        left, right = _cancel(symbols, other_symbols)
        sides = [(left, factor, _size(other_factor, right)), (right, other_factor, _size(factor, left))]
        # The newer symbol gives way, so that chains of substitutions stay short.
        for lone, multiple, rest in sorted(sides, key=lambda side: side[0], reverse=True):
            if len(lone) == 1 and (solution := quotient(rest, multiple)) and len(parts(solution)[1]) <= _MAX_DEGREE:
                return lone[0], solution
        return None

    def define(self, symbol: int, size: Size) -> None:
        self._equals[symbol] = size
