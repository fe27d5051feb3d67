"""Compiles a pattern's formulas. Python's parser reads them; nothing is evaluated but arithmetic on numbers."""

import ast
import keyword
import math
from collections import defaultdict
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from functools import lru_cache

from model_modifier.graph.ops import ELEMENTWISE
from model_modifier.graph.unsupported import UnsupportedError
from model_modifier.match import expressions as ex
from model_modifier.match.expressions import Alternative, Axes, Expression, Step
from model_modifier.match.pattern_pb2 import Capture, Definition, Pattern
from model_modifier.normal.algebra import power
from model_modifier.normal.terms import REDUCTIONS

MAX_STEPS = 20_000
MAX_FORMULA_LENGTH = 4_000
MAX_AXES = 8
FUNCTIONS = frozenset(op.lower() for op in ELEMENTWISE)
_NAMED_NUMBERS = {"pi": math.pi, "inf": math.inf}
RESERVED = FUNCTIONS | REDUCTIONS | {*_NAMED_NUMBERS, *keyword.kwlist, "op", "optional", "where"}

Named = Step | Capture
_text = lru_cache(maxsize=4096)(ast.unparse)
"""A definition is compiled once for each use, and this is most of that work."""


class PatternError(Exception):
    """The pattern is malformed."""


@dataclass(frozen=True)
class Compiled:
    root: Step
    captures: Mapping[str, Capture]
    """Those that the root leads to."""
    labels: frozenset[str]
    lists: Mapping[str, frozenset[str]]
    """For each list, the captures and labels that go into it."""
    declared: Mapping[str, Capture]
    """All captures, those of the lists included."""

    @property
    def sizes(self) -> frozenset[str]:
        return frozenset(size for capture in self.captures.values() for size in capture.size)


def compile_pattern(pattern: Pattern) -> Compiled:
    return _Compiler(pattern).run()


@dataclass(frozen=True)
class _Template:
    definition: Definition
    parameters: tuple[str, ...]
    axes: Axes
    body: ast.expr


def _parse(definition: Definition) -> tuple[str, _Template]:
    if len(definition.formula) > MAX_FORMULA_LENGTH:
        raise PatternError(f"a formula is longer than {MAX_FORMULA_LENGTH} characters")
    try:
        statements = ast.parse(" ".join(definition.formula.split())).body
    except (SyntaxError, ValueError, RecursionError, MemoryError) as error:
        raise PatternError(f"`{definition.formula}` is not a formula ({error})") from error
    match statements:
        case [ast.Assign(targets=[ast.Subscript(value=head, slice=index)], value=body)]:
            match head:
                case ast.Name(id=name):
                    return name, _Template(definition, (), _axes(index), body)
                case ast.Call(func=ast.Name(id=name), args=parameters, keywords=[]):
                    return name, _Template(definition, _names(parameters), _axes(index), body)
    raise PatternError(f"`{definition.formula}` must start with `name[axes] =` or `name(parameters)[axes] =`")


def _axes(index: ast.expr) -> Axes:
    """A `1` stands for a dimension of that size, and gets a name that nothing else can have."""
    listed = enumerate(index.elts if isinstance(index, ast.Tuple) else [index])
    axes = _names([ast.Name(f"1.{at}") if _text(axis) == "1" else axis for at, axis in listed])
    if len(axes) > MAX_AXES:
        raise PatternError(f"[{', '.join(axes)}] has more than {MAX_AXES} axes")
    return axes


def _names(nodes: list[ast.expr]) -> tuple[str, ...]:
    names = tuple(node.id for node in nodes if isinstance(node, ast.Name))
    if len(set(names)) != len(nodes):
        raise PatternError(f"`{', '.join(map(_text, nodes))}` must be a list of different names")
    return names


class _Compiler:
    def __init__(self, pattern: Pattern) -> None:
        self._root = pattern.root
        self._captures = {capture.name: capture for capture in pattern.capture}
        self._templates: dict[str, list[_Template]] = defaultdict(list)
        for name, template in map(_parse, pattern.definition):
            self._templates[name].append(template)
        if len(self._captures) != len(pattern.capture) or self._captures.keys() & self._templates.keys():
            raise PatternError("each capture needs a name of its own")
        self._steps: dict[tuple, Step] = {}
        self._pending: list[tuple[Step, list[Named]]] = []

    def run(self) -> Compiled:
        root = self.named(self._root, [])
        if not isinstance(root, Step):
            raise PatternError(f"the root `{self._root}` must be a definition")
        for step, arguments in self._pending:
            step.alternatives.extend(self._alternative(template, arguments) for template in self._templates[step.name])
        alternatives = [alternative for step in reversed(self._steps.values()) for alternative in step.alternatives]
        ex.measure_all([expression for alternative in alternatives for expression in _children_first(alternative.body)])
        lists: dict[str, frozenset[str]] = defaultdict(frozenset)
        for alternative in alternatives:
            lists[alternative.definition.collect] |= {*alternative.own_captures, *alternative.definition.label}
        names = lists.pop("", frozenset())
        captures = {name: capture for name, capture in self._captures.items() if name in names}
        return Compiled(root, captures, names - captures.keys(), dict(lists), self._captures)

    def named(self, name: str, arguments: list[Named]) -> Named:
        if name in self._captures and not arguments:
            return self._captures[name]
        if name not in self._templates:
            raise PatternError(f"`{name}` is not defined")
        key = (name, *(argument if isinstance(argument, Step) else argument.name for argument in arguments))
        if key not in self._steps:
            if len(self._steps) == MAX_STEPS:
                raise PatternError(f"its definitions expand to more than {MAX_STEPS:,} steps")
            templates = self._templates[name]
            if {(len(template.parameters), len(template.axes)) for template in templates} != {
                (len(arguments), len(templates[0].axes))
            }:
                raise PatternError(
                    f"`{name}` must have the same number of parameters, and of axes, wherever it appears"
                )
            self._steps[key] = Step(name, len(templates[0].axes))
            self._pending.append((self._steps[key], arguments))
        return self._steps[key]

    def _alternative(self, template: _Template, arguments: list[Named]) -> Alternative:
        formula = _Formula(self, dict(zip(template.parameters, arguments, strict=True)))
        try:
            body = formula.body(template.body, template.axes)
        except (PatternError, ArithmeticError, UnsupportedError, RecursionError) as error:
            cause = error if isinstance(error, PatternError) else "it is nested too deeply, or its numbers are invalid"
            raise PatternError(f"in `{template.definition.formula}`, {cause}") from error
        if not 0 <= template.definition.tolerance <= 0.01:
            raise PatternError(f"the tolerance of `{template.definition.formula}` must be between 0 and 0.01")
        return Alternative(template.definition, template.axes, body, tuple(formula.captures))


def _children_first(expression: Expression) -> Iterator[Expression]:
    for child in expression.children():
        yield from _children_first(child)
    yield expression


class _Formula:
    """Compiles the right side of one definition."""

    def __init__(self, compiler: _Compiler, arguments: Mapping[str, Named]) -> None:
        self._compiler = compiler
        self._arguments = arguments
        self.captures: dict[str, None] = {}

    def body(self, node: ast.expr, axes: Axes) -> Expression:
        port = 0
        match node:
            case ast.Subscript(value=ast.Call(func=ast.Attribute()) as call, slice=ast.Constant(value=int(port))):
                node = call
        match node:
            case ast.Call(func=ast.Attribute(value=ast.Name(id="op"), attr=name), args=inputs, keywords=[]):
                return ex.Op(_text(node), [self._op_input(given) for given in inputs], name, axes, port)
        return self._expression(node, axes)

    def _op_input(self, node: ast.expr) -> Expression:
        if isinstance(node, ast.Subscript):
            return self._indexed(node, _axes(node.slice))
        return ex.Literal(_text(node), self._numbers(node))

    def _numbers(self, node: ast.expr) -> object:
        if isinstance(node, ast.List):
            return [self._numbers(element) for element in node.elts]
        if not isinstance(literal := self._expression(node, ()), ex.Literal):
            raise PatternError("each input of an op must be `name[axes]`, a number or a list of numbers")
        return literal.value

    def _expression(self, node: ast.expr, axes: Axes) -> Expression:
        text = _text(node)
        match node:
            case ast.Constant(value=int() | float() as value):
                return ex.Literal(text, float(value))
            case ast.Name(id=name):
                return ex.Literal(text, _NAMED_NUMBERS[name]) if name in _NAMED_NUMBERS else self._number(node)
            case ast.Subscript():
                return self._indexed(node, axes)
            case ast.UnaryOp(op=ast.USub(), operand=operand):
                return _product(text, [self._expression(operand, axes)], -1.0)
            case ast.BinOp(op=ast.Add() | ast.Sub()):
                return self._sum(node, axes)
            case ast.BinOp(left=left, op=ast.Mult() | ast.Div() as operator, right=right):
                first, second = self._expression(left, axes), self._expression(right, axes)
                return _product(text, [first, _power(text, second, -1.0) if isinstance(operator, ast.Div) else second])
            case ast.BinOp(left=left, op=ast.Pow(), right=right):
                if isinstance(exponent := self._expression(right, axes), ex.Literal) and exponent.value:
                    return _power(text, self._expression(left, axes), exponent.value)
            case ast.Call(func=ast.Name(id=name), args=[_, *_] as arguments, keywords=[]):
                return self._call(text, name, arguments, axes)
        raise PatternError(f"`{text}` is not understood")

    def _sum(self, node: ast.BinOp, axes: Axes) -> Expression:
        text = _text(node)
        left, right = self._expression(node.left, axes), self._expression(node.right, axes)
        if isinstance(node.op, ast.Sub):
            right = _product(f"-{right.text}", [right], -1.0)
        if isinstance(left, ex.Literal) and isinstance(right, ex.Literal):
            return ex.Literal(text, left.value + right.value)
        return ex.Add(text, [*(left.operands if isinstance(left, ex.Add) else [left]), right])

    def _call(self, text: str, name: str, arguments: list[ast.expr], axes: Axes) -> Expression:
        if name in REDUCTIONS:
            reduced = _axes(ast.Tuple(arguments[1:]))
            return ex.Reduce(text, [self._expression(arguments[0], (*axes, *reduced))], name, reduced)
        operands = [self._expression(argument, axes) for argument in arguments]
        match name, operands:
            case "optional", [ex.Take() | ex.Number() as capture]:
                capture.is_optional = True
                return capture
            case "sqrt", [operand]:
                return _power(text, operand, 0.5)
            case "where", [_, _, _]:
                return ex.Where(text, operands)
            case _ if name in FUNCTIONS:
                return ex.Function(text, operands, name)
        raise PatternError(f"`{text}` is neither a known function nor followed by its axes")

    def _number(self, node: ast.Name) -> Expression:
        named = self._named(node)
        if isinstance(named, Step) or named.kind != Capture.NUMBER:
            raise PatternError(f"`{node.id}` needs its axes, as in `{node.id}[a, b]`")
        self.captures[named.name] = None
        return ex.Number(named.name, named.name)

    def _indexed(self, node: ast.Subscript, known: Axes) -> Expression:
        text, named, axes = _text(node), self._named(node.value), _axes(node.slice)
        if unknown := [axis for axis in axes if axis not in known and axis.isidentifier()]:
            raise PatternError(f"the axis `{unknown[0]}` is neither on the left side nor reduced")
        if len(axes) != (named.rank if isinstance(named, Step) else len(named.size)):
            raise PatternError(f"`{text}` has the wrong number of axes")
        if isinstance(named, Step):
            return ex.Use(text, named, axes)
        if named.kind == Capture.NUMBER:
            raise PatternError(f"`{named.name}` is a number, which has no axes")
        self.captures[named.name] = None
        return ex.Take(f"{named.name}[{_text(node.slice).strip('()')}]", named, axes)

    def _named(self, node: ast.expr) -> Named:
        match node:
            case ast.Name(id=name):
                return self._arguments[name] if name in self._arguments else self._compiler.named(name, [])
            case ast.Call(func=ast.Name(id=name), args=arguments, keywords=[]):
                return self._compiler.named(name, [self._named(argument) for argument in arguments])
        raise PatternError(f"`{_text(node)}` must be the name of a capture or a definition")


def _power(text: str, base: Expression, exponent: float) -> Expression:
    if isinstance(base, ex.Literal):
        return ex.Literal(text, power(base.value, exponent))
    if isinstance(base, ex.Power) and exponent == -1:
        return ex.Power(text, base.operands, -base.exponent)
    return ex.Power(text, [base], exponent)


def _product(text: str, parts: list[Expression], coefficient: float = 1.0) -> Expression:
    """The numbers are gathered in front."""
    factors: list[Expression] = []
    numbers: list[str] = []
    for part in parts:
        if isinstance(part, ex.Scaled):
            coefficient *= part.coefficient
            numbers += filter(None, [part.number])
            part = part.operand
        if isinstance(part, ex.Literal):
            coefficient *= part.value
        elif isinstance(part, ex.Number):
            numbers.append(part.name)
        else:
            factors += part.operands if isinstance(part, ex.Multiply) else [part]
    if not factors and not numbers:
        return ex.Literal(text, coefficient)
    if len(numbers) > 1 or not 0 < abs(coefficient) < math.inf:
        raise PatternError(f"`{text}` may have one captured number, and constants that are finite and not 0")
    rest = ex.Multiply(text, factors) if factors[1:] else factors[0] if factors else ex.Literal("1", 1.0)
    return rest if coefficient == 1 and not numbers else ex.Scaled(text, rest, coefficient, next(iter(numbers), None))
