"""An error in a form that can be sent between processes and stored."""

import msgspec

from inferry.core.errors import ERRORS_BY_NAME, BadRow, Error, ErrorTag, ModelError, name_of


class Failure(msgspec.Struct, array_like=True, gc=False):
    """The reason why a request has no result."""

    #: The name of a public class in `core.errors`.
    error: str
    message: str
    #: The traceback goes to the log. A client sees it only under `--debug`.
    traceback: str = ""
    #: The value of an `ErrorTag`.
    tags: int = 0
    #: The arguments of a `BadRow`, if the error is one.
    bad_row: tuple[str, int, int, str] | None = None
    #: If the worker cannot continue after this error, the reason for its `FatalExit`.
    fatal_cause: str | None = None

    @classmethod
    def of(cls, error: Error) -> "Failure":
        bad_row = (error.cause, error.row, error.rows, error.column) if isinstance(error, BadRow) else None
        return cls(name_of(error), str(error), tags=int(error.tags), bad_row=bad_row)

    def exception(self) -> Error:
        if self.bad_row is not None:
            return BadRow(*self.bad_row)
        return ERRORS_BY_NAME.get(self.error, ModelError)(self.message).tagged(ErrorTag(self.tags))
