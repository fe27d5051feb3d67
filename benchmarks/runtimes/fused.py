"""TensorFlow with BertOp, called exactly as the stock model is."""

from benchmarks.protocol import Runtime, Setup
from benchmarks.runtimes import stock
from model_modifier import _native, ops


def load(setup: Setup) -> Runtime:
    runtime = stock.load(setup)
    version = f"{runtime.version}, kernels: {ops.kernel_path(setup.precision)}"
    return Runtime(runtime.call, version, lambda: _native.multiply_add_peak(setup.precision))
