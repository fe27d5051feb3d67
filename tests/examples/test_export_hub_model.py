import os
import shutil

import numpy as np
import pytest
import tensorflow as tf

from model_modifier import hub
from model_modifier.errors import RefusalError
from model_modifier.evaluate.predictor import Predictor
from model_modifier.evaluate.tokens import Tokenizer
from model_modifier.hub import main
from tests.evaluate.tiny import sentences

TEXTS = sentences(5)


def outputs(path):
    return Predictor(path).run(Tokenizer.load(path).encode(TEXTS))


def test_the_export_is_the_stock_model_with_its_head_and_tokenizer(classifier):
    folder = hub.export(classifier.folder)
    assert set(tf.saved_model.load(str(folder)).signatures) == {"serving_default", "int64_serving"}
    np.testing.assert_allclose(outputs(folder)["logits"], classifier(TEXTS).logits, atol=1e-5)
    assert (folder / "vocab.txt").is_file()


def test_the_same_export_is_reused_and_another_needs_force(classifier, tmp_path):
    folder = shutil.copytree(hub.export(classifier.folder), tmp_path / "model")
    command = [str(classifier.folder), "-o", str(folder)]
    written = (folder / "saved_model.pb").stat()
    main(command)
    with pytest.raises(RefusalError, match="--force"):
        main([*command, "--frozen", "--pooling", "mean"])
    assert (folder / "saved_model.pb").stat().st_ino == written.st_ino

    main([*command, "--frozen", "--pooling", "mean", "--force"])
    assert not (folder / "saved_model.pb").exists()
    means = [np.mean(classifier([text], bare=True).last_hidden_state[0], axis=0) for text in TEXTS]
    np.testing.assert_allclose(outputs(folder / hub.FROZEN_GRAPH)["sentence_embedding"], means, atol=1e-5)


def test_a_rewritten_export_does_not_pass_for_the_stock_one(classifier, tmp_path):
    folder = shutil.copytree(hub.export(classifier.folder), tmp_path / "model")
    (folder / "saved_model.pb").rename(folder / "other.pb")
    (folder / "saved_model.pb").symlink_to("other.pb")
    with pytest.raises(RefusalError, match="another model"):
        hub.export(classifier.folder, folder)


def test_force_replaces_nothing_but_an_export(classifier, tmp_path):
    (tmp_path / "notes.txt").write_text("mine")
    with pytest.raises(RefusalError, match="not an export"):
        main([str(classifier.folder), "-o", str(tmp_path), "--force"])
    assert [file.name for file in tmp_path.iterdir()] == ["notes.txt"]


@pytest.mark.parametrize("name", ["scores.csv", "fused.pb", "assets/labels.txt", "variables/notes.txt", "config.json"])
def test_force_keeps_what_was_added_to_an_export_or_edited(name, classifier, tmp_path):
    folder = shutil.copytree(hub.export(classifier.folder), tmp_path / "model")
    (folder / name).write_text("mine")
    with pytest.raises(RefusalError, match=f"{name}, which would be lost"):
        main([str(classifier.folder), "-o", str(folder), "--frozen", "--force"])
    assert (folder / name).read_text() == "mine"


def test_an_export_without_digests_may_be_replaced_until_it_is_edited(classifier, tmp_path):
    folder = shutil.copytree(hub.export(classifier.folder), tmp_path / "model")
    (folder / hub.RECORD).write_text("{}")
    hub.check_folder(folder, force=True)
    os.utime(folder / "vocab.txt", ns=(0, (folder / hub.RECORD).stat().st_mtime_ns + 10**9))
    with pytest.raises(RefusalError, match=r"vocab\.txt, which would be lost"):
        hub.check_folder(folder, force=True)


def test_a_folder_that_tensorflow_could_not_load_is_refused(classifier, tmp_path):
    with pytest.raises(RefusalError, match="pattern"):
        hub.export(classifier.folder, tmp_path / "model[1]")


def test_a_folder_without_a_model_is_refused(classifier, tmp_path):
    with pytest.raises(RefusalError, match=r"no config.json"):
        main([str(tmp_path)])
    with pytest.raises(RefusalError, match="neither a path nor a model on the Hub"):
        main([str(tmp_path / "absent")])
    shutil.copy(classifier.folder / "config.json", tmp_path)
    with pytest.raises(RefusalError, match="cannot load"):
        main([str(tmp_path)])
