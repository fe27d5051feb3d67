"""Exports a model by way of ONNX: from a file that exists, or from a trace of its PyTorch class."""

import json
import tempfile
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np
import tensorflow as tf

from model_modifier.errors import RefusalError
from model_modifier.export.check import Arrays, samples
from model_modifier.export.keras_classes import report_missing
from model_modifier.export.plan import HIDDEN_NAMES, Plan
from model_modifier.export.pytorch import run_with_pytorch
from model_modifier.export.signature import checked_signature, write_signature
from model_modifier.export.text_input import TextInput
from model_modifier.export.variant import HEADS, task_head

_REPOSITORY_FILES = ("onnx/model.onnx", "model.onnx", "onnx/encoder_model.onnx")


def export_from_onnx(plan: Plan, text: TextInput, folder: Path) -> None:
    """The file is checked against ONNX Runtime."""
    conversion = _conversion()
    with tempfile.TemporaryDirectory(dir=folder.parent) as scratch:
        model = conversion.OnnxModel(_onnx_file(plan, Path(scratch)))
        _check_head(plan, model.output_names)
        batches = samples(model.specs, plan.config)
        results = conversion.run_onnx(model.file, batches)
        _write(model, batches, [dict(zip(model.output_names, row, strict=True)) for row in results], plan, text, folder)


def export_through_pytorch(plan: Plan, text: TextInput, folder: Path) -> None:
    """The export is checked against PyTorch."""
    conversion = _conversion()
    with tempfile.TemporaryDirectory(dir=folder.parent) as scratch:
        batches, answers = trace(plan, Path(scratch))
        _write(conversion.OnnxModel(Path(scratch, "model.onnx")), batches, answers, plan, text, folder)


def trace(plan: Plan, folder: Path) -> tuple[list[Arrays], list[Arrays]]:
    """Writes `folder`/model.onnx, and returns some inputs with PyTorch's outputs for them."""
    batches = samples(_possible_inputs(plan), plan.config)
    names = [f"sample_{index}.npz" for index in range(len(batches))]
    for name, batch in zip(names, batches, strict=True):
        np.savez(folder / name, allow_pickle=False, **batch)
    where = plan.source.where | {"trust_remote_code": plan.variant.trust_remote_code}
    request = {"where": where, "head": HEADS[plan.head], "samples": names}
    run_with_pytorch(Path(__file__).with_name("trace_in_pytorch.py"), json.dumps(request), folder)
    report_missing(json.loads((folder / "missing.json").read_text()))
    answered = [index for index, name in enumerate(names) if (folder / f"answers_{name}").is_file()]
    return [batches[index] for index in answered], [
        dict(np.load(folder / f"answers_{names[index]}")) for index in answered
    ]


def _write(
    model: Any, batches: Sequence[Arrays], answers: Sequence[Arrays], plan: Plan, text: TextInput, folder: Path
) -> None:
    inputs = [{name: batch[name] for name in model.specs} for batch in batches]
    signature = checked_signature(model, model.specs, zip(inputs, answers, strict=True), plan, text)
    write_signature(signature, folder, plan.variant.frozen)


def _conversion() -> Any:
    try:
        from model_modifier.export.from_onnx import conversion
    except ImportError as error:
        raise RefusalError(f"{error}: run `pip install '.[hub]'` in model-modifier's folder") from error
    return conversion


def _onnx_file(plan: Plan, scratch: Path) -> Path:
    source = plan.source
    if source.is_onnx_file:
        return Path(source.name)
    for name in _REPOSITORY_FILES:
        if Path(source.name, name).is_file():
            return Path(source.name, name)
        if not Path(source.name).is_dir() and source.has_on_hub(name):
            # ONNX follows no link to a file of weights, and the Hub's cache is made of links.
            return source.download([name, f"{name}?data*"], scratch) / name
    raise RefusalError(f"it has none of {', '.join(_REPOSITORY_FILES)}")


def _check_head(plan: Plan, outputs: Sequence[str]) -> None:
    """A file has the head that it was traced with. One that the user names is taken as it is."""
    if plan.source.is_onnx_file and not plan.variant.head:
        return
    architectures = plan.config.get("architectures") or []
    own = "masked-lm" if any(name.endswith(HEADS["masked-lm"]) for name in architectures) else task_head(architectures)
    if plan.head != ("none" if set(HIDDEN_NAMES) & set(outputs) else own):
        raise RefusalError(f"its file gives {', '.join(outputs)}, which are not the outputs of the head {plan.head!r}")


def _possible_inputs(plan: Plan) -> dict[str, tf.TensorSpec]:
    """The tracer takes those that the model's class asks for. An image has the size that its processor gives it."""
    config, processor = plan.config, plan.source.settings("preprocessor_config.json")
    config = config.get("encoder") or config
    specs = dict.fromkeys(("input_ids", "attention_mask", "token_type_ids"), tf.TensorSpec([None, None], tf.int32))
    specs["input_values"] = tf.TensorSpec([None, None])
    size = processor.get("crop_size") if processor.get("do_center_crop", True) else None
    if size := size or processor.get("size") or config.get("image_size"):
        if isinstance(size, dict):
            size = [size.get(name) or size.get("shortest_edge") for name in ("height", "width")]
        specs["pixel_values"] = tf.TensorSpec([None, config.get("num_channels", 3), *np.broadcast_to(size, 2)])
    if {"num_mel_bins", "max_source_positions"} <= config.keys():
        specs["input_features"] = tf.TensorSpec([None, config["num_mel_bins"], 2 * config["max_source_positions"]])
    return specs
