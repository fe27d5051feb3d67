"""Turns text into token ids, and token ids into batches."""

import re
import sys
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import tokenizers

from model_modifier.errors import RefusalError
from model_modifier.evaluate.tables import Text, read_json, read_text

BERT_MAX_LENGTH = 512
_VOCABULARIES = ("vocab.txt", "assets/vocab.txt", "assets.extra/vocab.txt")
_SURROGATE = re.compile("[\ud800-\udfff]")
_PAD_TOKENS = ("[PAD]", "<pad>")


@dataclass(frozen=True)
class Tokens:
    """One sequence, with its special tokens and without padding."""

    ids: Sequence[int]
    segments: Sequence[int]

    def __len__(self) -> int:
        return len(self.ids)


@dataclass(frozen=True)
class Batch:
    """Three int32 arrays of shape [batch, length]."""

    ids: np.ndarray
    mask: np.ndarray
    segments: np.ndarray


def pad(rows: Sequence[Tokens], pad_id: int, length: int | None = None) -> Batch:
    """Pads on the right, to `length` or else to the longest row."""
    shape = len(rows), length or max(map(len, rows))
    batch = Batch(np.full(shape, pad_id, np.int32), np.zeros(shape, np.int32), np.zeros(shape, np.int32))
    for index, row in enumerate(rows):
        batch.ids[index, : len(row)] = row.ids
        batch.mask[index, : len(row)] = 1
        batch.segments[index, : len(row)] = row.segments
    return batch


class Tokenizer:
    """A `tokenizers` pipeline that neither pads nor truncates unless it is asked to."""

    def __init__(self, pipeline: tokenizers.Tokenizer, max_length: int = BERT_MAX_LENGTH) -> None:
        pipeline.no_padding()
        pipeline.no_truncation()
        self.pipeline = pipeline
        self.max_length = max_length
        self.pad_id = next((found for found in map(pipeline.token_to_id, _PAD_TOKENS) if found is not None), 0)

    @classmethod
    def copy_of(cls, pipeline: tokenizers.Tokenizer) -> "Tokenizer":
        return cls(tokenizers.Tokenizer.from_str(pipeline.to_str()))

    @classmethod
    def load(cls, path: Path, lower_case: bool | None = None) -> "Tokenizer":
        """From a tokenizer.json or a WordPiece vocabulary, or from a model that has one of them beside it.

        A vocabulary does not say whether to lower-case. Unless `lower_case` or a tokenizer_config.json does, text is
        lower-cased if the vocabulary has no capitals.
        """
        file = _find_file(path, ("tokenizer.json", *_VOCABULARIES) if lower_case is None else _VOCABULARIES)
        config_file = file.with_name("tokenizer_config.json")
        config = read_json(config_file) if config_file.is_file() else {}
        max_length = config.get("model_max_length", BERT_MAX_LENGTH)
        if max_length > 1e9:  # transformers writes 1e30 for "not known"
            max_length = BERT_MAX_LENGTH
        if file.suffix != ".json":
            return cls(_word_piece(file, config.get("do_lower_case") if lower_case is None else lower_case), max_length)
        if lower_case is not None:
            raise RefusalError(f"{file} decides about lower case itself: leave that option out, or give a vocab.txt")
        text = read_text(file)
        try:
            return cls(tokenizers.Tokenizer.from_str(text), max_length)
        except Exception as error:  # tokenizers raises nothing more specific
            raise RefusalError(f"{file} is not a tokenizer: {error}") from error

    def encode(self, texts: Sequence[Text], max_length: int | None = None) -> list[Tokens]:
        """Cuts what is longer than `max_length`, a pair from its longer text, and says how many were cut."""
        max_length = max_length or self.max_length
        has_pairs = any(not isinstance(text, str) for text in texts)
        if max_length <= self.pipeline.num_special_tokens_to_add(has_pairs) + has_pairs:
            raise RefusalError(f"a length of {max_length} leaves no room for text beside the special tokens")
        self.pipeline.enable_truncation(max_length)
        try:
            encodings = self.encodings(texts)
        finally:
            self.pipeline.no_truncation()
        if cut := sum(bool(encoding.overflowing) for encoding in encodings):
            print(f"note: {cut} of {len(texts)} texts were cut to {max_length} tokens", file=sys.stderr)
        return [Tokens(encoding.ids, encoding.type_ids) for encoding in encodings]

    def encodings(self, texts: Sequence[Text]) -> list[tokenizers.Encoding]:
        """With each token's place in its text."""
        for text in texts:
            if _SURROGATE.search("".join(text)):
                raise RefusalError(f"{text!a:.80} is not valid Unicode: check its encoding, and the locale")
        return self.pipeline.encode_batch(list(texts))


def _find_file(path: Path, names: Sequence[str]) -> Path:
    if not path.exists():
        raise RefusalError(f"{path} does not exist")
    if path.is_file() and path.suffix not in (".pb", ".pbtxt"):
        return path
    folder = path if path.is_dir() else path.parent
    for name in names:
        if (folder / name).is_file():
            return folder / name
    raise RefusalError(f"{folder} has none of {', '.join(names)}: copy the model's there, or name it with a flag")


def _word_piece(file: Path, lower_case: bool | None) -> tokenizers.Tokenizer:
    vocabulary = {token.strip(): index for index, token in enumerate(read_text(file).removesuffix("\n").split("\n"))}
    for token in ("[UNK]", "[CLS]", "[SEP]"):
        if token not in vocabulary:
            raise RefusalError(f"{file} is not a BERT vocabulary, with one token a line: it has no {token}")
    if lower_case is None:
        lower_case = not any(token.isascii() and token.istitle() and token.isalpha() for token in vocabulary)
    return tokenizers.Tokenizer.from_str(tokenizers.BertWordPieceTokenizer(vocabulary, lowercase=lower_case).to_str())
