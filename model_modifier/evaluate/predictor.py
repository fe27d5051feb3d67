"""Runs token sequences through a model, original or fused, whoever exported it."""

import itertools
import sys
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import TypeVar

import numpy as np
from tqdm import tqdm

from model_modifier.errors import RefusalError
from model_modifier.evaluate.inputs import TextInputs, find_inputs
from model_modifier.evaluate.session import Session
from model_modifier.evaluate.tokens import Batch, Tokens, pad
from model_modifier.model import Model, read_model
from model_modifier.op.node import precisions_in
from model_modifier_runtime import Model as Servable
from model_modifier_runtime import load
from model_modifier_runtime.folder import is_standalone
from model_modifier_runtime.roles import SPAN_NAME, class_output, floats_of_rank
from model_modifier_runtime.signature import Signature
from model_modifier_runtime.tokens import Text

Row = TypeVar("Row")


@dataclass(frozen=True)
class Wiring:
    """What the user says about a model whose names do not tell. `roles` is by input name."""

    signature: str | None = None
    roles: Mapping[str, str] = field(default_factory=dict)
    outputs: Sequence[str] = ()


def read_any(path: Path) -> Model | Servable:
    return load(path) if is_standalone(Path(path)) else read_model(path)


def precisions_of(model: Model | Servable) -> set[str]:
    """Of its fused layers."""
    return set(model.precisions if isinstance(model, Servable) else precisions_in(model))


class Predictor:
    def __init__(
        self, model: Path | Model | Servable, wiring: Wiring | None = None, pad_id: int = 0, pads_left: bool = False
    ) -> None:
        model = model if isinstance(model, Model | Servable) else read_any(model)
        self.path = model.path
        self._wiring = wiring or Wiring()
        self._source = model if isinstance(model, Servable) else Session(model)
        self._signatures: dict[tuple[str, ...], Signature] = {}
        signature = self._signature(self._wiring.outputs)
        self._inputs = find_inputs(model, signature, self._wiring.roles)
        self.pad_id, self.pads_left = pad_id, pads_left
        self.outputs = signature.outputs
        self.batch_size = self._inputs.fixed_size(0)
        self.length = self._inputs.fixed_size(1)
        self.takes_text = isinstance(self._inputs, TextInputs)
        self.takes_mask = self._inputs.takes_mask

    def max_length(self, asked: int | None, default: int) -> int:
        """The length at which to cut text."""
        if asked and self.length and asked > self.length:
            raise RefusalError(f"{self.path} takes exactly {self.length} tokens, so it cannot read {asked}")
        return asked or self.length or default

    def class_output(self) -> str:
        """The name of the output with a score for each class."""
        if name := class_output(self.outputs, were_chosen=bool(self._wiring.outputs)):
            return name
        raise self._no_such_output("class scores", "a classifier, and name its scores with --output NAME")

    def span_outputs(self) -> list[str]:
        """The names of the start and end logits, or of one output [batch, length, 2] that holds both."""
        flat = floats_of_rank(self.outputs, 2)
        named = [name for word in ("start", "end") for name in flat if SPAN_NAME.search(name) and word in name.lower()]
        stacked = [name for name in floats_of_rank(self.outputs, 3) if self.outputs[name].size(2) in (2, None)]
        for names, count in ((named, 2), (flat if self._wiring.outputs else [], 2), (stacked, 1)):
            if len(names) == count:
                return names
        raise self._no_such_output("answer spans", "a question-answering model, with --output START --output END")

    def token_output(self) -> str:
        """The name of the last layer's output [batch, length, hidden]."""
        names = floats_of_rank(self.outputs, 3)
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
        return self._signature(names or self.outputs).run([self._inputs.feeds(batch)])[0]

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
        return value.shape[axis : axis + 1] == (size,) and self.outputs[name].size(axis) in (None, fixed_size)

    def _batches(self, rows: Sequence[Tokens], batch_size: int) -> Iterator[list[int]]:
        batch_size = self.batch_size or batch_size
        order = sorted(range(len(rows)), key=lambda index: -len(rows[index]))
        # A model with no mask would read padding as text.
        may_pad = self.takes_mask or self.length is not None
        for _, group in itertools.groupby(order, key=lambda index: may_pad or -len(rows[index])):
            while indices := list(itertools.islice(group, batch_size)):
                yield indices

    def _signature(self, outputs: Iterable[str]) -> Signature:
        """One that computes only these outputs."""
        if (key := tuple(outputs)) not in self._signatures:
            source, name = self._source, self._wiring.signature
            self._signatures[key] = (
                source.signature(name, key) if isinstance(source, Session) else source.narrowed(name, key).signature
            )
        return self._signatures[key]

    def _no_such_output(self, what: str, advice: str) -> RefusalError:
        outputs = ", ".join(f"{name} {spec.shape}" for name, spec in self.outputs.items())
        return RefusalError(f"cannot find {what} among the outputs of {self.path}: {outputs}. Give {advice}.")


def progress_bar(total: int, shown: bool = True) -> tqdm:
    """On standard error; a log file gets few updates."""
    interval = 0.1 if sys.stderr.isatty() else 30
    return tqdm(total=total, disable=not shown, mininterval=interval, maxinterval=max(interval, 10), unit="row")
