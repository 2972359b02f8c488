"""Converts between Inferry's errors and Clarifai's statuses, which travel inside the response message."""

from collections.abc import Sequence
from typing import Any

from inferry.compat.clarifai.codec import codes
from inferry.core import errors
from inferry.core.errors import ERRORS_BY_NAME, Error, name_of
from inferry.core.failure import Failure


class DownloadFailed(errors.InvalidInput):
    """The file at an input's URL could not be downloaded."""


class NotDeployed(errors.Unavailable):
    """The model has failed to load, so the SDK must not wait ten minutes for it."""


_CODES: dict[type, int] = {
    errors.InvalidInput: codes.INPUT_INVALID_ARGUMENT,
    errors.TooLarge: codes.RPC_MAX_MESSAGE_SIZE_EXCEEDED,
    errors.Unauthenticated: codes.CONN_KEY_INVALID,
    errors.Forbidden: codes.CONN_INSUFFICIENT_SCOPES,
    errors.NotFound: codes.MODEL_DOES_NOT_EXIST,
    errors.Unsupported: codes.NOT_IMPLEMENTED,
    errors.DeadlineExceeded: codes.RPC_REQUEST_TIMEOUT,
    errors.Unavailable: codes.MODEL_BUSY_PLEASE_RETRY,  # The SDK retries on this code.
    errors.Interrupted: codes.RPC_SERVER_UNAVAILABLE,
    DownloadFailed: codes.INPUT_DOWNLOAD_FAILED,
    NotDeployed: codes.MODEL_DEPLOYMENT_FAILED,
}
_CLASSES = {
    codes.INPUT_INVALID_ARGUMENT: "InvalidInput",
    codes.INPUT_DOWNLOAD_FAILED: "InvalidInput",
    codes.NOT_IMPLEMENTED: "Unsupported",
}
_TRACEBACK = "\nTraceback (most recent call last):"


def succeed(status: Any) -> None:
    status.code, status.description = codes.SUCCESS, "Ok"


def fail(status: Any, error: Error) -> None:
    details, mark, traceback = str(error).encode(errors="replace").decode().partition(_TRACEBACK)
    status.code, status.description = errors.look_up(_CODES, type(error), codes.MODEL_PREDICTION_FAILED), name_of(error)
    status.details = details
    status.stack_trace.extend((mark + traceback).strip().splitlines())


def combine(status: Any, outputs: Sequence[Any]) -> None:
    """Set a response's status from its outputs. The status invites a retry only if every input may be sent again."""
    failed = [output.status for output in outputs if output.status.code != codes.SUCCESS]
    if not failed:
        succeed(status)
        return
    status.CopyFrom(failed[0])
    if len(failed) < len(outputs):
        status.code, status.description = codes.MIXED_STATUS, "Mixed Status"
    elif any(each.code != codes.MODEL_BUSY_PLEASE_RETRY for each in failed):
        status.code, status.description = codes.FAILURE, "Failure"


def to_failure(status: Any) -> Failure:
    """Convert a runner's status to a failure. Inferry's own runner puts the error's class in the description."""
    kind = status.description if status.description in ERRORS_BY_NAME else _CLASSES.get(status.code, "ModelError")
    message = status.details or status.description or f"the runner answered with status {status.code}"
    return Failure(kind, message[:2000], "\n".join(status.stack_trace)[-20_000:])
