import json
import sys

import numpy as np
import pytest
import tensorflow as tf

from model_modifier.compare import compare, main
from model_modifier.errors import RefusalError
from model_modifier.evaluate.agreement import Agreement
from model_modifier.model import read_model, write_in_place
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


def text_model(folder, function, **shapes):
    specs = {name: tf.TensorSpec(shape, tf.string) for name, shape in shapes.items()}
    (save_function(folder, function, **specs) / "vocab.txt").unlink()
    return folder


def lengths(strings):
    return tf.cast(tf.reshape(tf.strings.length(strings), [-1, 1]), tf.float32)


@pytest.mark.parametrize("shape", [[None], [None, 1], [], [3]])
def test_a_model_that_takes_strings_needs_no_tokenizer(shape, tmp_path):
    first = text_model(tmp_path / "a", lambda text: {"size": lengths(text)}, text=shape)
    second = text_model(tmp_path / "b", lambda text: {"size": 2 * lengths(text)}, text=shape)
    (output,) = compare(first, second, ["a", "été", "abc", "ab"], batch_size=2).outputs
    assert (output.largest_difference, output.rms_difference) == (5, pytest.approx(np.sqrt(39 / 4)))
    with pytest.raises(RefusalError, match="takes one text"):
        compare(first, second, [("a", "b")])


def test_a_rerankers_changed_rankings_and_accuracy_are_counted(tmp_path, capsys):
    def reranker(name, favourite):
        def score(query, document):
            return {"logits": -tf.abs(lengths(document) - favourite) + 0 * lengths(query)}

        return str(text_model(tmp_path / name, score, query=[None], document=[None]))

    rows = ["q1,a,1", "q2,abc,1", "q1,abcd,0", "q2,abcdefgh,0", "q3,abc,0", "q3,a,1", "q3,abcd,0", "alone,a,1"]
    (tmp_path / "pairs.csv").write_text("\n".join(["query,document,label", *rows]))
    main([reranker("a", 0.0), reranker("b", 3.0), "--text", str(tmp_path / "pairs.csv"), "--json"])
    report = json.loads(capsys.readouterr().out)["outputs"]["logits"]
    assert report["rankings"] == {"queries": 3, "changed_order": 2, "changed_first": 2}
    assert report["accuracy"] == {"total": 3, "original": 3, "fused": 1}


def test_labels_may_be_numbers_or_the_names_of_classes(tmp_path, capsys):
    models = [str(model(tmp_path / "original")), str(model(tmp_path / "other", dog=1.5))]
    (tmp_path / "original" / "config.json").write_text('{"id2label": {"0": "CAT", "1": "DOG"}}')
    (tmp_path / "dev.tsv").write_text("sentence\tlabel\nthe cat\t0\nthe dog\tdog\ndog\t1\nanna\tDOG\n")
    main([*models, "--text", str(tmp_path / "dev.tsv")])
    assert "accuracy 25.00% in the original and 75.00% fused" in capsys.readouterr().out
    with pytest.raises(RefusalError, match="'bird' must be a number or one of CAT, DOG"):
        compare(tmp_path / "original", tmp_path / "other", ["cat"], labels=["bird"])


def judged(name, original, fused):
    agreement = Agreement.of(name, original, fused)
    agreement.finish(["text"] * len(original), None, ())
    return agreement


def test_recall_is_that_of_a_plain_search():
    random = np.random.default_rng(0)
    original = random.normal(size=(150, 8))
    fused = original + random.normal(0, 0.2, original.shape)

    def nearest(rows):
        units = rows / np.linalg.norm(rows, axis=1, keepdims=True)
        return [set(order[1:11]) for order in np.argsort(-units @ units.T)]

    expected = np.mean([len(true & found) / 10 for true, found in zip(nearest(original), nearest(fused), strict=True)])
    assert 0.5 < expected < 0.9
    assert judged("embedding", original, fused).neighbour_recall == pytest.approx(expected)
    assert judged("embedding", original.repeat(15, 0), original.repeat(15, 0) * 3).neighbour_recall == 1


@pytest.mark.parametrize(
    ("name", "width", "noise", "spoilt", "objections"),
    [
        ("output_0", 256, 0.02, 0, []),
        ("output_0", 256, 0.28, 0, ["mean cosine", "worst cosine", "recall"]),
        ("sentence_embedding", 64, 0.01, 1, ["worst cosine"]),
        ("logits", 2, 0.01, 0, []),
        ("logits", 2, 0.2, 0, ["predictions, past 2%"]),
    ],
)
def test_a_reduced_precision_fails_where_a_user_would_reject_it(name, width, noise, spoilt, objections):
    random = np.random.default_rng(0)
    original = random.normal(size=(400, width))
    fused = original + random.normal(0, noise, original.shape)
    fused[:spoilt] += random.normal(0, 0.6, width)
    found = list(judged(name, original, fused).objections())
    assert len(found) == len(objections)
    assert all(words in objection for words, objection in zip(objections, found, strict=True))


def test_an_op_that_tensorflow_lacks_points_to_tensorflow_text(tmp_path, monkeypatch):
    stored = read_model(text_model(tmp_path, lambda text: {"size": lengths(text)}, text=[None]))
    for node in stored.graphs[0].nodes():
        node.op = node.op.replace("StringLength", "SomeTokenizer")
    write_in_place(stored)
    monkeypatch.setitem(sys.modules, "tensorflow_text", None)
    with pytest.raises(RefusalError, match=r"no op SomeTokenizer.*pip install 'tensorflow-text"):
        compare(tmp_path, tmp_path, ["a"])
