"""Reads the large arrays of numbers in a JSON body straight into tensors, with no Python object for each number.

It only ever takes what is plainly right. Anything else is left to the usual way, which takes it or says what is wrong.
"""

import math
import re
import secrets
from collections.abc import Iterator
from typing import Any

import numpy as np

from inferry.core.tensors import FLOATS, MAX_RANK, STORAGE, Buffer, RawTensor, Shape
from inferry.wire.json import MAX_VALUES

#: Below this many bytes, an array is parsed sooner with the rest of its body.
LARGE = 4 * 1024
_SLICE = 256 * 1024
_NOT_STRUCTURE = b"0123456789+-.eE \t\r\n"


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
    code, wide = ("d", "<f8") if datatype in FLOATS else ("u", "<u8") if datatype[0] == "U" else ("i", "<i8")
    flat = text.find(b"[", 1) < 0
    try:
        values = np.concatenate([_numbers(each, code, wide) for each in (_slices(text) if flat else [text])])
    except (ValueError, TypeError, RuntimeError):
        return None
    shape = (len(values),) if flat else _shape(text.translate(None, _NOT_STRUCTURE))
    with np.errstate(over="ignore"):
        narrow = values.astype(STORAGE[datatype], copy=False)
    fits = np.isfinite(narrow).all() if datatype in FLOATS else np.array_equal(narrow, values)
    return RawTensor(datatype, shape, narrow.tobytes()) if fits and shape and len(values) == math.prod(shape) else None


def _slices(text: bytes) -> Iterator[bytes]:
    """A flat array as several short ones, since the parser takes some times the memory of what it is given."""
    start = 1
    while (comma := text.find(b",", start + _SLICE)) >= 0:
        yield b"[%b]" % text[start:comma]
        start = comma + 1
    yield b"[" + text[start:]


def _numbers(text: bytes, code: str, dtype: str) -> np.ndarray:
    import simdjson  # Many servers never see a large body.

    array: Any = simdjson.Parser().parse(text)
    if not (values := np.frombuffer(array.as_buffer(of_type=code), dtype)).size:
        raise ValueError("no numbers")  # A slice that is empty stood beside a comma too many.
    return values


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
