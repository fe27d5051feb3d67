"""Runs an ONNX model as it is, in ONNX Runtime."""

import os
from collections.abc import Mapping, Sequence
from pathlib import Path

import numpy as np

from model_modifier.errors import RefusalError, first_line

os.environ.setdefault("ORT_DISABLE_TELEMETRY", "1")  # It is read once, as the library loads.
import onnxruntime


def run_onnx(model: Path | bytes, feeds: Sequence[Mapping[str, np.ndarray]]) -> list[list[np.ndarray]]:
    """ONNX Runtime's outputs for each of the feeds, which are cast to the model's types."""
    options = onnxruntime.SessionOptions()
    options.log_severity_level = 4
    options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
    try:
        session = onnxruntime.InferenceSession(model, options, providers=["CPUExecutionProvider"])
        wide = [declared.name for declared in session.get_inputs() if declared.type == "tensor(int64)"]
        return [session.run(None, {**feed, **{name: feed[name].astype(np.int64) for name in wide}}) for feed in feeds]
    except Exception as error:  # Its errors have no common class.
        raise RefusalError(f"ONNX Runtime cannot run the model: {first_line(error)}") from error
