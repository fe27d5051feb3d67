"""The runtime's tokenizer, read from any of the files that a model may have beside it."""

import sys
from collections.abc import Sequence
from pathlib import Path

import tokenizers

from model_modifier.model.tokenizer import complete_tokenizer, completed
from model_modifier_runtime import tokens
from model_modifier_runtime.folder import is_standalone, read_folder
from model_modifier_runtime.text import stored_pipeline
from model_modifier_runtime.tokens import Batch, Text, Tokens, pad

__all__ = ["Batch", "Tokenizer", "Tokens", "pad"]


class Tokenizer(tokens.Tokenizer):
    @classmethod
    def copy_of(cls, pipeline: tokenizers.Tokenizer) -> "Tokenizer":
        return cls(completed(pipeline))

    @classmethod
    def load(cls, path: Path, lower_case: bool | None = None) -> "Tokenizer":
        if is_standalone(path) and lower_case is None and (contents := read_folder(path)).tokenizer:
            return cls(stored_pipeline(contents))
        return cls(complete_tokenizer(path, lower_case))

    def encode(self, texts: Sequence[Text], max_length: int | None = None) -> list[Tokens]:
        """Also says how many texts were cut."""
        rows = super().encode(texts, max_length)
        if cut := sum(row.is_cut for row in rows):
            print(
                f"note: {cut} of {len(texts)} texts were cut to {max_length or self.max_length} tokens", file=sys.stderr
            )
        return rows
