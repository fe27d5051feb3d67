"""Reads what the first layer is given as a sum of lookups, and some steps after it."""

from collections.abc import Iterable, Iterator
from contextlib import suppress

from model_modifier.bert.draft import Draft, Formula, Operand, Parameter, call, parts_of
from model_modifier.bert.formulas import Formulas
from model_modifier.bert.layers import Layer
from model_modifier.bert.lookups import along, dims_of, read_first_rows, read_gather
from model_modifier.bert.steps import Steps, named
from model_modifier.graph import ops
from model_modifier.graph.body import Node, Tensor, reachable
from model_modifier.graph.branching import GUARD
from model_modifier.graph.unsupported import UnsupportedError
from model_modifier.match.outcomes import Captured
from model_modifier.normal.algebra import is_multiple, weighted
from model_modifier.normal.terms import LEAF, PRODUCT, SUM, Ref, operands
from model_modifier.shapes.sizes import known
from model_modifier.verify.stored_values import is_stored

_MOST_STEPS = 8


class Embeddings:
    def __init__(self, formulas: Formulas) -> None:
        self._formulas = formulas
        self._form = formulas.form
        self._steps = Steps(formulas)
        self._looked_up: list[Tensor] = []

    def before(self, layer: Layer) -> Draft | None:
        """None unless the op can compute the layer's input, and nothing else needs any part of that."""
        rows = named(layer.input)
        draft = self._chain(rows, _MOST_STEPS) or self._masked_chain(rows)
        if draft is None or self._is_read_elsewhere(layer):
            return None
        # The op takes the batch's shape from the ids.
        needed = set(self._formulas.sizes)
        return draft if any(needed <= set(ids.axes) for ids in parts_of(draft["lookups"], Operand)) else None

    def _chain(self, ref: Ref, room: int) -> Draft | None:
        with suppress(UnsupportedError):
            self._looked_up = []
            width = dict(zip(ref.axes, ref.term.sizes, strict=True)).get("channel", 1)
            return {"size": known(width), "lookups": list(self._addends(ref, 1.0)), "steps": []}
        for step, rows in self._steps.ending_in(ref) if room else ():
            if draft := self._chain(rows, room - 1):
                return draft | {"steps": [*draft["steps"], step]}
        return None

    def _masked_chain(self, ref: Ref) -> Draft | None:
        """The steps, and then a factor for each row."""
        factors = weighted(ref) if ref.term.op == PRODUCT else []
        for factor in (factor for factor, exponent in factors if exponent == 1 and "channel" not in factor.axes):
            rows = self._form.algebra.product_of([other for other in factors if other != (factor, 1)], ref.term.number)
            with suppress(UnsupportedError):
                if draft := self._chain(rows, _MOST_STEPS):
                    return draft | {"row_factor": self._formulas.of(factor)}
        return None

    def _addends(self, ref: Ref, factor: float) -> Iterator[Draft]:
        if ref.term.op == SUM:
            for addend, weight in weighted(ref):
                yield from self._addends(addend, factor * weight)
        elif is_multiple(ref.term):
            yield from self._addends(operands(ref)[0], factor * ref.term.number)
        else:
            yield self.lookup(ref) | {"factor": None if factor == 1 else factor}

    def lookup(self, ref: Ref) -> Draft:
        if ref.term.op == "sum":
            return self._one_hot(ref)
        if ref.term.op != LEAF or "channel" not in ref.axes or not self._form.is_float(ref.term.view.tensor):
            raise UnsupportedError("it is no lookup")
        tensor = ref.term.view.tensor
        if tensor.node.op in ops.GATHERS and not is_stored(tensor):
            gather = read_gather(self._form, self._formulas.emitter, ref, "channel")
            self._looked_up.append(tensor)
            index = self._index(along(self._form, gather.indices, gather.index_dims))
            return {"table": gather.table, "rows": gather.rows, "index": index}
        if is_stored(tensor) and "batch" not in ref.axes:
            table = Parameter.of(self._form, Captured(ref.term, tuple(int(axis != "token") for axis in ref.axes)), 2)
            if "token" not in ref.axes:
                return {"table": table, "rows": 1, "index": 0}
            return {"table": table, "rows": known(self._formulas.sizes["token"]), "index": {"position": "token"}}
        table, rows, start = read_first_rows(self._form, ref, self._formulas.sizes["token"])
        return {"table": table, "rows": rows, "index": call("add", {"position": "token"}, start)}

    def _one_hot(self, ref: Ref) -> Draft:
        """sum(one_hot(index)[b, i, row] * table[row, c], row), which gives zeros for an index out of range."""
        (summed,) = operands(ref, ["row"]) if len(ref.term.reduced_sizes()) == 1 else [ref]
        factors = operands(summed) if summed.term.op == PRODUCT and summed.term.weights == (1, 1) else []
        factors.sort(key=lambda factor: "channel" in factor.axes)
        if not factors or summed.term.number != 1 or any(factor.term.op != LEAF for factor in factors):
            raise UnsupportedError("it is no lookup")
        selector, table = factors
        node, dims = selector.term.view.tensor.node, dims_of(self._form, selector)
        is_one_hot = node.op == "OneHot" and not node.is_fed and [*map(self._form.literal, node.inputs[2:])] == [1, 0]
        if not is_one_hot or [axis for axis, _ in dims.pop(node.attr("axis").i)] != ["row"]:
            raise UnsupportedError("it is no lookup")
        if set(table.axes) != {"row", "channel"} or not is_stored(table.term.view.tensor):
            raise UnsupportedError("its table is not stored")
        self._looked_up.append(node.output)
        slots = tuple(int(axis != "row") for axis in table.axes)
        return {
            "table": Parameter.of(self._form, Captured(table.term, slots), 2),
            "rows": known(ref.term.reduced_sizes()[0]),
            "index": self._index(along(self._form, node.inputs[0], dims)),
            "out_of_range": "zero",
        }

    def _index(self, ref: Ref) -> Formula:
        if "channel" in ref.axes:
            raise UnsupportedError("its index depends on the channel")
        return self._formulas.of(ref)

    def _is_read_elsewhere(self, layer: Layer) -> bool:
        form, inside = self._form, layer.occurrence.nodes
        holder = form.source(layer.input.term).tensor.node
        on_the_way = reachable([holder], Node.producers)
        pending, seen = list(self._looked_up), set(self._looked_up)
        for tensor in pending:
            is_input = form.has_value(tensor) and form.value(tensor).term is layer.input.term
            if tensor in form.outputs or not (is_input or tensor.node in on_the_way):
                return True
            readers = (reader for reader in form.readers.get(tensor, ()) if reader not in inside)
            new = [result for reader in readers for result in _results(reader, form.readers) if result not in seen]
            seen.update(new)
            pending += new
        return False


def _results(node: Node, readers: dict[Tensor, list[Node]]) -> list[Tensor]:
    return [tensor for tensor in node.outputs if not tensor.port or tensor in readers] or [node.output]


def read_checks(formulas: Formulas, nodes: Iterable[Node], inputs: set[Tensor]) -> dict[Node, Draft]:
    """The graph's assertions about `inputs`, such as that each id is in the vocabulary, for the op to make."""
    checks = {}
    for node in (node for node in nodes if node.op == "Assert" and node.inputs and GUARD not in node.stored.attr):
        with suppress(UnsupportedError):
            holds = formulas.of(_asserted(formulas, node.inputs[0]))
            if all(operand.tensor in inputs for operand in parts_of(holds, Operand)):
                checks[node] = {"holds": holds, "message": _message(node)}
    return checks


def _asserted(formulas: Formulas, condition: Tensor) -> Ref:
    shapes = formulas.form.shapes
    while condition.node.op in ("All", *ops.IDENTITIES) and not condition.node.is_fed:
        condition = condition.node.inputs[0]
    if not shapes.has_shape(condition):
        raise UnsupportedError("its shape is not known")
    shape, axes = shapes.shape(condition), list(formulas.sizes.items())
    if shape not in ((), tuple(size for _, size in axes)):
        raise UnsupportedError("it is not about the tokens")
    return along(formulas.form, condition, [[axis] for axis in axes[: len(shape)]])


def _message(node: Node) -> str:
    """TensorFlow's, without the tensors that it prints and their labels."""
    constants = (tensor.node.constant for tensor in node.inputs[1:] if tensor.node.constant is not None)
    texts = (text.decode(errors="replace") for constant in constants for text in constant.string_val)
    return " ".join(["assertion failed:", *(f"[{text}]" for text in texts if not text.rstrip().endswith("="))])
