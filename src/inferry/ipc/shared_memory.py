"""The memory that the front shares with its workers.

It is one bounded mapping with no name, so nothing can outlive the processes. Large request bodies are
read from the socket straight into it, and workers map it read-only.

A block is free once nothing in the front refers to it. A request holds its tensors until it ends, and
a worker's handle holds what it sent until that is answered or the worker is dead. So a block cannot be
reused while anyone may read it, and there is no release to forget.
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

#: Below this, copying bytes through the channel costs less than a block's bookkeeping.
SHARE_FROM = 32 * 1024
#: Blocks are taken from the bottom. Pages above this mark go back to the system when they have lain unused
#: for a while. Not at once, since getting a page again costs more than filling it.
_RESIDENT = 64 * 1024 * 1024
_TRIM_AFTER_S = 1.0
_BYTE = np.dtype(np.uint8)


class Arena:
    def __init__(self, size: int = 1 << 30) -> None:
        if hasattr(os, "memfd_create"):
            self.descriptor = os.memfd_create("inferry")
        else:
            with tempfile.TemporaryFile() as file:
                self.descriptor = os.dup(file.fileno())
        os.ftruncate(self.descriptor, size)
        self._memory = mmap.mmap(self.descriptor, size)
        self._base = _address(memoryview(self._memory))
        #: Free ranges as (start, stop), sorted and never adjacent.
        self._free = [(0, size)]
        #: Each block in use, by its start. The callback of its weak reference frees it.
        self._taken: dict[int, weakref.ref[Any]] = {}
        #: Filled by those callbacks, which may run on any thread and in the middle of `allocate`.
        self._returned: deque[tuple[int, int]] = deque()
        #: The end of the highest block that was taken since the last trim.
        self._peak = 0
        self._trimming: asyncio.TimerHandle | None = None

    def allocate(self, size: int) -> memoryview:
        """Writable memory of `size` bytes: shared if it is large and there is room, and otherwise private."""
        if size >= SHARE_FROM:
            self._collect()
            length = -(-size // mmap.PAGESIZE) * mmap.PAGESIZE
            for index, (start, stop) in enumerate(self._free):
                if stop - start >= length:
                    self._free[index : index + 1] = [(start + length, stop)] if stop - start > length else []
                    block = np.ndarray(size, _BYTE, self._memory, start)
                    self._taken[start] = weakref.ref(block, functools.partial(self._release, start, start + length))
                    if start + length > _RESIDENT and hasattr(mmap, "MADV_REMOVE"):
                        self._peak = max(self._peak, start + length)
                        self._trimming = self._trimming or self._trim_later()
                    return block.data
        return np.empty(size, np.uint8).data

    def offset_of(self, data: memoryview) -> int | None:
        """Where `data` lies in the shared memory, if it does."""
        offset = -1 if data.readonly else _address(data) - self._base
        return offset if 0 <= offset < len(self._memory) else None

    def close(self) -> None:
        """The mapping itself goes with the last reference to it."""
        if self._trimming is not None:
            self._trimming.cancel()
        os.close(self.descriptor)

    def _release(self, start: int, stop: int, _: object) -> None:
        del self._taken[start]
        self._returned.append((start, stop))

    def _collect(self) -> None:
        while self._returned:
            self._merge(*self._returned.popleft())

    def _trim_later(self) -> asyncio.TimerHandle:
        return asyncio.get_running_loop().call_later(_TRIM_AFTER_S, self._trim)

    def _trim(self) -> None:
        self._collect()
        mark, self._peak = max(self._peak, _RESIDENT), 0
        unused = [(max(start, mark), stop) for start, stop in self._free if stop > mark]
        for start, stop in unused:
            self._memory.madvise(mmap.MADV_REMOVE, start, stop - start)
        self._trimming = None if unused == [(_RESIDENT, len(self._memory))] else self._trim_later()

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
