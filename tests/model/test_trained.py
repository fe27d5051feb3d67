"""What compact weights and calibration gain on trained models. `pytest -m slow -s` prints the figures."""

import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

from model_modifier import hub
from model_modifier.configure_bert_op import Changes, configure
from model_modifier.evaluate.glue import read_sst2
from model_modifier.evaluate.predictor import Predictor
from model_modifier.evaluate.tokens import Tokenizer
from model_modifier.replace import replace
from model_modifier.settings import Settings
from tests.exporters.judge import Loaded

pytestmark = pytest.mark.slow
SST2 = Path(__file__).parents[3] / "shared" / "data" / "sst2"

WARM_MEMORY = """
import os, sys, model_modifier, tensorflow as tf
def resident():
    return int(open("/proc/self/statm").read().split()[1]) * os.sysconf("SC_PAGE_SIZE")
tf.constant(0.0) + 1
before = resident()
model = tf.saved_model.load(sys.argv[1])
signature = model.signatures["serving_default"]
for _ in range(3):
    signature(**{name: tf.ones([1, 128], tf.int32) for name in signature.structured_input_signature[1]})
print(resident() - before)
"""


def warm_memory(path):
    return int(subprocess.run([sys.executable, "-c", WARM_MEMORY, path], capture_output=True, check=True).stdout)


def disk(path):
    return sum(file.stat().st_size for file in path.rglob("*") if file.is_file())


def test_compact_int8_is_small_on_disk_and_in_memory(tmp_path):
    original = hub.export("google-bert/bert-base-uncased", variant=hub.Variant(head="classification"))
    replace(original, tmp_path / "small", quantization=True, compact=True)

    for measure, share in ((disk, 0.3), (warm_memory, 0.5)):
        before, after = measure(original), measure(tmp_path / "small")
        print(f"{measure.__name__}: {after / 1e6:.0f} MB of {before / 1e6:.0f} MB, {after / before:.1%}")
        assert after <= share * before


@pytest.mark.skipif(not SST2.is_dir(), reason=f"needs SST-2 in {SST2}")
@pytest.mark.parametrize(
    ("name", "variant", "output"),
    [
        pytest.param(
            "distilbert/distilbert-base-uncased-finetuned-sst-2-english",
            {},
            "logits",
            marks=pytest.mark.xfail(reason="its weights tell most of what calibration does: the median falls by 12%"),
        ),
        ("distilbert/distilbert-base-cased-distilled-squad", {}, "start_logits"),
        ("sentence-transformers/all-MiniLM-L6-v2", {"pooling": "mean"}, "sentence_embedding"),
    ],
    ids=["sst2", "squad", "minilm"],
)
def test_calibrating_on_training_text_lowers_the_error_on_dev_text(name, variant, output, tmp_path):
    original, fused = hub.export(name, variant=hub.Variant(**variant)), tmp_path / "fused"
    tokenizer = Tokenizer.load(original)

    def answers(part, count=None):
        rows = tokenizer.encode(read_sst2(SST2 / f"{part}.tsv").texts[:count], max_length=128)
        results = Predictor(fused, pad_id=tokenizer.pad_id).predict(rows, [output], progress=False)
        per_token = output == "start_logits"
        return np.concatenate(
            [result[output][: len(row) if per_token else None] for result, row in zip(results, rows, strict=True)]
        )

    replace(original, fused, skip_padding=True)
    exact = answers("dev")
    configure(fused, Changes(Settings(quantization=True)))
    plain = answers("dev")
    configure(fused, Changes(calibrate=True, quant_factors_path=tmp_path / "ranges"))
    answers("train", 256)
    configure(fused, Changes(calibrate=False))
    errors = [np.abs(answer - exact) for answer in (plain, answers("dev"))]
    (median, tail), (new_median, new_tail) = (np.percentile(error, [50, 99]) for error in errors)

    print(f"{name}, {output}: median {median:.2g} to {new_median:.2g}; 99th percentile {tail:.2g} to {new_tail:.2g}")
    assert new_median < 0.85 * median
    assert new_tail <= tail  # where answers flip


@pytest.mark.skipif(not SST2.is_dir(), reason=f"needs SST-2 in {SST2}")
def test_uncalibrated_int8_is_as_close_on_sst2_as_the_first_release(tmp_path):
    original = hub.export("distilbert/distilbert-base-uncased-finetuned-sst-2-english")
    replace(original, tmp_path / "fused", quantization=True)
    tokenizer = Tokenizer.load(original)
    rows = tokenizer.encode(read_sst2(SST2 / "dev.tsv").texts, max_length=128)

    def logits(model):
        results = Predictor(model, pad_id=tokenizer.pad_id).predict(rows, ["logits"], progress=False)
        return np.stack([result["logits"] for result in results])

    assert np.sqrt(np.mean((logits(tmp_path / "fused") - logits(original)) ** 2)) <= 0.039


@pytest.mark.parametrize(
    "name",
    [
        "distilbert/distilbert-base-uncased-finetuned-sst-2-english",
        "distilbert/distilbert-base-cased-distilled-squad",
        "sentence-transformers/all-MiniLM-L6-v2",
        "google-bert/bert-base-uncased",
        "deepset/roberta-base-squad2",
        "google-bert/bert-large-uncased-whole-word-masking-finetuned-squad",
    ],
)
def test_a_trained_model_stays_wholly_int8(name, tmp_path):
    report = replace(hub.export(name), tmp_path / "fused.pb", quantization=True)
    assert {encoder.precision for function in report.functions for encoder in function.encoders} == {"int8"}


@pytest.mark.skipif(not SST2.is_dir(), reason=f"needs SST-2 in {SST2}")
@pytest.mark.parametrize("precision", [{}, {"quantization": True}, {"bfloat16": True}], ids=str)
def test_every_sst2_sentence_has_the_same_bits_alone_and_padded(precision, tmp_path):
    original = hub.export("distilbert/distilbert-base-uncased-finetuned-sst-2-english")
    replace(original, tmp_path / "fused", **precision)
    model = Loaded(tmp_path / "fused")
    rows = [list(row.ids) for row in Tokenizer.load(original).encode(read_sst2(SST2 / "dev.tsv").texts, max_length=128)]

    def logits(some, length):
        ids = np.array([row + [0] * (length - len(row)) for row in some])
        return model({"input_ids": ids, "attention_mask": (ids != 0).astype(int)})["logits"]

    alone = np.concatenate([logits([row], len(row)) for row in rows])
    padded = np.concatenate([logits(rows[start : start + 37], 128) for start in range(0, len(rows), 37)])
    np.testing.assert_array_equal(padded, alone)
