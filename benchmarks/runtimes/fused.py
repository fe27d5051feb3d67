"""TensorFlow with BertOp, called exactly as the stock model is."""

import importlib

from benchmarks.protocol import Runtime, Setup
from benchmarks.runtimes import stock
from model_modifier import kernel_path


def load(setup: Setup) -> Runtime:
    runtime = stock.load(setup)
    native = importlib.import_module("model_modifier._native")
    version = f"{runtime.version}, kernels: {kernel_path(setup.precision)}"
    return Runtime(runtime.call, version, lambda: native.multiply_add_peak(setup.precision))
