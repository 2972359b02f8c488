"""Gives a model a large input without copying it. The model may still change or keep the input, as if it were a copy.

The model gets a copy-on-write mapping of the request's block of shared memory, so its changes stay private. The front
reuses that block once it has the result. If the model still holds the mapping by then, its pages are copied first.
"""

import mmap
import os
import sys
import weakref

import numpy as np
from msgspec.structs import replace

from inferry.core.tensors import ITEM_SIZES, LARGE, Buffer, RawTensor

#: This `madvise` flag (Linux 5.14 and later) copies each page that is still shared. Other threads may write meanwhile.
_POPULATE_WRITE = 23


class CopyOnWriteInputs:
    """The worker's view of the shared memory, and the copy-on-write mappings that it has given to the model."""

    def __init__(self, descriptor: int) -> None:
        self._descriptor = descriptor
        #: All of the shared memory, read-only.
        self.shared = memoryview(mmap.mmap(descriptor, 0, access=mmap.ACCESS_READ))
        self._mappings: list[weakref.ref[mmap.mmap]] = []
        self._is_supported = sys.platform == "linux" and _can_populate()
        os.register_at_fork(before=self.copy_retained)

    def map_input(self, tensor: RawTensor) -> RawTensor | None:
        """Return the tensor as a copy-on-write mapping, or `None` if it should be copied instead."""
        if len(tensor.data) < LARGE or tensor.datatype == "BYTES" or not self._is_supported:
            return None
        offset = _address(tensor.data) - _address(self.shared)
        if not 0 <= offset < len(self.shared) or offset % ITEM_SIZES[tensor.datatype]:
            return None
        skipped = offset % mmap.PAGESIZE
        length = skipped + len(tensor.data)
        mapping = mmap.mmap(self._descriptor, length, access=mmap.ACCESS_COPY, offset=offset - skipped)
        self._mappings.append(weakref.ref(mapping))
        return replace(tensor, data=memoryview(mapping)[skipped:])

    def copy_retained(self) -> None:
        """Copy the pages of each mapping that the model still holds. Call this before sending the results."""
        while self._mappings:
            if (mapping := self._mappings.pop()()) is not None:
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
