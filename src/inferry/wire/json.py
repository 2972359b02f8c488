"""Reads request bodies as JSON, with the `NaN` and `Infinity` that Python clients write."""

import json
from typing import TypeVar

import msgspec

from inferry.core.errors import InvalidInput
from inferry.core.tensors import Buffer

_T = TypeVar("_T")


def decode(decoder: msgspec.json.Decoder[_T], data: Buffer) -> _T:
    try:
        try:
            return decoder.decode(data)
        except msgspec.ValidationError:
            raise
        except msgspec.DecodeError:
            value: _T = msgspec.convert(_decode_leniently(bytes(data)), decoder.type)
            return value
    except msgspec.ValidationError as error:
        raise InvalidInput(f"malformed request: {str(error)[:500]}") from None
    except RecursionError:
        raise InvalidInput("the request's JSON is nested too deeply") from None
    except ValueError as error:
        raise InvalidInput(f"the request is not valid JSON: {str(error)[:500]}") from None


def _decode_leniently(data: bytes) -> object:
    """Also takes a byte-order mark and UTF-16, in which Windows tools save a request's file."""
    value = json.loads(data.decode(json.detect_encoding(data)))
    if b"\\" in data:
        json.dumps(value, ensure_ascii=False).encode()  # Refuses half a surrogate pair, as msgspec does.
    return value
