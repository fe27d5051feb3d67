"""Fine-tunes BERT on MRPC, on a CPU, and saves a stock SavedModel with its vocab.txt."""

import argparse
import json
import math
import os
from collections.abc import Callable, Iterator, Sequence
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

if __name__ == "__main__":  # TensorFlow reads this when it is imported.
    os.environ.setdefault("TF_ENABLE_ONEDNN_OPTS", "1")

from model_modifier import cli, hub
from model_modifier.errors import RefusalError
from model_modifier.evaluate import glue, options
from model_modifier.evaluate.predictor import progress_bar
from model_modifier.evaluate.tokens import Tokenizer, Tokens, pad
from model_modifier.export.cache import cache_folder

# isort: split
import numpy as np
import tensorflow as tf

MODEL = "google-bert/bert-base-uncased"
MAX_LENGTH = 128
WARM_UP_SHARE = 0.1
# Pairs this close in length may change places, so that each epoch has other batches.
LENGTH_JITTER = 4

Features = dict[str, np.ndarray]


@dataclass(frozen=True)
class Recipe:
    """The embeddings and the lowest `frozen_layers` keep their weights, which spares their backward pass."""

    epochs: int = 2
    batch_size: int = 16
    learning_rate: float = 5e-5
    frozen_layers: int = 4
    seed: int = 0


def finetune(name: str, data_dir: Path, output: Path, recipe: Recipe, force: bool = False) -> None:
    hub.check_folder(output, force)
    train, dev = glue.read_mrpc(data_dir / "train.tsv"), glue.read_mrpc(data_dir / "dev.tsv")
    source = hub.Source.find(name)
    model, pretrained_tokenizer = hub.load_pretrained(source, "classification", recipe.seed, num_labels=2)
    tokenizer = Tokenizer.copy_of(pretrained_tokenizer.backend_tokenizer)
    length = min(MAX_LENGTH, model.config.max_position_embeddings)
    step = training_step(model, recipe, steps=recipe.epochs * math.ceil(len(train.labels) / recipe.batch_size))
    serve = model.serving.get_concrete_function(model.input_signature)
    random = np.random.default_rng(recipe.seed)

    def batches(rows: Sequence[Tokens], shuffler: np.random.Generator) -> Iterator[tuple[Features, np.ndarray]]:
        for indices in length_buckets(rows, recipe.batch_size, shuffler):
            batch = pad([rows[index] for index in indices], tokenizer.pad_id)
            features = {"input_ids": batch.ids, "attention_mask": batch.mask, "token_type_ids": batch.segments}
            yield {key: features[key] for key in model.input_signature}, indices

    for epoch in range(1, recipe.epochs + 1):
        # Paraphrase is symmetric, so every other epoch sees the sentences swapped.
        pairs = [pair[::-1] for pair in train.texts] if (recipe.epochs - epoch) % 2 else train.texts
        with progress_bar(len(pairs)) as bar:
            for features, indices in batches(tokenizer.encode(pairs, length), random):
                loss = step(features, np.array(train.labels, np.int32)[indices])
                bar.set_postfix(loss=float(loss), refresh=False)
                bar.update(len(indices))
        predictions = np.zeros(len(dev.labels), int)
        for features, indices in batches(tokenizer.encode(dev.texts, length), np.random.default_rng(0)):
            predictions[indices] = np.argmax(serve(features)["logits"], axis=-1)
        print(f"epoch {epoch}, dev set: {glue.score(predictions.tolist(), dev.labels)}", flush=True)

    record = json.dumps(asdict(source) | {"fine-tuned on MRPC": asdict(recipe)}, indent=2) + "\n"
    hub.save(model, pretrained_tokenizer, output, hub.Variant(), record)


def length_buckets(rows: Sequence[Tokens], batch_size: int, random: np.random.Generator) -> list[np.ndarray]:
    """Batches of like length, which need almost no padding, in random order."""
    order = np.argsort(np.array([len(row) for row in rows]) + random.uniform(0, LENGTH_JITTER, len(rows)))
    buckets = np.split(order, range(batch_size, len(order), batch_size))
    return [buckets[index] for index in random.permutation(len(buckets))]


def training_step(model: Any, recipe: Recipe, steps: int) -> Callable[[Features, np.ndarray], tf.Tensor]:
    """Adam, with a linear warm-up and decay. Dropout stays off: it is slow on a CPU, and the run is short."""
    if not 0 <= recipe.frozen_layers < model.config.num_hidden_layers:
        raise RefusalError(f"the model has {model.config.num_hidden_layers} layers: give fewer --frozen_layers")
    frozen = ["/embeddings/", *(f"/layer_._{index}/" for index in range(recipe.frozen_layers))]
    variables = [weight for weight in model.trainable_variables if not any(part in weight.name for part in frozen)]

    def learning_rate() -> tf.Tensor:
        done = tf.cast(optimizer.iterations, tf.float32)
        rising, falling = (done + 1) / (WARM_UP_SHARE * steps), (steps - done) / ((1 - WARM_UP_SHARE) * steps)
        return recipe.learning_rate * tf.minimum(rising, falling)

    _, keras = hub.import_transformers()
    # The legacy optimiser updates a variable in one fused op.
    optimizer = keras.optimizers.legacy.Adam(learning_rate, epsilon=1e-6, global_clipnorm=1.0)

    @tf.function(input_signature=[model.input_signature, tf.TensorSpec([None], tf.int32)])
    def step(features: Features, labels: np.ndarray) -> tf.Tensor:
        with tf.GradientTape(watch_accessed_variables=False) as tape:
            tape.watch(variables)
            logits = model(features, training=False).logits
            loss = tf.reduce_mean(tf.nn.sparse_softmax_cross_entropy_with_logits(labels, logits))
        optimizer.apply_gradients(zip(tape.gradient(loss, variables), variables, strict=True))
        return loss

    return step


def main(argv: Sequence[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.ArgumentDefaultsHelpFormatter)
    parser.add_argument("--data_dir", type=Path, required=True, help="the folder with GLUE's train.tsv and dev.tsv")
    parser.add_argument("-m", "--model", default=MODEL, help="a Hub name, or a folder written by save_pretrained")
    parser.add_argument("-o", "--output", type=Path, default=cache_folder() / "mrpc", help="the SavedModel's folder")
    parser.add_argument("--epochs", type=options.positive_int, default=Recipe.epochs, help="passes over train.tsv")
    parser.add_argument("--batch_size", type=options.positive_int, default=Recipe.batch_size, help="pairs a step")
    parser.add_argument("--learning_rate", type=options.positive_float, default=Recipe.learning_rate, help="its peak")
    parser.add_argument(
        "--frozen_layers", type=int, default=Recipe.frozen_layers, help="lowest layers left as they are"
    )
    parser.add_argument(
        "--seed", type=options.non_negative_int, default=Recipe.seed, help="of the head and the batches"
    )
    parser.add_argument("--force", action="store_true", help="replace an earlier model in the output folder")
    args = parser.parse_args(argv)
    recipe = Recipe(args.epochs, args.batch_size, args.learning_rate, args.frozen_layers, args.seed)
    finetune(args.model, args.data_dir, args.output, recipe, args.force)
    print(args.output)


if __name__ == "__main__":
    cli.run(main)
