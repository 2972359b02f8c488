"""Turns a model's exceptions into a message for the client and a traceback for the log."""

import traceback
from pathlib import Path

from msgspec.structs import replace

from inferry.authoring.hints import is_instance_of
from inferry.core.errors import Error, ErrorTag, InvalidInput
from inferry.core.failure import Failure
from inferry.core.fatal_errors import fatal_cause
from inferry.core.settings import ModelSpec
from inferry.workers import forks

_INFERRY_FOLDER = str(Path(__file__).parents[1])
#: An array of the wrong shape or datatype causes these errors, whereas a misspelt name or a missing package does not.
_DATA_ERRORS = {"ValueError", "IndexError", "KeyError", "TypeError", "AxisError", "RuntimeError", "AssertionError"}


def describe(error: BaseException) -> Failure:
    """Convert an exception to a `Failure`. In a process that the model has forked, exit that process instead."""
    if forks.in_child:
        forks.exit_child(error)
    if is_instance_of(error, "starlette.exceptions", "HTTPException") and vars(error)["status_code"] < 500:
        error = InvalidInput(str(vars(error)["detail"]))  # This is how a function from a FastAPI app refuses a request.
    if isinstance(error, Error):
        failure = Failure.of(error)
    else:
        summary = traceback.TracebackException.from_exception(error)
        summary.stack[:] = [frame for frame in summary.stack if _is_user_code(frame.filename)]
        tags = ErrorTag.MODEL_DATA if type(error).__name__ in _DATA_ERRORS else ErrorTag.NONE
        failure = Failure("ModelError", f"{type(error).__name__}: {error}", "".join(summary.format()), int(tags))
    cause = fatal_cause(error)
    message, stack = _printable(failure.message[:2000]), _printable(failure.traceback)
    return replace(failure, message=message, traceback=stack, fatal_cause=cause and _printable(cause))


def describe_load(error: BaseException, spec: ModelSpec) -> Failure:
    """Describe a failed load by its cause, and by the last line of the model's own code that ran."""
    failure = describe(error)
    root = Path(spec.folder or Path(spec.file).parent)
    locations = [(frame.filename, frame.lineno, frame.line) for frame in traceback.extract_tb(error.__traceback__)]
    if isinstance(error, SyntaxError):
        failure.message = f"{type(error).__name__}: {error.msg}"
        locations.append((error.filename or "", error.lineno, (error.text or "").strip()))
    for filename, number, line in reversed(locations):
        if Path(filename).is_relative_to(root) and "site-packages" not in Path(filename).relative_to(root).parts:
            failure.message += f" ({Path(filename).relative_to(root)}, line {number}: {line})"
            break
    return failure


def _is_user_code(filename: str) -> bool:
    return not filename.startswith((_INFERRY_FOLDER, "<frozen "))


def _printable(text: str) -> str:
    return text.encode(errors="backslashreplace").decode()
