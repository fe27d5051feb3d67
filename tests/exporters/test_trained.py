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
    (tokens,) = Tokenizer.load(original).encode([TEXT], max_length=16)

    def feed_text(specs, mask):
        ids = np.broadcast_to(tokens.ids[: mask.shape[1]], mask.shape)
        values = {"input_ids": ids, "attention_mask": mask, "token_type_ids": np.zeros_like(mask)}
        return {name: values[name] for name in specs}

    replace(original, tmp_path / "fused")

    assert (fused_runs(tmp_path / "fused"), rows_read(tmp_path / "fused")) == ([layers], rows)
    assert_same_answers(InSession(original), InSession(tmp_path / "fused"), batches(16), make_feed=feed_text)
