"""A model with its tokenizer: from texts to classes, and from questions to answers."""

import time
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from model_modifier.errors import RefusalError
from model_modifier.evaluate.labels import class_names
from model_modifier.evaluate.predictor import Predictor
from model_modifier.evaluate.spans import Window, make_windows, stack_span_logits
from model_modifier.evaluate.squad import Question
from model_modifier.evaluate.tables import Text
from model_modifier.evaluate.tokens import Tokenizer, Tokens

SQUAD_LENGTH = 384


@dataclass(frozen=True)
class Logits:
    """An array for each row, and the time that the model took for all, once it was warm."""

    rows: Sequence[np.ndarray]
    seconds: float


@dataclass(frozen=True)
class TextModel:
    """`folder` is where its config.json would be. `encoder` is "original", or "fused" with the precision."""

    predictor: Predictor
    tokenizer: Tokenizer
    folder: Path
    encoder: str

    def class_names(self) -> list[str]:
        return class_names(self.folder)

    def encode(self, texts: Sequence[Text], length: int | None = None) -> list[Tokens]:
        return self.tokenizer.encode(texts, self.predictor.max_length(length, self.tokenizer.max_length))

    def window_length(self, asked: int | None) -> int:
        if asked and asked > self.tokenizer.max_length:
            raise RefusalError(f"{self.predictor.path} reads {self.tokenizer.max_length} tokens at most, not {asked}")
        return self.predictor.max_length(asked, min(SQUAD_LENGTH, self.tokenizer.max_length))

    def windows(self, questions: Sequence[Question], length: int | None = None) -> list[Window]:
        return make_windows(self.tokenizer, questions, self.window_length(length))

    def class_logits(self, rows: Sequence[Tokens], batch_size: int, progress: bool = True) -> Logits:
        """[classes] for each row."""
        name = self.predictor.class_output()
        outputs, seconds = self._timed(rows, [name], batch_size, progress)
        logits = [output[name] for output in outputs]
        if not np.isfinite(logits).all():
            raise RefusalError(f"the output {name} of {self.predictor.path} is not finite: check the model's weights")
        return Logits(logits, seconds)

    def span_logits(self, rows: Sequence[Tokens], batch_size: int, length: int | None = None) -> Logits:
        """[tokens, 2] for each row. With `length`, every batch is padded to it."""
        names = self.predictor.span_outputs()
        outputs, seconds = self._timed(rows, names, batch_size, True, length)
        return Logits([stack_span_logits(output) for output in outputs], seconds)

    def _timed(
        self, rows: Sequence[Tokens], names: Sequence[str], batch_size: int, progress: bool, length: int | None = None
    ) -> tuple[list[dict[str, np.ndarray]], float]:
        self.predictor.run([min(rows, key=len)], names)
        start = time.perf_counter()
        outputs = self.predictor.predict(rows, names, batch_size, progress, length)
        return outputs, time.perf_counter() - start
