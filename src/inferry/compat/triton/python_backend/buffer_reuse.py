"""Keeps a model that reuses a buffer from sending one client the result of another.

Triton reads a tensor's memory only when its response or request is sent, and models may write to it until then. So the
memory is read late here too, unless a later tensor, response or request has other values in it under the same name.
In that case the snapshot that was taken before the reuse is sent.
"""

import ctypes
import weakref
from typing import Any

import msgspec

from inferry.core.tensors import Array, RawTensor

#: Whether the model may be working for several clients at once. Otherwise no copies are needed.
enabled = False

_MIN_ENTRIES_TO_PURGE = 1024


class _Buffer(msgspec.Struct, eq=False, weakref=True):
    """The values in a buffer's latest snapshot, and how often they have changed."""

    values: RawTensor
    changes: int = 0


#: A buffer is identified by the class that uses it, the tensor's name and the memory address. It lives as long as a
#: snapshot of it. Dead entries are purged in bulk, since a `WeakValueDictionary` doubles the cost of a snapshot.
_buffers: dict[tuple[type, str, int], weakref.ref[_Buffer]] = {}
_purge_at = _MIN_ENTRIES_TO_PURGE


def _purge() -> None:
    global _purge_at  # noqa: PLW0603
    for key, reference in _buffers.copy().items():
        if reference() is None and _buffers.get(key) is reference:
            _buffers.pop(key, None)
    _purge_at = max(_MIN_ENTRIES_TO_PURGE, 2 * len(_buffers))


def _address(array: Any) -> int:
    try:
        return ctypes.addressof(ctypes.c_char.from_buffer(array))  # This is faster than `array.ctypes`.
    except (TypeError, ValueError):  # The array is empty, read-only or not contiguous.
        return int(array.ctypes.data)


class Snapshot:
    """A copy of a tensor's values. Its owner must keep `array` alive, so that no other array gets its address."""

    __slots__ = ("_buffer", "_changes", "values")

    def __init__(self, owner: type, name: str, array: Array, values: RawTensor) -> None:
        reference = _buffers.get(key := (owner, name, _address(array)))
        if reference is None or (buffer := reference()) is None:
            _buffers[key] = weakref.ref(buffer := _Buffer(values))
            if len(_buffers) > _purge_at:
                _purge()
        elif buffer.values != values:
            buffer.values = values
            buffer.changes += 1
        self.values = values
        self._buffer = buffer
        self._changes = buffer.changes

    @property
    def is_buffer_reused(self) -> bool:
        return self._buffer.changes != self._changes
