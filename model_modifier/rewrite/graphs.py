"""Applies a recipe to each entry point of a graph.

Each gets a body of its own with its calls inlined, so two that share a function can still read different rows.
"""

import gc
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager

from tensorflow.core.framework.function_pb2 import FunctionDef
from tensorflow.core.framework.node_def_pb2 import NodeDef

from model_modifier.graph.body import Body, Node
from model_modifier.graph.inline import Library, is_compiled, read_function, read_top_level
from model_modifier.graph.store import as_function, drop_stale_contexts, update_top_level
from model_modifier.match.switches import settle_switches
from model_modifier.model import EntryPoint, Graph, Kind, entry_points, make_resources
from model_modifier.model.calls import function_attributes
from model_modifier.model.duplicates import merge_duplicates
from model_modifier.model.edges import unused_name
from model_modifier.model.library import install
from model_modifier.normal.picks import fold_picks
from model_modifier.rewrite.branches import FUNCTIONAL_OPS, MAX_DEPTH, read_branch
from model_modifier.rewrite.target import Ledger, Target

_PASSING_OPS = frozenset({"Identity", "NoOp", "EnsureShape"})


def serving_entries(graph: Graph) -> list[EntryPoint]:
    return [entry for entry in entry_points(graph) if entry.kind in (Kind.SIGNATURE, Kind.INFERENCE)]


@contextmanager
def _without_collection() -> Iterator[None]:
    """The analysis makes many objects and few cycles, so Python's collector would only walk them again and again."""
    was_enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if was_enabled:
            gc.enable()


class GraphRewriter:
    def __init__(self, graph: Graph, target: Target) -> None:
        self._graph = graph
        self._target = target
        self._library = Library(graph)
        self._new: dict[str, FunctionDef] = {}
        self._plain_branches: set[str] = set()

    @_without_collection()
    def run(self) -> list[tuple[str, Ledger]]:
        """Edits the graph, and says what became of each entry point."""
        entries = serving_entries(self._graph)
        if not entries:
            return []
        if entries[0].function is not None:
            # A signature often calls a trace that equals another entry point, and then needs no analysis of its own.
            merge_duplicates(self._graph)
            self._library = Library(self._graph)
        ledgers = self._top_level(entries) if entries[0].function is None else self._functions(entries)
        install(self._graph, self._new)
        if any(ledger.changes for _, ledger in ledgers):
            merge_duplicates(self._graph)
        return ledgers

    def _top_level(self, entries: Sequence[EntryPoint]) -> list[tuple[str, Ledger]]:
        body, ledger = self._settled(read_top_level(self._library, self._graph, entries)), Ledger()
        if references := self._target.reference_weights(body):
            make_resources(self._graph, references)
            body = self._settled(read_top_level(self._library, self._graph, serving_entries(self._graph)))
        if self._rewrite(body, ledger):
            update_top_level(body, self._graph.graph_def)
            if self._graph.meta_graph:
                drop_stale_contexts(self._graph.meta_graph)
        return [(", ".join(entry.name for entry in entries), ledger)]

    def _functions(self, entries: Sequence[EntryPoint]) -> list[tuple[str, Ledger]]:
        by_function = {str(entry.function): entry for entry in entries}
        sources = {name: self._source(name, by_function) for name in by_function}
        ledgers = {name: Ledger() for name in sources.values()}
        for name, ledger in ledgers.items():
            function = self._library.functions[name]
            if is_compiled(function):
                ledger.left.append(_compiled(name))
            elif self._rewrite(body := self._settled(read_function(self._library, name, by_function[name])), ledger):
                self._new[name] = as_function(body, function)
        # A function that passes on another's results is fused by inlining the other's new body.
        originals = self._library.functions
        self._library.functions = originals | self._new
        for name, source in sources.items():
            if name != source and source in self._new:
                self._new[name] = as_function(read_function(self._library, name), originals[name])
        return [(entry.name, ledgers[sources[str(entry.function)]]) for entry in entries]

    def _settled(self, body: Body) -> Body:
        fold_picks(body)
        settle_switches(body, self._library, self._target.recipe.pattern.root)
        return body

    def _source(self, name: str, entries: Mapping[str, EntryPoint]) -> str:
        """A function that only passes on another entry point's results needs no analysis of its own."""
        function = self._library.functions[name]
        self._library.measure(function.node_def, (name,))
        calls = [node for node in function.node_def if node.op not in _PASSING_OPS]
        callee = self._library.inlinable_callee(calls[0]) if len(calls) == 1 and not is_compiled(function) else None
        if callee is None or callee.signature.name not in entries:
            return name
        passed_on = {edge for node in function.node_def for edge in node.input if edge.startswith(f"{calls[0].name}:")}
        passes_all = len(passed_on) == len(function.ret) == len(callee.ret)
        return self._source(callee.signature.name, entries) if passes_all else name

    def _rewrite(self, body: Body, ledger: Ledger, depth: int = 0) -> bool:
        """Returns whether anything changed."""
        before = len(ledger.changes)
        self._target.rewrite(body, ledger)
        for node in body.live():
            if (callee := self._library.callee(node.stored)) and is_compiled(callee):
                ledger.left.append(_compiled(callee.signature.name))
            elif node.op in FUNCTIONAL_OPS and depth < MAX_DEPTH and not is_compiled(node.stored):
                self._rewrite_branches(node, ledger, depth + 1)
        return len(ledger.changes) > before

    def _rewrite_branches(self, node: Node, ledger: Ledger, depth: int) -> None:
        stored = NodeDef()
        stored.CopyFrom(node.stored)
        for branch in sorted(function_attributes(stored), key=lambda branch: branch.name):
            function = self._library.functions.get(branch.name)
            if function is None or function.signature.attr or branch.name in self._plain_branches:
                continue
            body = self._settled(read_branch(self._library, node, branch.name))
            if self._rewrite(body, ledger, depth):
                branch.name = unused_name(f"{branch.name}_fused", {*self._library.functions, *self._new})
                self._new[branch.name] = as_function(body, function)
                self._new[branch.name].signature.name = branch.name
                node.stored = stored
            else:
                self._plain_branches.add(branch.name)


def _compiled(name: str) -> str:
    return (
        f"The function {name} stays as it is: it has `jit_compile=True`, and XLA cannot compile a custom op. "
        "Export the model with `jit_compile=False`."
    )
