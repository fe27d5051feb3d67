"""Reads the modules of a sentence-transformers model. One that is not known is refused, never skipped."""

import functools
from typing import Any

import numpy as np
import safetensors.numpy
import tensorflow as tf

from model_modifier.errors import RefusalError, first_line
from model_modifier.export.embedding import POOLERS, Dense, Embedding, LayerNorm, Step, normalize
from model_modifier.export.source import Source
from model_modifier.model.text_files import read_json

MODULES_FILE = "modules.json"
MODEL_FILE = "config_sentence_transformers.json"
TRANSFORMER_FILE = "sentence_bert_config.json"

_OLD_POOLING_KEYS = {
    "pooling_mode_cls_token": "cls",
    "pooling_mode_max_tokens": "max",
    "pooling_mode_mean_tokens": "mean",
    "pooling_mode_mean_sqrt_len_tokens": "mean_sqrt_len_tokens",
    "pooling_mode_weightedmean_tokens": "weightedmean",
    "pooling_mode_lasttoken": "lasttoken",
}
_ACTIVATIONS: dict[str, Step] = {
    "GELU": functools.partial(tf.nn.gelu, approximate=False),
    "Identity": tf.identity,
    "ReLU": tf.nn.relu,
    "Sigmoid": tf.sigmoid,
    "SiLU": lambda x: x * tf.sigmoid(x),
    "Tanh": tf.tanh,
}
# Settings that change the result, with the only values that are supported.
_PLAIN_STEP = {
    "use_residual": False,
    "module_input_name": "sentence_embedding",
    "module_output_name": "sentence_embedding",
}
_PLAIN_TRANSFORMER: dict[str, Any] = {
    "transformer_task": "feature-extraction",
    "module_output_name": "token_embeddings",
    "modality_config": {"text": {"method": "forward", "method_output_name": "last_hidden_state"}},
    **dict.fromkeys(("processing_kwargs", "processor_kwargs", "tokenizer_args", "config_kwargs", "config_args")),
    "tokenizer_name_or_path": None,
}


def read_embedding(source: Source) -> Embedding:
    try:
        return _read_embedding(source)
    except (AttributeError, LookupError, TypeError, ValueError, safetensors.SafetensorError) as error:
        raise _refusal(source, f"modules that cannot be read ({type(error).__name__}: {first_line(error)})") from error


def _read_embedding(source: Source) -> Embedding:
    modules = read_json(source.folder / MODULES_FILE)
    kinds = [_kind(module["type"]) for module in modules]
    for position, kind in enumerate(kinds):
        known = (["Transformer"], ["Pooling"], ["Dense", "Dropout", "LayerNorm", "Normalize"])[min(position, 2)]
        if kind not in known or (kind == "Transformer" and modules[0]["path"]):
            raise _refusal(source, f"the module {modules[position]['type']} at position {position}")
    if len(kinds) < 2:
        raise _refusal(source, "no pooling module")
    _check_plain(source, TRANSFORMER_FILE, _PLAIN_TRANSFORMER)
    pooling = source.settings(f"{modules[1]['path']}/config.json")
    if not pooling:
        raise _refusal(source, f"no {modules[1]['path']}/config.json")
    modes = (
        pooling.get("pooling_mode") or [mode for key, mode in _OLD_POOLING_KEYS.items() if pooling.get(key)] or "mean"
    )
    modes = [modes] if isinstance(modes, str) else modes
    if unknown := [mode for mode in modes if mode not in POOLERS]:
        raise _refusal(source, f"the pooling mode {unknown[0]!r}")
    pairs = zip(kinds[2:], modules[2:], strict=True)
    steps = [_step(source, kind, module["path"]) for kind, module in pairs if kind != "Dropout"]
    if width := source.settings(MODEL_FILE).get("truncate_dim"):
        steps.append(lambda x: x[:, :width])
    return Embedding(modes, steps, pooling.get("include_prompt", True))


def _kind(class_path: str) -> str:
    return class_path.rpartition(".")[2] if class_path.startswith("sentence_transformers.") else class_path


def _step(source: Source, kind: str, path: str) -> Step:
    settings = _check_plain(source, f"{path}/config.json", _PLAIN_STEP)
    if kind == "Normalize":
        return normalize
    file = source.folder / path / "model.safetensors"
    if not file.is_file():
        raise _refusal(source, f"no {path}/model.safetensors (a current sentence-transformers saves one)")
    weights = {name: value.astype(np.float32) for name, value in safetensors.numpy.load_file(file).items()}
    if kind == "LayerNorm":
        return LayerNorm(weights["norm.weight"], weights["norm.bias"])
    activation = settings.get("activation_function", "torch.nn.Tanh")
    if not activation.startswith("torch.nn.") or activation.rpartition(".")[2] not in _ACTIVATIONS:
        raise _refusal(source, f"the activation {activation}")
    return Dense(weights["linear.weight"].T, weights.get("linear.bias"), _ACTIVATIONS[activation.rpartition(".")[2]])


def _check_plain(source: Source, file: str, plain: dict[str, Any]) -> dict[str, Any]:
    settings = source.settings(file)
    for name, value in plain.items():
        if settings.get(name) and settings[name] != value:
            raise _refusal(source, f"the setting {name} = {settings[name]!r} in {file}")
    return settings


def _refusal(source: Source, what: str) -> RefusalError:
    return RefusalError(
        f"{source.name} has {what}, so its embedding cannot be reproduced: choose one with --pooling, "
        "or export the bare encoder with --pooling none"
    )
