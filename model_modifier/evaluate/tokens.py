"""Turns text into token ids, and token ids into batches."""

import re
import sys
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import tokenizers

from model_modifier.errors import RefusalError
from model_modifier.evaluate.tables import Text
from model_modifier.export.tokenizer import complete_tokenizer, completed

_SURROGATE = re.compile("[\ud800-\udfff]")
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
    """Three int32 arrays of shape [batch, length]. For a model that tokenises, they are empty beside `texts`."""

    ids: np.ndarray
    mask: np.ndarray
    segments: np.ndarray
    texts: Sequence[Text] = ()

    @classmethod
    def of_texts(cls, texts: Sequence[Text]) -> "Batch":
        empty = np.zeros((len(texts), 0), np.int32)
        return cls(empty, empty, empty, texts)


def pad(rows: Sequence[Tokens], pad_id: int, length: int | None = None, left: bool = False) -> Batch:
    """Pads to `length`, or else to the longest row."""
    shape = len(rows), length or max(map(len, rows))
    batch = Batch(np.full(shape, pad_id, np.int32), np.zeros(shape, np.int32), np.zeros(shape, np.int32))
    for index, row in enumerate(rows):
        tokens = slice(shape[1] - len(row), None) if left else slice(len(row))
        batch.ids[index, tokens] = row.ids
        batch.mask[index, tokens] = 1
        batch.segments[index, tokens] = row.segments
    return batch


class Tokenizer:
    """Takes over a complete `tokenizers` pipeline, and cuts and pads as that would."""

    def __init__(self, pipeline: tokenizers.Tokenizer) -> None:
        self.max_length: int = pipeline.truncation["max_length"]
        self.cuts_left: bool = pipeline.truncation["direction"] == "left"
        self.pad_id: int = pipeline.padding["pad_id"]
        self.pads_left: bool = pipeline.padding["direction"] == "left"
        pipeline.no_padding()
        pipeline.no_truncation()
        self.pipeline = pipeline

    @classmethod
    def copy_of(cls, pipeline: tokenizers.Tokenizer) -> "Tokenizer":
        return cls(completed(pipeline))

    @classmethod
    def load(cls, path: Path, lower_case: bool | None = None) -> "Tokenizer":
        return cls(complete_tokenizer(path, lower_case))

    def encode(self, texts: Sequence[Text], max_length: int | None = None) -> list[Tokens]:
        """Cuts what is longer than `max_length`, a pair from its longer text, and says how many were cut."""
        max_length = max_length or self.max_length
        has_pairs = any(not isinstance(text, str) for text in texts)
        if max_length <= self.pipeline.num_special_tokens_to_add(has_pairs) + has_pairs:
            raise RefusalError(f"a length of {max_length} leaves no room for text beside the special tokens")
        rows, cut = [], 0
        for encoding in self.encodings(texts):
            rows.append(_truncated(encoding, max_length, self.cuts_left))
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


def _truncated(encoding: tokenizers.Encoding, length: int, left: bool) -> Tokens:
    """As the library's `longest_first`, which is quadratic: it also pairs every cut-off piece with every other."""
    if len(encoding) <= length:
        return Tokens(encoding.ids, encoding.type_ids)
    owners = np.array(encoding.sequence_ids, float)  # NaN for special tokens
    shorter, longer = sorted((np.flatnonzero(owners == text)[:: -1 if left else 1] for text in (0, 1)), key=len)
    room = length - np.isnan(owners).sum()
    share = min(len(shorter), room // 2)
    dropped = np.concatenate([shorter[share:], longer[room - share :]])
    return Tokens(np.delete(encoding.ids, dropped).tolist(), np.delete(encoding.type_ids, dropped).tolist())
