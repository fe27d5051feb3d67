"""A compiled pattern: steps, each with its alternatives, each a tree of expressions."""

from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

from model_modifier.match.pattern_pb2 import Capture, Definition
from model_modifier.normal.algebra import MAX_OPERANDS
from model_modifier.normal.terms import CONSTANT, LEAF, PRODUCT, SUM

Axes = tuple[str, ...]
ANY = "any"


@dataclass(eq=False)
class Expression:
    text: str
    addends: int = field(default=1, init=False)
    """The most addends of a sum that it can stand for."""
    factors: int = field(default=1, init=False)
    """The most factors of a product that it can stand for."""
    takes_scale: bool = field(default=False, init=False)
    """Whether it captures a number that any multiple of it can be folded into."""
    heads: frozenset[str] = field(default=frozenset(), init=False)
    """The ops of the terms that it can match, or match a multiple of. `ANY` stands for all."""

    def children(self) -> list["Expression"]:
        return []

    def measure(self) -> tuple[int, int, bool]:
        """The three fields above, given those of its children."""
        return 1, 1, False


@dataclass(eq=False)
class Literal(Expression):
    value: Any
    """A number or, as the input of an op, nested lists of them."""


@dataclass(eq=False)
class Number(Expression):
    name: str
    is_optional: bool = False

    def measure(self) -> tuple[int, int, bool]:
        return 1, 1, True


@dataclass(eq=False)
class Take(Expression):
    capture: Capture
    axes: Axes
    is_optional: bool = False


@dataclass(eq=False)
class Use(Expression):
    step: "Step"
    axes: Axes

    def measure(self) -> tuple[int, int, bool]:
        bodies = [alternative.body for alternative in self.step.alternatives]
        return max(body.addends for body in bodies), max(body.factors for body in bodies), _any_takes_scale(bodies)


@dataclass(eq=False)
class Scaled(Expression):
    operand: Expression
    coefficient: float
    number: str | None = None
    """A captured factor."""

    def children(self) -> list[Expression]:
        return [self.operand]

    def measure(self) -> tuple[int, int, bool]:
        return self.operand.addends, self.operand.factors, self.operand.takes_scale or self.number is not None


@dataclass(eq=False)
class Compound(Expression):
    operands: list[Expression]

    def children(self) -> list[Expression]:
        return self.operands


class Add(Compound):
    def measure(self) -> tuple[int, int, bool]:
        factors = max(operand.factors for operand in self.operands) if _may_stand_alone(self.operands) else 1
        return sum(operand.addends for operand in self.operands), factors, _any_takes_scale(self.operands)


class Multiply(Compound):
    def measure(self) -> tuple[int, int, bool]:
        addends = max(operand.addends for operand in self.operands) if _may_stand_alone(self.operands) else 1
        return addends, sum(operand.factors for operand in self.operands), _any_takes_scale(self.operands)


class Where(Compound):
    def measure(self) -> tuple[int, int, bool]:
        return 1, 1, _any_takes_scale(self.operands[1:])


@dataclass(eq=False)
class Power(Compound):
    exponent: float


@dataclass(eq=False)
class Function(Compound):
    name: str


@dataclass(eq=False)
class Reduce(Compound):
    kind: str
    axes: Axes


@dataclass(eq=False)
class Op(Compound):
    """A TensorFlow op that the normal form takes as given. Its axes are its dimensions, in order."""

    name: str
    axes: Axes
    port: int


@dataclass(frozen=True, eq=False)
class Alternative:
    definition: Definition
    axes: Axes
    body: Expression
    own_captures: tuple[str, ...]


@dataclass(frozen=True, eq=False)
class Step:
    """A definition, with its parameters filled in."""

    name: str
    rank: int
    alternatives: list[Alternative] = field(default_factory=list)

    @cached_property
    def summary(self) -> str:
        first, *others = self.alternatives
        return f"`{first.definition.formula}`" + (", or another of its definitions" if others else "")


def is_optional(expression: Expression) -> bool:
    return isinstance(expression, Take | Number) and expression.is_optional


def _may_stand_alone(operands: list[Expression]) -> bool:
    """Whether one of them may be all that is there."""
    return sum(not is_optional(operand) for operand in operands) < 2


def _any_takes_scale(expressions: list[Expression]) -> bool:
    return any(expression.takes_scale for expression in expressions)


def _heads(expression: Expression) -> frozenset[str]:
    """Given those of its children."""
    match expression:
        case Use():
            return frozenset().union(*(alternative.body.heads for alternative in expression.step.alternatives))
        case Scaled():
            return expression.operand.heads
        case Add() | Multiply():
            needed = [operand for operand in expression.operands if not is_optional(operand)]
            alone = () if len(needed) > 1 else needed[0].heads if needed else [ANY]
            return frozenset({SUM if isinstance(expression, Add) else PRODUCT, *alone})
        case Function():
            return frozenset({expression.name})
        case Reduce():
            return frozenset({expression.kind, "sum"})
    return frozenset({{Literal: CONSTANT, Number: CONSTANT, Where: "where", Op: LEAF}.get(type(expression), ANY)})


def measure_all(expressions: list[Expression]) -> None:
    """Definitions may refer to themselves, so this repeats until nothing grows. Children should come first."""
    has_grown = True
    while has_grown:
        has_grown = False
        for expression in expressions:
            addends, factors, takes_scale = expression.measure()
            measured = (min(addends, MAX_OPERANDS), min(factors, MAX_OPERANDS), takes_scale, _heads(expression))
            has_grown |= measured != (expression.addends, expression.factors, expression.takes_scale, expression.heads)
            expression.addends, expression.factors, expression.takes_scale, expression.heads = measured
