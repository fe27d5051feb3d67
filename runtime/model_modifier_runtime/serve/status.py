"""Why a request failed, in the terms of gRPC and of HTTP."""

import enum
import logging
import traceback

from model_modifier_runtime.errors import InputError, RefusalError

log = logging.getLogger("model_modifier_runtime.serve")


class Status(enum.Enum):
    """gRPC's code, and the HTTP status that TensorFlow Serving gives for it."""

    OK = ("OK", 200)
    ABANDONED = ("CANCELLED", 499)
    INVALID = ("INVALID_ARGUMENT", 400)
    NO_SUCH_SIGNATURE = ("FAILED_PRECONDITION", 400)
    UNAUTHENTICATED = ("UNAUTHENTICATED", 401)
    NOT_FOUND = ("NOT_FOUND", 404)
    TOO_SLOW = ("DEADLINE_EXCEEDED", 408)
    TOO_LARGE = ("RESOURCE_EXHAUSTED", 413)
    BUSY = ("RESOURCE_EXHAUSTED", 429)
    INTERNAL = ("INTERNAL", 500)
    UNIMPLEMENTED = ("UNIMPLEMENTED", 501)
    UNAVAILABLE = ("UNAVAILABLE", 503)

    def __init__(self, grpc: str, http: int) -> None:
        self.grpc, self.http = grpc, http


class RequestError(RefusalError):
    def __init__(self, status: Status, message: str) -> None:
        super().__init__(message)
        self.status = status


def explain(error: Exception) -> tuple[Status, str]:
    """What to tell the client. A fault of the server's is logged without its message, which may quote the request."""
    message = str(error)[:1000].encode(errors="backslashreplace").decode()
    if isinstance(error, RequestError):
        return error.status, message
    if isinstance(error, InputError):
        return Status.INVALID, message
    log.error("%s in a request:\n%s", type(error).__name__, "".join(traceback.format_tb(error.__traceback__)))
    return Status.INTERNAL, message if isinstance(error, RefusalError) else f"The server failed: {type(error).__name__}"
