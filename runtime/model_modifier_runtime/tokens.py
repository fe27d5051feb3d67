"""Turns text into token ids, and token ids into batches."""

import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field

import numpy as np
import tokenizers

from model_modifier_runtime.errors import InputError

_SURROGATE = re.compile("[\ud800-\udfff]")
_TEXTS_AT_ONCE = 1024
_CHARACTERS_AT_ONCE = 1 << 18
"""The library takes some hundred bytes for each."""
_QUICK_CHARACTERS = 1024
"""Handing fewer to the library's threads would take longer than reading them."""

Text = str | tuple[str, str]


@dataclass(frozen=True)
class Tokens:
    """One sequence, with its special tokens and without padding."""

    ids: Sequence[int]
    segments: Sequence[int]
    is_cut: bool = field(default=False, compare=False)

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

    def encode(self, texts: Sequence[Text], max_length: int | None = None) -> list[Tokens]:
        """Cuts what is longer than `max_length`, a pair from its longer text."""
        max_length = max_length or self.max_length
        has_pairs = any(not isinstance(text, str) for text in texts)
        if max_length <= self.pipeline.num_special_tokens_to_add(has_pairs) + has_pairs:
            raise InputError(f"a length of {max_length} leaves no room for text beside the special tokens")
        return [_truncated(encoding, max_length, self.cuts_left) for encoding in self.encodings(texts)]

    def encodings(self, texts: Sequence[Text]) -> Iterator[tokenizers.Encoding]:
        """Whole, with each token's place in its text."""
        for text in texts:
            if _SURROGATE.search(joined(text)):
                raise InputError(f"{text!a:.80} is not valid Unicode: check its encoding, and the locale")
        if sum(len(joined(text)) + 16 for text in texts) <= _QUICK_CHARACTERS:
            yield from (self.pipeline.encode(*([text] if isinstance(text, str) else text)) for text in texts)
            return
        group: list[Text] = []
        characters = 0
        for text in texts:
            group.append(text)
            characters += len(joined(text))
            if len(group) == _TEXTS_AT_ONCE or characters >= _CHARACTERS_AT_ONCE:
                yield from self.pipeline.encode_batch(group)
                group, characters = [], 0
        yield from self.pipeline.encode_batch(group)


def joined(text: Text) -> str:
    return text if isinstance(text, str) else "".join(text)


def _truncated(encoding: tokenizers.Encoding, length: int, left: bool) -> Tokens:
    """As the library's `longest_first`, which is quadratic: it also pairs every cut-off piece with every other."""
    if len(encoding) <= length:
        return Tokens(encoding.ids, encoding.type_ids)
    owners = np.array(encoding.sequence_ids, float)  # NaN for special tokens
    shorter, longer = sorted((np.flatnonzero(owners == text)[:: -1 if left else 1] for text in (0, 1)), key=len)
    room = length - np.isnan(owners).sum()
    share = min(len(shorter), room // 2)
    dropped = np.concatenate([shorter[share:], longer[room - share :]])
    ids, segments = (np.delete(values, dropped).tolist() for values in (encoding.ids, encoding.type_ids))
    return Tokens(ids, segments, is_cut=True)
