"""Decides which switches to fold: those that stand in the way of a match. Any other can still be fed."""

from model_modifier.graph.body import Body
from model_modifier.graph.inline import Library
from model_modifier.match.expressions import Step
from model_modifier.match.search import search_body
from model_modifier.normal.switches import Folding, default_inputs, has_switches


def settle_switches(body: Body, library: Library, root: Step) -> None:
    """If nothing matches even so, all are folded, so that a refusal names what else is wrong."""
    if not has_switches(body):
        return
    presumed = {node.name for node in default_inputs(body)}
    trial = body.copy()
    folded = Folding(trial, library, presumed).folded
    if not folded:
        return
    _, findings = search_body(trial, root)
    in_the_way = [folded[node] for found in findings.occurrences for node in found.nodes if node in folded]
    if in_the_way or not findings.occurrences:
        Folding(body, library, set().union(*(in_the_way or folded.values())))
