"""Trained models from the Hub, at full size."""

import numpy as np
import pytest

from model_modifier import hub
from model_modifier.evaluate.tokens import Tokenizer
from model_modifier.replace import replace
from tests.exporters.judge import InSession, assert_same_answers, batches, fused_runs, rows_read

TEXT = "The river rose overnight, and by morning the old bridge was closed to everyone but the engineers who built it."


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "variant", "layers", "rows"),
    [
        ("FacebookAI/roberta-base", {}, 12, set()),
        ("sentence-transformers/all-MiniLM-L6-v2", {"pooling": "mean"}, 6, {"num_row_masks"}),
        ("google-bert/bert-large-uncased-whole-word-masking-finetuned-squad", {}, 24, set()),
    ],
    ids=["roberta", "minilm", "large"],
)
def test_a_trained_model_fuses_and_keeps_its_answers(name, variant, layers, rows, tmp_path):
    original = hub.export(name, variant=hub.Variant(**variant))
    tokenizer = Tokenizer.load(original)
    (tokens,) = tokenizer.encode([TEXT], max_length=16)

    def feed_text(specs, mask):
        """The text starts at the first unmasked position. With RoBERTa's `<s>` masked, the original's own rounding
        error against float64 is above the tolerance."""
        ids = np.where(mask, np.take(tokens.ids, mask.cumsum(1) - 1), tokenizer.pad_id)
        values = {"input_ids": ids, "attention_mask": mask, "token_type_ids": np.zeros_like(mask)}
        return {name: values[name] for name in specs}

    replace(original, tmp_path / "fused")

    assert (fused_runs(tmp_path / "fused"), rows_read(tmp_path / "fused")) == ([layers], rows)
    assert_same_answers(InSession(original), InSession(tmp_path / "fused"), batches(16), make_feed=feed_text)
