"""TensorFlow, with the signature compiled by XLA for each shape."""

from benchmarks.protocol import Runtime, Setup, UnsupportedError
from benchmarks.runtimes import stock


def load(setup: Setup) -> Runtime:
    if setup.path.is_file():
        raise UnsupportedError("a frozen graph has no function to compile")
    return stock.load(setup, jit_compile=True)
