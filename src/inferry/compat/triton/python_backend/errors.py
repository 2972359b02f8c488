"""`TritonError`, and its conversion to and from Inferry's errors."""

import enum
from typing import ClassVar

from inferry.compat.triton.python_backend.values import text
from inferry.core.errors import Error, name_of
from inferry.core.failure import Failure


class _Code(enum.IntEnum):
    """Triton's error codes."""

    UNKNOWN = 0
    INTERNAL = 1
    NOT_FOUND = 2
    INVALID_ARG = 3
    UNAVAILABLE = 4
    UNSUPPORTED = 5
    ALREADY_EXISTS = 6
    CANCELLED = 7


#: The name of Inferry's error class for each code, in the order of the codes.
_CLASSES = ("Unknown", "ModelError", "NotFound", "InvalidInput", "Unavailable", "Unsupported", "Conflict", "Cancelled")


class TritonError:
    """An error value to put in a response, not an exception. Its code selects the status that the client gets."""

    UNKNOWN: ClassVar = _Code.UNKNOWN
    INTERNAL: ClassVar = _Code.INTERNAL
    NOT_FOUND: ClassVar = _Code.NOT_FOUND
    INVALID_ARG: ClassVar = _Code.INVALID_ARG
    UNAVAILABLE: ClassVar = _Code.UNAVAILABLE
    UNSUPPORTED: ClassVar = _Code.UNSUPPORTED
    ALREADY_EXISTS: ClassVar = _Code.ALREADY_EXISTS
    CANCELLED: ClassVar = _Code.CANCELLED

    def __init__(self, message: str | bytes, code: int = _Code.INTERNAL) -> None:
        raw = message if isinstance(message, str | bytes | bytearray) else str(message)
        self._message, self._code = text("message", raw, "backslashreplace"), _Code(code)

    def message(self) -> str:
        return self._message

    def code(self) -> int:
        return self._code

    def __repr__(self) -> str:
        return f"TritonError({self._message!r}, {self._code.name})"


def to_failure(error: TritonError) -> Failure:
    return Failure(_CLASSES[error.code()], text("message", error.message(), "backslashreplace"))


def from_error(error: Error) -> TritonError:
    kind = {"TooLarge": "InvalidInput", "DeadlineExceeded": "Unavailable"}.get(name_of(error), name_of(error))
    return TritonError(str(error), _CLASSES.index(kind) if kind in _CLASSES else _Code.INTERNAL)
