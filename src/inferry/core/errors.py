"""The errors that a client can get. The class says whose fault it was; `net.status` maps it to the wire."""

import difflib
import enum
import math
from collections.abc import Iterable, Mapping
from typing import Self, TypeVar

_T = TypeVar("_T")


class ErrorTag(enum.IntFlag):
    """What code may need to know about an error beyond its class, so that it never has to read the message."""

    NONE = 0
    #: The request names a model, method, input, output or parameter that does not exist, or omits a required input.
    WRONG_NAME = enum.auto()
    #: The request's parameters or requested outputs are wrong, whatever its rows.
    OPTIONS = enum.auto()
    #: The body is valid JSON, but does not have the structure that the route expects.
    STRUCTURE = enum.auto()
    #: The model raised an exception of a kind that input of the wrong shape or datatype often causes.
    MODEL_DATA = enum.auto()
    #: The request is well formed, but lacks a column or does not have the shape that the model's signature declares.
    SIGNATURE = enum.auto()
    UNKNOWN_OPTION = WRONG_NAME | OPTIONS


class Error(Exception):
    """The base of every error that Inferry reports. Its message is meant for the client."""

    tags = ErrorTag.NONE

    def tagged(self, tags: ErrorTag) -> Self:
        self.tags = tags
        return self


class InvalidInput(Error):
    """The request breaks the protocol or the model's signature. A model may raise it too."""


class BadRow(InvalidInput):
    """A model refuses one row of a request. A protocol may name that row in its own way, such as by its line."""

    def __init__(self, cause: str, row: int = 0, rows: int = 1, column: str = "") -> None:
        """With a `column`, the model would refuse any row that has this row's value in that column."""
        super().__init__(cause, row, rows, column)
        self.cause, self.row, self.rows, self.column = cause, row, rows, column

    def __str__(self) -> str:
        return f"row {self.row} (counting from 0): {self.cause}" if self.rows > 1 else self.cause

    def moved_to(self, row: int, rows: int) -> "BadRow":
        """Return the same error for a larger table, of which the rejected table was a part."""
        return BadRow(self.cause, row, rows, self.column)


class TooLarge(Error):
    """The request is over a size limit."""


class Unauthenticated(Error):
    """The request has no key, or a wrong one."""


class Forbidden(Error):
    """The client may not do this."""


class NotFound(Error):
    """There is no such model, version or route."""


class Conflict(Error):
    """The thing to be created exists already."""


class Unsupported(Error):
    """The request is well formed, but asks for something that the server or the model lacks."""


class Unavailable(Error):
    """The request was not run and may be sent again: a full queue, a model not ready, a server stopping."""


class RateLimited(Unavailable):
    """The client's key is over its rate limit."""

    def __init__(self, message: str, wait_s: float = 1.0) -> None:
        super().__init__(message)
        self.wait_s = wait_s


class Interrupted(Unavailable):
    """Unlike its base, the request had started. The wire leaves out the invitation to send it again."""


class DeadlineExceeded(Error):
    """Time ran out."""


class ModelError(Error):
    """The model raised, crashed or broke its own signature."""


class LoadError(Error):
    """A model cannot be found, read or loaded."""


class ConfigError(LoadError):
    """A model's configuration file is invalid, so no load was attempted."""


class Cancelled(Error):
    """The model has abandoned the request."""


class Unknown(Error):
    """The model has reported an error without a more specific code."""


ERRORS_BY_NAME: dict[str, type[Error]] = {kind.__name__: kind for kind in Error.__subclasses__()}


def look_up(table: Mapping[type, _T], kind: type, default: _T) -> _T:
    """Return the table's entry for an error class, or else for its nearest base class."""
    return next((table[base] for base in kind.__mro__ if base in table), default)


def name_of(error: Error) -> str:
    """Return the name of the public class that an error belongs to."""
    return next((kind.__name__ for kind in type(error).__mro__ if kind in ERRORS_BY_NAME.values()), "ModelError")


def show(value: object, limit: int = 80) -> str:
    """Quote a client's value for a message: on one line, and of bounded length."""
    if isinstance(value, dict | list):
        return "an object" if isinstance(value, dict) else "a list"
    if isinstance(value, int) and value.bit_length() > 256:
        return "a huge integer"
    text = repr(value[:limit] if isinstance(value, str | bytes) else value)
    return text if len(text) <= limit else f"{text[:limit]}..."


def suggest(name: str, known: Iterable[str], limit: int = 20, *, list_all: bool = True) -> str:
    """Return advice for an unknown name: the nearest known name, or else, with `list_all`, all of them."""
    names = list(known)
    by_case = {real.casefold(): real for real in names}
    if nearest := difflib.get_close_matches(name[:200].casefold(), by_case, n=1):
        return f"did you mean {show(by_case[nearest[0]])}?"
    if not list_all:
        return ""
    if not names:
        return "there are none"
    more = f" and {len(names) - limit} more" if len(names) > limit else ""
    return f"expected {', '.join(map(show, names[:limit]))}{more}"


def unknown_model(name: str, known: Iterable[str] = ()) -> NotFound:
    """Return the error for a request to a model that does not exist. It names the nearest of the `known` models."""
    advice = suggest(name, known, list_all=False)
    message = f"Request for unknown model: {show(name)} is not found{f'; {advice}' if advice else ''}"
    return NotFound(message).tagged(ErrorTag.WRONG_NAME)


def retry_after_s(error: Error) -> int | None:
    """Return when a request that was not run may be sent again, in whole seconds, or `None` for any other error."""
    if isinstance(error, RateLimited):
        return max(math.ceil(error.wait_s), 1)
    return 1 if type(error) is Unavailable else None
