"""The handles with which a model calls the other models of its server."""

import math
import operator

from inferry.client.handle import AsyncModelHandle, ModelHandle
from inferry.workers.nested_calls import NestedCallBackend


def model(
    name: str | bytes, *, version: str | int = "", timeout: float | None = None, priority: int = 0
) -> ModelHandle:
    """Return a handle to another model. Its calls share that model's batches, and end with the parent request."""
    return ModelHandle(*_arguments(name, version, timeout, priority, blocking=True))


def async_model(
    name: str | bytes, *, version: str | int = "", timeout: float | None = None, priority: int = 0
) -> AsyncModelHandle:
    """Return a handle like that of `model`, for use in async methods."""
    return AsyncModelHandle(*_arguments(name, version, timeout, priority, blocking=False))


def _arguments(
    name: str | bytes, version: str | bytes | int, timeout: float | None, priority: int, *, blocking: bool
) -> tuple[str, NestedCallBackend, float | None, int]:
    """Normalise a handle's arguments, which a model may have read from a tensor as bytes or as NumPy scalars."""
    if not isinstance(name, str | bytes):
        raise TypeError(f"a model's name must be str or bytes, got {type(name).__name__}")
    if timeout is not None and math.isnan(timeout):
        raise ValueError("timeout must be a number of seconds, got NaN")
    backend = NestedCallBackend(_text(name), _text(version), blocking=blocking)
    return _text(name), backend, None if timeout is None else float(timeout), operator.index(priority)


def _text(value: object) -> str:
    """Convert a name to text. Bytes that are not UTF-8 are escaped, so they name no model."""
    if not isinstance(value, bytes):
        value = (value if isinstance(value, str) else str(value)).encode(errors="backslashreplace")
    return value.decode(errors="backslashreplace")
