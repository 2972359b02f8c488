"""The memory that the front shares with its workers.

The memory is one bounded, unnamed mapping, so it cannot outlive the processes. Large request bodies are
read from the socket straight into it, and workers map it read-only.

A block is free once nothing in the front refers to it. A request holds its tensors until it ends, and a
`ChildProcess` holds the tensors that it sent until their result arrives or the worker dies. A block therefore
cannot be reused while any process may read it, and is never released explicitly.
"""

import asyncio
import bisect
import ctypes
import functools
import mmap
import os
import tempfile
import weakref
from collections import deque
from typing import Any

import numpy as np

#: Below this size, copying bytes through the channel costs less than a block's bookkeeping.
SHARE_FROM = 32 * 1024
#: Blocks are allocated from the lowest offset. Pages above this offset return to the system once they have been
#: unused for a while. They do not return at once, since getting a page again costs more than filling it.
_RESIDENT_BYTES = 64 * 1024 * 1024
_TRIM_AFTER_S = 1.0
_BYTE = np.dtype(np.uint8)


def create_memory(size: int) -> int:
    """Return the descriptor of new, unnamed memory, which a child process can inherit and map."""
    if hasattr(os, "memfd_create"):
        descriptor = os.memfd_create("inferry")
    else:
        with tempfile.TemporaryFile() as file:
            descriptor = os.dup(file.fileno())
    os.ftruncate(descriptor, size)
    return descriptor


class Arena:
    """A first-fit allocator of blocks in the shared memory."""

    def __init__(self, size: int = 1 << 30) -> None:
        self.descriptor = create_memory(size)
        self._memory = mmap.mmap(self.descriptor, size)
        self._base = _address(memoryview(self._memory))
        #: Free ranges as (start, stop), sorted and never adjacent.
        self._free = [(0, size)]
        #: Each block in use, by its start. The callback of its weak reference frees it.
        self._in_use: dict[int, weakref.ref[Any]] = {}
        #: The ranges that the callbacks have freed. A callback may run on any thread, even during `allocate`.
        self._released: deque[tuple[int, int]] = deque()
        #: The end of the highest block that was allocated since the last trim.
        self._peak = 0
        self._trim_timer: asyncio.TimerHandle | None = None

    def allocate(self, size: int) -> memoryview:
        """Return `size` bytes of writable memory, which is shared if it is large and fits, and otherwise private."""
        if size >= SHARE_FROM:
            self._merge_released()
            length = -(-size // mmap.PAGESIZE) * mmap.PAGESIZE
            for index, (start, stop) in enumerate(self._free):
                if stop - start >= length:
                    self._free[index : index + 1] = [(start + length, stop)] if stop - start > length else []
                    block = np.ndarray(size, _BYTE, self._memory, start)
                    self._in_use[start] = weakref.ref(block, functools.partial(self._release, start, start + length))
                    if start + length > _RESIDENT_BYTES and hasattr(mmap, "MADV_REMOVE"):
                        self._peak = max(self._peak, start + length)
                        self._trim_timer = self._trim_timer or self._trim_later()
                    return block.data
        return np.empty(size, np.uint8).data

    def offset_of(self, data: memoryview) -> int | None:
        """Return the offset of `data` in the shared memory, or `None` if it lies elsewhere."""
        offset = -1 if data.readonly else _address(data) - self._base
        return offset if 0 <= offset < len(self._memory) else None

    def close(self) -> None:
        """Close the descriptor. The memory is unmapped when the last reference to it is dropped."""
        if self._trim_timer is not None:
            self._trim_timer.cancel()
        os.close(self.descriptor)

    def _release(self, start: int, stop: int, _: object) -> None:
        del self._in_use[start]
        self._released.append((start, stop))

    def _merge_released(self) -> None:
        while self._released:
            self._merge(*self._released.popleft())

    def _trim_later(self) -> asyncio.TimerHandle:
        return asyncio.get_running_loop().call_later(_TRIM_AFTER_S, self._trim)

    def _trim(self) -> None:
        self._merge_released()
        mark, self._peak = max(self._peak, _RESIDENT_BYTES), 0
        unused = [(max(start, mark), stop) for start, stop in self._free if stop > mark]
        for start, stop in unused:
            self._memory.madvise(mmap.MADV_REMOVE, start, stop - start)
        self._trim_timer = None if unused == [(_RESIDENT_BYTES, len(self._memory))] else self._trim_later()

    def _merge(self, start: int, stop: int) -> None:
        free = self._free
        low = high = bisect.bisect(free, (start, stop))
        if high < len(free) and free[high][0] == stop:
            stop = free[high][1]
            high += 1
        if low and free[low - 1][1] == start:
            low -= 1
            start = free[low][0]
        free[low:high] = [(start, stop)]


def _address(data: memoryview) -> int:
    return ctypes.addressof(ctypes.c_char.from_buffer(data))
