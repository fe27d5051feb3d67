"""A model's status and metadata, in the JSON form of TensorFlow Serving's messages. Both of its APIs give these."""

from collections.abc import Mapping
from typing import Any

from model_modifier_runtime.model import Model
from model_modifier_runtime.serve.messages import DTYPES
from model_modifier_runtime.serve.versions import State
from model_modifier_runtime.signature import Spec


def status(states: Mapping[int, State]) -> dict[str, Any]:
    return {
        "model_version_status": [
            {
                "version": str(number),
                "state": state.name,
                "status": {"error_code": "INVALID_ARGUMENT" if state.error else "OK", "error_message": state.error},
            }
            for number, state in sorted(states.items(), reverse=True)
        ]
    }


def signature_defs(model: Model) -> dict[str, Any]:
    return {
        "signature_def": {
            name: {
                "inputs": {key: _tensor_info(spec) for key, spec in signature.inputs.items()},
                "outputs": {key: _tensor_info(spec) for key, spec in signature.outputs.items()},
                "method_name": signature.method,
                "defaults": {},
            }
            for name, signature in model.signatures.items()
        }
    }


def _tensor_info(spec: Spec) -> dict[str, Any]:
    dims = [{"size": str(-1 if size is None else size), "name": ""} for size in spec.shape or ()]
    return {
        "dtype": DTYPES[spec.dtype][0] if spec.dtype in DTYPES else "DT_INVALID",
        "tensor_shape": {"dim": dims, "unknown_rank": spec.shape is None},
        "name": spec.tensor,
    }
