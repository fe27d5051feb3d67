"""Reads the recipes and calibration files of format 1. The op itself reads that format's nodes and compact weights."""

import hashlib
from collections.abc import Mapping

import numpy as np

from model_modifier.match.pattern_pb2 import Capture
from model_modifier.match.recipes import CheckedRecipe
from model_modifier.op.node import Description, objects_in
from model_modifier.op.weights import Weights

# The inputs of a recipe's target, by position, with the rank of each.
_TARGET_INPUTS = {
    "input": 3,
    "masks": None,
    **{f"{part}_{name}": rank for part in ("query", "key", "value") for name, rank in (("kernel", 3), ("bias", 2))},
    **{"attention_kernel": 3, "attention_bias": 1, "attention_scale": 1, "attention_shift": 1},
    **{"intermediate_kernel": 2, "intermediate_bias": 1, "output_kernel": 2, "output_bias": 1},
    **{"output_scale": 1, "output_shift": 1},
}
TARGET_ATTRIBUTES = {"hidden_size": "hidden", "num_heads": "heads", "intermediate_size": "intermediate"}
"""The names of a target's attributes, where the built-in pattern has others."""


def capture_names(recipe: CheckedRecipe) -> Mapping[str, str]:
    """For a target that lists a layer's parameters by position, the built-in pattern's name for each capture."""
    names, pattern = list(recipe.target.input), recipe.pattern
    captures = [pattern.captures.get(name) for name in names]
    ranks = [len(capture.size) if capture and capture.kind != Capture.NUMBER else None for capture in captures]
    if ranks != list(_TARGET_INPUTS.values()) or names[1] not in pattern.lists:
        return {}
    return dict(zip(_TARGET_INPUTS, names, strict=True))


def calibration_key(description: Description, weights: Weights) -> str:
    """A hash of the layers' sizes and weights."""
    layers = description["layers"]
    attention, feed_forward = layers[0]["attention"], layers[0]["feed_forward"]
    sizes = [len(layers), description["hidden_size"], attention["heads"], attention["head_size"], feed_forward["size"]]
    used = {view["weight"] for view in objects_in(layers) if "weight" in view}
    hashes = sorted({_hash(weights[index]) for index in used})
    return hashlib.sha256(b"".join([_hash(np.array(sizes, "<i8")), *hashes])).hexdigest()[:16]


def _hash(values: np.ndarray) -> bytes:
    return hashlib.sha256(np.ascontiguousarray(values).data).digest()
