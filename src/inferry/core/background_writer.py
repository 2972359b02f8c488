"""Output that never blocks its writer, for a pipe, a socket or a terminal that may have no reader.

Invariants:
- `write` only appends to a bounded buffer. A background thread writes the buffer out, in order.
- When the buffer is full, its oldest entries are dropped, so the last lines before an exit are kept.
- Each destination has one writer, so standard output and error stay in order when they share a pipe.
"""

import atexit
import collections
import io
import os
import select
import stat
import threading
import time
from collections.abc import Callable
from typing import Any, TextIO

MAX_BUFFERED_BYTES = 4 << 20
_MIN_WRITE_BYTES, _MAX_WRITE_BYTES = 4096, 1 << 20
_SLOW_WRITE_S = 0.05
#: At exit, the process waits this long for a reader that makes no progress, and this long in all.
_EXIT_STALL_S, _EXIT_TIMEOUT_S = 2.0, 20.0

#: The key is the device and inode of the destination.
_writers: dict[tuple[int, int], "BackgroundWriter"] = {}


def describe_drops(count: int) -> str:
    return f"{count} lines of output were dropped, because they were not read in time"


class BackgroundWriter:
    """Buffers the output for one destination, and writes it on a background thread. Any thread may use it."""

    def __init__(self, descriptor: int) -> None:
        self.dropped_lines = 0
        #: This function formats the notice that takes the place of a number of dropped lines.
        self.format_drops: Callable[[int], str] = describe_drops
        self._descriptor = descriptor
        self._entries: collections.deque[bytes] = collections.deque()
        self._buffered_bytes = 0
        self._reported_lines = 0
        self._is_writing = False
        self._changed = threading.Condition()
        threading.Thread(target=self._run, name="inferry-output", daemon=True).start()

    def write(self, data: bytes) -> None:
        with self._changed:
            self._entries.append(data)
            self._buffered_bytes += len(data)
            while self._buffered_bytes > MAX_BUFFERED_BYTES and len(self._entries) > 1:
                self.dropped_lines += self._pop().count(b"\n")
            self._changed.notify_all()

    def flush(self) -> None:
        """Wait until the buffer is written, unless the reader has stalled."""
        deadline = time.monotonic() + _EXIT_TIMEOUT_S
        with self._changed:
            while (self._entries or self._is_writing) and time.monotonic() < deadline:
                if not self._changed.wait(_EXIT_STALL_S):
                    return

    def _pop(self) -> bytes:
        entry = self._entries.popleft()
        self._buffered_bytes -= len(entry)
        return entry

    def _run(self) -> None:
        # Large writes let this thread keep up while others hold the GIL. Small ones show a slow reader's progress.
        size = _MIN_WRITE_BYTES
        while True:
            data, dropped = self._take(size)
            unreported = dropped - self._reported_lines
            notice = f"{self.format_drops(unreported)}\n".encode() if unreported else b""
            started = time.monotonic()
            try:
                self._write_all(notice + data)
                self._reported_lines = dropped
            except OSError:  # The reader has closed its end.
                with self._changed:
                    self.dropped_lines += data.count(b"\n")
            if time.monotonic() - started > _SLOW_WRITE_S:
                size = _MIN_WRITE_BYTES
            elif len(data) >= size:
                size = min(2 * size, _MAX_WRITE_BYTES)

    def _take(self, size: int) -> tuple[bytearray, int]:
        """Wait for the next entries. Return about `size` bytes of them, and the count of lines dropped before them."""
        data = bytearray()
        with self._changed:
            self._is_writing = False
            self._changed.notify_all()
            self._changed.wait_for(lambda: self._entries)
            self._is_writing = True
            while self._entries and len(data) < size:
                data += self._pop()
            return data, self.dropped_lines

    def _write_all(self, data: bytes) -> None:
        rest = memoryview(data)
        while rest:
            try:
                rest = rest[os.write(self._descriptor, rest) :]
            except BlockingIOError:  # Another process that shares the destination has made it non-blocking.
                poller = select.poll()
                poller.register(self._descriptor, select.POLLOUT)
                poller.poll()


def writer_for(descriptor: int) -> BackgroundWriter | None:
    """Return the descriptor's writer, or `None` if it is closed or is a regular file, which needs no reader."""
    try:
        status = os.fstat(descriptor)
    except OSError:
        return None
    if stat.S_ISREG(status.st_mode):
        return None
    key = (status.st_dev, status.st_ino)
    return _writers.get(key) or _writers.setdefault(key, BackgroundWriter(os.dup(descriptor)))


def writer_of(stream: Any) -> BackgroundWriter | None:
    """Like `writer_for`, but for a stream. Return `None` also if the stream has no descriptor."""
    try:
        return writer_for(stream.fileno())
    except (AttributeError, OSError, ValueError):
        return None


def non_blocking(stream: TextIO) -> TextIO:
    """Return a text stream to the same destination that never waits for a reader."""
    if (writer := writer_of(stream)) is None:
        return stream
    return io.TextIOWrapper(_RawStream(stream, writer), stream.encoding, "backslashreplace", write_through=True)


def dropped_lines() -> int:
    return sum(writer.dropped_lines for writer in list(_writers.values()))


class _RawStream(io.RawIOBase):
    """A binary stream that writes through a `BackgroundWriter`, and reports the original stream's descriptor."""

    name = "<background writer>"

    def __init__(self, original: TextIO, writer: BackgroundWriter) -> None:
        self._original = original
        self._writer = writer

    def writable(self) -> bool:
        return True

    def write(self, data: Any) -> int:
        if data:
            self._writer.write(bytes(data))
        return len(data)

    def fileno(self) -> int:
        return self._original.fileno()

    def isatty(self) -> bool:
        return self._original.isatty()


@atexit.register
def _flush_all() -> None:
    for writer in list(_writers.values()):
        writer.flush()


os.register_at_fork(after_in_child=_writers.clear)  # A forked process has none of the writers' threads.
