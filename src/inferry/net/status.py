"""The one place where errors become HTTP statuses and gRPC codes."""

from inferry.core import errors
from inferry.core.errors import Error
from inferry.core.logs import logger
from inferry.net.limits import MAX_HEADER_BYTES, MAX_HEADER_COUNT


class MethodNotAllowed(Error):
    """The route exists, but does not take this HTTP method."""

    def __init__(self, method: str, allowed: list[str]) -> None:
        super().__init__(f"this route takes {' or '.join(allowed)}, not {errors.show(method)}")
        self.allowed = allowed


class TooSlow(Error):
    """The client did not send its request in time."""


class HeadersTooLarge(errors.TooLarge):
    """The request's headers are too many or too long."""


_INTERNAL = (500, 13)
_STATUSES: dict[type, tuple[int, int]] = {
    errors.InvalidInput: (400, 3),  # INVALID_ARGUMENT
    errors.Cancelled: (400, 1),  # CANCELLED
    errors.Unknown: (400, 2),  # UNKNOWN
    errors.Unauthenticated: (401, 16),  # UNAUTHENTICATED
    errors.Forbidden: (403, 7),  # PERMISSION_DENIED
    errors.NotFound: (404, 5),  # NOT_FOUND
    MethodNotAllowed: (405, 12),  # UNIMPLEMENTED
    TooSlow: (408, 4),  # DEADLINE_EXCEEDED
    errors.Conflict: (409, 6),  # ALREADY_EXISTS
    errors.TooLarge: (413, 8),  # RESOURCE_EXHAUSTED
    errors.LoadError: (424, 9),  # FAILED_PRECONDITION
    errors.RateLimited: (429, 8),  # RESOURCE_EXHAUSTED
    HeadersTooLarge: (431, 8),  # RESOURCE_EXHAUSTED
    errors.Unsupported: (501, 12),  # UNIMPLEMENTED
    errors.Unavailable: (503, 14),  # UNAVAILABLE
    errors.DeadlineExceeded: (504, 4),  # DEADLINE_EXCEEDED
}


def headers_too_large() -> Error:
    return HeadersTooLarge(f"the request's headers are over {MAX_HEADER_BYTES} bytes or {MAX_HEADER_COUNT} fields")


def is_servers_fault(kind: type) -> bool:
    return errors.look_up(_STATUSES, kind, _INTERNAL)[0] >= 500


def http_status(error: Error) -> int:
    return errors.look_up(_STATUSES, type(error), _INTERNAL)[0]


def grpc_code(error: Error) -> int:
    return errors.look_up(_STATUSES, type(error), _INTERNAL)[1]


def for_client(error: Exception) -> Error:
    """Return the error to show the client. Any exception but an `Error` is a fault in the server, and is logged."""
    if isinstance(error, Error):
        return error
    logger.error("internal error", exc_info=error)
    return Error("internal error; the server's log has the cause")
