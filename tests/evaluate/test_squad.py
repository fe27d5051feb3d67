from types import SimpleNamespace

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from transformers.data.metrics.squad_metrics import squad_evaluate

from model_modifier.errors import RefusalError
from model_modifier.evaluate.spans import MAX_ANSWER_LENGTH, find_answers, make_windows
from model_modifier.evaluate.squad import Answer, Question, Squad, read_squad, score
from model_modifier.evaluate.tokens import Tokenizer
from tests.evaluate.tiny import VOCABULARY, shared_data, write_squad, write_vocabulary

words = st.lists(st.sampled_from(["The", "a", "cat", "Cat,", "dog's", "é", "1.5"]), max_size=3)
phrases = st.builds(lambda start, end: " ".join([*start, end]), words, st.sampled_from(["cat.", "ran"]))


@pytest.fixture(scope="module")
def tokenizer(tmp_path_factory):
    return Tokenizer.load(write_vocabulary(tmp_path_factory.mktemp("vocabulary")))


def logits_at(window, start, end):
    """Logits that favour the tokens `start` and `end` wherever they stand, the question included."""
    ids = np.array(window.tokens.ids)
    return np.column_stack([ids == VOCABULARY.index(start), ids == VOCABULARY.index(end)]).astype(np.float32)


@settings(derandomize=True, max_examples=60, deadline=None)
@given(st.lists(st.tuples(st.lists(phrases, max_size=3), phrases, st.integers(-9, 9)), min_size=1, max_size=6))
def test_scores_equal_those_of_transformers(entries):
    questions = [Question(str(index), "?", "", tuple(golds)) for index, (golds, _, _) in enumerate(entries)]
    answers = [Answer(text, odds) for _, text, odds in entries]
    examples = [SimpleNamespace(qas_id=one.id, answers=[{"text": a} for a in one.answers]) for one in questions]
    texts = {one.id: answer.text for one, answer in zip(questions, answers, strict=True)}
    odds = {one.id: answer.null_odds for one, answer in zip(questions, answers, strict=True)}
    expected = dict(squad_evaluate(examples, texts, odds, no_answer_probability_threshold=0))

    scores = score(Squad(questions, may_abstain=True), answers)
    assert scores.keys() == expected.keys()
    # Rounding settles which of two equally good thresholds wins.
    del scores["best_f1_thresh"], expected["best_f1_thresh"]
    assert scores == pytest.approx(expected)


def test_version_1_never_abstains():
    data = Squad([Question("q", "?", "", ("the cat",))], may_abstain=False)
    assert score(data, [Answer("Cat!", null_odds=5)])["exact"] == 100


@settings(derandomize=True, max_examples=60, deadline=None)
@given(st.integers(0, 300), st.integers(0, 300), st.integers(1, 100), st.integers(16, 384))
def test_the_answer_is_found_wherever_it_lies(tokenizer, before, after, question_length, length):
    context = "the " * before + "Anna  lives" + " cat" * after
    questions = [Question("q", "anna lives " * question_length, context, ())]
    windows = make_windows(tokenizer, questions, length)
    assert max(len(window.tokens) for window in windows) <= length
    assert len({tuple(offset) for window in windows for offset in window.offsets}) == before + after + 2
    (answer,) = find_answers(questions, windows, [logits_at(window, "anna", "lives") for window in windows])
    assert answer == Answer("Anna  lives", null_odds=-2)


@pytest.mark.parametrize("context", ["lives cat anna", "anna " + "cat " * MAX_ANSWER_LENGTH + "lives"])
def test_a_span_never_runs_backwards_or_too_far(tokenizer, context):
    questions = [Question("q", "who", context, ())]
    (window,) = make_windows(tokenizer, questions, 384)
    assert find_answers(questions, [window], [logits_at(window, "anna", "lives")])[0].null_odds == -1


def test_a_sample_is_spread_over_the_file():
    data = Squad(list(range(10)), may_abstain=False)
    assert [data.sample(count).questions for count in (3, 0, 11)] == [[0, 3, 6], data.questions, data.questions]


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ('"q1"', '"q0"', r"paragraphs\[1\].qas\[0\]: an earlier question has the id 'q0'"),
        ('"question": "where"', '"question": null', r"dev.json: \$.data\[0\].paragraphs\[1\].qas\[0\]: .*'question'"),
        ('"context": "rome"', '"context": " "', r"paragraphs\[1\]: .*'context'"),
        ('"data"', '"rows"', r"a list named 'data'"),
        ('"version"', "\n\nversion", r"dev.json:3:1: this is not valid JSON"),
    ],
)
def test_a_malformed_file_is_refused_with_the_place(tmp_path, old, new, message):
    file = write_squad(tmp_path / "dev.json", [("who", "anna", ["anna"]), ("where", "rome", ["rome"])])
    file.write_text(file.read_text().replace(old, new))
    with pytest.raises(RefusalError, match=message):
        read_squad(file)


def test_both_versions_are_read_whole():
    files = [read_squad(shared_data(f"squad/{name}.json")) for name in ("dev-v1.1", "dev-v2.0-half")]
    assert [(len(data.questions), data.may_abstain) for data in files] == [(10570, False), (6078, True)]
