"""Applies a recipe that has nothing to do with BERT: a hand-written leaky ReLU becomes TensorFlow's `LeakyRelu`.

The pattern is extracted from one spelling, and then also finds another.
"""

import argparse
import tempfile
from collections.abc import Sequence
from pathlib import Path

from model_modifier import cli
from model_modifier.extract_pattern import extract_pattern
from model_modifier.make_recipe import make_recipe
from model_modifier.replace import replace

# isort: split
import numpy as np
import tensorflow as tf
from tensorflow.core.framework.node_def_pb2 import NodeDef


class Perceptron(tf.Module):
    def __init__(self) -> None:
        random = np.random.default_rng(0)
        self.first, self.second = (tf.Variable(random.normal(size=(8, 8)), dtype=tf.float32) for _ in range(2))

    @tf.function(input_signature=[tf.TensorSpec([None, 8])])
    def serve(self, x: tf.Tensor) -> tf.Tensor:
        x = tf.matmul(x, self.first, name="hidden")
        x = tf.add(0.2 * x, 0.8 * tf.nn.relu(x), name="activated")
        x = tf.matmul(x, self.second)
        return tf.maximum(x, 0.0) * 0.8 + x / 5


def main(argv: Sequence[str] | None = None) -> None:
    argparse.ArgumentParser(description=__doc__).parse_args(argv)
    with tempfile.TemporaryDirectory() as folder:
        original, rewritten, model = Path(folder, "original"), Path(folder, "rewritten"), Perceptron()
        tf.saved_model.save(model, original, signatures=model.serve)

        pattern = extract_pattern(original, seed_nodes=["activated"], barrier_nodes=["hidden"])
        print(*(definition.formula for definition in pattern.definition), sep="\n", end="\n\n")
        recipe = make_recipe(pattern, NodeDef(op="LeakyRelu", input=["hidden"], attr={"alpha": {"f": 0.2}}))
        print(replace(original, rewritten, recipe=recipe))

        x = tf.random.stateless_normal([4, 8], seed=[0, 0])
        loaded = tf.saved_model.load(rewritten)
        difference = np.abs(loaded.serve(x) - model.serve(x)).max()
        print(f"Largest difference between the two models: {difference:.1e}")


if __name__ == "__main__":
    cli.run(main)
