"""Runs token sequences through a model, original or fused, whoever exported it."""

import itertools
import re
import sys
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import TypeVar

import numpy as np
import tensorflow as tf
from tqdm import tqdm

from model_modifier.errors import RefusalError
from model_modifier.evaluate.inputs import find_inputs
from model_modifier.evaluate.session import load_signature
from model_modifier.evaluate.tables import Text
from model_modifier.evaluate.tokens import Batch, Tokens, pad
from model_modifier.model import Model, read_model

Row = TypeVar("Row")

EMBEDDING_NAME = re.compile(r"hidden|embed|pool|sequence_output|encoder_output|attention|^default$", re.IGNORECASE)
SPAN_NAME = re.compile(r"start|(?<![a-z])end", re.IGNORECASE)


@dataclass(frozen=True)
class Wiring:
    """What the user says about a model whose names do not tell. `roles` is by input name."""

    signature: str | None = None
    roles: Mapping[str, str] = field(default_factory=dict)
    outputs: Sequence[str] = ()


class Predictor:
    def __init__(
        self, model: Path | Model, wiring: Wiring | None = None, pad_id: int = 0, pads_left: bool = False
    ) -> None:
        model = model if isinstance(model, Model) else read_model(model)
        self.path = model.path
        self._wiring = wiring or Wiring()
        self._signature = load_signature(model, self._wiring.signature, self._wiring.outputs)
        self._inputs = find_inputs(self._signature, self._wiring.roles)
        self.pad_id, self.pads_left = pad_id, pads_left
        self.outputs: dict[str, tf.TensorShape] = {
            name: output.shape for name, output in self._signature.outputs.items()
        }
        self.batch_size = self._inputs.fixed_size(0)
        self.length = self._inputs.fixed_size(1)
        self.takes_text = self._inputs.takes_text
        self.takes_mask = "mask" in self._inputs.roles.values()

    def max_length(self, asked: int | None, default: int) -> int:
        """The length at which to cut text."""
        if asked and self.length and asked > self.length:
            raise RefusalError(f"{self.path} takes exactly {self.length} tokens, so it cannot read {asked}")
        return asked or self.length or default

    def class_output(self) -> str:
        """The name of the output with a score for each class."""
        names = self._outputs_of_rank(2)
        if not self._wiring.outputs:
            names = [name for name in names if not EMBEDDING_NAME.search(name) and not SPAN_NAME.search(name)]
        for pattern in ("logit", "prob", ""):
            if len(found := [name for name in names if pattern in name.lower()]) == 1:
                return found[0]
        raise self._no_such_output("class scores", "a classifier, and name its scores with --output NAME")

    def span_outputs(self) -> list[str]:
        """The names of the start and end logits, or of one output [batch, length, 2] that holds both."""
        flat = self._outputs_of_rank(2)
        named = [name for word in ("start", "end") for name in flat if SPAN_NAME.search(name) and word in name.lower()]
        stacked = [name for name in self._outputs_of_rank(3) if self.outputs[name].is_compatible_with([None, None, 2])]
        for names, count in ((named, 2), (flat if self._wiring.outputs else [], 2), (stacked, 1)):
            if len(names) == count:
                return names
        raise self._no_such_output("answer spans", "a question-answering model, with --output START --output END")

    def token_output(self) -> str:
        """The name of the last layer's output [batch, length, hidden]."""
        names = self._outputs_of_rank(3)
        for found in ([name for name in names if name in ("last_hidden_state", "sequence_output")], names):
            if len(found) == 1:
                return found[0]
        raise self._no_such_output("the last layer", "an encoder, and name that output with --output NAME")

    def pad(self, rows: Sequence[Tokens], length: int | None = None) -> Batch:
        """Pads to the model's fixed shape, if it has one; spare rows repeat the first."""
        if self.takes_text:
            raise RefusalError(f"{self.path} takes raw text, which only `compare` feeds: export a model that takes ids")
        return pad(self._filled(rows), self.pad_id, self.length or length, self.pads_left)

    def text_batch(self, texts: Sequence[Text]) -> Batch:
        return Batch.of_texts(self._filled(texts))

    def call(self, batch: Batch, names: Sequence[str] = ()) -> dict[str, np.ndarray]:
        return self._signature(self._inputs.feeds(batch), names or self.outputs)

    def run(
        self, rows: Sequence[Tokens], names: Sequence[str] = (), length: int | None = None
    ) -> dict[str, np.ndarray]:
        """The outputs for one batch. Whichever side is padded, an output for each token starts with the first token."""
        batch = self.pad(rows, length)
        outputs = {name: value[: len(rows)] for name, value in self.call(batch, names).items()}
        for name, value in outputs.items():
            if self.pads_left and self._has_tokens(name, value, batch, 1):
                outputs[name] = np.stack([np.roll(part, len(row), 0) for part, row in zip(value, rows, strict=True)])
        return outputs

    def predict(
        self,
        rows: Sequence[Tokens],
        names: Sequence[str] = (),
        batch_size: int = 32,
        progress: bool = True,
        length: int | None = None,
    ) -> list[dict[str, np.ndarray]]:
        """The outputs for each row. Rows of like length share a batch, padded to its longest or to `length`."""
        results: list[dict[str, np.ndarray]] = [{} for _ in rows]
        with progress_bar(len(rows), progress) as bar:
            for indices in self._batches(rows, batch_size):
                outputs = self.run([rows[index] for index in indices], names, length)
                for position, index in enumerate(indices):
                    results[index] = {name: value[position] for name, value in outputs.items()}
                bar.update(len(indices))
        return results

    def unpadded(self, name: str, value: np.ndarray, batch: Batch, row: int) -> np.ndarray:
        """One row's part of an output, without padded positions. The batch axis may follow an axis of layers."""
        value = np.asarray(value)
        axes = (axis for axis in (0, 1) if self._follows(name, value, axis, len(batch.mask), self.batch_size))
        if (axis := next(axes, None)) is None:
            return value
        part = value.take(row, axis)
        return part.compress(batch.mask[row], axis) if self._has_tokens(name, value, batch, axis + 1) else part

    def _filled(self, rows: Sequence[Row]) -> list[Row]:
        return [*rows, *[rows[0]] * ((self.batch_size or 0) - len(rows))]

    def _has_tokens(self, name: str, value: np.ndarray, batch: Batch, axis: int) -> bool:
        fits = self._follows(name, value, axis, batch.mask.shape[1], self.length)
        return fits and (value.ndim > 2 or bool(SPAN_NAME.search(name)))

    def _follows(self, name: str, value: np.ndarray, axis: int, size: int, fixed_size: int | None) -> bool:
        """Whether this axis of an output has the size of an input's axis, and not by chance."""
        declared = self.outputs[name]
        return value.shape[axis : axis + 1] == (size,) and (not declared.rank or declared[axis] in (None, fixed_size))

    def _batches(self, rows: Sequence[Tokens], batch_size: int) -> Iterator[list[int]]:
        batch_size = self.batch_size or batch_size
        order = sorted(range(len(rows)), key=lambda index: -len(rows[index]))
        # A model with no mask would read padding as text.
        may_pad = self.takes_mask or self.length is not None
        for _, group in itertools.groupby(order, key=lambda index: may_pad or -len(rows[index])):
            while indices := list(itertools.islice(group, batch_size)):
                yield indices

    def _outputs_of_rank(self, rank: int) -> list[str]:
        outputs = self._signature.outputs
        return [
            name for name, output in outputs.items() if output.dtype.is_floating and output.shape.rank in (rank, None)
        ]

    def _no_such_output(self, what: str, advice: str) -> RefusalError:
        outputs = ", ".join(f"{name} {shape}" for name, shape in self.outputs.items())
        return RefusalError(f"cannot find {what} among the outputs of {self.path}: {outputs}. Give {advice}.")


def progress_bar(total: int, shown: bool = True) -> tqdm:
    """On standard error; a log file gets few updates."""
    interval = 0.1 if sys.stderr.isatty() else 30
    return tqdm(total=total, disable=not shown, mininterval=interval, maxinterval=max(interval, 10), unit="row")
