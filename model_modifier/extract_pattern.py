"""Writes a model's encoder as a pattern or, given seed nodes, the subgraph between them and the barriers."""

import argparse
import os
from collections.abc import Collection, Iterator, Sequence
from functools import cache
from pathlib import Path

from model_modifier import cli
from model_modifier.bert.recipe import bert_recipe, pattern_of
from model_modifier.errors import RefusalError
from model_modifier.graph.body import Body, Node
from model_modifier.graph.inline import Library, read_function, read_top_level
from model_modifier.graph.unsupported import UnsupportedError
from model_modifier.match.expressions import Step
from model_modifier.match.extract import describe
from model_modifier.match.files import write_proto
from model_modifier.match.formulas import compile_pattern
from model_modifier.match.outcomes import Miss
from model_modifier.match.pattern_pb2 import Pattern
from model_modifier.match.search import search, search_body
from model_modifier.model import Graph, Model, entry_points, read_model
from model_modifier.model.calls import functions_reached
from model_modifier.model.edges import node_of
from model_modifier.normal.form import NormalForm
from model_modifier.op.node import bert_ops


def extract_pattern(
    model: str | os.PathLike[str],
    *,
    seed_nodes: Collection[str] = (),
    barrier_nodes: Sequence[str] = (),
    barrier_ops: Collection[str] = (),
    function: str | None = None,
    meta_graph: int | str = 0,
) -> Pattern:
    """The arguments are those of the command."""
    stored = read_model(model)
    bodies = _bodies(_meta_graph(stored, str(meta_graph)), function, stored.path)
    if not seed_nodes:
        if barrier_nodes or barrier_ops:
            raise RefusalError("Barriers end a subgraph that starts at its seeds. Name those with --seed-nodes.")
        return _encoder(stored, bodies)
    seeds, barriers = [node_of(name) for name in seed_nodes], [node_of(name) for name in barrier_nodes]
    missing = [*seeds, *barriers]
    for body in bodies:
        nodes = {node.name: node for node in body.nodes}
        missing = min(missing, [name for name in (*seeds, *barriers) if name not in nodes], key=len)
        if not missing:
            stops = [nodes[name] for name in barriers] + [node for node in body.nodes if node.op in barrier_ops]
            return _subgraph(stored, body, [nodes[name] for name in seeds], dict.fromkeys(stops))
    raise RefusalError(
        f"{stored.path} has no node named {missing[0]} there. Check the name, --function and --meta-graph."
    )


def _meta_graph(model: Model, wanted: str) -> Graph:
    for number, graph in enumerate(model.graphs):
        if wanted == str(number) or set(wanted.split(",")) == set(graph.tags):
            return graph
    listed = "; ".join(f"{number} ({','.join(graph.tags) or 'no tags'})" for number, graph in enumerate(model.graphs))
    raise RefusalError(f"{model.path} has no meta graph {wanted}. It has: {listed}.")


def _bodies(graph: Graph, function: str | None, path: Path) -> Iterator[Body]:
    """The entry points, signatures first, then the functions that they call. Or only the one that is named."""
    library, entries = Library(graph), entry_points(graph)
    by_function = {entry.function: entry for entry in entries if entry.function}
    if function is None:
        if graph.objects is None:
            yield read_top_level(library, graph, entries)
        names = [*by_function, *sorted(functions_reached(graph, graph.graph_def.node) - by_function.keys())]
    elif function in library.functions:
        names = [function]
    elif not (names := [name for name, entry in by_function.items() if entry.name == function]):
        known = ", ".join([*dict.fromkeys(entry.name for entry in by_function.values()), *library.functions][:30])
        raise RefusalError(f"{path} has no function named {function}. It has: {known or 'none'}.")
    yield from (read_function(library, name, by_function.get(name)) for name in names)


@cache
def _layer() -> Step:
    return compile_pattern(bert_recipe().pattern).root


def _encoder(model: Model, bodies: Iterator[Body]) -> Pattern:
    if bert_ops(model):
        raise RefusalError(f"{model.path} is already fused. Name the original model.")
    misses: list[Miss] = []
    for body in bodies:
        findings = search_body(body, _layer())[1]
        if findings.occurrences:
            return pattern_of(findings.occurrences)
        misses += filter(None, [findings.miss])
    stopped = f" The best match stopped {max(misses, key=lambda miss: miss.progress)}." if misses else ""
    raise RefusalError(f"{model.path} has no encoder that fuses.{stopped} For another subgraph, pass --seed-nodes.")


def _subgraph(model: Model, body: Body, seeds: Sequence[Node], barriers: Collection[Node]) -> Pattern:
    seed = max(seeds, key=body.nodes.index)
    nodes = body.behind([seed])
    if apart := [other for other in seeds if other not in nodes]:
        raise RefusalError(f"A pattern has one result, but {seed} does not depend on {apart[0]}. Extract each alone.")
    try:
        return _whole_layers(nodes, seed, barriers) or describe(nodes, seed.output, barriers)
    except UnsupportedError as error:
        raise RefusalError(f"{model.path}: no pattern can be written, as {error}. Choose other nodes.") from error


def _whole_layers(nodes: Sequence[Node], seed: Node, barriers: Collection[Node]) -> Pattern | None:
    """The encoder's pattern, if the subgraph is a run of layers, so that it can be joined to BertOp."""
    form = NormalForm(nodes, [seed.output], mixes=True, halves=())
    ends = {form.value(node.output).term for node in barriers if form.has_value(node.output)}
    term = form.value(seed.output).term if form.has_value(seed.output) else None
    run = []
    for layer in reversed(search(form, _layer()).occurrences):
        if layer.term is term:
            run.append(layer)
            term = layer.bindings["input"].term
            if form.value(form.source(term).tensor).term in ends or term in ends:
                return pattern_of(run)
    return None


def main(argv: Sequence[str] | None = None) -> None:
    parser = argparse.ArgumentParser(prog="model-modifier extract-pattern", description=__doc__)
    add = parser.add_argument
    add("model", metavar="MODEL", type=Path, help="a SavedModel folder or a frozen .pb file")
    add("-o", "--output", metavar="PATTERN", type=Path, required=True, help="text, or binary if it ends in .pb")
    add("-s", "--seed-nodes", metavar="NODE", nargs="+", default=(), help="the nodes in which the subgraph ends")
    add("-b", "--barrier-nodes", metavar="NODE", nargs="+", default=(), help="nodes that are its inputs")
    add("-B", "--barrier-ops", metavar="OP", nargs="+", default=(), help="ops whose nodes are its inputs")
    add("-f", "--function", help="the signature or library function to look in (default: the first that fits)")
    add("-m", "--meta-graph", default="0", help="the meta graph's number, or its tags, as in serve,gpu (default: 0)")
    add("--force", action="store_true", help="replace PATTERN if it is a pattern")
    options = vars(parser.parse_args(argv))
    output, force = options.pop("output"), options.pop("force")
    pattern = extract_pattern(**options)
    write_proto(pattern, output, force=force)
    print(f"Wrote {output}. It captures: {', '.join(capture.name for capture in pattern.capture)}")


if __name__ == "__main__":
    cli.run(main)
