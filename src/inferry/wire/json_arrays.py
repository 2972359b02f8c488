"""Reads the large arrays of numbers in a JSON body into tensors, a slice at a time to keep memory use low.

This fast path accepts only input that is clearly valid. The general decoder accepts or rejects everything else.
"""

import math
import re
import secrets
import struct
from collections.abc import Iterator
from itertools import accumulate

import msgspec
import numpy as np

from inferry.core.tensors import FLOATS, MAX_RANK, STORAGE, Array, Buffer, RawTensor, Shape
from inferry.wire.json import MAX_VALUES

#: An array of fewer bytes than this is faster to parse with the rest of its body.
LARGE = 4 * 1024
_SLICE = 64 * 1024
_NOT_STRUCTURE = b"0123456789+-.eE \t\r\n"
_BRACKETS_TO_SPACES = bytes.maketrans(b"[]", b"  ")
_FLOAT_LIST = msgspec.json.Decoder(list[float])
_INTEGER_LIST = msgspec.json.Decoder(list[int])
_RARE = 7_318_469_205_113_771
#: A literal that is part of another must come after the other, since they are replaced in this order.
_LITERALS = {b"null": math.nan, b"NaN": math.nan, b"-Infinity": -math.inf, b"Infinity": math.inf}
_PLACEHOLDERS = {literal: _RARE + index for index, literal in enumerate(_LITERALS)}
_LITERAL_VALUES = np.array(list(_LITERALS.values()))
_NO_INDICES = np.empty(0, np.intp)
#: This decoder checks the syntax of a text and builds no values.
_SYNTAX = msgspec.json.Decoder(msgspec.Raw)


def extract(body: Buffer, key: bytes) -> tuple[bytes, dict[str, bytes]]:
    """Replace each large array under `key` with a unique name. Return the new body, and the arrays by name.

    Only parsing the new body shows where the arrays were, so the caller must find each name where it expects an array.
    """
    data = bytes(body)
    array_start = re.compile(rb'"%b"\s{0,64}:\s{0,64}(?=(?:\[\s{0,64}){1,%d}[-\dnNI])' % (key, MAX_RANK))
    rest, arrays = [], {}
    kept_from = position = 0
    within_limit = len(data) <= 2 * MAX_VALUES or data.count(b",") + data.count(b"[") <= MAX_VALUES
    while within_limit and (found := array_start.search(data, position)):
        start = found.end()
        position = quote if (quote := data.find(b'"', start)) >= 0 else len(data)
        stop = data.rfind(b"]", start, brace if (brace := data.find(b"}", start, position)) >= 0 else position) + 1
        if stop - start >= LARGE:
            arrays[name := secrets.token_hex(16)] = data[start:stop]
            rest += [data[kept_from:start], b'"%b"' % name.encode()]
            kept_from = stop
    return b"".join([*rest, data[kept_from:]]), arrays


def read(text: bytes, datatype: str | None) -> RawTensor | None:
    """Read a rectangular array of numbers that fit `datatype`, which is inferred if it is `None`.

    `null`, `NaN` and the infinities are accepted at little cost: each is parsed as a rare number, its placeholder.
    """
    literals = {literal: count for literal in _PLACEHOLDERS if literal[-1:] in text and (count := text.count(literal))}
    has_floats = any(mark in text for mark in (b".", b"e", b"E")) or bool(literals.keys() - {b"null"})
    datatype = datatype or ("FP64" if has_floats else "INT64")
    if datatype not in STORAGE or datatype in ("BOOL", "BF16") or (has_floats and datatype not in FLOATS):
        return None
    for literal in literals:  # The spaces keep a text such as `-null` invalid.
        text = text.replace(literal, b" %d " % _PLACEHOLDERS[literal])
    shape = None
    try:
        if text.find(b"[", 1) >= 0:
            if (shape := _shape(text.translate(None, _NOT_STRUCTURE))) is None:
                return None
            _SYNTAX.decode(text)  # Without its brackets, a text such as [[1,]2] would pass for a list.
        parts = [_numbers(each, datatype, bool(literals)) for each in _slices(text, nested=shape is not None)]
    except (ValueError, msgspec.DecodeError, struct.error):
        return None
    starts = list(accumulate((len(numbers) for numbers, _ in parts), initial=0))
    replaced = np.concatenate([start + indices for start, (_, indices) in zip(starts, parts, strict=False)])
    shape = shape or (starts[-1],)
    # The count differs if a real number equals a placeholder. `Infinity` is counted within `-Infinity` too.
    expected = sum(literals.values()) - literals.get(b"-Infinity", 0)
    if starts[-1] != math.prod(shape) or len(replaced) != expected or expected == starts[-1]:
        return None
    missing = () if datatype in FLOATS else replaced.tolist()
    return RawTensor(datatype, shape, b"".join([numbers.data for numbers, _ in parts]), missing=missing or ())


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


def _numbers(text: bytes, datatype: str, has_literals: bool) -> tuple[Array, Array]:
    """Return a flat array's numbers and the indices of its literals. Raise unless all numbers fit the datatype."""
    is_float = datatype in FLOATS
    values = (_FLOAT_LIST if is_float else _INTEGER_LIST).decode(text)
    if not values:
        raise ValueError("the slice is empty, so the array has a comma too many")
    # In the machine's own byte order, `struct` converts a list about twice as fast as NumPy does.
    code = "d" if is_float else "Q" if datatype == "UINT64" else "q"
    wide = np.frombuffer(struct.Struct(f"{len(values)}{code}").pack(*values), code)
    indices = np.flatnonzero((wide >= _RARE) & (wide < _RARE + len(_PLACEHOLDERS))) if has_literals else _NO_INDICES
    placeholders = wide[indices]
    if len(indices):
        wide = wide.copy()
        wide[indices] = 0
    with np.errstate(over="ignore"):
        narrow = wide.astype(STORAGE[datatype], copy=False)
    if not (np.isfinite(narrow).all() if is_float else np.array_equal(narrow, wide)):
        raise ValueError(f"a number is outside the range of {datatype}")
    if is_float and len(indices):
        narrow[indices] = _LITERAL_VALUES[(placeholders - _RARE).astype(np.intp)]
    return narrow, indices


def _shape(skeleton: bytes) -> Shape | None:
    """Return the shape of an array from its brackets and commas alone. An empty list counts as having one element."""
    rank = len(skeleton[: MAX_RANK + 1]) - len(skeleton[: MAX_RANK + 1].lstrip(b"["))
    if not 0 < rank <= MAX_RANK:
        return None
    shape: Shape = ()
    expected = b""
    for depth in range(1, rank + 1):
        length = skeleton.find(b"]" * depth) + depth - (rank - depth)  # This measures the first such array.
        if (size := (length - 1) // (len(expected) + 1)) < 1:
            return None
        shape, expected = (size, *shape), b"[" + (expected + b",") * (size - 1) + expected + b"]"
    return shape if expected == skeleton else None
