import pytest

from model_modifier.match import repair


@pytest.fixture
def no_repairs(monkeypatch):
    """For tests that do not read a refusal's reason, most of whose time would go into finding it."""
    monkeypatch.setattr(repair, "_BUDGET", 0)
