"""The error by which the analysis declines one node or one match, and goes on with the rest."""


class UnsupportedError(Exception):
    """Its message says why: "one of its sizes is not known before it runs"."""
