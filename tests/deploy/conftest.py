from dataclasses import dataclass
from pathlib import Path

import pytest

from model_modifier import hub
from model_modifier.replace import replace
from tests.evaluate.tiny import save_pretrained


@dataclass(frozen=True)
class Classifier:
    stock: Path
    fused: Path


@pytest.fixture(scope="session")
def tiny_classifier(tmp_path_factory):
    folder = tmp_path_factory.mktemp("deploy")
    model, tokenizer = save_pretrained(folder / "pretrained", "classification")
    hub.save(model, tokenizer, folder / "stock", hub.Variant(), record="{}")
    replace(folder / "stock", folder / "fused")
    return Classifier(folder / "stock", folder / "fused")
