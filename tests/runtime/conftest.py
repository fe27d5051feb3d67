from functools import cache

import pytest

from model_modifier import hub
from model_modifier.replace import replace
from tests.evaluate.tiny import save_pretrained

KINDS = {
    "classifier": ("classification", hub.Variant(), {"id2label": {0: "dull", 1: "lovely"}}),
    "embedder": ("none", hub.Variant(pooling="mean"), {}),
    "answerer": ("question-answering", hub.Variant(), {}),
}


@pytest.fixture(scope="session")
def models(tmp_path_factory):
    """`models(kind)` is a tiny export of `transformers`; with options, it is what `replace` makes of that."""

    @cache
    def model(kind, **options):
        folder = tmp_path_factory.mktemp(kind)
        if options:
            replace(model(kind), folder / "model", check=False, **options)
        else:
            head, variant, config = KINDS[kind]
            hub.save(*save_pretrained(folder / "pretrained", head, **config), folder / "model", variant, record="{}")
        return folder / "model"

    return model


@pytest.fixture(scope="session")
def classifier(models):
    return models("classifier", standalone=True)


@pytest.fixture(scope="session")
def embedder(models):
    return models("embedder", standalone=True, quantization=True)
