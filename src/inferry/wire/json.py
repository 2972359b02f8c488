"""Reads JSON, including the `NaN` and `Infinity` that Python clients write, and converts outputs to JSON values."""

import base64
import contextlib
import json
import math
from typing import Any, TypeAlias, TypeVar

import msgspec
import numpy as np

from inferry.core.errors import ErrorTag, InvalidInput, TooLarge, show
from inferry.core.media import Media
from inferry.core.tensors import Buffer

_T = TypeVar("_T")
#: A value that nests nothing. A typed decoder that allows only these needs no check of the depth.
Scalar: TypeAlias = bool | int | float | str | None

MAX_DEPTH = 256
#: Each value becomes a Python object of up to thirty times the size of its text.
MAX_VALUES = 2**24

_ANY = msgspec.json.Decoder()
_SLICE = 1 << 20
_NOT_STRUCTURE = bytes(set(range(256)) - set(b'[]{},"'))
_DEPTH_STEPS = np.array([(byte in b"[{") - (byte in b"]}") for byte in range(256)], np.int32)


def decode(decoder: msgspec.json.Decoder[_T], data: Buffer) -> _T:
    try:
        if len(data) > 2 * MAX_DEPTH and json.detect_encoding(bytes(data[:4])) == "utf-8":
            _check_limits(data)
        try:
            return decoder.decode(data)
        except msgspec.ValidationError:
            raise
        except msgspec.DecodeError:
            value: _T = msgspec.convert(_decode_leniently(bytes(data)), decoder.type)
            return value
    except msgspec.ValidationError as error:
        raise InvalidInput(f"malformed request: {str(error)[:500]}").tagged(ErrorTag.STRUCTURE) from None
    except json.JSONDecodeError as error:
        found = show(error.doc[error.pos : error.pos + 20]) if error.pos < len(error.doc) else "its end"
        raise InvalidInput(f"the request is not valid JSON: {error}, got {found}") from None
    except ValueError as error:
        raise InvalidInput(f"the request is not valid JSON: {str(error)[:500]}") from None


def decode_any(data: Buffer) -> Any:
    return decode(_ANY, data)


def decode_trusted(decoder: msgspec.json.Decoder[_T], data: Buffer) -> _T:
    """Decode a server's response, with no limit on its size. Raises `ValueError`."""
    try:
        try:
            return decoder.decode(data)
        except msgspec.DecodeError:
            value: _T = msgspec.convert(json.loads(bytes(data)), decoder.type)
            return value
    except (msgspec.ValidationError, RecursionError) as error:
        raise ValueError(str(error)) from None


def text_if_valid(value: Any) -> Any:
    """Decode bytes that are valid UTF-8, because other servers do not say which bytes are text."""
    with contextlib.suppress(UnicodeDecodeError):
        return value.decode() if isinstance(value, bytes) else value
    return value


def jsonable(value: Any) -> Any:
    """Convert an array, bytes or media among a handle's outputs to a JSON value."""
    if isinstance(value, np.ndarray) and value.dtype.kind == "f" and value.itemsize < 8:
        return value.astype(str).astype(float).tolist()  # This gives 0.1, not 0.10000000149011612.
    if isinstance(value, np.ndarray | np.generic):
        return value.tolist()
    data = value.data if isinstance(value, Media) else text_if_valid(value)
    return data if isinstance(data, str) else {"b64": base64.b64encode(data).decode()}


def _check_limits(data: Buffer) -> None:
    """Enforce the limits on nesting and on the number of values, before a parser builds any object."""
    if len(data) < _SLICE and (text := bytes(data)).count(b"[") + text.count(b"{") <= MAX_DEPTH:
        return
    view = memoryview(data)
    depth = values = in_string = 0
    escape = b""
    for start in range(0, len(view), _SLICE):
        text = escape + view[start : start + _SLICE]
        if b"\\" in text:
            text = text.replace(b"\\\\", b"").replace(b'\\"', b"")
        escape = b"\\" if text.endswith(b"\\") else b""
        marks = np.frombuffer(text.translate(None, _NOT_STRUCTURE), np.uint8)
        quotes = marks == ord('"')
        if in_string or quotes.any():
            inside = np.logical_xor.accumulate(quotes) ^ bool(in_string)
            in_string = (in_string + int(quotes.sum())) % 2
            marks = marks[~(inside | quotes)]
        steps = _DEPTH_STEPS[marks[marks != ord(",")]]
        if depth + steps.cumsum().max(initial=0) > MAX_DEPTH:
            raise InvalidInput(f"the request's JSON is nested too deeply: over {MAX_DEPTH} levels")
        depth += int(steps.sum())
        values += len(marks) - int((steps < 0).sum())
        if values > MAX_VALUES:
            raise TooLarge(f"the request's JSON has over {MAX_VALUES} values; send large tensors in binary")


def _decode_leniently(data: bytes) -> object:
    """Decode with the standard library, which also accepts `NaN`, and the byte-order marks and UTF-16 of Windows."""
    text = data.decode(encoding := json.detect_encoding(data))
    if encoding != "utf-8":
        _check_limits(text.encode())
    value = json.loads(text, parse_float=_finite)
    if "\\" in text:
        json.dumps(value, ensure_ascii=False).encode()  # This rejects half a surrogate pair, as msgspec does.
    return value


def _finite(text: str) -> float:
    if math.isinf(number := float(text)):
        raise msgspec.ValidationError(f"Number out of range: {show(text)}")
    return number
