from dataclasses import dataclass
from pathlib import Path
from typing import Any

import pytest

from tests.evaluate.tiny import save_pretrained


@dataclass(frozen=True)
class Pretrained:
    """A tiny model's folder, and what `transformers` itself makes of a text."""

    folder: Path
    model: Any
    tokenizer: Any

    def __call__(self, texts, bare=False, **options):
        model = self.model.bert if bare else self.model
        return model(dict(self.tokenizer(texts, return_tensors="tf", **{"padding": True} | options)))


@pytest.fixture(autouse=True)
def cache(request, tmp_path_factory, monkeypatch):
    """The quick tests share one cache, so that each model is exported once. The slow ones use the real one."""
    if not request.node.get_closest_marker("slow"):
        monkeypatch.setenv("MODEL_MODIFIER_CACHE", str(tmp_path_factory.getbasetemp() / "examples-cache"))


def pretrained(tmp_path_factory, head, **config):
    folder = tmp_path_factory.mktemp(head)
    return Pretrained(folder, *save_pretrained(folder, head, **config))


@pytest.fixture(scope="session")
def classifier(tmp_path_factory):
    """Its classes stand in the opposite order to SST-2's."""
    return pretrained(tmp_path_factory, "classification", id2label={0: "POSITIVE", 1: "NEGATIVE"})


@pytest.fixture(scope="session")
def reader(tmp_path_factory):
    return pretrained(tmp_path_factory, "question-answering")
