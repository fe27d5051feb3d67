"""The batches that are timed. Each workload is one batch, so that every engine and repeat does the same work."""

import itertools
import re
from collections.abc import Collection, Sequence
from dataclasses import dataclass

import numpy as np

from benchmarks.environment import REPOSITORY
from benchmarks.protocol import Batch
from model_modifier.evaluate.tokens import Tokenizer, Tokens, pad

MRPC_WORKLOADS = ("mrpc-8x128", "mrpc-8xlongest", "mrpc-1xexact")
DEFAULT_WORKLOADS = (*MRPC_WORKLOADS, "1x16", "1x128", "8x128", "1x384")
UNPADDED = re.compile(r"([1-9][0-9]*)x([1-9][0-9]*)")
MRPC_LENGTH = 128


@dataclass(frozen=True)
class Batcher:
    tokenizer: Tokenizer
    input_names: Collection[str]
    pairs: Sequence[Tokens]

    def batch(self, rows: Sequence[Tokens], length: int | None = None) -> Batch:
        padded = pad(rows, self.tokenizer.pad_id, length=length)
        inputs = {"input_ids": padded.ids, "attention_mask": padded.mask, "token_type_ids": padded.segments}
        return {name: ids for name, ids in inputs.items() if name in self.input_names}

    def workload(self, name: str) -> Batch:
        if shape := UNPADDED.fullmatch(name):
            return self.batch(running_text(self.pairs, int(shape[1]), int(shape[2])))
        size = 1 if name == "mrpc-1xexact" else 8
        return self.batch(typical_batch(self.pairs, size), MRPC_LENGTH if name == "mrpc-8x128" else None)

    def samples(self) -> list[Batch]:
        """Small padded batches, for the peers to trace and calibrate with."""
        return [self.batch(rows) for rows in in_batches(self.pairs[-128:], 2)]


def readme_pairs() -> list[tuple[str, str]]:
    """Text for a run without MRPC. No engine's time depends on the words."""
    lines = (REPOSITORY / "README.md").read_text(encoding="utf-8").splitlines()
    return list(itertools.pairwise(filter(None, lines)))


def in_batches(rows: Sequence[Tokens], size: int) -> list[Sequence[Tokens]]:
    return [rows[start : start + size] for start in range(0, len(rows), size)]


def typical_batch(rows: Sequence[Tokens], size: int) -> Sequence[Tokens]:
    """The run of `size` consecutive rows whose mean and longest lengths are nearest to those of the average run."""
    size = min(size, len(rows))
    runs = np.lib.stride_tricks.sliding_window_view([len(row.ids) for row in rows], size)
    measures = np.stack([runs.mean(axis=1), runs.max(axis=1)], axis=1)
    start = int(np.abs(measures / measures.mean(axis=0) - 1).sum(axis=1).argmin())
    return rows[start : start + size]


def running_text(rows: Sequence[Tokens], batch_size: int, length: int) -> list[Tokens]:
    """Sequences of exactly `length` tokens: each starts with a row, and goes on with the rows after it."""
    ids = itertools.cycle(token for row in rows for token in row.ids[1:])
    return [Tokens([rows[0].ids[0], *itertools.islice(ids, length - 1)], [0] * length) for _ in range(batch_size)]
