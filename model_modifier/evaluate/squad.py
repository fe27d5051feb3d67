"""Reads SQuAD 1.1 and 2.0, and scores answers by the rules of its official evaluation."""

import re
import string
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from model_modifier.errors import RefusalError
from model_modifier.model.text_files import read_json

_NO_PUNCTUATION = str.maketrans("", "", string.punctuation)


@dataclass(frozen=True)
class Question:
    id: str
    text: str
    context: str
    answers: tuple[str, ...]


@dataclass(frozen=True)
class Answer:
    """The best span, and by how much the model prefers giving no answer to it."""

    text: str
    null_odds: float

    def final_text(self, may_abstain: bool) -> str:
        return "" if may_abstain and self.null_odds > 0 else self.text


@dataclass(frozen=True)
class Squad:
    """`may_abstain` marks version 2.0, where a question may have no answer."""

    questions: Sequence[Question]
    may_abstain: bool

    def sample(self, count: int) -> "Squad":
        """`count` questions at even steps through the file; 0 means all."""
        total = len(self.questions)
        count = min(count or total, total)
        return Squad([self.questions[index * total // count] for index in range(count)], self.may_abstain)


def read_squad(path: Path) -> Squad:
    document = read_json(path)
    questions: dict[str, Question] = {}
    for place, question in _questions(document, path):
        if questions.setdefault(question.id, question) is not question:
            raise RefusalError(f"{place}: an earlier question has the id {question.id!r} too")
    if not questions:
        raise RefusalError(f"{path} holds no questions")
    is_version_2 = str(document.get("version")).lower().lstrip("v").startswith("2")
    return Squad(list(questions.values()), is_version_2 or not all(one.answers for one in questions.values()))


def score(data: Squad, answers: Sequence[Answer]) -> dict[str, float]:
    """Percentages under their official names. `best_*` is at the threshold on `null_odds` that suits this data best."""
    answerable = np.array([bool(question.answers) for question in data.questions])
    groups = {"": np.ones_like(answerable), "HasAns_": answerable, "NoAns_": ~answerable}
    null_odds = np.array([answer.null_odds for answer in answers])
    pairs = list(zip(data.questions, answers, strict=True))
    given = np.array([_match(question, answer.final_text(data.may_abstain)) for question, answer in pairs])
    forced = np.array([_match(question, answer.text) for question, answer in pairs])

    scores: dict[str, float] = {}
    for prefix, members in groups.items():
        if members.any():
            exact, f1 = (100 * given[members].mean(axis=0)).tolist()
            scores |= {f"{prefix}exact": exact, f"{prefix}f1": f1, f"{prefix}total": int(members.sum())}
    for name, matches in zip(("exact", "f1"), forced.T, strict=True):
        scores[f"best_{name}"], scores[f"best_{name}_thresh"] = _best_threshold(matches, answerable, null_odds)
    return scores


def _questions(document: Any, path: Path) -> Iterator[tuple[str, Question]]:
    for article_place, article in _items(document, "data", f"{path}: $"):
        for paragraph_place, paragraph in _items(article, "paragraphs", article_place):
            context = _text(paragraph, "context", paragraph_place)
            for place, entry in _items(paragraph, "qas", paragraph_place):
                answers = tuple(_text(answer, "text", where) for where, answer in _items(entry, "answers", place))
                identifier = str(entry["id"]) if isinstance(entry.get("id"), int) else _text(entry, "id", place)
                yield place, Question(identifier, _text(entry, "question", place), context, answers)


def _items(parent: Any, key: str, place: str) -> list[tuple[str, Any]]:
    if not isinstance(parent, dict) or not isinstance(parent.get(key), list):
        raise RefusalError(f"{place}: expected a list named {key!r}, as in SQuAD's files")
    return [(f"{place}.{key}[{index}]", item) for index, item in enumerate(parent[key])]


def _text(parent: Any, key: str, place: str) -> str:
    if not isinstance(parent, dict) or not isinstance(parent.get(key), str) or not parent[key].strip():
        raise RefusalError(f"{place}: expected a text named {key!r}, as in SQuAD's files")
    return parent[key]


def _words(text: str) -> list[str]:
    return re.sub(r"\b(a|an|the)\b", " ", text.lower().translate(_NO_PUNCTUATION)).split()


def _match(question: Question, text: str) -> tuple[float, float]:
    """Exact match and F1, each against the gold answer that suits it best."""
    words = _words(text)
    golds = [gold for gold in map(_words, question.answers) if gold]
    if not golds:
        return float(not words), float(not words)
    f1s = (2 * (Counter(gold) & Counter(words)).total() / (len(gold) + len(words)) for gold in golds)
    return float(words in golds), max(f1s)


def _best_threshold(matches: np.ndarray, answerable: np.ndarray, null_odds: np.ndarray) -> tuple[float, float]:
    """Starts from answering nothing, and takes up the questions in order of confidence."""
    order = np.argsort(null_odds, kind="stable")
    gains = np.where(answerable, matches, -1.0)[order]
    totals = (~answerable).sum() + np.concatenate([[0.0], np.cumsum(gains)])
    best = int(totals.argmax())
    return float(100 * totals[best] / len(matches)), float(null_odds[order[best - 1]]) if best else 0.0
