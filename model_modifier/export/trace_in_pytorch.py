"""Traces a `transformers` model to ONNX, and records what PyTorch answers for a few inputs.

This is a program of its own, which imports nothing of model_modifier: it runs with another `transformers` than the
package's. Its arguments are a JSON request and a folder to fill.
"""

import contextlib
import inspect
import json
import logging
import re
import sys
import warnings
from pathlib import Path
from typing import Any

import numpy as np
import onnx_ir
import torch
import transformers

OPSET = 20
OUTPUTS = ("last_hidden_state", "pooler_output", "logits", "start_logits", "end_logits")


class Traced(torch.nn.Module):
    def __init__(self, model: Any, input_names: list[str]) -> None:
        super().__init__()
        self.model = model
        self.input_names = input_names
        self.output_names: list[str] = []

    def answers(self, inputs: Any) -> Any:
        return self.model(**dict(zip(self.input_names, inputs, strict=True)), return_dict=True)

    def forward(self, *inputs: torch.Tensor) -> tuple[torch.Tensor, ...]:
        answers = self.answers(inputs)
        return tuple(answers[name] for name in self.output_names)


def load(request: dict[str, Any]) -> tuple[Any, list[str]]:
    """The model, or the encoder of a bare encoder-decoder, and the weights that the source lacks."""
    config = transformers.AutoConfig.from_pretrained(**request["where"])
    for part in (config, config.get_text_config()):
        part.use_cache = part.output_hidden_states = part.output_attentions = False
    torch.manual_seed(0)
    model, loaded = getattr(transformers, "AutoModel" + request["head"]).from_pretrained(
        **request["where"], config=config, dtype=torch.float32, attn_implementation="eager", output_loading_info=True
    )
    missing = sorted(loaded["missing_keys"])
    if not request["head"] and "decoder_input_ids" in inspect.signature(model.forward).parameters:
        model, missing = model.get_encoder(), [name for name in missing if "decoder" not in name]
    return model.eval(), missing


def input_names(model: Any, samples: Any) -> list[str]:
    accepted = inspect.signature(model.forward).parameters
    main = next((name for name in (model.main_input_name, *accepted) if name in samples and name in accepted), None)
    if main is None:
        raise ValueError(f"{type(model).__name__} takes neither tokens, images nor sound")
    if main != "input_ids":
        return [main]
    has_types = "token_type_ids" in accepted and getattr(model.config, "type_vocab_size", 0) > 0
    return ["input_ids", "attention_mask", *(["token_type_ids"] if has_types else [])]


def trace(request: dict[str, Any], folder: Path) -> None:
    model, missing = load(request)
    samples = [np.load(folder / name) for name in request["samples"]]
    traced = Traced(model, input_names(model, samples[0])).eval()
    cases = [tuple(as_tensor(sample[name]) for name in traced.input_names) for sample in samples]
    with torch.no_grad():
        answers = traced.answers(cases[0])
        traced.output_names = [name for name in OUTPUTS if answers.get(name) is not None]
        if not request["head"] and any("pooler" in name for name in missing):
            traced.output_names = [name for name in traced.output_names if name != "pooler_output"]
            missing = [name for name in missing if "pooler" not in name]
        for name, case in zip(request["samples"], cases, strict=True):
            with contextlib.suppress(RuntimeError, ValueError):  # Some models have a least or a greatest length.
                outputs = {key: value.numpy() for key, value in zip(traced.output_names, traced(*case), strict=True)}
                np.savez(folder / f"answers_{name}", **outputs)
        varying = [axis for axis in range(cases[0][0].ndim) if len({case[0].shape[axis] for case in cases}) > 1]
        program = torch.onnx.export(
            traced,
            cases[0],
            input_names=traced.input_names,
            output_names=traced.output_names,
            dynamic_shapes=(tuple(dict.fromkeys(varying, torch.export.Dim.DYNAMIC) for _ in cases[0]),),
            opset_version=OPSET,
            dynamo=True,
            optimize=False,
            verbose=False,
        )
    tidy(program.model, {name for name, _ in traced.named_parameters(remove_duplicate=False)})
    program.save(folder / "model.onnx")
    (folder / "missing.json").write_text(json.dumps(missing))


def as_tensor(array: np.ndarray) -> torch.Tensor:
    return torch.from_numpy(array).long() if array.dtype.kind == "i" else torch.from_numpy(array)


def tidy(model: Any, parameters: set[str]) -> None:
    """Only parameters stay initialisers, which become variables. Buffers, such as rotary frequencies, are constants."""
    graph = model.graph
    for name in [name for name in graph.initializers if name not in parameters]:
        buffer = graph.initializers.pop(name)
        constant = onnx_ir.node("Constant", [], {"value": buffer.const_value})
        graph.insert_before(graph[0], constant)
        buffer.replace_all_uses_with(constant.outputs[0])
    for holder in (model, graph, *graph, *(value for node in graph for value in node.outputs)):
        holder.metadata_props.clear()  # Stack traces, with this machine's paths.


if __name__ == "__main__":
    warnings.simplefilter("ignore")
    logging.disable(logging.WARNING)
    transformers.logging.disable_progress_bar()
    try:
        trace(json.loads(sys.argv[1]), Path(sys.argv[2]))
    except Exception as error:  # The caller reports it. PyTorch wraps the cause in pages of advice.
        cause = error.__cause__ if type(error).__module__.startswith("torch.onnx") and error.__cause__ else error
        sys.exit(re.sub(r"\s+", " ", f"{type(cause).__name__}: {cause}")[:400])
