"""Finds every place in a graph where a pattern matches and can be replaced."""

from collections import defaultdict
from collections.abc import Collection, Container, Iterator, Mapping
from dataclasses import dataclass, field
from functools import partial

from model_modifier.graph.body import Body, Node, Tensor, reachable
from model_modifier.match.expressions import Step
from model_modifier.match.matcher import Matcher
from model_modifier.match.outcomes import Bindings, Captured, Miss
from model_modifier.normal.algebra import is_multiple
from model_modifier.normal.emit import Slots
from model_modifier.normal.form import NormalForm
from model_modifier.normal.terms import CONSTANT, LEAF, Term

_USUAL_RANKS = (2, 3)


@dataclass(frozen=True, eq=False)
class Occurrence:
    term: Term
    slots: Slots
    """For each axis of the term, its place among those of the pattern's root."""
    bindings: Bindings
    results: list[Tensor]
    """The tensors that compute the term: one, unless the graph does the same work twice."""
    nodes: set[Node]
    """All that lie between the captures and the results."""
    given: set[Term]
    """The captured terms, and those of the tensors that hold them."""


@dataclass(frozen=True)
class Leak:
    """A match that stays as it is, because one of its intermediate results is needed."""

    occurrence: Occurrence
    inner: Node
    reader: Node | None
    """None if it is one of the outputs."""

    @property
    def result(self) -> Node:
        return self.occurrence.results[0].node

    @property
    def is_circular(self) -> bool:
        return self.reader in reachable([self.result], Node.producers)

    def __str__(self) -> str:
        if self.is_circular:
            return f"one of its own inputs is computed from {self.inner}, which is inside it."
        reader = f"{self.reader} reads" if self.reader else "an output is"
        return (
            f"{reader} {self.inner}, which is inside it. If you do not need that output, leave it out with --outputs."
        )


@dataclass
class Findings:
    occurrences: list[Occurrence] = field(default_factory=list)
    """In the order of the graph."""
    leaks: list[Leak] = field(default_factory=list)
    miss: Miss | None = None
    """The failed attempt that got furthest."""


def search_body(body: Body, root: Step) -> tuple[NormalForm, Findings]:
    """A frozen graph may not state the rank of an input. If nothing matches then, the usual ranks are tried."""
    form, findings = search_form(body, root, mixes=True)
    if form.shapes.lacks_ranks and not findings.occurrences:
        for rank in _USUAL_RANKS:
            guess, found = search_form(body, root, mixes=True, assumed_rank=rank)
            if found.occurrences:
                return guess, found
    return form, findings


def search_form(
    body: Body,
    root: Step,
    *,
    is_literal: bool = False,
    mixes: bool = False,
    halves: Collection[int] | None = None,
    assumed_rank: int | None = None,
) -> tuple[NormalForm, Findings]:
    """No match may rest on a size that only a later node fixes, as a session can fetch it without that node."""
    form_of = partial(
        NormalForm,
        body.live(),
        body.outputs.values(),
        is_literal=is_literal,
        mixes=mixes,
        halves=halves,
        assumed_rank=assumed_rank,
    )
    form = form_of()
    findings = search(form, root)
    earlier = reachable((tensor.node for found in findings.occurrences for tensor in found.results), Node.predecessors)
    if earlier and not form.shapes.fixers <= earlier.keys():
        form = form_of(trusted=earlier)
        findings = search(form, root)
    return form, findings


def search(form: NormalForm, root: Step, among: Container[Node] | None = None, *, is_quick: bool = False) -> Findings:
    """Works from the outputs back, so that each match is as large as it can be. Each ends at one of `among`.

    A quick search is only greedy, and takes the channels to come last, so it may miss a match.
    """
    results: dict[Term, list[Tensor]] = defaultdict(list)
    for tensor, value in form.computed():
        is_own = tensor.node.is_pure and not form.is_move(tensor.node) and not tensor.port
        if is_own and not value.repeats and value.term.op != CONSTANT and tensor.node.constant is None:
            results[value.term].append(tensor)
    findings, greedy, matcher, settled = Findings(), Matcher(form, is_greedy=True), Matcher(form), set()
    for term, tensors in reversed(results.items()):
        if tensors[0].node in settled or (among is not None and tensors[0].node not in among):
            continue
        shortcuts, outcome = greedy.shortcuts, greedy.root(root, form.value(tensors[0]), keeps_last=is_quick)
        if isinstance(outcome, Miss) and greedy.shortcuts > shortcuts and not is_quick:
            outcome = matcher.root(root, form.value(tensors[0]))
        if isinstance(outcome, Miss):
            if findings.miss is None or outcome.progress >= findings.miss.progress:
                findings.miss = outcome
            continue
        if any(captured.term is term for captured in captures_in(outcome[1])):
            continue
        occurrence, inner = _delimited(form, term, *outcome, tensors)
        settled |= {tensor.node for tensor in inner}
        if leak := _leak(form, occurrence, inner):
            findings.leaks.insert(0, leak)
        else:
            findings.occurrences.append(occurrence)
    findings.occurrences.reverse()
    return findings


def captures_in(bindings: Mapping) -> Iterator[Captured]:
    for value in bindings.values():
        if isinstance(value, Captured):
            yield value
        elif type(value) is tuple:
            for record in value:
                yield from captures_in(record)


def is_boundary(form: NormalForm, tensor: Tensor, given: set[Term]) -> bool:
    """Whether a match takes this tensor as it is. It looks through moves, to the tensor that they start from."""
    if form.shapes.has_value(tensor) or tensor.node.constant is not None or not form.has_value(tensor):
        return True
    if form.value(tensor).term not in given:
        return not tensor.node.is_pure
    sources = form.data_inputs(tensor) if form.is_move(tensor.node) else ()
    return not any(form.has_value(source) and form.value(source).term in given for source in sources)


def _delimited(
    form: NormalForm, term: Term, slots: Slots, bindings: Bindings, results: list[Tensor]
) -> tuple[Occurrence, list[Tensor]]:
    """Also gives the intermediate results, nearest to the end first."""
    given = {term for captured in captures_in(bindings) for term in _held(form, captured.term)}
    views = [view for taken in given for view in (form.home(taken), form.source(taken)) if view]
    given |= {form.value(view.tensor).term for view in views}
    region, seen = list(results), set(results)
    for tensor in region:
        for source in form.data_inputs(tensor):
            if source not in seen and not is_boundary(form, source, given):
                seen.add(source)
                region.append(source)
    inner = [tensor for tensor in region if _is_intermediate(form.value(tensor).term, term, given, form)]
    return Occurrence(term, slots, bindings, results, {tensor.node for tensor in region}, given), inner


def _held(form: NormalForm, term: Term) -> list[Term]:
    """The term or, if no tensor holds it, those that it is made from."""
    if (matrix := form.matrix(term)) is None:
        return [term]
    return [form.value(tensor).term for tensor in matrix.sources]


def _is_intermediate(term: Term, result: Term, given: set[Term], form: NormalForm) -> bool:
    """A constant is not, nor a multiple or a part of a capture: they cost little to keep for another reader."""
    while term not in given and term is not result and is_multiple(term):
        term = term.operands[0].term
    home = term.view if term.op == LEAF else form.home(term)
    is_given = term in given or (home is not None and form.value(home.tensor).term in given)
    return not is_given and term is not result and term.op != CONSTANT


def _leak(form: NormalForm, occurrence: Occurrence, inner: list[Tensor]) -> Leak | None:
    for tensor in inner:
        readers = [reader for reader in form.readers.get(tensor, ()) if reader not in occurrence.nodes]
        if readers or tensor in form.outputs:
            return Leak(occurrence, tensor.node, next(iter(readers), None))
    return None
