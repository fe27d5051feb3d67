"""OpenVINO."""

import threading

import numpy as np
import openvino

from benchmarks.protocol import Batch, Runtime, Setup, UnsupportedError


def load(setup: Setup) -> Runtime:
    core = openvino.Core()
    has_bfloat16 = "BF16" in core.get_property("CPU", "OPTIMIZATION_CAPABILITIES")
    if setup.precision == "bfloat16" and not has_bfloat16:
        raise UnsupportedError("the CPU has no bfloat16")
    settings = {"PERFORMANCE_HINT": "LATENCY", "INFERENCE_NUM_THREADS": setup.threads, "NUM_STREAMS": setup.streams}
    if setup.precision != "int8":  # Left to itself it takes bfloat16 wherever that is faster.
        settings["INFERENCE_PRECISION_HINT"] = "bf16" if setup.precision == "bfloat16" else "f32"
    model = core.compile_model(setup.path / "model.xml", "CPU", settings)
    caller = threading.local()

    def call(batch: Batch) -> np.ndarray:
        if not hasattr(caller, "request"):
            caller.request = model.create_infer_request()
        return caller.request.infer(batch, share_inputs=True, share_outputs=True)[0]

    return Runtime(call, openvino.__version__.split("-")[0])
