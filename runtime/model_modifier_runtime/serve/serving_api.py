"""TensorFlow Serving's REST API: predict, status and metadata."""

import re
from collections.abc import Mapping
from typing import Any

from model_modifier_runtime.errors import InputError
from model_modifier_runtime.serve import model_info
from model_modifier_runtime.serve.json_tensors import dumps, read_inputs, write_outputs
from model_modifier_runtime.serve.service import Call, Service, signature_of
from model_modifier_runtime.serve.status import RequestError, Status

_MODEL = r"/v1/models/(?P<name>[^/:]+)(?:/versions/(?P<number>[0-9]{1,19})|/labels/(?P<label>[^/:]+))?"
_POSTED = re.compile(_MODEL + r":(?P<verb>classify|regress|predict)", re.IGNORECASE)
_ASKED = re.compile(_MODEL + r"(?P<metadata>/metadata)?", re.IGNORECASE)


async def predict(service: Service, call: Call) -> bytes:
    path = _parse_path(_POSTED, "POST", call.path)
    if path["verb"] != "predict":
        raise RequestError(Status.UNIMPLEMENTED, f"This server has :predict, but not :{path['verb']}.")
    model = service.versions.find(path["name"], path["number"], path["label"]).model
    name = call.body.get("signature_name", "")
    if not isinstance(name, str):
        raise InputError("'signature_name' key must be a string value.")
    signature = signature_of(model, name, Status.INVALID, 'Serving signature name: "{}" not found in signature def')
    inputs = await service.compute(call.size, lambda: read_inputs(call.body, signature.inputs))
    outputs = await service.predict(signature, inputs)
    size = sum(array.size for array in outputs.values())
    return await service.compute(size, lambda: write_outputs(outputs, by_rows="instances" in call.body))


async def describe(service: Service, call: Call) -> bytes:
    path = _parse_path(_ASKED, "GET", call.path)
    if not path["metadata"]:
        return dumps(model_info.status(service.versions.states_of(path["name"], path["number"])))
    version = service.versions.find(path["name"], path["number"], path["label"])
    spec = {"name": path["name"], "signature_name": "", "version": str(version.number)}
    return dumps({"model_spec": spec, "metadata": {"signature_def": model_info.signature_defs(version.model)}})


def _parse_path(pattern: re.Pattern[str], method: str, path: str) -> Mapping[str, Any]:
    if not (found := pattern.fullmatch(path)):
        raise InputError(f"Malformed request: {method} {path}")
    return found.groupdict() | {"number": int(found["number"]) if found["number"] else None}
