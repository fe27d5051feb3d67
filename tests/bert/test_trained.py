"""BERT-base from the Hub, at full size."""

import numpy as np
import pytest

from model_modifier import hub
from model_modifier.evaluate.tokens import Tokenizer, pad
from model_modifier.replace import replace
from tests.exporters.judge import TOLERANCE, Loaded

TEXTS = ["Short.", ("The ferry left at dawn, in spite of the fog.", "It was the last crossing of the year.")]


@pytest.mark.slow
@pytest.mark.parametrize(
    ("variant", "rows"), [({"head": "classification"}, "first"), ({}, "all")], ids=["head", "bare"]
)
def test_bert_base_is_one_op_and_keeps_every_element(variant, rows, tmp_path):
    original = hub.export("google-bert/bert-base-uncased", variant=hub.Variant(**variant))
    tokenizer = Tokenizer.load(original)
    batch = pad(tokenizer.encode(TEXTS, max_length=32), tokenizer.pad_id, length=32)
    inputs = {"input_ids": batch.ids, "attention_mask": batch.mask, "token_type_ids": batch.segments}

    report = replace(original, tmp_path / "fused")

    assert {(each.layers, each.rows) for function in report.functions for each in function.encoders} == {(12, rows)}
    expected, actual = Loaded(original)(inputs), Loaded(tmp_path / "fused")(inputs)
    for name in expected:
        np.testing.assert_allclose(actual[name], expected[name], rtol=0, atol=TOLERANCE)
