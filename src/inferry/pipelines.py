"""Handles for use inside a model, with which it calls the others of its server."""

import math
import operator

from inferry.client.handle import AsyncModelHandle, ModelHandle
from inferry.workers.nested_calls import NestedCallBackend


def model(
    name: str | bytes, *, version: str | int = "", timeout: float | None = None, priority: int = 0
) -> ModelHandle:
    """A handle to another model. Its calls share that model's batches, and end with the request they are made for."""
    return ModelHandle(*_arguments(name, version, timeout, priority, blocking=True))


def async_model(
    name: str | bytes, *, version: str | int = "", timeout: float | None = None, priority: int = 0
) -> AsyncModelHandle:
    """`model`, for async methods."""
    return AsyncModelHandle(*_arguments(name, version, timeout, priority, blocking=False))


def _arguments(
    name: str | bytes, version: str | bytes | int, timeout: float | None, priority: int, *, blocking: bool
) -> tuple[str, NestedCallBackend, float | None, int]:
    """A model may have read these from a tensor, as bytes and as NumPy's scalars."""
    if not isinstance(name, str | bytes):
        raise TypeError(f"a model's name must be str or bytes, got {type(name).__name__}")
    if timeout is not None and math.isnan(timeout):
        raise ValueError("timeout must be a number of seconds, got NaN")
    link = NestedCallBackend(_text(name), _text(version), blocking=blocking)
    return _text(name), link, None if timeout is None else float(timeout), operator.index(priority)


def _text(value: object) -> str:
    """Text that is not UTF-8 is escaped, and so names no model."""
    data = (
        value
        if isinstance(value, bytes)
        else (value if isinstance(value, str) else str(value)).encode(errors="backslashreplace")
    )
    return data.decode(errors="backslashreplace")
