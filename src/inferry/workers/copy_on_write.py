"""Gives a model a large input with no copy, though it may change the input or keep it as if it were one.

The model gets a copy-on-write mapping of the request's block of shared memory, so its changes stay its own. The front
reuses that block once the request is answered. So if the model still holds the mapping by then, its pages are copied.
"""

import mmap
import os
import sys
import weakref

import numpy as np
from msgspec.structs import replace

from inferry.core.tensors import ITEM_SIZES, LARGE, Buffer, RawTensor

#: Linux 5.14 and later. It copies each page that is still shared, and is safe while other threads write.
_POPULATE_WRITE = 23


class CopyOnWriteInputs:
    def __init__(self, descriptor: int) -> None:
        self._descriptor = descriptor
        #: All of the shared memory, read-only.
        self.shared = memoryview(mmap.mmap(descriptor, 0, access=mmap.ACCESS_READ))
        self._open: list[weakref.ref[mmap.mmap]] = []
        self._is_possible = sys.platform == "linux" and _can_populate()
        os.register_at_fork(before=self.settle)

    def lend(self, tensor: RawTensor) -> RawTensor | None:
        """`None` if it had better be copied."""
        if len(tensor.data) < LARGE or tensor.datatype == "BYTES" or not self._is_possible:
            return None
        offset = _address(tensor.data) - _address(self.shared)
        if not 0 <= offset < len(self.shared) or offset % ITEM_SIZES[tensor.datatype]:
            return None
        skipped = offset % mmap.PAGESIZE
        mapping = mmap.mmap(
            self._descriptor, skipped + len(tensor.data), access=mmap.ACCESS_COPY, offset=offset - skipped
        )
        self._open.append(weakref.ref(mapping))
        return replace(tensor, data=memoryview(mapping)[skipped:])

    def settle(self) -> None:
        """Before the requests are answered."""
        while self._open:
            if (mapping := self._open.pop()()) is not None:
                mapping.madvise(_POPULATE_WRITE)


def _can_populate() -> bool:
    try:
        with mmap.mmap(-1, 1, access=mmap.ACCESS_COPY) as probe:
            probe.madvise(_POPULATE_WRITE)
    except OSError:
        return False
    return True


def _address(data: Buffer) -> int:
    return np.frombuffer(data, np.uint8).ctypes.data
