"""The subset of FlatBuffers that GraphPipe uses.

The official Python library checks no offset when it reads, and copies a tensor twice when it writes. This reader checks
each offset and length against the received bytes, and this writer does not copy large data.
"""

import struct
from collections import deque
from collections.abc import Sequence
from typing import NamedTuple, TypeAlias

from inferry.core.tensors import BadValue, Buffer

_OFFSET, _VTABLE_OFFSET, _SLOT = struct.Struct("<I"), struct.Struct("<i"), struct.Struct("<H")
_ALIGNMENT = 16
_MIN_UNCOPIED_BYTES = 4096
MAX_SIZE = 2**31 - 1


class Reader:
    """Reads a message, and raises `BadValue` if it is malformed.

    Offsets may share a target, so the total that is read is also limited, to about the size of the message.
    """

    def __init__(self, data: Buffer) -> None:
        self.view = memoryview(data).cast("B") if len(data) else memoryview(b"")
        self._read_budget = len(self.view) + (1 << 20)

    def root(self) -> "Table":
        return Table(self, self.follow(0))

    def number(self, kind: struct.Struct, position: int) -> int:
        if not 0 <= position <= len(self.view) - kind.size:
            raise BadValue(f"an offset leads to byte {position}, outside its {len(self.view)} bytes")
        value: int = kind.unpack_from(self.view, position)[0]
        return value

    def follow(self, position: int) -> int:
        return position + self.number(_OFFSET, position)

    def vector(self, position: int, item_size: int) -> tuple[int, int]:
        """Return the positions at which the vector's items start and stop."""
        start, size = position + _OFFSET.size, self.number(_OFFSET, position) * item_size
        if start + size > len(self.view):
            raise BadValue(f"a vector of {size} bytes at byte {start} does not fit its {len(self.view)} bytes")
        self._read_budget -= size
        if self._read_budget < 0:
            raise BadValue("its offsets lead to the same bytes again and again")
        return start, start + size


class Table:
    """A table in a message that is being read. An absent field reads as 0 or as empty."""

    def __init__(self, reader: Reader, position: int) -> None:
        self._reader, self._position = reader, position
        self._vtable = position - reader.number(_VTABLE_OFFSET, position)
        self._vtable_size = reader.number(_SLOT, self._vtable)

    def number(self, id: int, code: str) -> int:
        return self._reader.number(struct.Struct(f"<{code}"), position) if (position := self._find(id)) else 0

    def table(self, id: int) -> "Table | None":
        return Table(self._reader, self._reader.follow(position)) if (position := self._find(id)) else None

    def data(self, id: int, item_size: int = 1) -> memoryview:
        """Return a string or a vector of numbers, without copying it."""
        start, stop = self._vector(id, item_size)
        return self._reader.view[start:stop]

    def strings(self, id: int, limit: int) -> list[bytes]:
        reader = self._reader
        return [bytes(reader.view[slice(*reader.vector(position, 1))]) for position in self._targets(id, limit)]

    def tables(self, id: int, limit: int) -> "list[Table]":
        return [Table(self._reader, position) for position in self._targets(id, limit)]

    def vectors_overlap(self, id: int, other: int) -> bool:
        """Return whether two vectors of offsets share any bytes."""
        (start, stop), (other_start, other_stop) = (self._vector(each, _OFFSET.size) for each in (id, other))
        return start - _OFFSET.size < other_stop and other_start - _OFFSET.size < stop

    def _targets(self, id: int, limit: int) -> list[int]:
        positions = range(*self._vector(id, _OFFSET.size), _OFFSET.size)
        if len(positions) > limit:
            raise BadValue(f"expected at most {limit} items in a vector, got {len(positions)}")
        return list(map(self._reader.follow, positions))

    def _vector(self, id: int, item_size: int) -> tuple[int, int]:
        return self._reader.vector(self._reader.follow(position), item_size) if (position := self._find(id)) else (0, 0)

    def _find(self, id: int) -> int:
        slot = 4 + 2 * id
        offset = self._reader.number(_SLOT, self._vtable + slot) if slot + _SLOT.size <= self._vtable_size else 0
        return offset and self._position + offset


class Number(NamedTuple):
    """A scalar field to write, with its `struct` format code."""

    code: str
    value: int


class Data(NamedTuple):
    """A vector of numbers to write, as their bytes."""

    data: Buffer
    item_size: int = 1


class Vector(NamedTuple):
    """A vector of strings or tables to write."""

    items: "Sequence[Value]"
    #: Extra items, which follow `items` but are not counted in the vector's length.
    uncounted: "Sequence[Value]" = ()


#: A value to write: a string, a table as a dict by field id, or a vector.
Value: TypeAlias = "bytes | dict[int, Value | Number] | Data | Vector"


def write(root: Value) -> list[Buffer]:
    """Return the message in parts. Each value follows the offset that refers to it, and large data comes last."""
    buffer = bytearray(_OFFSET.size)
    queue: deque[tuple[int, Value]] = deque([(0, root)])
    large: list[tuple[int, Data]] = []
    while queue:
        referrer, value = queue.popleft()
        if isinstance(value, Data) and len(value.data) >= _MIN_UNCOPIED_BYTES:
            large.append((referrer, value))
        else:
            position = _append(buffer, value, queue)
            _OFFSET.pack_into(buffer, referrer, position - referrer)
    parts: list[Buffer] = [buffer]
    size = len(buffer)
    for referrer, (data, item_size) in large:
        padding = -(size + _OFFSET.size) % _ALIGNMENT
        if size + padding + _OFFSET.size + len(data) > MAX_SIZE:
            raise BadValue(f"a message holds at most {MAX_SIZE} bytes")
        _OFFSET.pack_into(buffer, referrer, size + padding - referrer)
        parts += (bytes(padding) + _OFFSET.pack(len(data) // item_size), data)
        size += padding + _OFFSET.size + len(data)
    return parts


def _append(buffer: bytearray, value: Value, queue: deque[tuple[int, Value]]) -> int:
    if isinstance(value, dict):
        return _append_table(buffer, value, queue)
    buffer += bytes(-(len(buffer) + _OFFSET.size) % (_ALIGNMENT if isinstance(value, Data) else _OFFSET.size))
    position = len(buffer)
    if isinstance(value, Vector):
        buffer += _OFFSET.pack(len(value.items))
        for item in (*value.items, *value.uncounted):
            queue.append((len(buffer), item))
            buffer += bytes(_OFFSET.size)
    elif isinstance(value, Data):
        buffer += _OFFSET.pack(len(value.data) // value.item_size) + value.data
    else:
        buffer += _OFFSET.pack(len(value)) + value + b"\0"
    return position


def _append_table(buffer: bytearray, fields: "dict[int, Value | Number]", queue: deque[tuple[int, Value]]) -> int:
    """Every field takes eight bytes, so it is aligned whatever its type."""
    offsets = {id: 8 * number for number, id in enumerate(fields, 1)}
    slots = [offsets.get(id, 0) for id in range(max(fields, default=-1) + 1)]
    buffer += bytes(len(buffer) % _SLOT.size)
    vtable_at = len(buffer)
    buffer += struct.pack(f"<{len(slots) + 2}H", 4 + 2 * len(slots), 8 + 8 * len(fields), *slots)
    buffer += bytes(-len(buffer) % 8)
    position = len(buffer)
    buffer += _VTABLE_OFFSET.pack(position - vtable_at).ljust(8, b"\0")
    for value in fields.values():
        if isinstance(value, Number):
            buffer += struct.pack(f"<{value.code}", value.value).ljust(8, b"\0")
        else:
            queue.append((len(buffer), value))
            buffer += bytes(8)
    return position
