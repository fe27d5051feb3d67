"""Runs a standalone signature on samples, to learn what its graph does not state."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from model_modifier.op.node import objects_in
from model_modifier.op.summary import rows_read
from model_modifier_runtime.errors import InputError
from model_modifier_runtime.merging import Merger
from model_modifier_runtime.roles import role_of
from model_modifier_runtime.signature import Arrays, Signature, Spec

_SHAPES = ((2, 3), (3, 8), (4, 5))


def observed(stored: Mapping[str, Any], signature: Signature) -> dict[str, Any]:
    """The stored signature's `outputs`, with the shapes that were missing, and its `merging`."""
    batches = [_sample(signature.inputs, rows, length) for rows, length in _SHAPES]
    try:
        results = signature.run(batches)
    except InputError:
        return {}
    outputs = {}
    for name, spec in stored["outputs"].items():
        shapes = [result[name].shape for result in results]
        seen = [sizes[0] if len(set(sizes)) == 1 else None for sizes in zip(*shapes, strict=False)]
        is_stated = spec["shape"] is not None and list(spec["shape"]).count(None) <= seen.count(None)
        outputs[name] = spec if is_stated else spec | {"shape": seen}
    per_token = [name for name, spec in outputs.items() if list(spec["shape"][1:2]) == [None]]
    return {"outputs": outputs, "merging": _merging(stored["description"], signature, per_token, batches)}


def _merging(
    description: dict[str, Any], signature: Signature, per_token: list[str], batches: Sequence[Arrays]
) -> dict[str, Any] | None:
    """The op keeps rows apart and drops masked positions, unless a formula counts them or a move mixes them."""
    counted = {part["size"] for part in objects_in(description) if isinstance(part.get("size"), str)}
    if "batch" in counted or any(spec.size(0) or not spec.may_have_rank(2) for spec in signature.inputs.values()):
        return None
    has_any_length = not any(spec.size(1) for spec in signature.inputs.values())
    may_pad = has_any_length and "token" not in counted and rows_read(description) != "all"
    rows = [{name: array[[row]] for name, array in batch.items()} for batch in batches for row in range(2)]
    alone = signature.run(rows)
    for mask in (*(name for name in signature.inputs if may_pad and role_of(name) == "mask"), None):
        try:
            merged = Merger(lambda batch: signature.run([batch])[0], mask, per_token)(rows)
        except (InputError, IndexError):
            continue
        pairs = zip(alone, merged, strict=True)
        if all(np.array_equal(first[name], second[name]) for first, second in pairs for name in first):
            return {"mask": mask, "per_token": per_token}
    return None


def _sample(specs: Mapping[str, Spec], rows: int, length: int) -> Arrays:
    """Zeros and ones are valid as ids, as segments and as a mask."""
    random, sample = np.random.default_rng(rows), {}
    for name, spec in specs.items():
        sizes = enumerate((None, None) if spec.shape is None else spec.shape)
        values = np.asarray(random.random([size or (length if axis else rows) for axis, size in sizes]) < 0.7)
        if values.ndim == 2 and role_of(name) == "mask":
            values[0], values[:, 0] = True, True
        sample[name] = values.astype(spec.dtype)
    return sample
