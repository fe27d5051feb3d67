"""Tiny models and data sets, made up for the tests."""

import json
import string
from pathlib import Path

import numpy as np
import pytest
import tensorflow as tf

from model_modifier import hub

WORDS = "the cat dog sat on mat is cute ugly who what where ran home anna lives in paris rome and".split()  # noqa: SIM905
PIECES = [*string.ascii_lowercase, *(f"##{letter}" for letter in string.ascii_lowercase)]
VOCABULARY = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]", ".", ",", "?", "天", "气", *WORDS, *PIECES]
MRPC_HEADER = "Quality\t#1 ID\t#2 ID\t#1 String\t#2 String"
SHARED_DATA = Path(__file__).resolve().parents[3] / "shared" / "data"


def shared_data(name):
    if not (SHARED_DATA / name).exists():
        pytest.skip(f"{SHARED_DATA / name} is absent; docs/evaluation.md says where to get it")
    return SHARED_DATA / name


def write_vocabulary(folder, tokens=VOCABULARY):
    folder.mkdir(parents=True, exist_ok=True)
    (folder / "vocab.txt").write_text("".join(f"{token}\n" for token in tokens), encoding="utf-8")
    return folder / "vocab.txt"


def sentences(count, seed=0, longest=12):
    random = np.random.default_rng(seed)
    return [" ".join(random.choice(WORDS, random.integers(1, longest))) for _ in range(count)]


def write_mrpc(path, pairs, labels):
    rows = (f"{label}\t1\t2\t{first}\t{second}" for (first, second), label in zip(pairs, labels, strict=True))
    path.write_text("\n".join([MRPC_HEADER, *rows]) + "\n", encoding="utf-8")
    return path


def write_squad(path, entries, version="1.1"):
    """Each entry is a question, its context and its answers."""
    paragraphs = [
        {"context": context, "qas": [{"id": f"q{index}", "question": text, "answers": [{"text": a} for a in answers]}]}
        for index, (text, context, answers) in enumerate(entries)
    ]
    path.write_text(json.dumps({"version": version, "data": [{"paragraphs": paragraphs}]}), encoding="utf-8")
    return path


def save_function(folder, function, **specs):
    """A SavedModel with a vocabulary, whose one signature is `function`."""
    module = tf.Module()
    named = {name: tf.TensorSpec(spec.shape, spec.dtype, name) for name, spec in specs.items()}
    tf.saved_model.save(module, str(folder), signatures=tf.function(function).get_concrete_function(**named))
    write_vocabulary(folder)
    return folder


def save_pretrained(folder, head, **config):
    """A one-layer BERT as `transformers` saves it. Returns the Keras model and its tokenizer."""
    transformers, _ = hub.import_transformers()
    sizes = {"hidden_size": 32, "num_hidden_layers": 1, "num_attention_heads": 2, "intermediate_size": 48}
    config = transformers.BertConfig(vocab_size=len(VOCABULARY), **sizes, **config)
    model = getattr(transformers, f"TFBert{hub.HEADS[head] or 'Model'}")(config)
    model.build_in_name_scope()
    random = np.random.default_rng(6)  # A classifier from this seed gives both classes, and no near ties.
    for weight in model.weights:
        weight.assign(random.normal("gamma" in weight.name, 0.3 if weight.shape.rank == 2 else 0.05, weight.shape))
    model.save_pretrained(folder)
    tokenizer = transformers.BertTokenizerFast(write_vocabulary(folder), model_max_length=512)
    tokenizer.save_pretrained(folder)
    return model, tokenizer
