"""The error by which the analysis declines one node or one match, and goes on with the rest."""


class UnsupportedError(Exception):
    """Its message, if it has one, says why: "it computes in float16"."""


INAPPLICABLE = (UnsupportedError, LookupError, TypeError, ValueError)
"""What a rule raises for a node that it cannot describe, be it unusual or malformed."""
