"""Reads the large arrays of numbers in a JSON body into tensors, a slice at a time to keep memory use low.

It only ever takes what is plainly right. Anything else is left to the usual way, which takes it or says what is wrong.
"""

import math
import re
import secrets
import struct
from collections.abc import Iterator

import msgspec
import numpy as np

from inferry.core.tensors import FLOATS, MAX_RANK, STORAGE, Array, Buffer, RawTensor, Shape
from inferry.wire.json import MAX_VALUES

#: Below this many bytes, an array is parsed sooner with the rest of its body.
LARGE = 4 * 1024
_SLICE = 64 * 1024
_NOT_STRUCTURE = b"0123456789+-.eE \t\r\n"
_BRACKETS_TO_SPACES = bytes.maketrans(b"[]", b"  ")
_FLOAT_LIST = msgspec.json.Decoder(list[float])
_INTEGER_LIST = msgspec.json.Decoder(list[int])
#: This decoder checks the syntax of a text and builds no values.
_SYNTAX = msgspec.json.Decoder(msgspec.Raw)


def lift(body: Buffer, key: bytes) -> tuple[bytes, dict[str, bytes]]:
    """The body with a name of its own in the place of each large array under `key`, and those arrays by name.

    Only the parse of the rest tells where they were, so its reader must find each name where it expects one.
    """
    data = bytes(body)
    opening = re.compile(rb'"%b"\s{0,64}:\s{0,64}(?=(?:\[\s{0,64}){1,%d}[-\d])' % (key, MAX_RANK))
    rest, arrays = [], {}
    kept_from = position = 0
    within_limit = len(data) <= 2 * MAX_VALUES or data.count(b",") + data.count(b"[") <= MAX_VALUES
    while within_limit and (found := opening.search(data, position)):
        start = found.end()
        position = quote if (quote := data.find(b'"', start)) >= 0 else len(data)
        stop = data.rfind(b"]", start, brace if (brace := data.find(b"}", start, position)) >= 0 else position) + 1
        if stop - start >= LARGE:
            arrays[name := secrets.token_hex(16)] = data[start:stop]
            rest += [data[kept_from:start], b'"%b"' % name.encode()]
            kept_from = stop
    return b"".join([*rest, data[kept_from:]]), arrays


def read(text: bytes, datatype: str | None) -> RawTensor | None:
    """Evenly nested numbers that all fit the datatype, or with none given, the one that they suggest."""
    if datatype is None:
        datatype = "FP64" if any(mark in text for mark in (b".", b"e", b"E")) else "INT64"
    elif datatype not in STORAGE or datatype in ("BOOL", "BF16"):
        return None
    shape = None
    try:
        if text.find(b"[", 1) >= 0:
            if (shape := _shape(text.translate(None, _NOT_STRUCTURE))) is None:
                return None
            _SYNTAX.decode(text)  # Without its brackets, a text such as [[1,]2] would pass for a list.
        parts = [_numbers(each, datatype) for each in _slices(text, nested=shape is not None)]
    except (ValueError, msgspec.DecodeError, struct.error):
        return None
    count = sum(map(len, parts))
    shape = shape or (count,)
    return RawTensor(datatype, shape, b"".join([part.data for part in parts])) if count == math.prod(shape) else None


def _slices(text: bytes, *, nested: bool) -> Iterator[bytes]:
    """Cut an array at commas into short, flat arrays. A number takes 32 bytes for as long as it is a Python object."""
    if not (text.startswith(b"[") and text.endswith(b"]")):
        raise ValueError("the text is not an array")
    start = 1
    while start < len(text):
        comma = text.find(b",", start + _SLICE)
        stop = comma if comma >= 0 else len(text) - 1
        yield b"[%b]" % (text[start:stop].translate(_BRACKETS_TO_SPACES) if nested else text[start:stop])
        start = stop + 1


def _numbers(text: bytes, datatype: str) -> Array:
    """Parse a flat array. This raises an error unless the array has numbers and all of them fit the datatype."""
    is_float = datatype in FLOATS
    values = (_FLOAT_LIST if is_float else _INTEGER_LIST).decode(text)
    if not values:
        raise ValueError("the slice is empty, so the array has a comma too many")
    # In the machine's own byte order, `struct` converts a list about twice as fast as NumPy does.
    code = "d" if is_float else "Q" if datatype == "UINT64" else "q"
    wide = np.frombuffer(struct.Struct(f"{len(values)}{code}").pack(*values), code)
    with np.errstate(over="ignore"):
        narrow = wide.astype(STORAGE[datatype], copy=False)
    if not (np.isfinite(narrow).all() if is_float else np.array_equal(narrow, wide)):
        raise ValueError(f"a number is outside the range of {datatype}")
    return narrow


def _shape(skeleton: bytes) -> Shape | None:
    """Of an array that has been left with only its brackets and commas. An empty list counts as one of one."""
    rank = len(skeleton[: MAX_RANK + 1]) - len(skeleton[: MAX_RANK + 1].lstrip(b"["))
    if not 0 < rank <= MAX_RANK:
        return None
    shape: Shape = ()
    expected = b""
    for depth in range(1, rank + 1):
        length = skeleton.find(b"]" * depth) + depth - (rank - depth)  # Of the first array of this depth.
        if (size := (length - 1) // (len(expected) + 1)) < 1:
            return None
        shape, expected = (size, *shape), b"[" + (expected + b",") * (size - 1) + expected + b"]"
    return shape if expected == skeleton else None
