"""The built-in recipe and patterns, put together from the files in `recipes`."""

from collections.abc import Sequence
from functools import cache
from importlib import resources

from google.protobuf import text_format

from model_modifier.graph.inline import Library, read_function, read_top_level
from model_modifier.match.expressions import Step
from model_modifier.match.files import FORMAT_VERSION
from model_modifier.match.formulas import compile_pattern
from model_modifier.match.pattern_pb2 import Definition, Pattern
from model_modifier.match.recipe_pb2 import Recipe
from model_modifier.match.search import Occurrence, search_body
from model_modifier.model import Model, entry_points
from model_modifier.op.node import OP

_SHARED = ("layer_norm", "activations", "dense")
_LAYER = ("layer", "attention", "queries_and_keys", "relative", *_SHARED)


def bert_recipe() -> Recipe:
    return Recipe(format_version=FORMAT_VERSION, pattern=_pattern(*_LAYER), target={"op": OP})


@cache
def step_pattern() -> Step:
    return compile_pattern(_pattern("steps", *_SHARED)).root


@cache
def feature_pattern(root: str) -> Step:
    pattern = _pattern("features", *_LAYER)
    pattern.root = root
    return compile_pattern(pattern).root


def has_layers(model: Model) -> bool:
    """Whether the built-in pattern matches anywhere in the model's first signature."""
    graph = model.graphs[0]
    library, entries = Library(graph), entry_points(graph)
    first = entries[0]
    body = read_function(library, first.function, first) if first.function else read_top_level(library, graph, entries)
    return bool(search_body(body, feature_pattern("layer"))[1].occurrences)


def pattern_of(occurrences: Sequence[Occurrence]) -> Pattern:
    """The layer's pattern in all of its spellings, with only the activation and the norm's place that were found."""
    pattern = bert_recipe().pattern

    def is_used(definition: Definition) -> bool:
        labels = {} if definition.collect else dict(definition.label)
        return any(all(found.bindings.get(name) == label for name, label in labels.items()) for found in occurrences)

    return Pattern(
        format_version=pattern.format_version,
        root=pattern.root,
        capture=pattern.capture,
        definition=[definition for definition in pattern.definition if is_used(definition)],
    )


def _pattern(*parts: str) -> Pattern:
    pattern = Pattern()
    for part in parts:
        text = (resources.files(__package__) / "recipes" / f"{part}.textproto").read_text(encoding="utf-8")
        text_format.Merge(text, pattern)
    return pattern
