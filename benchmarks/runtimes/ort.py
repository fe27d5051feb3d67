"""ONNX Runtime."""

import platform

import onnxruntime

from benchmarks.protocol import Runtime, Setup, UnsupportedError


def load(setup: Setup) -> Runtime:
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = setup.threads_per_stream  # Each caller's own thread works too.
    if setup.precision == "bfloat16":
        if platform.machine() != "aarch64":
            raise UnsupportedError("it has bfloat16 products on Arm only")
        options.add_session_config_entry("mlas.enable_gemm_fastmath_arm64_bfloat16", "1")
    session = onnxruntime.InferenceSession(setup.path / "model.onnx", options, providers=["CPUExecutionProvider"])
    return Runtime(lambda batch: session.run(None, batch)[0], onnxruntime.__version__)
