"""The runtime, on a folder from `replace --standalone`."""

import model_modifier_runtime
from benchmarks.protocol import OUTPUTS, Runtime, Setup


def load(setup: Setup) -> Runtime:
    model, output = model_modifier_runtime.load(setup.path, setup.threads), OUTPUTS[setup.head]
    version = f"{model_modifier_runtime.__version__}, kernels: {model.kernels}"
    return Runtime(lambda batch: model(**batch)[output], version)
