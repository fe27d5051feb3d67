"""The accuracy that the docs state, on the models that are quick enough. docs/evaluation.md has the longer runs."""

import pytest

from examples import sentiment
from model_modifier import hub
from model_modifier.compare import compare
from model_modifier.evaluate import glue
from model_modifier.evaluate.agreement import Agreement
from model_modifier.evaluate.conversion import Conversion, locate, open_model
from tests.evaluate.tiny import shared_data

pytestmark = pytest.mark.slow
REDUCED = [
    pytest.param(Conversion(quantization=True), id="int8"),
    pytest.param(Conversion(bfloat16=True), id="bfloat16"),
]


@pytest.fixture(scope="module")
def sst2():
    return glue.read_sst2(shared_data("sst2/dev.tsv"))


def sst2_logits(sst2, conversion):
    model = open_model(sentiment.MODEL, conversion)
    return model.class_logits(model.encode(sst2.texts), 32).rows


@pytest.fixture(scope="module")
def original(sst2):
    return sst2_logits(sst2, Conversion(original=True))


def test_the_demo_labels_its_samples(capsys):
    sentiment.main([])
    rows = [row.split() for row in capsys.readouterr().out.splitlines()[1:]]
    assert [row[0] for row in rows] == [row[3] for row in rows] == ["POSITIVE", "NEGATIVE", "NEGATIVE", "POSITIVE"]


def test_fp32_gives_the_originals_sst2_labels(sst2, original):
    fused = sst2_logits(sst2, Conversion())
    agreement = Agreement.of("logits", original, fused)
    assert glue.score([row.argmax() for row in fused], sst2.labels).correct == 794
    assert agreement.changed_predictions == 0
    assert agreement.largest_difference <= 2e-4


@pytest.mark.parametrize("conversion", REDUCED)
def test_a_reduced_precision_keeps_the_sst2_labels(sst2, original, conversion):
    agreement = Agreement.of("logits", original, sst2_logits(sst2, conversion))
    assert agreement.changed_predictions <= 4
    assert agreement.rms_difference <= 0.06


@pytest.mark.parametrize("conversion", REDUCED)
def test_a_reduced_precision_keeps_minilms_embeddings(sst2, conversion):
    name, variant = "sentence-transformers/all-MiniLM-L6-v2", hub.Variant(pooling="mean")
    comparison = compare(hub.export(name, variant=variant), locate(name, conversion, variant), sst2.texts)
    assert comparison.outputs[0].mean_cosine >= 0.999
    assert not comparison.failures
