"""Times `replace` against `tf.saved_model.load` on one export, or on made-up encoders of several depths."""

import argparse
import tempfile
import time
from collections.abc import Callable, Sequence
from functools import partial
from pathlib import Path

from model_modifier import cli
from model_modifier.replace import replace

# isort: split
import tensorflow as tf

_WIDTH, _HEADS = 64, 4


class Encoder(tf.Module):
    """Narrow, so that the graph's size is what counts."""

    def __init__(self, depth: int) -> None:
        random = tf.random.Generator.from_seed(0)
        shape = [_WIDTH, _WIDTH]
        self.layers = [[tf.Variable(random.normal(shape, stddev=0.05)) for _ in range(6)] for _ in range(depth)]

    @tf.function(input_signature=[tf.TensorSpec([None, None, _WIDTH]), tf.TensorSpec([None, None])], autograph=False)
    def serve(self, x: tf.Tensor, mask: tf.Tensor) -> tf.Tensor:
        by_head = [tf.shape(x)[0], tf.shape(x)[1], _HEADS, _WIDTH // _HEADS]
        for *projections, merge, up, down in self.layers:
            queries, keys, values = (tf.reshape(tf.tensordot(x, rows, 1), by_head) for rows in projections)
            scores = tf.einsum("bind,bjnd->bnij", queries, keys) / 4 - 1e9 * (1 - mask[:, None, None])
            context = tf.reshape(tf.einsum("bnij,bjnd->bind", tf.nn.softmax(scores), values), tf.shape(x))
            x = _normalised(x + tf.tensordot(context, merge, 1))
            x = _normalised(x + tf.tensordot(tf.nn.gelu(tf.tensordot(x, up, 1)), down, 1))
        return x


def _normalised(x: tf.Tensor) -> tf.Tensor:
    return tf.nn.batch_normalization(x, *tf.nn.moments(x, [2], keepdims=True), None, None, 1e-12)


def _seconds(action: Callable[[], object]) -> float:
    start = time.perf_counter()
    action()
    return time.perf_counter() - start


def _compare(label: str, model: Path, scratch: Path) -> None:
    fusing = _seconds(partial(replace, model, scratch / "fused", force=True))
    loading = _seconds(partial(tf.saved_model.load, model))
    print(f"{label}: replace {fusing:.2f} s, load {loading:.2f} s, ratio {fusing / loading:.2f}", flush=True)


def main(argv: Sequence[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    what = parser.add_mutually_exclusive_group(required=True)
    what.add_argument("--model", type=Path, help="a SavedModel folder")
    what.add_argument("--layers", type=int, nargs="+", default=(), help="the depths of the made-up encoders")
    args = parser.parse_args(argv)
    with tempfile.TemporaryDirectory() as folder:
        scratch = Path(folder)
        if args.model:
            _compare(args.model.name, args.model, scratch)
        for depth in args.layers:
            encoder = Encoder(depth)
            tf.saved_model.save(encoder, scratch / str(depth), signatures=encoder.serve)
            _compare(f"{depth} layers", scratch / str(depth), scratch)


if __name__ == "__main__":
    cli.run(main)
