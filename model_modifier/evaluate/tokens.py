"""Turns text into token ids, and token ids into batches."""

import re
import sys
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import tokenizers

from model_modifier.errors import RefusalError
from model_modifier.evaluate.tables import Text, read_json, read_text
from model_modifier.model.stored import names_a_graph_file

BERT_MAX_LENGTH = 512
_VOCABULARIES = ("vocab.txt", "assets/vocab.txt", "assets.extra/vocab.txt")
_SURROGATE = re.compile("[\ud800-\udfff]")
_PAD_TOKENS = ("<pad>", "[PAD]")  # MPNet has both, and pads with the first.
_TEXTS_AT_ONCE = 1024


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
    """A `tokenizers` pipeline with its own padding and truncation turned off."""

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
        max_length = config.get("model_max_length") or BERT_MAX_LENGTH
        if max_length > 1e9:  # transformers writes 1e30 for "not known"
            max_length = BERT_MAX_LENGTH
        if file.suffix != ".json":
            return cls(_word_piece(file, config, lower_case), max_length)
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
        rows, cut = [], 0
        for encoding in self.encodings(texts):
            rows.append(_truncated(encoding, max_length))
            cut += len(encoding) > max_length
        if cut:
            print(f"note: {cut} of {len(texts)} texts were cut to {max_length} tokens", file=sys.stderr)
        return rows

    def encodings(self, texts: Sequence[Text]) -> Iterator[tokenizers.Encoding]:
        """Whole, with each token's place in its text."""
        for text in texts:
            if _SURROGATE.search("".join(text)):
                raise RefusalError(f"{text!a:.80} is not valid Unicode: check its encoding, and the locale")
        for start in range(0, len(texts), _TEXTS_AT_ONCE):
            yield from self.pipeline.encode_batch(list(texts[start : start + _TEXTS_AT_ONCE]))


def _truncated(encoding: tokenizers.Encoding, length: int) -> Tokens:
    """As the library's `longest_first`, which is quadratic: it also pairs every cut-off piece with every other."""
    if len(encoding) <= length:
        return Tokens(encoding.ids, encoding.type_ids)
    owners = np.array(encoding.sequence_ids, float)  # NaN for special tokens
    shorter, longer = sorted((np.flatnonzero(owners == text) for text in (0, 1)), key=len)
    room = length - np.isnan(owners).sum()
    share = min(len(shorter), room // 2)
    dropped = np.concatenate([shorter[share:], longer[room - share :]])
    return Tokens(np.delete(encoding.ids, dropped).tolist(), np.delete(encoding.type_ids, dropped).tolist())


def _find_file(path: Path, names: Sequence[str]) -> Path:
    if not path.exists():
        raise RefusalError(f"{path} does not exist")
    if path.is_file() and not names_a_graph_file(path):
        return path
    folder = path if path.is_dir() else path.parent
    for name in names:
        if (folder / name).is_file():
            return folder / name
    raise RefusalError(f"{folder} has none of {', '.join(names)}: copy the model's there, or name it with a flag")


def _word_piece(file: Path, config: Mapping[str, Any], lower_case: bool | None) -> tokenizers.Tokenizer:
    """BERT's tokenizer. MPNet and Japanese BERT have a vocab.txt too, but only their `config` tells them from it."""
    if "[CLS]" not in str(config.get("cls_token", "[CLS]")) or config.get("word_tokenizer_type", "basic") != "basic":
        raise RefusalError(f"the tokenizer_config.json beside {file} is not BERT's: give the model's tokenizer.json")
    vocabulary = {token.strip(): index for index, token in enumerate(read_text(file).removesuffix("\n").split("\n"))}
    for token in ("[UNK]", "[CLS]", "[SEP]"):
        if token not in vocabulary:
            raise RefusalError(f"{file} is not a BERT vocabulary, with one token a line: it has no {token}")
    if lower_case is None:
        has_capitals = any(token.isascii() and token.istitle() and token.isalpha() for token in vocabulary)
        lower_case = config.get("do_lower_case", not has_capitals)
    word_piece = tokenizers.BertWordPieceTokenizer(
        vocabulary,
        lowercase=bool(lower_case),
        strip_accents=config.get("strip_accents"),
        handle_chinese_chars=config.get("tokenize_chinese_chars", True),
    )
    return tokenizers.Tokenizer.from_str(word_piece.to_str())
