"""Tensors in JSON, by rows and by columns, as TensorFlow Serving's REST API reads and writes them."""

import base64
import json
from collections.abc import Mapping
from typing import Any

import numpy as np
import orjson

from model_modifier_runtime.errors import InputError
from model_modifier_runtime.signature import Arrays, Spec

_JSON_TYPES: Mapping[str, set[type]] = {"b": {bool}, "i": {int}, "u": {int}, "f": {int, float}}


def parse_object(body: bytes | bytearray) -> dict[str, Any]:
    """Takes `NaN` and `Infinity`, as Serving does."""
    try:
        document = json.loads(body)
    except (ValueError, RecursionError) as error:
        raise InputError(f"JSON Parse error: {error if body else 'The document is empty'}") from error
    if not isinstance(document, dict):
        raise InputError("The request is not a JSON object.")
    return document


def read_inputs(request: Mapping[str, Any], specs: Mapping[str, Spec]) -> Arrays:
    if ("instances" in request) == ("inputs" in request):
        both = "Not formatted correctly expecting only one of 'inputs' or 'instances' keys to exist"
        raise InputError(both if "inputs" in request else "Missing 'inputs' or 'instances' key")
    columns = _columns(request["inputs"], specs) if "inputs" in request else _rows(request["instances"], specs)
    return {name: _array(name, columns[name], spec) for name, spec in specs.items()}


def write_outputs(outputs: Arrays, by_rows: bool) -> bytes:
    columns = {name: _writable(name, array) for name, array in outputs.items()}
    if by_rows:
        _check_rows(outputs)
    answer: Any = columns
    if len(columns) == 1:
        (answer,) = columns.values()
    elif by_rows:
        answer = [dict(zip(columns, row, strict=True)) for row in zip(*columns.values(), strict=True)]
    document = {"predictions" if by_rows else "outputs": answer}
    if all(array.dtype.kind != "f" or np.isfinite(array).all() for array in outputs.values()):
        return dumps(document)
    return json.dumps(document, default=lambda value: value.tolist()).encode()  # orjson would write null for NaN.


def dumps(document: Any) -> bytes:
    """Writes each float32 with the fewest digits that give it back."""
    return orjson.dumps(document, default=lambda value: value.tolist(), option=orjson.OPT_SERIALIZE_NUMPY)


def _is_named(value: Any) -> bool:
    return isinstance(value, dict) and not (value.keys() == {"b64"} and isinstance(value["b64"], str))


def _columns(inputs: Any, specs: Mapping[str, Spec]) -> Mapping[str, Any]:
    if not _is_named(inputs):
        return _only_input(inputs, specs, "inputs is a plain value/list, but expecting an object")
    if missing := next((name for name in specs if name not in inputs), None):
        raise InputError(f"Missing named input: {missing} in 'inputs' object.")
    return dict(inputs)


def _rows(instances: Any, specs: Mapping[str, Spec]) -> Mapping[str, Any]:
    if not isinstance(instances, list):
        raise InputError("Expecting 'instances' to be an list/array")
    if not instances:
        raise InputError("No values in 'instances' array")
    if not _is_named(instances[0]):
        return _only_input(instances, specs, "instances is a plain list, but expecting list of objects")
    for index, instance in enumerate(instances):
        if not isinstance(instance, dict) or instance.keys() != specs.keys():
            raise InputError(
                f"Failed to process element: {index} of 'instances' list. "
                f"JSON object keys must be equal to: {','.join(sorted(specs))}"
            )
    return {name: [instance[name] for instance in instances] for name in specs}


def _only_input(value: Any, specs: Mapping[str, Spec], complaint: str) -> Mapping[str, Any]:
    if len(specs) != 1:
        raise InputError(f"{complaint} as multiple input tensors required: {','.join(sorted(specs))}")
    return dict.fromkeys(specs, value)


def _array(name: str, value: Any, spec: Spec) -> np.ndarray:
    try:
        leaves = np.array(value, object)
        types = set(map(type, leaves.reshape(-1)))
    except ValueError:
        types = {list}
    if list in types:
        raise InputError(f"The input {name} has lists of different lengths or depths. Pad them.")
    if spec.dtype == "string":
        return np.array([_bytes(name, leaf) for leaf in leaves.reshape(-1)], object).reshape(leaves.shape)
    if wrong := types - _JSON_TYPES.get(np.dtype(spec.dtype).kind, set()):
        raise InputError(
            f"The input {name} holds a {wrong.pop().__name__}, which is not of expected type: {spec.dtype}"
        )
    try:
        with np.errstate(over="ignore"):
            return np.array(value, spec.dtype)
    except OverflowError as error:
        raise InputError(f"The input {name} holds a number that is out of range for {spec.dtype}.") from error


def _bytes(name: str, leaf: Any) -> bytes:
    try:
        if isinstance(leaf, str):
            return leaf.encode()
        if isinstance(leaf, dict) and not _is_named(leaf):
            text = "".join(leaf["b64"].split())  # Serving allows line breaks, and no padding.
            return base64.b64decode(text + "=" * (-len(text) % 4), validate=True)
    except ValueError as error:
        raise InputError(f"The input {name} holds a string that is not valid Unicode or base64.") from error
    raise InputError(f"The input {name} holds a {type(leaf).__name__}, which is not of expected type: string")


def _writable(name: str, array: np.ndarray) -> Any:
    """A string tensor is binary if its name ends in `_bytes`, or if it is not UTF-8."""

    def text(content: bytes) -> str | dict[str, str]:
        decoded = content.decode(errors="replace")
        is_binary = name.endswith("_bytes") or decoded.encode() != content
        return {"b64": base64.b64encode(content).decode()} if is_binary else decoded

    if array.dtype.kind not in "OS":
        return array
    return np.array([text(content) for content in array.flat], object).reshape(array.shape).tolist()


def _check_rows(outputs: Arrays) -> None:
    first = next(iter(outputs.values()))
    for name, array in outputs.items():
        if not array.ndim:
            raise InputError(f"Tensor name: {name} has no shape information")
        if len(array) != len(first):
            raise InputError(f"Tensor name: {name} has inconsistent batch size: {len(array)} expecting: {len(first)}")
