"""The record of which model a shared worker is running. It lies in shared memory, so it survives a crash."""

import mmap
import time

#: The slot that stands for no model.
IDLE = 0
SIZE = 16


class Progress:
    """The worker writes this record, and the front reads it. Both use the system's monotonic clock."""

    def __init__(self, descriptor: int) -> None:
        self._fields = memoryview(mmap.mmap(descriptor, SIZE)).cast("d")

    def begin(self, slot: int) -> float:
        """Record that work for this slot starts, and return the time."""
        # The time is written first and read last, so that a reader never pairs a slot with an earlier slot's time.
        self._fields[1] = now = time.monotonic()
        self._fields[0] = slot
        return now

    def read(self) -> tuple[int, float]:
        """Return the slot that is running, and since when."""
        return int(self._fields[0]), self._fields[1]
