"""Runs a model once before it takes requests, which would otherwise wait for what it sets up."""

from contextlib import suppress
from pathlib import Path

import numpy as np

from model_modifier_runtime.errors import InputError, ModelError
from model_modifier_runtime.loading import load_any
from model_modifier_runtime.model import Model
from model_modifier_runtime.signature import Signature, Spec

_WARM_UP_LENGTH = 8


def load_warm(path: Path, threads: int | None) -> Model:
    model = load_any(path, threads)
    for signature in model.signatures.values():
        _warm_up(model, signature)
    with suppress(InputError):  # It may take no text.
        model.from_text(["Warm up."])
    return model


def _warm_up(model: Model, signature: Signature) -> None:
    """Ones are valid ids, masks and numbers for most models. One that rejects them may still be sound."""

    def ones(spec: Spec) -> np.ndarray:
        declared = (None, None) if spec.shape is None else spec.shape
        shape = [size or (_WARM_UP_LENGTH if axis else 1) for axis, size in enumerate(declared)]
        return np.full(shape, b"", object) if spec.dtype == "string" else np.ones(shape, spec.dtype)

    with suppress(InputError, TypeError):  # NumPy lacks some of TensorFlow's types.
        outputs = signature(**{name: ones(spec) for name, spec in signature.inputs.items()})
        for name, output in outputs.items():
            if signature.merges and np.isnan(output).any():
                raise ModelError(f"{model.path} gives NaN in {name}. Check the model's weights.")
