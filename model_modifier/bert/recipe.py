"""The built-in recipe, put together from the files in `recipes`."""

from collections.abc import Sequence
from importlib import resources
from typing import TypeVar

from google.protobuf import text_format
from google.protobuf.message import Message
from tensorflow.core.framework.node_def_pb2 import NodeDef

from model_modifier.match.files import FORMAT_VERSION
from model_modifier.match.pattern_pb2 import Definition, Pattern
from model_modifier.match.recipe_pb2 import Recipe
from model_modifier.match.search import Occurrence

_PARTS = ("layer", "attention", "layer_norm", "activations", "dense")

M = TypeVar("M", bound=Message)


def bert_recipe() -> Recipe:
    pattern = Pattern()
    for part in _PARTS:
        _merge(part, pattern)
    return Recipe(format_version=FORMAT_VERSION, pattern=pattern, target=_merge("bert_op", NodeDef()))


def pattern_of(occurrences: Sequence[Occurrence]) -> Pattern:
    """The layer's pattern in all of its spellings, with only the activation and the norm's place that were found."""
    pattern = bert_recipe().pattern

    def is_used(definition: Definition) -> bool:
        labels = {} if definition.collect else dict(definition.label)
        return any(all(each.bindings[name] == label for name, label in labels.items()) for each in occurrences)

    return Pattern(
        format_version=pattern.format_version,
        root=pattern.root,
        capture=pattern.capture,
        definition=[each for each in pattern.definition if is_used(each)],
    )


def _merge(name: str, message: M) -> M:
    text = (resources.files(__package__) / "recipes" / f"{name}.textproto").read_text(encoding="utf-8")
    return text_format.Merge(text, message)
