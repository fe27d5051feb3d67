import json

import numpy as np
import pytest
import tensorflow as tf

from model_modifier.compare import compare, main
from model_modifier.errors import RefusalError
from tests.evaluate.tiny import VOCABULARY, save_function

SPEC = tf.TensorSpec([None, None], tf.int32)
TEXTS = ["the cat", "the dog sat on the mat", ("anna", "ran home"), "dog"]


def model(folder, dog=0.0, padding=0.0):
    """The word "dog" adds `dog` to the second logit, and `padding` stands at padded positions."""

    def serve(input_ids, attention_mask):
        has_dog = tf.reduce_any(input_ids == VOCABULARY.index("dog"), 1, keepdims=True)
        hidden = tf.where(attention_mask == 1, tf.cast(input_ids, tf.float32), padding)[:, :, None] * [1.0, 2.0]
        return {
            "logits": tf.where(has_dog, [1.0, dog], [1.0, 0.0]),
            "last_hidden_state": hidden,
            "hidden_states": tf.stack([hidden] * 4),
        }

    return save_function(folder, serve, input_ids=SPEC, attention_mask=SPEC)


@pytest.fixture
def command(tmp_path, capsys):
    (tmp_path / "texts.txt").write_text("the cat\nthe dog sat on the mat\nanna\tran home\ndog\n")

    def run(*flags, **changes):
        models = [str(model(tmp_path / "original")), str(model(tmp_path / "other", **changes))]
        return main([*models, "--text", str(tmp_path / "texts.txt"), *flags]), capsys.readouterr().out

    return run


def test_the_report_gives_the_difference_and_the_changed_share(command):
    status, output = command("--json", "--batch-size", "3", dog=1.5)
    report = json.loads(output)
    assert (status, report["texts"], report["largest_difference"], report["changed_share"]) == (1, 4, 1.5, 0.5)
    assert report["outputs"]["logits"]["rms_difference"] == pytest.approx(0.75)
    assert report["outputs"]["last_hidden_state"]["mean_cosine"] == 1
    assert report["latency_ms"]["fused"].keys() == {"p50", "p90", "p99"}


@pytest.mark.parametrize(("flags", "dog", "status"), [([], 1e-4, 0), ([], 0.01, 1), (["--tolerance", "0.02"], 0.01, 0)])
def test_it_exits_with_1_past_the_tolerance(command, flags, dog, status):
    assert command(*flags, dog=dog)[0] == status


def test_nan_is_past_every_tolerance(command):
    status, output = command("--json", "--tolerance", "1e9", dog=np.nan)
    assert (status, json.loads(output)["largest_difference"]) == (1, None)


def test_padded_positions_are_not_compared(tmp_path):
    comparison = compare(model(tmp_path / "a"), model(tmp_path / "b", padding=7.0), TEXTS, batch_size=4)
    assert [output.largest_difference for output in comparison.outputs] == [0, 0, 0]


def test_unrelated_models_are_refused(tmp_path):
    other = save_function(tmp_path / "b", lambda input_ids: {"scores": input_ids}, input_ids=SPEC)
    with pytest.raises(RefusalError, match="no output in common"):
        compare(model(tmp_path / "a"), other, TEXTS)
