"""The error that the library raises for input it will not work on."""

from model_modifier_runtime.errors import RefusalError

__all__ = ["RefusalError", "first_line"]


def first_line(error: Exception) -> str:
    """Another library's message, short enough to quote in a refusal."""
    return str(error).strip().partition("\n")[0]
