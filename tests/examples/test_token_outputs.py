import json
import os
import signal

import numpy as np
import pytest

from examples import eval_squad, mlperf, static_shape
from model_modifier import hub
from model_modifier.errors import RefusalError
from model_modifier.evaluate import loadgen
from model_modifier.evaluate.conversion import Conversion, locate, open_model
from model_modifier.evaluate.results import read_results
from model_modifier.evaluate.tokens import Tokens
from model_modifier.replace import replace
from tests.evaluate.tiny import sentences, write_squad

QUESTIONS, CONTEXTS = sentences(8, 1, longest=5), sentences(8, 2, longest=28)


def best_span(reader, question, context):
    """By trying every span. Each word is one token, and no context is longer than an answer may be."""
    outputs, words = reader([(question, context)]), context.split()
    starts, ends = (np.array(logits)[0, -len(words) - 1 :] for logits in (outputs.start_logits, outputs.end_logits))
    _, first, last = max((starts[i] + ends[j], i, j) for i in range(len(words)) for j in range(i, len(words)))
    return " ".join(words[first : last + 1])


@pytest.fixture(scope="module")
def answers(reader):
    return [best_span(reader, *pair) for pair in zip(QUESTIONS, CONTEXTS, strict=True)]


@pytest.fixture
def data(answers, tmp_path, monkeypatch):
    """The reader gets all but the first two questions right."""
    monkeypatch.chdir(tmp_path)
    golds = [["nowhere"], ["nobody"], *([answer] for answer in answers[2:])]
    return str(write_squad(tmp_path / "dev.json", zip(QUESTIONS, CONTEXTS, golds, strict=True)))


@pytest.fixture
def frozen(reader):
    return hub.export(reader.folder, variant=hub.Variant(frozen=True))


def printed_scores(capsys):
    return json.JSONDecoder().raw_decode(capsys.readouterr().out)[0]


@pytest.mark.parametrize("flags", [[], ["--original"], ["--pad", "-s", "64"]])
def test_eval_squad_gives_the_best_spans(reader, data, answers, tmp_path, capsys, flags):
    eval_squad.main(["-m", str(reader.folder), "--data", data, "-b", "3", "--predictions", "answers.json", *flags])
    assert list(json.loads((tmp_path / "answers.json").read_text()).values()) == answers
    scores = printed_scores(capsys)
    assert (scores["exact"], scores["HasAns_total"]) == (75, 8)


def test_eval_squad_appends_a_column_for_each_batch_size_and_length(reader, data, tmp_path):
    eval_squad.main(["-m", str(reader.folder), "--data", data, "-s", "16", "64", "-b", "2", "-t", "0"])
    eval_squad.main(["-m", str(reader.folder), "--data", data, "-s", "64", "-b", "4", "-t", "2"])
    first, second = read_results(tmp_path / "exact.csv")
    assert list(first)[-3:] == ["batch_2_length_16", "batch_2_length_64", "batch_4_length_64"]
    assert (first["batch_2_length_64"], second["batch_2_length_64"], second["batch_4_length_64"]) == (
        "75.0",
        "",
        "50.0",
    )
    short, long, _ = read_results(tmp_path / "detail.csv")
    assert int(short["windows"]) > int(long["windows"]) == 8
    assert len(read_results(tmp_path / "f1.csv")) == len(read_results(tmp_path / "samples_per_second.csv")) == 2


def test_the_squad_commands_skip_padding_in_a_model_fused_without_it(reader):
    path = locate(reader.folder, Conversion())
    rows = [Tokens([2, 3], [0, 0]), Tokens([2, 10, 11, 12, 3], [0] * 5)]
    kept, skipped = (open_model(path, Conversion(skip_padding=on)).predictor.run(rows) for on in (False, True))
    assert np.ptp(kept["start_logits"][0, 2:]) > 0 == np.ptp(skipped["start_logits"][0, 2:])


def test_a_classifier_cannot_answer_questions(classifier, data):
    with pytest.raises(RefusalError, match="cannot find answer spans"):
        eval_squad.main(["-m", str(classifier.folder), "--data", data])


@pytest.mark.parametrize("scenario", loadgen.SCENARIOS)
def test_loadgens_accuracy_log_scores_the_same_as_eval_squad(reader, frozen, data, tmp_path, capsys, scenario):
    replace(frozen, tmp_path / "fused.pb")
    common = ["--data", data, "--tokenizer", str(reader.folder)]
    for model in map(str, (frozen, tmp_path / "fused.pb", reader.folder)):
        eval_squad.main(["-m", model, *common, "-t", "6"])
        expected = printed_scores(capsys)
        mlperf.main(["-m", model, *common, "--max_examples=6", "--scenario", scenario, "--accuracy", "--batch_size=4"])
        scores = printed_scores(capsys)
        assert scores["total"] == 6
        assert scores == pytest.approx({name: expected[name] for name in scores}, abs=1e-4)


@pytest.mark.parametrize("scenario", loadgen.SCENARIOS)
def test_a_short_performance_run_is_labelled_as_such(reader, data, capsys, scenario):
    mlperf.main(["-m", str(reader.folder), "--data", data, "--max_examples=4", "--scenario", scenario, "--quantized"])
    summary = capsys.readouterr().out
    assert f"Scenario : {scenario}" in summary
    assert "A short run (fused int8, 4 questions), not an MLPerf result" in summary


def test_profile_writes_a_trace(frozen, data, tmp_path):
    mlperf.main(["-m", str(frozen), "--data", data, "--max_examples=2", "--profile"])
    (trace,) = (tmp_path / "mlperf_logs").rglob("*.xplane.pb")
    assert b"MatMul" in trace.read_bytes()


def test_a_failing_model_ends_the_test_with_its_error(frozen, tmp_path):
    system = loadgen.SystemUnderTest(open_model(frozen).predictor, [Tokens([2, 9999], [0, 0])] * 3, batch_size=1)
    with pytest.raises(RefusalError, match="failed on this input"):
        system.run(loadgen.Load("SingleStream", accuracy=True, seconds=0, queries=1, target_qps=100), tmp_path)


def test_an_interrupt_ends_the_process_while_loadgen_runs(frozen, tmp_path):
    class Watching(loadgen.SystemUnderTest):
        def respond(self, indices):
            handlers.append(signal.getsignal(signal.SIGINT))
            return super().respond(indices)

    handlers, before = [], signal.getsignal(signal.SIGINT)
    system = Watching(open_model(frozen).predictor, [Tokens([2, 3], [0, 0])], batch_size=1)
    system.run(loadgen.Load("Offline", accuracy=True, seconds=0, queries=1, target_qps=100), tmp_path)
    assert (handlers, signal.getsignal(signal.SIGINT)) == ([signal.SIG_DFL], before)


def test_a_log_that_cannot_be_written_is_an_error(frozen, data, tmp_path):
    (tmp_path / "mlperf_logs/mlperf_log_detail.txt").mkdir(parents=True)
    with pytest.raises(OSError, match="mlperf_log_detail"):
        mlperf.main(["-m", str(frozen), "--data", data, "--accuracy"])


def test_mlperfs_thread_variables_reach_tensorflow(monkeypatch):
    monkeypatch.setattr(os, "environ", {"TF_INTRA_OP_PARALLELISM_THREADS": "3", "TF_INTER_OP_PARALLELISM_THREADS": "1"})
    mlperf.set_threads()
    assert (os.environ["TF_NUM_INTRAOP_THREADS"], os.environ["TF_NUM_INTEROP_THREADS"]) == ("3", "1")


def test_static_shape_pads_and_cuts_english_and_chinese(classifier, tmp_path):
    texts = ["the cat", "天气", "the dog sat on the mat and ran home"]
    static_shape.main(["-m", str(classifier.folder), "--shape", "2,8", "--out_file", str(tmp_path / "out.npz"), *texts])
    saved = np.load(tmp_path / "out.npz")
    expected = classifier(texts, bare=True, padding="max_length", truncation=True, max_length=8).last_hidden_state
    np.testing.assert_allclose(saved["hidden_states"], expected, atol=2e-4)
    assert saved["attention_mask"].sum(axis=1).tolist() == [4, 4, 8]
    pinned = open_model(classifier.folder, Conversion(static_shape=(2, 8)), variant=hub.Variant(head="none")).predictor
    assert (pinned.batch_size, pinned.length) == (2, 8)
