"""The error that the library raises for input it will not work on."""


class RefusalError(Exception):
    """The request cannot be met and nothing was written. The message names the cause and the next step."""
