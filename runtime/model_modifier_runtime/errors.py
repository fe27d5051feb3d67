"""The errors that are raised for input that will not be worked on."""


class RefusalError(Exception):
    """The request cannot be met and nothing was written. The message names the cause and the next step."""


class ModelError(RefusalError, ValueError):
    """The model is missing, damaged, or of a format that this release does not know."""


class InputError(RefusalError, ValueError):
    """The model cannot take this input."""
