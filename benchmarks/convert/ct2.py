"""To CTranslate2's format, with the part of the head that it does not run in `head.npz`."""

from typing import Any

import numpy as np
import torch
from ctranslate2.converters import TransformersConverter

from benchmarks.convert.source import SingleOutput, load_source
from benchmarks.protocol import Conversion


class LoadedModelConverter(TransformersConverter):
    def __init__(self, name: str, encoder: torch.nn.Module) -> None:
        super().__init__(name)
        self.encoder = encoder

    def load_model(self, *_: Any, **__: Any) -> torch.nn.Module:
        return self.encoder


def convert(conversion: Conversion) -> None:
    source = load_source(conversion)
    encoder = source.model.base_model
    if encoder.config.model_type == "bert" and encoder.pooler is None:  # Its converter insists on a pooler.
        encoder.pooler = torch.nn.ModuleDict({"dense": torch.nn.Linear(encoder.config.hidden_size, 1)})
    quantization = "int8" if conversion.precision == "int8" else None
    converter = LoadedModelConverter(conversion.source, encoder)
    converter.convert(str(conversion.destination), quantization=quantization, force=True)
    np.savez(conversion.destination / "head.npz", **head_arrays(source))


def head_arrays(source: SingleOutput) -> dict[str, Any]:
    model = source.model
    match source.head, model.config.model_type:
        case "mean", _:
            return {}
        case "answers", _:
            return dense(model.qa_outputs)
        case "classifier", "distilbert":
            return {**dense(model.pre_classifier, "pooler_"), "activation": "relu", **dense(model.classifier)}
        case "classifier", "roberta":
            head = model.classifier
            return {**dense(head.dense, "pooler_"), "activation": "tanh", **dense(head.out_proj)}
        case _:
            return dense(model.classifier)


def dense(layer: torch.nn.Linear, prefix: str = "") -> dict[str, np.ndarray]:
    return {f"{prefix}kernel": layer.weight.detach().numpy().T, f"{prefix}bias": layer.bias.detach().numpy()}
