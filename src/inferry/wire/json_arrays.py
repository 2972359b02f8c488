"""Reads the large arrays of numbers in a JSON body into tensors, a slice at a time to keep memory use low.

It only ever takes what is plainly right. Anything else is left to the usual way, which takes it or says what is wrong.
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

#: Below this many bytes, an array is parsed sooner with the rest of its body.
LARGE = 4 * 1024
_SLICE = 64 * 1024
_NOT_STRUCTURE = b"0123456789+-.eE \t\r\n"
_BRACKETS_TO_SPACES = bytes.maketrans(b"[]", b"  ")
_FLOAT_LIST = msgspec.json.Decoder(list[float])
_INTEGER_LIST = msgspec.json.Decoder(list[int])
_RARE = 7_318_469_205_113_771
#: By literal, the number that stands for it and its value. One that is part of another comes after that.
_STAND_INS = {
    literal: (_RARE + index, value)
    for index, (literal, value) in enumerate(
        {b"null": math.nan, b"NaN": math.nan, b"-Infinity": -math.inf, b"Infinity": math.inf}.items()
    )
}
_MEANINGS = np.array([value for _, value in _STAND_INS.values()])
_NO_PLACES = np.empty(0, np.intp)
#: This decoder checks the syntax of a text and builds no values.
_SYNTAX = msgspec.json.Decoder(msgspec.Raw)


def lift(body: Buffer, key: bytes) -> tuple[bytes, dict[str, bytes]]:
    """The body with a name of its own in the place of each large array under `key`, and those arrays by name.

    Only the parse of the rest tells where they were, so its reader must find each name where it expects one.
    """
    data = bytes(body)
    opening = re.compile(rb'"%b"\s{0,64}:\s{0,64}(?=(?:\[\s{0,64}){1,%d}[-\dnNI])' % (key, MAX_RANK))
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
    """Evenly nested numbers that all fit the datatype, or with none given, the one that they suggest.

    `null`, `NaN` and the infinities are taken too, at little cost: each is parsed as a rare number that stands for it.
    """
    literals = {literal: count for literal in _STAND_INS if literal[-1:] in text and (count := text.count(literal))}
    has_floats = any(mark in text for mark in (b".", b"e", b"E")) or bool(literals.keys() - {b"null"})
    datatype = datatype or ("FP64" if has_floats else "INT64")
    if datatype not in STORAGE or datatype in ("BOOL", "BF16") or (has_floats and datatype not in FLOATS):
        return None
    for literal in literals:  # The spaces keep a text such as `-null` invalid.
        text = text.replace(literal, b" %d " % _STAND_INS[literal][0])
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
    replaced = np.concatenate([start + places for start, (_, places) in zip(starts, parts, strict=False)])
    shape = shape or (starts[-1],)
    # The count differs if a stand-in was among the real numbers. `Infinity` is counted within `-Infinity` too.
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
    """A flat array's numbers, and the places of its literals. This raises unless all numbers fit the datatype."""
    is_float = datatype in FLOATS
    values = (_FLOAT_LIST if is_float else _INTEGER_LIST).decode(text)
    if not values:
        raise ValueError("the slice is empty, so the array has a comma too many")
    # In the machine's own byte order, `struct` converts a list about twice as fast as NumPy does.
    code = "d" if is_float else "Q" if datatype == "UINT64" else "q"
    wide = np.frombuffer(struct.Struct(f"{len(values)}{code}").pack(*values), code)
    places = np.flatnonzero((wide >= _RARE) & (wide < _RARE + len(_STAND_INS))) if has_literals else _NO_PLACES
    stand_ins = wide[places]
    if len(places):
        wide = wide.copy()
        wide[places] = 0
    with np.errstate(over="ignore"):
        narrow = wide.astype(STORAGE[datatype], copy=False)
    if not (np.isfinite(narrow).all() if is_float else np.array_equal(narrow, wide)):
        raise ValueError(f"a number is outside the range of {datatype}")
    if is_float and len(places):
        narrow[places] = _MEANINGS[(stand_ins - _RARE).astype(np.intp)]
    return narrow, places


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
