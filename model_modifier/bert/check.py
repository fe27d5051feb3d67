"""The trial that the numeric check gives a BertOp: from its inputs to the first tensors that need no other rows."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from functools import partial

from model_modifier.bert.draft import Axes, Operand, Parameter, parts_of
from model_modifier.bert.plan import Plan
from model_modifier.bert.steps import named
from model_modifier.graph.body import Node, Tensor, reachable
from model_modifier.normal.form import NormalForm
from model_modifier.normal.terms import Term
from model_modifier.op.samples import BATCH, Inputs
from model_modifier.shapes.sizes import Size
from model_modifier.verify.samples import Fill, Trial

_LENGTH = 12


def trial_of(form: NormalForm, plan: Plan, replacements: Mapping[Node, Tensor], others: Iterable[Node]) -> Trial:
    """`others` are the nodes that other ops replace."""
    wired, inputs = plan.wired, Inputs(plan.wired.description)
    wanted = {"batch": BATCH, **dict.fromkeys(("token", "query", "key"), inputs.longest(inputs.past_windows(_LENGTH)))}
    fills: dict[Tensor, Fill] = {}
    lengths: dict[Size, int] = {}
    given = [parameter.tensor for parameter in parts_of(plan.draft, Parameter)]
    for operand in parts_of(plan.draft, Operand):
        axes = _source_axes(plan.form_of(operand.term), operand)
        source = plan.form_of(operand.term).source(operand.term).tensor
        fills[source] = partial(inputs.one, wired.inputs.index(operand.tensor), axes)
        sizes = zip(form.shapes.shape(source), axes, strict=True) if form.shapes.has_shape(source) else ()
        lengths |= {size: wanted[axis] for size, axis in sizes if axis in wanted}
    given += [*fills, *_read_by_new_nodes(form, wired.inputs)]
    results, between = _compared(form, replacements, plan.is_partial)
    given += (node.output for node in others)
    given += _side_inputs(form, between, plan.inside | set(replacements))
    terms = {form.value(tensor).term for tensor in given if form.has_value(tensor)}
    first = plan.run[0].input
    if "embeddings" not in plan.draft:
        terms.add(first.term)
    lengths |= {
        size: wanted[axis] for axis, size in zip(named(first).axes, first.term.sizes, strict=True) if axis in wanted
    }
    return Trial(form, results, _with_holders(form, terms), replacements, fills, lengths)


def _source_axes(form: NormalForm, operand: Operand) -> Axes:
    view = form.source(operand.term)
    names = {dim: axis for (dim, _), axis in zip(view.steps, operand.term_axes, strict=True)}
    return tuple(map(names.get, range(len(view.offsets))))


def _read_by_new_nodes(form: NormalForm, tensors: Sequence[Tensor]) -> list[Tensor]:
    new = reachable((tensor.node for tensor in tensors), lambda node: () if node in form.nodes else node.producers())
    read = (tensor for node in new if node not in form.nodes and node.op != "Shape" for tensor in node.inputs)
    return [tensor for tensor in (*tensors, *read) if tensor.node in form.nodes]


def _compared(
    form: NormalForm, replacements: Iterable[Node], is_partial: Callable[[Tensor], bool]
) -> tuple[list[Tensor], set[Node]]:
    """The tensors that must be equal, and the nodes of TensorFlow's that lead to them from the op."""
    results, between = [], set()
    pending = [node.output for node in replacements]
    for tensor in pending:
        if not is_partial(tensor):
            results.append(tensor)
            continue
        readers = [reader for reader in form.readers.get(tensor, ()) if reader not in between]
        between.update(readers)
        pending += (result for reader in readers for result in reader.outputs if form.has_value(result))
    return list(dict.fromkeys(results)), between


def _side_inputs(form: NormalForm, between: set[Node], inside: set[Node]) -> list[Tensor]:
    """Where the arithmetic that joins those nodes from elsewhere begins."""

    def producers(node: Node) -> Iterable[Node]:
        return () if node in inside or (node in form.opaque and node not in between) else node.producers()

    starts = (node for node in reachable(between, producers) if node in form.opaque and node not in inside | between)
    return [tensor for node in starts for tensor in node.outputs]


def _with_holders(form: NormalForm, terms: set[Term]) -> set[Term]:
    homes = filter(None, map(form.home, terms))
    return terms | {form.value(home.tensor).term for home in homes}
