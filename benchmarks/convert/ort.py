"""To ONNX, fused by ONNX Runtime's transformer optimiser. int8 is its dynamic quantisation, as it advises for BERT."""

import io

import onnx
import torch
from onnxruntime.quantization import quantize_dynamic
from onnxruntime.transformers.fusion_options import FusionOptions
from onnxruntime.transformers.optimizer import optimize_model

from benchmarks.convert.source import as_arguments, load_source
from benchmarks.protocol import Conversion

FUSED_ATTENTION = ("bert", "distilbert", "roberta")
"""In other models the optimiser fuses only norms and activations."""


def convert(conversion: Conversion) -> None:
    source = load_source(conversion)
    config = source.model.config
    arguments = as_arguments(conversion.samples[0])
    exported = io.BytesIO()
    torch.onnx.export(
        source,
        tuple(arguments.values()),
        exported,
        input_names=list(arguments),
        dynamic_axes={name: {0: "batch", 1: "length"} for name in arguments},
        opset_version=17,
        dynamo=False,  # The optimiser knows the tracing exporter's graphs.
    )
    fusions = FusionOptions("bert")
    # Symbolic shape inference takes many minutes and over 13 GB on DeBERTa's graph.
    fusions.enable_shape_inference = config.model_type != "deberta-v2"
    traced = onnx.load_from_string(exported.getvalue())
    fused = optimize_model(traced, "bert", config.num_attention_heads, config.hidden_size, fusions, opt_level=0)
    attention_nodes = fused.get_fused_operator_statistics()["Attention"]
    if config.model_type in FUSED_ATTENTION and attention_nodes != config.num_hidden_layers:
        raise RuntimeError(f"the optimiser fused {attention_nodes} of {config.num_hidden_layers} attention blocks")

    path = conversion.destination / "model.onnx"
    fused.save_model_to_file(str(path))
    if conversion.precision == "int8":
        # Full-range weights saturate on x86 without VNNI; a scale for each channel makes up for the lost bit.
        options = {"DefaultTensorType": onnx.TensorProto.FLOAT}
        quantize_dynamic(path, path, per_channel=True, reduce_range=True, extra_options=options)
