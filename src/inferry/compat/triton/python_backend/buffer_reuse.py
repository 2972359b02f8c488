"""Keeps a model that reuses a buffer from sending one client the result of another.

Triton reads a tensor's memory only when its response or request is sent, and models may write to it until then. So the
memory is read late here too, unless a later tensor, response or request has other values in it under the same name.
In that case the snapshot that was taken before the reuse is sent.
"""

import dataclasses
import weakref

from inferry.core.tensors import Array, RawTensor

#: Whether the model may be working for several clients at once. Otherwise no copies are needed.
enabled = False


@dataclasses.dataclass(eq=False)
class _Buffer:
    """The values in a buffer's latest snapshot, and how often they have changed."""

    values: RawTensor
    changes: int = 0


#: A buffer is identified by the class that uses it, the tensor's name and the memory address.
_buffers: weakref.WeakValueDictionary[tuple[type, str, int], _Buffer] = weakref.WeakValueDictionary()


class Snapshot:
    """A copy of a tensor's values. Its owner must keep `array` alive, so that no other array gets its address."""

    __slots__ = ("_buffer", "_changes", "values")

    def __init__(self, owner: type, name: str, array: Array, values: RawTensor) -> None:
        self.values = values
        self._buffer = _buffers.setdefault((owner, name, array.ctypes.data), _Buffer(values))
        if self._buffer.values is not values and self._buffer.values != values:
            self._buffer.values = values
            self._buffer.changes += 1
        self._changes = self._buffer.changes

    @property
    def is_buffer_reused(self) -> bool:
        return self._buffer.changes != self._changes
