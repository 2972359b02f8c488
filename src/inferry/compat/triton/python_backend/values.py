"""Converts a model's arguments to built-in types, so that a bad argument raises in the model's own call.

Triton's API is written in C++. It accepts bytes for text, and NumPy's scalars and one-element arrays for numbers.
"""

from collections.abc import Iterable, Mapping
from typing import Any, TypeVar

import numpy as np

from inferry.compat.triton.python_backend.exception import TritonModelException
from inferry.core.errors import show

_T = TypeVar("_T")

INT32, UINT32 = range(-(2**31), 2**31), range(2**32)
INT64, UINT64 = range(-(2**63), 2**63), range(2**64)


def text(name: str, value: object, errors: str = "strict") -> str:
    """`errors` says what to do with text that is not valid UTF-8, as it does for `bytes.decode`."""
    if type(value) is str and value.isascii():
        return value
    if not isinstance(value, str | bytes | bytearray):
        raise TypeError(f"{name} must be str or bytes, got {type(value).__name__}")
    try:
        return (value.encode(errors=errors) if isinstance(value, str) else value).decode(errors=errors)
    except UnicodeError:
        raise TypeError(f"{name} must be valid UTF-8, got {show(value)}") from None


def integer(name: str, value: Any, limits: range) -> int:
    if isinstance(value, float):
        raise TypeError(f"{name} must be an integer, got {show(value)}")
    try:
        result = int(_scalar(name, value))
    except (OverflowError, ValueError):
        raise TypeError(f"{name} must be an integer, got {show(value)}") from None
    if result not in limits:
        raise TypeError(f"{name} must be from {limits.start} to {limits.stop - 1}, got {show(result)}")
    return result


def number(name: str, value: object) -> float:
    return float(_scalar(name, value))


def items(name: str, value: Iterable[_T]) -> list[_T]:
    if type(value) is not list and isinstance(value, str | bytes | bytearray):
        raise TypeError(f"{name} must be a list, got {type(value).__name__}")
    return list(value)


def parameter_map(parameters: object) -> dict[str, Any]:
    if not isinstance(parameters, Mapping):
        raise TritonModelException(f"parameters must be a dict, got {type(parameters).__name__}")
    return dict(_parameter(key, value) for key, value in parameters.items())


def _parameter(key: object, value: object) -> tuple[str, Any]:
    if isinstance(key, str):
        name = text("a parameter's name", key)
        if isinstance(value, str):
            return name, text(name, value)
        if isinstance(value, bool):
            return name, value
        if isinstance(value, float):
            return name, float(value)
        if isinstance(value, int) and -(2**63) <= value < 2**64:
            return name, int(value)
    raise TritonModelException(
        f"parameters map text to text, a bool or a 64-bit number; got {show(key)}: {type(value).__name__}"
    )


def _scalar(name: str, value: Any) -> Any:
    if isinstance(value, np.ndarray) and value.size == 1:
        value = value.item()
    if isinstance(value, str | bytes | bytearray) or not (hasattr(value, "__float__") or hasattr(value, "__index__")):
        raise TypeError(f"{name} must be a number, got {type(value).__name__}")
    return value
