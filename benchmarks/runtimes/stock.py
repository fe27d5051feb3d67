"""TensorFlow: a SavedModel through its loaded signature, or a frozen graph in a session."""

from collections.abc import Callable
from pathlib import Path

import numpy as np
import tensorflow as tf

from benchmarks.protocol import OUTPUTS, Batch, Runtime, Setup


def load(setup: Setup, jit_compile: bool = False) -> Runtime:
    tf.config.set_visible_devices([], "GPU")
    tf.config.threading.set_intra_op_parallelism_threads(setup.threads)
    tf.config.threading.set_inter_op_parallelism_threads(setup.threads)
    output = OUTPUTS[setup.head]
    call = in_session(setup.path, output) if setup.path.is_file() else by_signature(setup.path, output, jit_compile)
    return Runtime(call, tf.__version__)


def by_signature(folder: Path, output: str, jit_compile: bool) -> Callable[[Batch], np.ndarray]:
    model = tf.saved_model.load(str(folder))

    def signature(inputs: dict[str, tf.Tensor]) -> tf.Tensor:
        return model.signatures["serving_default"](**inputs)[output]

    function = tf.function(signature, jit_compile=True, reduce_retracing=True) if jit_compile else signature
    return lambda batch: function({name: tf.constant(ids) for name, ids in batch.items()}).numpy()


def in_session(graph_file: Path, output: str) -> Callable[[Batch], np.ndarray]:
    with tf.Graph().as_default() as graph:
        tf.import_graph_def(tf.compat.v1.GraphDef.FromString(graph_file.read_bytes()), name="")
    session = tf.compat.v1.Session(graph=graph)  # It takes the threads and devices set in `tf.config`.
    return lambda batch: session.run(f"{output}:0", {f"{name}:0": ids for name, ids in batch.items()})
