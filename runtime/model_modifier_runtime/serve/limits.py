"""How much the server takes on. What is past a limit is refused before any work is done on it."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, field

from model_modifier_runtime.serve.status import RequestError, Status
from model_modifier_runtime.signature import Arrays, Signature
from model_modifier_runtime.tokens import Text

CHARACTERS_PER_TOKEN = 128
"""A text that is longer than this for each token that the model reads is refused, as all of it would be tokenised."""


@dataclass(frozen=True)
class Limits:
    """Each field is a flag."""

    max_body_bytes: int = field(default=16 << 20, metadata={"help": "bytes in a request, or 413"})
    max_batch_size: int = field(default=2048, metadata={"help": "rows or texts in a request, or 413"})
    max_answer_values: int = field(default=1 << 25, metadata={"help": "numbers in an answer, or 413"})
    max_queue: int = field(default=512, metadata={"help": "requests that wait or run, or 429"})
    max_batch_tokens: int = field(default=1024, metadata={"help": "tokens that are merged into one batch"})

    def check_body(self, size: int) -> None:
        self._check(size, "bytes", "max_body_bytes")

    def check_rows(self, count: int) -> None:
        self._check(count, "rows", "max_batch_size")

    def check_texts(self, texts: Sequence[Text], max_length: int) -> None:
        self.check_rows(len(texts))
        sizes = [len(part) for text in texts for part in ([text] if isinstance(text, str) else text)]
        self._check(sum(sizes), "characters", "max_body_bytes")  # A query counts once for each document.
        if max(sizes) > (longest := CHARACTERS_PER_TOKEN * max_length):
            raise RequestError(
                Status.TOO_LARGE,
                f"A text has {max(sizes)} characters, and the limit is {longest}: the model reads only "
                f"{max_length} tokens. Split the text.",
            )

    def check_answer(self, signature: Signature, batches: Sequence[Arrays]) -> None:
        """Takes an output's first open size to be the batch's, and any others to be its length."""
        values = 0
        for batch in batches:
            rows, length = extent(batch)
            for spec in signature.outputs.values():
                values += math.prod(size or (length if axis else rows) for axis, size in enumerate(spec.shape or ()))
        self._check(values, "numbers in its answer", "max_answer_values")

    def _check(self, found: int, unit: str, flag: str) -> None:
        if found > (limit := getattr(self, flag)):
            raise RequestError(
                Status.TOO_LARGE, f"The request has {found} {unit}, and --{flag} is {limit}. Split the request."
            )


def extent(batch: Arrays) -> tuple[int, int]:
    """The number of rows, and their length."""
    shapes = [(*array.shape, 1, 1) for array in batch.values()] or [(1, 1)]
    return max(shape[0] for shape in shapes), max(shape[1] for shape in shapes)
