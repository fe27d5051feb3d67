"""The settings that `configure` takes."""

from model_modifier.op.settings import Settings

__all__ = ["Settings"]
