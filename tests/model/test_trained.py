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

    for measure, share in ((disk, 0.45), (warm_memory, 0.5)):
        before, after = measure(original), measure(tmp_path / "small")
        print(f"{measure.__name__}: {after / 1e6:.0f} MB of {before / 1e6:.0f} MB, {after / before:.1%}")
        assert after <= share * before


@pytest.mark.skipif(not SST2.is_dir(), reason=f"needs SST-2 in {SST2}")
@pytest.mark.parametrize(
    ("name", "variant", "output"),
    [
        ("distilbert/distilbert-base-uncased-finetuned-sst-2-english", {}, "logits"),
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
            [each[output][: len(row) if per_token else None] for each, row in zip(results, rows, strict=True)]
        )

    replace(original, fused, skip_padding=True)
    exact = answers("dev")
    configure(fused, Changes(Settings(quantization=True)))
    plain = answers("dev")
    configure(fused, Changes(calibrate=True, quant_factors_path=tmp_path / "ranges"))
    answers("train", 256)
    configure(fused, Changes(calibrate=False))
    # Ten borderline sentences hold half of a classifier's squared error, so its mean moves with any change in rounding.
    before, after = (np.median(np.abs(each - exact)) for each in (plain, answers("dev")))

    print(f"{name}: the median error of {output} falls from {before:.2g} to {after:.2g}")
    assert after < 0.85 * before
