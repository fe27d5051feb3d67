"""Cuts questions and their contexts into sliding windows, and finds each answer in a model's logits."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass

import numpy as np
import tokenizers
from numpy.lib.stride_tricks import sliding_window_view

from model_modifier.errors import RefusalError
from model_modifier.evaluate.squad import Answer, Question
from model_modifier.evaluate.tokens import Tokenizer, Tokens

# The settings of Google's run_squad.py, which published scores use.
WINDOW_STEP = 128
MAX_QUESTION_LENGTH = 64
MAX_ANSWER_LENGTH = 30

MIN_WINDOW_LENGTH = 16


@dataclass(frozen=True)
class Window:
    """A question with a part of its context, which starts at token `context_start`.

    `offsets` holds the first and the end character of each of that part's tokens.
    """

    question: int
    tokens: Tokens
    context_start: int
    offsets: np.ndarray


def make_windows(tokenizer: Tokenizer, questions: Sequence[Question], length: int) -> list[Window]:
    if length < MIN_WINDOW_LENGTH:
        raise RefusalError(
            f"a length of {length} is too short for a question and its context: use {MIN_WINDOW_LENGTH}+"
        )
    windows: list[Window] = []
    encodings = tokenizer.encodings([(question.text.strip(), question.context) for question in questions])
    for index, encoding in enumerate(encodings):
        if 1 not in encoding.sequence_ids:
            raise RefusalError(f"the context of question {questions[index].id} has no tokens")
        windows += _slide(index, encoding, length)
    return windows


def stack_span_logits(outputs: Mapping[str, np.ndarray]) -> np.ndarray:
    """float32 [tokens, 2], from a row's start and end logits or from its one output that holds both."""
    return np.column_stack(list(outputs.values())).astype(np.float32, order="C")


def find_answers(
    questions: Sequence[Question], windows: Sequence[Window], logits: Sequence[np.ndarray]
) -> list[Answer]:
    """`logits` has an array [tokens, 2] for each window: how well each token would start and end the answer."""
    spans: list[list[tuple[float, str]]] = [[] for _ in questions]
    null_scores: list[list[float]] = [[] for _ in questions]
    for window, window_logits in zip(windows, logits, strict=True):
        question = questions[window.question]
        context_logits = window_logits[window.context_start : window.context_start + len(window.offsets)]
        if not np.isfinite(context_logits).all():
            raise RefusalError(f"the model's logits for question {question.id} are not all finite")
        span_score, first, last = _best_span(context_logits)
        text = question.context[window.offsets[first, 0] : window.offsets[last, 1]].strip()
        spans[window.question].append((span_score, text))
        null_scores[window.question].append(float(window_logits[0].sum()))
    return [Answer(text, min(nulls) - best) for (best, text), nulls in zip(map(max, spans), null_scores, strict=True)]


def _slide(question: int, encoding: tokenizers.Encoding, length: int) -> Iterator[Window]:
    ids, segments, offsets = np.array(encoding.ids), np.array(encoding.type_ids), np.array(encoding.offsets)
    owners = np.array(encoding.sequence_ids, float)  # NaN for special tokens
    context = np.flatnonzero(owners == 1)
    question_excess = np.flatnonzero(owners == 0)[min(MAX_QUESTION_LENGTH, length // 2) :]
    before = np.delete(np.arange(context[0]), question_excess)
    after = np.arange(context[-1] + 1, len(ids))
    room = length - len(before) - len(after)
    step = min(WINDOW_STEP, room // 2)
    for start in range(0, max(len(context) - room, 0) + step, step):
        part = context[start : start + room]
        kept = np.concatenate([before, part, after])
        yield Window(question, Tokens(ids[kept].tolist(), segments[kept].tolist()), len(before), offsets[part])


def _best_span(logits: np.ndarray) -> tuple[float, int, int]:
    """The score, first token and last token of the best span that is not too long."""
    ends = np.pad(logits[:, 1], (0, MAX_ANSWER_LENGTH - 1), constant_values=-np.inf)
    scores = logits[:, :1] + sliding_window_view(ends, MAX_ANSWER_LENGTH)
    first, extent = divmod(int(scores.argmax()), MAX_ANSWER_LENGTH)
    return float(scores[first, extent]), first, first + extent
