"""A sentence-transformers model gives that library's vectors, from its tokenizer.json alone."""

import json
import os
from pathlib import Path

import numpy as np
import pytest
import tokenizers

from model_modifier import hub
from model_modifier.errors import RefusalError
from model_modifier.evaluate.predictor import Predictor
from model_modifier.evaluate.tokens import Batch, Tokenizer
from model_modifier.export.plan import Plan
from model_modifier.export.pytorch import PYTHON_VARIABLE, run_with_pytorch
from model_modifier.export.text_input import write_tokenizer
from tests.export.families import FIXTURES
from tests.fixtures.archives import unpack

SERVED = ["all-MiniLM-L6-v2", "all-mpnet-base-v2", "paraphrase-multilingual-MiniLM-L12-v2"]


def errors(export, answers_file):
    expected = json.loads(answers_file.read_text())
    folder = export if export.is_dir() else export.parent
    rows = tokenizers.Tokenizer.from_file(str(folder / "tokenizer.json")).encode_batch(expected["texts"])
    through_transformers = Tokenizer.load(export).encode(expected["texts"])
    assert [row.ids for row in through_transformers] == [row.ids[: sum(row.attention_mask)] for row in rows]
    batch = Batch(*(np.int32([getattr(row, part) for row in rows]) for part in ("ids", "attention_mask", "type_ids")))
    (vectors,) = Predictor(export).call(batch).values()
    return np.abs(vectors - expected["vectors"]).max(axis=1)


def edit(file, change):
    file.write_text(json.dumps(change(json.loads(file.read_text()))))


@pytest.mark.parametrize(("name", "frozen"), [("sentence_modules", False), ("sentence_byte_pairs", True)])
def test_modules_prompt_and_length_are_the_librarys(name, frozen, tmp_path):
    source = unpack(name, tmp_path)
    model = hub.export(source, tmp_path / "export", hub.Variant(frozen=frozen))
    # As the docs say, a byte-level tokenizer leaves the prompt's last space out for the empty text.
    assert np.flatnonzero(errors(model, source / "expected.json") > 2e-5).tolist() == ([1] if "byte" in name else [])


@pytest.mark.slow
@pytest.mark.skipif(PYTHON_VARIABLE not in os.environ, reason="needs an environment with sentence-transformers")
def test_served_models_give_the_librarys_vectors(tmp_path):
    names = [f"sentence-transformers/{name}" for name in SERVED]
    run_with_pytorch(FIXTURES / "save_sentence_models.py", tmp_path, *names)
    for name in names:
        assert errors(hub.export(name), tmp_path / f"{Path(name).name}.json").max() < 2e-4


def test_the_older_settings_give_the_length_the_case_and_the_pooling(tmp_path):
    source = unpack("sentence_modules", tmp_path)
    (source / "sentence_bert_config.json").write_text('{"max_seq_length": 5, "do_lower_case": true}')
    (source / "1_Pooling/config.json").write_text('{"pooling_mode_mean_tokens": true, "pooling_mode_cls_token": true}')
    plan = Plan(hub.Source.find(source), hub.Variant())
    write_tokenizer(plan.source, "", tmp_path)

    assert plan.embedding.modes == ["cls", "mean"]
    pipeline = tokenizers.Tokenizer.from_file(str(tmp_path / "tokenizer.json"))
    assert pipeline.encode("A B C D E").tokens == ["[CLS]", "a", "b", "c", "[SEP]"]
    assert Tokenizer.load(tmp_path).encode(["A B C D E"])[0].ids == pipeline.encode("a b c").ids


@pytest.mark.parametrize(
    ("file", "change", "message"),
    [
        ("modules.json", lambda modules: [*modules, {"type": "mine.Normalize", "path": ""}], "module mine.Normalize"),
        ("modules.json", lambda modules: modules[:1], "no pooling module"),
        ("modules.json", lambda modules: {"a": 1}, "cannot be read"),
        ("1_Pooling/config.json", lambda config: config | {"pooling_mode": "median"}, "pooling mode 'median'"),
        ("2_Dense/config.json", lambda config: config | {"activation_function": "torch.nn.Mish"}, "activation"),
        ("2_Dense/config.json", lambda config: config | {"use_residual": True}, "use_residual"),
        ("sentence_bert_config.json", lambda config: config | {"transformer_task": "fill-mask"}, "transformer_task"),
    ],
)
def test_what_is_not_known_is_refused_unless_a_pooling_is_chosen(file, change, message, tmp_path):
    source = unpack("sentence_modules", tmp_path)
    edit(source / file, change)
    with pytest.raises(RefusalError, match=f"{message}.*--pooling"):
        hub.export(source, tmp_path / "export")
    assert not (tmp_path / "export").exists()
    assert Plan(hub.Source.find(source), hub.Variant(pooling="cls")).embedding.modes == ["cls"]
    assert Plan(hub.Source.find(source), hub.Variant(pooling="none")).embedding is None


def test_an_unknown_prompt_is_refused_with_the_known_ones(tmp_path):
    with pytest.raises(RefusalError, match="no prompt named 'passage'; it has document, query"):
        hub.export(unpack("sentence_modules", tmp_path), tmp_path / "export", hub.Variant(prompt="passage"))


def test_the_default_prompt_goes_with_the_modules(tmp_path):
    source = hub.Source.find(unpack("sentence_modules", tmp_path))
    variants = [hub.Variant(), hub.Variant(pooling="mean"), hub.Variant(pooling="mean", prompt="query")]
    assert [Plan(source, variant).prompt for variant in variants] == ["Find: ", "", "Find: "]
