"""From texts to a signature's inputs, and from its outputs back to each text."""

import itertools
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property

import numpy as np
import tokenizers

from model_modifier_runtime import roles
from model_modifier_runtime.errors import InputError, ModelError
from model_modifier_runtime.folder import Contents
from model_modifier_runtime.signature import Arrays, Signature
from model_modifier_runtime.tokens import Text, Tokenizer, Tokens, pad

_TOKENS_AT_ONCE = 4096


@dataclass(frozen=True)
class TextSettings:
    """What the model's other files said, and tokenizer.json cannot."""

    labels: Sequence[str] = ()
    problem_type: str | None = None
    """As in the config.json of `transformers`."""
    split_special_tokens: bool = False


@dataclass(frozen=True)
class Plan:
    """Some texts as batches."""

    rows: Sequence[Tokens]
    groups: Sequence[Sequence[int]]
    """For each batch, which of `rows` it starts with."""
    batches: Sequence[Arrays]
    pads_left: bool

    @property
    def tokens(self) -> int:
        return sum(map(len, self.rows))

    def gathered(self, results: Sequence[Arrays], name: str, is_per_token: bool = False) -> np.ndarray:
        """One output of all batches, in the order of the texts. Each text's tokens come first, and then zeros."""
        first = results[0][name]
        shape = (max(map(len, self.rows)), *first.shape[2:]) if is_per_token else first.shape[1:]
        output = np.zeros((len(self.rows), *shape), first.dtype)
        for group, result in zip(self.groups, results, strict=True):
            for index, row in zip(group, result[name], strict=False):
                if is_per_token:
                    length = len(self.rows[index])
                    output[index, :length] = row[-length:] if self.pads_left else row[:length]
                else:
                    output[index] = row
        return output


class Reader:
    def __init__(
        self, signature: Signature, inputs: roles.Inputs, tokenizer: Tokenizer, settings: TextSettings
    ) -> None:
        self.signature, self.tokenizer = signature, tokenizer
        self._inputs, self._settings = inputs, settings
        self._fixed_rows, self._fixed_length = inputs.fixed_size(0), inputs.fixed_size(1)
        self.max_length = min(tokenizer.max_length, self._fixed_length or tokenizer.max_length)

    @classmethod
    def of_stored(cls, contents: Contents, signature: Signature) -> "Reader":
        found = roles.find_roles("the model", signature.inputs, {}, "give it token ids, and not text")
        tokenizer = Tokenizer(stored_pipeline(contents))
        return cls(signature, roles.Inputs(signature.inputs, found), tokenizer, TextSettings(**contents.text or {}))

    def outputs(
        self, texts: Sequence[Text], max_length: int | None = None, rows_at_once: int | None = None
    ) -> dict[str, np.ndarray]:
        if isinstance(texts, str) or not len(texts) or not all(map(_is_text, texts)):
            raise InputError("Give a list of one or more texts, each a string or a pair of strings.")
        plan = self.plan(texts, max_length, rows_at_once)
        results = self.signature.run(plan.batches)
        return {name: plan.gathered(results, name, self.is_per_token(name)) for name in self.signature.outputs}

    def plan(
        self,
        texts: Sequence[Text],
        max_length: int | None = None,
        rows_at_once: int | None = None,
        tokens_at_once: int = _TOKENS_AT_ONCE,
    ) -> Plan:
        if max_length and self._fixed_length and max_length > self._fixed_length:
            raise InputError(f"The model takes exactly {self._fixed_length} tokens, so it cannot read {max_length}.")
        rows = self.tokenizer.encode(texts, max_length or self.max_length)
        if not all(map(len, rows)):
            raise InputError("A text has no tokens.")
        groups = list(self._groups(rows, self._fixed_rows or rows_at_once or len(rows), tokens_at_once))
        batches = [self._feeds([rows[index] for index in group]) for group in groups]
        return Plan(rows, groups, batches, self.tokenizer.pads_left)

    def is_per_token(self, name: str) -> bool:
        spec = self.signature.outputs[name]
        has_more_axes = len(spec.shape or ()) > 2 or bool(roles.SPAN_NAME.search(name))
        is_as_long = spec.size(1) == self._fixed_length and (has_more_axes or self._fixed_length is None)
        return len(spec.shape or ()) > 1 and is_as_long

    @cached_property
    def embedding_output(self) -> str:
        advice = "Export it with --pooling, or keep only the one that you mean with `replace --outputs NAME`"
        return self._found(roles.embedding_output(self.signature.outputs), "an embedding", advice)

    @cached_property
    def class_output(self) -> str:
        advice = "Serve a classifier or a cross-encoder"
        return self._found(roles.class_output(self.signature.outputs), "class scores", advice)

    def labels(self, count: int) -> Sequence[str]:
        known = self._settings.labels
        return known if len(known) == count else [f"LABEL_{index}" for index in range(count)]

    def probabilities(self, scores: np.ndarray) -> np.ndarray:
        """As `transformers` makes them from logits. An output of another name may hold probabilities already."""
        problem = self._settings.problem_type
        if "logit" not in self.class_output.lower() or problem == "regression":
            return scores
        if scores.shape[1] == 1 or problem == "multi_label_classification":
            return np.exp(-np.logaddexp(0, -scores.astype(float)))
        exponentials = np.exp(scores.astype(float) - scores.max(axis=1, keepdims=True))
        return exponentials / exponentials.sum(axis=1, keepdims=True)

    def _found(self, name: str | None, what: str, advice: str) -> str:
        if name is None or self.is_per_token(name):
            raise InputError(f"None of the model's outputs ({', '.join(self.signature.outputs)}) is {what}. {advice}.")
        return name

    def _groups(self, rows: Sequence[Tokens], most_rows: int, most_tokens: int) -> Iterator[list[int]]:
        """Rows of different lengths share a batch only where that saves calls, and the padding cannot matter."""
        saves_calls = not self.signature.merges and self._inputs.takes_mask and not self.tokenizer.pads_left
        may_pad = saves_calls or self._fixed_length is not None
        order = sorted(range(len(rows)), key=lambda index: -len(rows[index]))
        for _, group in itertools.groupby(order, key=lambda index: 0 if may_pad else len(rows[index])):
            for first in group:
                fitting = self._fixed_rows or most_tokens // (self._fixed_length or len(rows[first]))
                yield [first, *itertools.islice(group, max(min(most_rows, fitting), 1) - 1)]  # noqa: B031

    def _feeds(self, rows: Sequence[Tokens]) -> Arrays:
        spare = [rows[0]] * ((self._fixed_rows or 0) - len(rows))
        padded = pad([*rows, *spare], self.tokenizer.pad_id, self._fixed_length, self.tokenizer.pads_left)
        return self._inputs.feeds(padded)


def stored_pipeline(contents: Contents) -> tokenizers.Tokenizer:
    try:
        pipeline = tokenizers.Tokenizer.from_buffer(contents.tokenizer)
        pipeline.encode_special_tokens = TextSettings(**contents.text or {}).split_special_tokens
    except Exception as error:  # tokenizers raises nothing more specific
        raise ModelError(f"The model's tokenizer cannot be read ({error}). Upgrade `tokenizers`.") from error
    return pipeline


def _is_text(text: object) -> bool:
    is_pair = isinstance(text, tuple | list) and len(text) == 2 and all(isinstance(part, str) for part in text)
    return is_pair or isinstance(text, str)
