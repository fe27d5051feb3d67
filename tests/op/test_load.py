"""A fused SavedModel under load: the same bits from any thread, and no growth in memory."""

import ctypes
import gc
import resource
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pytest
import tensorflow as tf

from tests.op.encoders import Encoder, padding_mask

MEBIBYTE = 2**20


def resident():
    gc.collect()
    ctypes.CDLL(None).malloc_trim(0)
    return int(Path("/proc/self/statm").read_text().split()[1]) * resource.getpagesize()


@pytest.fixture(scope="module")
def saved(tmp_path_factory):
    """6 MiB of weights, in fp32 with all rows and in int8 with the first."""
    encoder, module = Encoder(hidden=256, heads=4, head_size=64, intermediate=1024), tf.Module()
    module.weights = [tf.Variable(w) for w in encoder.weights]

    @tf.function(input_signature=[tf.TensorSpec([None, None, 256]), tf.TensorSpec([None, 1, 1, None])], autograph=False)
    def serve(x, padding):
        arguments = x, [("add", -1e4, padding)], [], [v.handle for v in module.weights]
        return tf.stack([encoder.op(*arguments), encoder.op(*arguments, quantization=True, first_row_only=True)])

    module.serve, folder = serve, str(tmp_path_factory.mktemp("saved"))
    tf.saved_model.save(module, folder)
    return folder


def draw_inputs(seed):
    random = np.random.default_rng(seed)
    batch, length = random.integers(1, 7), random.integers(1, 100)
    keep = np.arange(length) < random.integers(1, length + 1, (batch, 1))
    return tf.constant(random.standard_normal((batch, length, 256), np.float32)), tf.constant(padding_mask(keep)[2])


@pytest.mark.parametrize("seconds", [2, pytest.param(600, marks=pytest.mark.slow)])
def test_eight_threads_with_changing_shapes_get_the_single_threaded_results(saved, seconds):
    model = tf.saved_model.load(saved)
    inputs = [draw_inputs(seed) for seed in range(40)]
    expected = [model.serve(*arguments).numpy() for arguments in inputs]

    def call_until(deadline, seed):
        random, verdicts = np.random.default_rng(seed), set()
        while not verdicts or time.monotonic() < deadline:
            i = random.integers(len(inputs))
            verdicts.add(np.array_equal(model.serve(*inputs[i]), expected[i]))
        return verdicts

    memory = []
    with ThreadPoolExecutor(8) as pool:
        for share in (0.2, 0.8):
            deadline = time.monotonic() + share * seconds
            assert set.union(*pool.map(call_until, [deadline] * 8, range(8))) == {True}
            memory.append(resident())
    if seconds > 60:  # a short run may not have met its largest shapes together
        print(f"resident MiB, once warm and at the end: {[size // MEBIBYTE for size in memory]}")
        assert memory[1] - memory[0] < 16 * MEBIBYTE


@pytest.mark.parametrize("loads", [8, pytest.param(100, marks=pytest.mark.slow)])
def test_loading_and_unloading_leaves_no_weights_behind(saved, loads):
    arguments, memory = draw_inputs(0), []
    for i in range(loads):
        model = tf.saved_model.load(saved)
        for variable in model.weights[::16]:
            variable.assign(variable + 1e-3 * i)  # so that no two loads could share a packing
        model.serve(*arguments)
        del model, variable
        memory.append(resident())
    # TensorFlow's allocators settle during the first loads, as they do for any model.
    print(f"resident MiB, halfway and at the end: {memory[loads // 2] // MEBIBYTE}, {memory[-1] // MEBIBYTE}")
    assert memory[-1] - memory[loads // 2] < 6 * MEBIBYTE  # one copy of the weights


def test_working_memory_is_linear_in_length_and_bounded_in_batch():
    encoder = Encoder(layers=1, hidden=8, heads=2, head_size=4, intermediate=1024)
    encoder(encoder.input())
    before = resident()
    encoder(encoder.input(1, 6000))  # 137 MiB of scores for each head
    encoder(encoder.input(4000, 16))  # 250 MiB of intermediate activations
    # Working memory is kept for the next call, so it still counts here.
    assert resident() - before < 64 * MEBIBYTE
