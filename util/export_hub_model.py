"""Writes the stock SavedModel of a Hub model or an ONNX file, with its tokenizer and configuration beside it."""

from model_modifier import cli
from model_modifier.hub import main

if __name__ == "__main__":
    cli.run(main)
