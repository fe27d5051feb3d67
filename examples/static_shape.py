"""Encodes text with a fused model whose inputs have one fixed shape, as `replace --static-shape` writes it."""

import argparse
from collections.abc import Sequence
from pathlib import Path

import numpy as np

from model_modifier import cli, hub
from model_modifier.evaluate import options
from model_modifier.evaluate.conversion import Conversion, open_model
from model_modifier.evaluate.results import new_file
from model_modifier.evaluate.text_model import TextModel

MODEL = "google-bert/bert-base-multilingual-cased"
SAMPLES = ("The weather is lovely today, so let us walk to the park.", "今天天气很好，我们走路去公园吧。")  # noqa: RUF001


def encode(model: TextModel, texts: Sequence[str], length: int) -> dict[str, np.ndarray]:
    """The last layer's `hidden_states` [texts, length, hidden], and the `attention_mask` that marks the real tokens."""
    length = model.predictor.length or length
    rows, name = model.encode(texts, length), model.predictor.token_output()
    outputs = model.predictor.predict(rows, [name], length=length)
    return {
        "hidden_states": np.stack([output[name] for output in outputs]),
        "attention_mask": model.predictor.pad(rows, length).mask[: len(rows)],
    }


def shape(text: str) -> tuple[int, int]:
    batch_size, length = map(options.positive_int, text.split(","))
    return batch_size, length


def main(argv: Sequence[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("texts", nargs="*", default=SAMPLES, metavar="TEXT", help="default: one English, one Chinese")
    parser.add_argument("-m", "--model", default=MODEL, help="a Hub name or a model on disk (default: %(default)s)")
    parser.add_argument(
        "--shape", type=shape, default=(1, 64), metavar="BATCH,LENGTH", help="unless the model has one (default: 1,64)"
    )
    parser.add_argument("--out_file", type=Path, help="write hidden_states and attention_mask to this .npz file")
    options.add_precision_flags(parser)
    options.add_wiring_flags(parser)
    args = parser.parse_args(argv)

    conversion = Conversion(quantization=args.quantization, bfloat16=args.bfloat16, static_shape=args.shape)
    model = open_model(args.model, conversion, options.wiring(args), args.tokenizer, variant=hub.Variant(head="none"))
    encoded = encode(model, args.texts, args.shape[1])
    print(f"hidden_states: {list(encoded['hidden_states'].shape)}")
    for text, states, mask in zip(args.texts, encoded["hidden_states"], encoded["attention_mask"], strict=True):
        print(f"{mask.sum():3} tokens  {np.array2string(states[0, :4], precision=4, sign=' ')} ...  {text}")
    if args.out_file:
        with new_file(args.out_file) as new, new.open("wb") as file:
            np.savez(file, hidden_states=encoded["hidden_states"], attention_mask=encoded["attention_mask"])


if __name__ == "__main__":
    cli.run(main)
