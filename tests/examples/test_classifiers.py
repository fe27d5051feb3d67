import json
import re
import shutil
import subprocess
import sys

import numpy as np
import pytest

import model_modifier
from examples import accuracy, finetune_mrpc, sentiment
from model_modifier import compare, hub
from model_modifier.errors import RefusalError
from model_modifier.evaluate.conversion import Conversion, locate
from model_modifier.evaluate.results import read_results
from model_modifier.export.cache import cache_folder
from model_modifier.replace import replace
from tests.evaluate.tiny import sentences, write_mrpc
from tests.fixtures.archives import unpack

TEXTS = sentences(20)
PAIRS = list(zip(sentences(20, 1, longest=6), sentences(20, 2, longest=6), strict=True))


def classes(pretrained, texts):
    found = np.argmax(pretrained(texts).logits, axis=-1).tolist()
    assert set(found) == {0, 1}
    return found


@pytest.fixture
def mrpc(classifier, tmp_path):
    """The classifier gets all but the first five pairs right."""
    labels = [found ^ (index < 5) for index, found in enumerate(classes(classifier, PAIRS))]
    return write_mrpc(tmp_path / "dev.tsv", PAIRS, labels).parent


def test_accuracy_scores_the_original_and_the_fused_model_alike(classifier, mrpc, capsys):
    for model in (hub.export(classifier.folder), locate(classifier.folder, Conversion())):
        files = [
            "--out_file",
            mrpc / "scores.csv",
            "--predictions",
            mrpc / "classes",
            "--vocab_file",
            model / "vocab.txt",
        ]
        flags = ["--do_lower_case=True", "--batch_size", 3, "--op_path", model_modifier.op_library_path()]
        accuracy.main(list(map(str, ["--model_path", model, "--data_dir", mrpc, *files, *flags])))
        assert re.match(r"15/20 correct, accuracy 75.00%, F1 .*%, .* pairs a second", capsys.readouterr().out)
        assert list(map(int, (mrpc / "classes").read_text().split())) == classes(classifier, PAIRS)
    assert [row["encoder"] for row in read_results(mrpc / "scores.csv")] == ["original", "fused fp32"]


def test_a_precision_flag_changes_no_file(classifier, mrpc):
    for model in (hub.export(classifier.folder), locate(classifier.folder, Conversion())):
        before = (model / "saved_model.pb").read_bytes()
        accuracy.main(
            [f"--model_path={model}", f"--data_dir={mrpc}", f"--out_file={mrpc}/scores.csv", "--quantization"]
        )
        assert (model / "saved_model.pb").read_bytes() == before
    assert [row["encoder"] for row in read_results(mrpc / "scores.csv")] == ["fused int8"] * 2


def test_accuracy_runs_on_the_tensorflow_1_export(mrpc, capsys):
    original = unpack("google_estimator", mrpc)
    replace(original, mrpc / "fused")
    scores = []
    for model in (original, mrpc / "fused"):
        accuracy.main([f"--model_path={model}", f"--data_dir={mrpc}"])
        scores.append(re.match(r"\d+/20 correct.*%", capsys.readouterr().out)[0])
    assert scores[0] == scores[1]


def test_accuracy_runs_as_a_script_with_another_build_of_the_op(classifier, mrpc):
    library = shutil.copy(model_modifier.op_library_path(), mrpc / "other.so")
    flags = [f"--model_path={locate(classifier.folder, Conversion())}", f"--data_dir={mrpc}", f"--op_path={library}"]
    script = subprocess.run([sys.executable, accuracy.__file__, *flags], capture_output=True, text=True, check=True)
    assert script.stdout.startswith("15/20 correct")


@pytest.mark.parametrize(
    ("command", "flags"),
    [
        (accuracy, ["--model_path=absent", "--data_dir=absent", "--out_file"]),
        (accuracy, ["--model_path=absent", "--data_dir=absent", "--predictions"]),
        (finetune_mrpc, ["--data_dir=absent", "--output"]),
    ],
)
def test_a_result_that_cannot_be_written_is_refused_before_the_run(tmp_path, command, flags):
    (tmp_path / "file").touch()
    with pytest.raises(RefusalError, match="not a writable folder"):
        command.main([*flags, str(tmp_path / "file" / "result")])


def test_sentiment_goes_from_a_name_to_labels(classifier, capsys):
    sentiment.main(["-m", str(classifier.folder), *TEXTS])
    names = [("POSITIVE", "NEGATIVE")[found] for found in classes(classifier, TEXTS)]
    assert capsys.readouterr().out.splitlines() == [f"{name}\t{text}" for name, text in zip(names, TEXTS, strict=True)]


def test_sentiment_shows_both_models_on_its_samples(classifier, capsys):
    sentiment.main(["-m", str(classifier.folder)])
    title, *rows = capsys.readouterr().out.splitlines()
    assert title.split() == ["original", "fused", "fp32", "text"]
    assert [re.fullmatch(r"(\w+) .* ms +\1 .* ms +(.*)", row)[2] for row in rows] == list(sentiment.SAMPLES)


def test_sst2_is_scored_by_the_names_of_the_classes(classifier, tmp_path, capsys):
    rows = [f"{text}\t{1 - found}\n" for text, found in zip(TEXTS, classes(classifier, TEXTS), strict=True)]
    (tmp_path / "dev.tsv").write_text("".join(["sentence\tlabel\n", *rows]))
    sentiment.main(["-m", str(classifier.folder), "--data", str(tmp_path / "dev.tsv"), "--compare"])
    original, fused, agreement = capsys.readouterr().out.splitlines()
    assert original.startswith("original: 20/20") and fused.startswith("fused fp32: 20/20")
    assert agreement.endswith("0 of 20 predictions changed")


def test_the_cache_is_keyed_by_revision_and_settings(classifier, monkeypatch):
    fused = locate(classifier.folder, Conversion())
    assert fused.is_relative_to(cache_folder())
    assert locate(classifier.folder, Conversion(bfloat16=True)) != fused

    def export(source, variant):
        raise LookupError(source.revision)

    monkeypatch.setattr("model_modifier.evaluate.conversion.export", export)
    assert locate(classifier.folder, Conversion()) == fused
    monkeypatch.setattr(hub.Source, "find", lambda name: hub.Source(str(name), "newer"))
    with pytest.raises(LookupError, match="newer"):
        locate(classifier.folder, Conversion())


@pytest.mark.parametrize(("conversion", "bound"), [(Conversion(), 2e-4), (Conversion(bfloat16=True), 0.1)])
def test_compare_accepts_a_fused_model(classifier, tmp_path, capsys, conversion, bound):
    (tmp_path / "texts.txt").write_text("\n".join(TEXTS))
    models = hub.export(classifier.folder), locate(classifier.folder, conversion)
    assert compare.main([*map(str, models), "--text", str(tmp_path / "texts.txt"), "--json"]) == 0
    assert json.loads(capsys.readouterr().out)["largest_difference"] < bound


def test_fine_tuning_learns_and_saves_what_it_learnt(classifier, tmp_path, capsys):
    labels = [index % 2 for index in range(len(PAIRS))]
    pairs = [
        (f"{first} {'cute' if label else 'ugly'}", second) for (first, second), label in zip(PAIRS, labels, strict=True)
    ]
    for name in ("train.tsv", "dev.tsv"):
        write_mrpc(tmp_path / name, pairs, labels)
    command = [f"--data_dir={tmp_path}", f"--model={classifier.folder}", f"--output={tmp_path}/mrpc"]
    finetune_mrpc.main([*command, "--epochs=40", "--learning_rate=0.01", "--frozen_layers=0"])
    assert "epoch 40, dev set: 20/20" in capsys.readouterr().out
    accuracy.main(
        [f"--model_path={tmp_path}/mrpc", f"--data_dir={tmp_path}", f"--vocab_file={tmp_path}/mrpc/vocab.txt"]
    )
    assert capsys.readouterr().out.startswith("20/20")
    with pytest.raises(RefusalError, match="--force"):
        finetune_mrpc.main(command)
