"""Lets one thread at a time run a model's synchronous code: the thread that runs batches, or that of one stream."""

import contextlib
import threading
import time
from collections import deque
from collections.abc import Callable, Iterator

#: A generator keeps the lock for at least this long, since a thread switch costs more than a fast chunk.
TIME_SLICE_S = 0.001


class ExecutionLock:
    """A lock that streams acquire in arrival order. A batch goes first, so it waits for at most one chunk.

    `announce` is told each new holder, which is how the front knows the cause of a hang or a crash.
    """

    def __init__(self, announce: Callable[[int | None], None]) -> None:
        self._announce = announce
        self._announced: int | None = None
        self._mutex = threading.Lock()
        self._is_held = False
        self._waiters: deque[threading.Lock] = deque()
        self._stream_thread: int | None = None
        self._acquired_at = 0.0

    def acquire(self, stream_id: int | None) -> None:
        """Acquire the lock for a stream, or with `None` for a batch."""
        with self._mutex:
            waiter = threading.Lock() if self._is_held else None
            self._is_held = True
            if waiter is not None:
                waiter.acquire()
                (self._waiters.appendleft if stream_id is None else self._waiters.append)(waiter)
        if waiter is not None:
            waiter.acquire()
        if stream_id is not None:
            self._stream_thread, self._acquired_at = threading.get_ident(), time.monotonic()
        self._announce_if_changed(stream_id)

    def release(self) -> None:
        self._stream_thread = None
        with self._mutex:
            if self._waiters:
                self._waiters.popleft().release()
            else:
                self._announce_if_changed(None)
                self._is_held = False

    def yield_if_due(self) -> None:
        """The stream that holds the lock calls this between two chunks, or between two inputs."""
        if self._waiters and time.monotonic() - self._acquired_at > TIME_SLICE_S:
            with self.released():
                pass

    @contextlib.contextmanager
    def released(self) -> Iterator[None]:
        """Let others run while a stream's thread waits. On any other thread this does nothing."""
        if self._stream_thread != threading.get_ident():
            yield
            return
        stream_id = self._announced
        self.release()
        try:
            yield
        finally:
            self.acquire(stream_id)

    def _announce_if_changed(self, stream_id: int | None) -> None:
        if stream_id != self._announced:
            self._announced = stream_id
            self._announce(stream_id)
