"""Tells from their names what a signature's inputs take and what its outputs hold."""

import re
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass

import numpy as np

from model_modifier_runtime.errors import InputError
from model_modifier_runtime.signature import Arrays, Spec
from model_modifier_runtime.tokens import Batch

# What an input is fed, by its name: the first match counts. Google's exports ask for labels that they do not read.
ROLES = {
    "zeros": r"label|unique_id|is_real_example",
    "segments": r"segment|type_ids",
    "mask": r"mask",
    "ids": r"(input|token|word)_ids|^ids$|^tokens$",
}
EMBEDDING_NAME = re.compile(r"hidden|embed|pool|sequence_output|encoder_output|attention|^default$", re.IGNORECASE)
SPAN_NAME = re.compile(r"start|(?<![a-z])end", re.IGNORECASE)


@dataclass(frozen=True)
class Inputs:
    """Both are by input name."""

    specs: Mapping[str, Spec]
    roles: Mapping[str, str]

    @property
    def takes_mask(self) -> bool:
        return "mask" in self.roles.values()

    def fixed_size(self, axis: int) -> int | None:
        """The only batch size (axis 0) or length (axis 1) that the model takes, if there is one."""
        sizes = (self.specs[name].size(axis) for name, role in self.roles.items() if role != "zeros")
        return next(filter(None, sizes), None)

    def feeds(self, batch: Batch) -> Arrays:
        return {name: self._array(name, batch) for name in self.specs}

    def _array(self, name: str, batch: Batch) -> np.ndarray:
        spec, role = self.specs[name], self.roles[name]
        if role != "zeros":
            return getattr(batch, role).astype(spec.dtype, copy=False)
        declared = [None] if spec.shape is None else spec.shape
        return np.zeros([size or fitted for size, fitted in zip(declared, batch.ids.shape, strict=False)], spec.dtype)


def find_roles(model: object, specs: Mapping[str, Spec], given: Mapping[str, str], advice: str) -> dict[str, str]:
    """`given` states the role of inputs whose names do not tell. `model` and `advice` are for the error."""
    roles = {name: given.get(name) or role_of(name) or ("ids" if len(specs) == 1 else "") for name in specs}
    counts = {role: list(roles.values()).count(role) for role in ROLES}
    is_unknown = set(given) - set(specs) or set(roles.values()) - set(ROLES)
    if is_unknown or counts["ids"] != 1 or max(counts["mask"], counts["segments"]) > 1:
        raise unknown_roles(model, specs, advice)
    for name, spec in specs.items():
        if roles[name] != "zeros" and not spec.may_have_rank(2):
            raise InputError(f"the input {name} of {model} has the shape {spec.shape}, not [batch, length]")
    return roles


def unknown_roles(model: object, names: Iterable[str], advice: str) -> InputError:
    return InputError(f"cannot tell what to feed the inputs of {model} ({', '.join(names)}): {advice}")


def role_of(name: str) -> str | None:
    return next((role for role, pattern in ROLES.items() if re.search(pattern, name.lower())), None)


def floats_of_rank(outputs: Mapping[str, Spec], rank: int) -> list[str]:
    return [name for name, spec in outputs.items() if "float" in spec.dtype and spec.may_have_rank(rank)]


def class_output(outputs: Mapping[str, Spec], were_chosen: bool = False) -> str | None:
    """The one with a score for each class. Outputs that the user chose may have any name."""
    names = floats_of_rank(outputs, 2)
    if not were_chosen:
        names = [name for name in names if not EMBEDDING_NAME.search(name) and not SPAN_NAME.search(name)]
    return _only(names, ("logit", "prob", ""))


def embedding_output(outputs: Mapping[str, Spec]) -> str | None:
    """BERT's pooler gives poor embeddings, so it counts only where the model gives nothing else."""
    names = [name for name in floats_of_rank(outputs, 2) if not re.search("logit|prob", name.lower())]
    return _only(names, ("sentence_embedding", "embed", *[""] * (len(outputs) == 1)))


def _only(names: Sequence[str], words: Sequence[str]) -> str | None:
    """The name that alone holds one of the words, which are tried in order."""
    matches = ([name for name in names if word in name.lower()] for word in words)
    return next((found[0] for found in matches if len(found) == 1), None)
