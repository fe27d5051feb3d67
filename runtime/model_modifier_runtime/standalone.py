"""Runs the signatures of a standalone folder on the C++ encoder."""

import importlib
import json
import os
from collections.abc import Mapping, Sequence
from pathlib import Path
from types import ModuleType
from typing import TYPE_CHECKING, Any

import numpy as np

from model_modifier_runtime.errors import InputError, ModelError
from model_modifier_runtime.folder import Contents, read_folder
from model_modifier_runtime.merging import Merger
from model_modifier_runtime.model import Model
from model_modifier_runtime.moves import DTYPES, mover
from model_modifier_runtime.signature import Arrays, Signature, Spec

if TYPE_CHECKING:
    from model_modifier_runtime.text import Reader

_MOST_THREADS = 1024


def load(path: str | os.PathLike[str], threads: int | None = None, device: str = "cpu") -> Model:
    """Loads a folder from `replace --standalone`. `threads` defaults to the cores that this process may use."""
    if device != "cpu":
        raise InputError(f"This release runs on the device 'cpu' only, not on {device!r}.")
    if threads is not None and not (isinstance(threads, int | np.integer) and 0 < threads <= _MOST_THREADS):
        raise InputError(f"`threads` must be a whole number from 1 to {_MOST_THREADS}, not {threads!r}.")
    return model_of(Path(path), read_folder(Path(path)), threads)


def default_threads() -> int:
    return int(_native().usable_cpus())


def model_of(path: Path, contents: Contents, threads: int | None = None) -> Model:
    def make_reader(signature: Signature) -> "Reader":
        from model_modifier_runtime.text import Reader

        return Reader.of_stored(contents, signature)

    _native().kernel_path("fp32")  # A bad MODEL_MODIFIER_MAX_ISA is not the folder's fault.
    encoders = _Encoders(contents, threads or default_threads())
    try:
        signatures = {name: _signature(stored, encoders, contents) for name, stored in contents.signatures.items()}
        first = next(iter(contents.signatures.values()))
        precisions = _native().precisions(json.dumps(first["description"]))
    except (ValueError, TypeError, LookupError, AttributeError, StopIteration, RecursionError) as error:
        cause = str(error) if isinstance(error, ValueError) else repr(error)
        raise ModelError(f"{path} is damaged, or needs a newer model-modifier-runtime: {cause:.300}") from error
    kernels = _native().kernel_path(max(precisions, key=precisions.count, default="fp32"))
    return Model(path, signatures, precisions, kernels, None if contents.tokenizer is None else make_reader)


def _native() -> ModuleType:
    return importlib.import_module("model_modifier_runtime._encoder")


class _Encoders:
    """Signatures that differ only in the types of their inputs run the same encoder."""

    def __init__(self, contents: Contents, threads: int) -> None:
        self._contents, self._threads = contents, threads
        self._made: dict[tuple[str, ...], Any] = {}

    def of(self, description: Mapping[str, Any], names: Sequence[str]) -> Any:
        if not description.get("compact"):
            raise ValueError("its weights are not compact")
        text, weights = json.dumps(description), [self._contents.weights[name] for name in names]
        if (key := (text, *names)) not in self._made:
            self._made[key] = _native().Model(text, weights, self._threads, mapped=self._contents.mapped is not None)
        return self._made[key]


def _signature(stored: Mapping[str, Any], encoders: _Encoders, contents: Contents) -> Signature:
    encoder, mapped = encoders.of(stored["description"], stored["weights"]), contents.mapped
    inputs, outputs = ({name: _spec(spec) for name, spec in stored[side].items()} for side in ("inputs", "outputs"))
    feeds = [(feed["input"], mover(feed["moves"])) for feed in stored["feeds"]]
    fetches = {name: (spec["output"], mover(spec["moves"])) for name, spec in stored["outputs"].items()}
    numbers = range(len(stored["description"]["outputs"]))
    is_wired = all(name in inputs for name, _ in feeds) and all(_is_in(port, numbers) for port, _ in fetches.values())
    if not (is_wired and inputs and outputs):
        raise ValueError("a signature names a tensor that is not there")

    def call(batch: Arrays) -> Arrays:
        if mapped:
            mapped.check_unchanged()
        try:
            results = encoder.run([move(batch[name]) for name, move in feeds])
            return {name: move(results[port]) for name, (port, move) in fetches.items()}
        except (ValueError, IndexError, TypeError, OverflowError) as error:
            raise InputError(str(error)) from error

    if (merging := stored["merging"]) is None:
        return Signature(inputs, outputs, lambda batches: list(map(call, batches)), False, str(stored["method"]))
    if merging["mask"] not in (None, *inputs) or not outputs.keys() >= set(merging["per_token"]):
        raise ValueError("a signature names a tensor that is not there")
    return Signature(inputs, outputs, Merger(call, merging["mask"], merging["per_token"]), True, str(stored["method"]))


def _is_in(number: object, numbers: range) -> bool:
    return type(number) is int and number in numbers


def _spec(stored: Mapping[str, Any]) -> Spec:
    shape = None if stored["shape"] is None else tuple(stored["shape"])
    if stored["dtype"] not in DTYPES or not all(size is None or _is_in(size, range(1 << 31)) for size in shape or ()):
        raise ValueError("a tensor has no valid type or shape")
    return Spec(stored["dtype"], shape, str(stored["tensor"]))
