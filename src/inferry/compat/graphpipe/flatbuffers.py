"""As much of FlatBuffers as GraphPipe uses.

The Python library checks no offset when it reads, and copies a tensor twice when it writes. This reader checks
each offset and length against the bytes that came, and this writer leaves large data where it is.
"""

import struct
from collections import deque
from collections.abc import Sequence
from typing import NamedTuple, TypeAlias

from inferry.core.tensors import BadValue, Buffer

_OFFSET, _BACK, _SLOT = struct.Struct("<I"), struct.Struct("<i"), struct.Struct("<H")
_ALIGNMENT = 16
_LARGE = 4096
MAX_SIZE = 2**31 - 1


class Reader:
    """Raises `BadValue`. Offsets may share a target, so all that is read must also add up to about the whole."""

    def __init__(self, data: Buffer) -> None:
        self.view = memoryview(data).cast("B") if len(data) else memoryview(b"")
        self._left = len(self.view) + (1 << 20)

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
        """Where its items start and stop."""
        start, size = position + _OFFSET.size, self.number(_OFFSET, position) * item_size
        if start + size > len(self.view):
            raise BadValue(f"a vector of {size} bytes at byte {start} does not fit its {len(self.view)} bytes")
        self._left -= size
        if self._left < 0:
            raise BadValue("its offsets lead to the same bytes again and again")
        return start, start + size


class Table:
    """A field that is absent reads as 0, or as empty."""

    def __init__(self, reader: Reader, position: int) -> None:
        self._reader, self._position = reader, position
        self._slots = position - reader.number(_BACK, position)
        self._slots_size = reader.number(_SLOT, self._slots)

    def number(self, id: int, code: str) -> int:
        return self._reader.number(struct.Struct(f"<{code}"), position) if (position := self._find(id)) else 0

    def table(self, id: int) -> "Table | None":
        return Table(self._reader, self._reader.follow(position)) if (position := self._find(id)) else None

    def data(self, id: int, item_size: int = 1) -> memoryview:
        """A string, or a vector of numbers, in place."""
        start, stop = self._vector(id, item_size)
        return self._reader.view[start:stop]

    def strings(self, id: int, limit: int) -> list[bytes]:
        reader = self._reader
        return [bytes(reader.view[slice(*reader.vector(position, 1))]) for position in self._targets(id, limit)]

    def tables(self, id: int, limit: int) -> "list[Table]":
        return [Table(self._reader, position) for position in self._targets(id, limit)]

    def overlap(self, id: int, other: int) -> bool:
        """Whether two vectors of offsets share any bytes."""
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
        offset = self._reader.number(_SLOT, self._slots + slot) if slot + _SLOT.size <= self._slots_size else 0
        return offset and self._position + offset


class Number(NamedTuple):
    code: str
    value: int


class Data(NamedTuple):
    """A vector of numbers, as their bytes."""

    data: Buffer
    item_size: int = 1


class Vector(NamedTuple):
    items: "Sequence[Value]"
    #: More that follow the items, and that its length leaves out.
    spare: "Sequence[Value]" = ()


#: A string; a table, by its fields' ids; or one of the above.
Value: TypeAlias = "bytes | dict[int, Value | Number] | Data | Vector"


def write(root: Value) -> list[Buffer]:
    """The message in parts. Each thing comes after what refers to it, and large data after all the rest."""
    head = bytearray(_OFFSET.size)
    due: deque[tuple[int, Value]] = deque([(0, root)])
    large: list[tuple[int, Data]] = []
    while due:
        referrer, value = due.popleft()
        if isinstance(value, Data) and len(value.data) >= _LARGE:
            large.append((referrer, value))
        else:
            position = _append(head, value, due)
            _OFFSET.pack_into(head, referrer, position - referrer)
    parts: list[Buffer] = [head]
    size = len(head)
    for referrer, (data, item_size) in large:
        padding = -(size + _OFFSET.size) % _ALIGNMENT
        if size + padding + _OFFSET.size + len(data) > MAX_SIZE:
            raise BadValue(f"a message holds at most {MAX_SIZE} bytes")
        _OFFSET.pack_into(head, referrer, size + padding - referrer)
        parts += (bytes(padding) + _OFFSET.pack(len(data) // item_size), data)
        size += padding + _OFFSET.size + len(data)
    return parts


def _append(head: bytearray, value: Value, due: deque[tuple[int, Value]]) -> int:
    if isinstance(value, dict):
        return _append_table(head, value, due)
    head += bytes(-(len(head) + _OFFSET.size) % (_ALIGNMENT if isinstance(value, Data) else _OFFSET.size))
    position = len(head)
    if isinstance(value, Vector):
        head += _OFFSET.pack(len(value.items))
        for item in (*value.items, *value.spare):
            due.append((len(head), item))
            head += bytes(_OFFSET.size)
    elif isinstance(value, Data):
        head += _OFFSET.pack(len(value.data) // value.item_size) + value.data
    else:
        head += _OFFSET.pack(len(value)) + value + b"\0"
    return position


def _append_table(head: bytearray, fields: "dict[int, Value | Number]", due: deque[tuple[int, Value]]) -> int:
    """Every field gets eight bytes, and so is aligned whatever it is."""
    offsets = {id: 8 * number for number, id in enumerate(fields, 1)}
    slots = [offsets.get(id, 0) for id in range(max(fields, default=-1) + 1)]
    head += bytes(len(head) % _SLOT.size)
    slots_at = len(head)
    head += struct.pack(f"<{len(slots) + 2}H", 4 + 2 * len(slots), 8 + 8 * len(fields), *slots)
    head += bytes(-len(head) % 8)
    position = len(head)
    head += _BACK.pack(position - slots_at).ljust(8, b"\0")
    for value in fields.values():
        if isinstance(value, Number):
            head += struct.pack(f"<{value.code}", value.value).ljust(8, b"\0")
        else:
            due.append((len(head), value))
            head += bytes(8)
    return position
