"""Message classes for Inferry's `.proto` files, and the parts of protobuf's encoding that are worth doing by hand.

The classes have their own pool, because tritonclient, KServe and MLServer each register `inference.*` in the default
pool, and crash if imported together. `make protos` compiles `protos/descriptors.binpb`.
"""

import contextlib
import math
from pathlib import Path
from typing import Any

from google.protobuf import descriptor_pb2, descriptor_pool, message_factory
from google.protobuf.message import DecodeError

from inferry.core.errors import InvalidInput, TooLarge
from inferry.core.tensors import Buffer

_COMPILED = Path(__file__).with_name("protos") / "descriptors.binpb"
_LENGTH_DELIMITED, _GROUP = 2, 3
_FIXED_SIZES = {1: 8, 5: 4}
#: The limit on a message's top-level fields. Each may take two bytes on the wire, and a hundred once parsed.
MAX_FIELDS = 2**17

POOL: Any = descriptor_pool.DescriptorPool()
for _file in descriptor_pb2.FileDescriptorSet.FromString(_COMPILED.read_bytes()).file:
    POOL.Add(_file)


def message_class(name: str) -> Any:
    return message_factory.GetMessageClass(POOL.FindMessageTypeByName(name))


def parse(kind: Any, data: Buffer) -> Any:
    try:
        return kind.FromString(data)
    except (DecodeError, UnicodeDecodeError):
        raise InvalidInput(f"the message is not a valid {kind.DESCRIPTOR.full_name}") from None


def field_header(number: int, size: int) -> bytes:
    """Return the bytes that precede a string, bytes or message field of `size` bytes. `number` must be below 16."""
    if size <= 0x7F:
        return b"%c%c" % (number << 3 | _LENGTH_DELIMITED, size)
    header = [number << 3 | _LENGTH_DELIMITED]
    while size > 0x7F:
        header.append(size & 0x7F | 0x80)
        size >>= 7
    return bytes([*header, size])


def extract_field(data: Buffer, number: int, most_kept: float = math.inf) -> tuple[Buffer, list[memoryview]]:
    """Extract a repeated bytes field from a message without copying it. Parsing would copy it twice.

    Return the rest of the message and the field's values. If the message cannot be scanned, or the rest is over
    `most_kept` bytes, return the whole message and no values.
    """
    view = memoryview(data)
    rest: list[memoryview] = []
    values: list[memoryview] = []
    position = kept = 0
    try:
        for _ in range(MAX_FIELDS + 1):
            if position == len(view):
                return b"".join(rest), values
            start = position
            tag, position = _varint(view, position)
            if tag & 7 == _LENGTH_DELIMITED:
                size, position = _varint(view, position)
            elif tag & 7 == 0:
                size, position = 0, _varint(view, position)[1]
            elif tag & 7 == _GROUP:  # The parser would accept a group, and the fields after it would not be counted.
                raise InvalidInput("the message holds a group, which proto3 does not have")
            else:
                size = _FIXED_SIZES[tag & 7]
            position += size
            if tag == number << 3 | _LENGTH_DELIMITED:
                values.append(view[position - size : position])
            elif (kept := kept + position - start) > most_kept:
                return data, []
            else:
                rest.append(view[start:position])
    except LookupError:
        return data, []
    raise TooLarge(f"the message has over {MAX_FIELDS} fields")


def leading_fields(data: Buffer, last: int) -> Buffer:
    """Return the string fields numbered up to `last`, which encoders write first. The rest may be huge."""
    view, end = memoryview(data), 0
    with contextlib.suppress(LookupError):
        for _ in range(last):
            tag, position = _varint(view, end)
            if tag & 7 != _LENGTH_DELIMITED or tag >> 3 > last:
                break
            size, position = _varint(view, position)
            end = position + size
    return view[:end]


def _varint(view: memoryview, position: int) -> tuple[int, int]:
    if (value := view[position]) < 0x80:
        return value, position + 1
    value = 0
    for index in range(10):
        byte = view[position + index]
        value |= (byte & 0x7F) << 7 * index
        if byte < 0x80:
            return value, position + index + 1
    raise LookupError("a varint of more than ten bytes")
