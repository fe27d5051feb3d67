"""The error that the library raises for input it will not work on."""


class RefusalError(Exception):
    """The request cannot be met and nothing was written. The message names the cause and the next step."""


def first_line(error: Exception) -> str:
    """Another library's message, short enough to quote in a refusal."""
    return str(error).strip().partition("\n")[0]
