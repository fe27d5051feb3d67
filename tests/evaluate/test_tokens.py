import json

import pytest
import tokenizers
from hypothesis import given, settings
from hypothesis import strategies as st
from transformers import AutoTokenizer, BertTokenizer, BertTokenizerFast, MPNetTokenizer, RobertaTokenizer

from model_modifier.errors import RefusalError
from model_modifier.evaluate.tokens import Tokenizer, Tokens, pad
from model_modifier.model.tokenizer import complete_tokenizer
from tests.evaluate.tiny import VOCABULARY, write_vocabulary


def words(tokenizer, text, length=None):
    return " ".join(map(tokenizer.pipeline.id_to_token, tokenizer.encode([text], length)[0].ids))


def test_a_pair_is_cut_from_its_longer_text_with_a_note(tmp_path, capsys):
    tokenizer = Tokenizer.load(write_vocabulary(tmp_path))
    assert words(tokenizer, ("the cat sat on the mat", "dog"), 7) == "[CLS] the cat sat [SEP] dog [SEP]"
    assert "1 of 1 texts were cut to 7" in capsys.readouterr().err
    assert tokenizer.encode([("cat", "dog")])[0].segments == [0, 0, 0, 1, 1]
    with pytest.raises(RefusalError, match="no room"):
        tokenizer.encode([("cat", "dog")], 3)


@pytest.fixture(scope="module", params=["bert", "roberta"])
def pipeline(request, tmp_path_factory):
    pipeline = Tokenizer.load(write_vocabulary(tmp_path_factory.mktemp("vocabulary"))).pipeline
    if request.param == "roberta":
        pipeline.post_processor = tokenizers.processors.RobertaProcessing(("[SEP]", 3), ("[CLS]", 2))
    return pipeline


texts = st.lists(st.sampled_from(["cat", "dog", "[SEP]", "xyz"]), max_size=12).map(" ".join)


@settings(derandomize=True, max_examples=150, deadline=None)
@given(texts | st.tuples(texts, texts), st.integers(6, 20), st.sampled_from(["left", "right"]))
def test_text_is_cut_where_the_library_cuts_it(pipeline, text, length, side):
    pipeline.enable_truncation(length, direction=side)
    (expected,) = pipeline.encode_batch([text])
    assert Tokenizer.copy_of(pipeline).encode([text], length) == [Tokens(expected.ids, expected.type_ids)]


def test_a_pair_of_very_long_texts_is_cut(tmp_path):
    """The library's own truncation would make 400 million encodings of it."""
    pair = ("cat " * 40_000, "dog " * 40_000)
    assert words(Tokenizer.load(write_vocabulary(tmp_path)), pair, 7) == "[CLS] cat cat [SEP] dog dog [SEP]"


@pytest.mark.parametrize("options", [{}, {"strip_accents": False}, {"tokenize_chinese_chars": False}])
def test_a_vocabulary_follows_its_configuration_as_in_transformers(tmp_path, options):
    theirs = BertTokenizerFast(write_vocabulary(tmp_path), **options)
    theirs.save_pretrained(tmp_path)
    assert Tokenizer.load(tmp_path / "vocab.txt").encode(["Café 天气"])[0].ids == theirs("Café 天气").input_ids


def with_added_tokens(folder):
    tokenizer = BertTokenizer(write_vocabulary(folder))
    tokenizer.add_tokens(["covid"])
    tokenizer.add_special_tokens({"additional_special_tokens": ["<E>"], "pad_token": "<filler>"})
    return tokenizer


def byte_pairs(folder):
    (folder / "vocab.json").write_text(json.dumps({token: index for index, token in enumerate("Ġcatdogvi")}))
    (folder / "merges.txt").write_text("#version: 0.2\n")
    return RobertaTokenizer(folder / "vocab.json", folder / "merges.txt")


KINDS = {
    "fast": lambda folder: BertTokenizerFast(write_vocabulary(folder)),
    "added tokens": with_added_tokens,
    "mpnet": lambda folder: MPNetTokenizer(write_vocabulary(folder, ["<s>", "<pad>", "</s>", "<mask>", *VOCABULARY])),
    "byte pairs": byte_pairs,
}
EDITS = [
    {},
    {"truncation_side": "left", "padding_side": "left"},
    {"do_lower_case": False, "add_prefix_space": True, "split_special_tokens": True},
]


@pytest.mark.parametrize("edit", EDITS, ids=lambda edit: "+".join(edit))
@pytest.mark.parametrize("kind", KINDS)
def test_a_saved_folder_gives_the_batches_of_transformers(kind, edit, tmp_path):
    KINDS[kind](tmp_path).save_pretrained(tmp_path)
    config = tmp_path / "tokenizer_config.json"
    config.write_text(json.dumps(json.loads(config.read_text()) | edit | {"model_max_length": 9}))
    batch = ["cat", "Cat covid <E> [MASK]", "dog cat " * 9 + "a"]
    expected = AutoTokenizer.from_pretrained(tmp_path)(batch, truncation=True, padding=True)

    tokenizer = Tokenizer.load(tmp_path)
    padded = pad(tokenizer.encode(batch), tokenizer.pad_id, left=tokenizer.pads_left)
    assert (padded.ids.tolist(), padded.mask.tolist()) == (expected.input_ids, expected.attention_mask)
    assert [row.ids for row in complete_tokenizer(tmp_path).encode_batch(batch)] == expected.input_ids


def test_a_class_that_this_transformers_lacks_falls_back_on_the_file(tmp_path):
    BertTokenizerFast(write_vocabulary(tmp_path)).save_pretrained(tmp_path)
    config = {"tokenizer_class": "FromTheFuture", "extra_special_tokens": ["dog"], "truncation_side": "left"}
    (tmp_path / "tokenizer_config.json").write_text(json.dumps(config))
    assert words(Tokenizer.load(tmp_path), "the cat sat", 4) == "[CLS] cat sat [SEP]"


@pytest.mark.parametrize("tokenizer_class", ["BertJapaneseTokenizer", "FromTheFuture"])
def test_a_vocabulary_that_needs_python_code_is_refused(tmp_path, tokenizer_class):
    (tmp_path / "tokenizer_config.json").write_text(json.dumps({"tokenizer_class": tokenizer_class}))
    with pytest.raises(RefusalError, match=r"give the model's tokenizer\.json"):
        Tokenizer.load(write_vocabulary(tmp_path))


def test_case_follows_the_flag_then_the_configuration_then_the_vocabulary(tmp_path):
    assert words(Tokenizer.load(write_vocabulary(tmp_path)), "Anna") == "[CLS] anna [SEP]"
    write_vocabulary(tmp_path, [*VOCABULARY, "Anna"])
    assert words(Tokenizer.load(tmp_path), "Anna") == "[CLS] Anna [SEP]"
    (tmp_path / "tokenizer_config.json").write_text('{"do_lower_case": true}')
    assert words(Tokenizer.load(tmp_path), "Anna") == "[CLS] anna [SEP]"
    assert words(Tokenizer.load(tmp_path, lower_case=False), "Anna") == "[CLS] Anna [SEP]"


def test_a_vocabulary_saved_on_windows_gives_the_same_ids(tmp_path):
    file = write_vocabulary(tmp_path)
    clean = Tokenizer.load(file).encode(["[PAD] the cat"])
    file.write_bytes(("\ufeff" + "\r\n".join(VOCABULARY)).encode())
    assert Tokenizer.load(file).encode(["[PAD] the cat"]) == clean


def test_padding_and_truncation_stored_in_a_tokenizer_are_ignored(tmp_path):
    pipeline = Tokenizer.load(write_vocabulary(tmp_path)).pipeline
    pipeline.enable_padding(length=20)
    pipeline.enable_truncation(3)
    pipeline.save(str(tmp_path / "tokenizer.json"))
    assert words(Tokenizer.load(tmp_path), "the cat") == "[CLS] the cat [SEP]"


def test_a_missing_or_broken_tokenizer_is_refused(tmp_path):
    with pytest.raises(RefusalError, match=r"none of tokenizer.json, vocab.txt"):
        Tokenizer.load(tmp_path)
    with pytest.raises(RefusalError, match="not a BERT vocabulary"):
        Tokenizer.load(write_vocabulary(tmp_path, ["a", "b"]))
    (tmp_path / "tokenizer.json").write_text("{}")
    with pytest.raises(RefusalError, match="not a tokenizer"):
        Tokenizer.load(tmp_path)


def test_rows_are_padded_on_the_right():
    batch = pad([Tokens([5, 6], [0, 1]), Tokens([7], [0])], pad_id=1, length=3)
    assert batch.ids.tolist() == [[5, 6, 1], [7, 1, 1]]
    assert batch.mask.tolist() == [[1, 1, 0], [1, 0, 0]]
    assert batch.segments.tolist() == [[0, 1, 0], [0, 0, 0]]


def test_half_a_character_is_refused(tmp_path):
    with pytest.raises(RefusalError, match="not valid Unicode"):
        Tokenizer.load(write_vocabulary(tmp_path)).encode([("cat", "caf\udce9")])
