"""Lets one thread at a time run a model's sync code: the one that runs batches, or that of one stream."""

import contextlib
import threading
import time
from collections import deque
from collections.abc import Callable, Iterator

#: A generator that yields faster than this keeps its turn, since changing threads would cost more than its chunks.
SLICE_S = 0.001


class Turns:
    """Streams take turns in order. A batch goes next, so it waits for one chunk however many streams there are.

    `announce` is told each change, which is how the front knows whom to blame for a hang or a crash.
    """

    def __init__(self, announce: Callable[[int | None], None]) -> None:
        self._announce = announce
        self._announced: int | None = None
        self._lock = threading.Lock()
        self._taken = False
        self._waiting: deque[threading.Lock] = deque()
        #: The thread of the stream whose turn it is.
        self._thread: int | None = None
        self._since = 0.0

    def take(self, stream: int | None) -> None:
        """Wait for a turn, for a stream or else for a batch."""
        with self._lock:
            gate = threading.Lock() if self._taken else None
            self._taken = True
            if gate is not None:
                gate.acquire()
                (self._waiting.appendleft if stream is None else self._waiting.append)(gate)
        if gate is not None:
            gate.acquire()
        if stream is not None:
            self._thread, self._since = threading.get_ident(), time.monotonic()
        self._tell(stream)

    def give(self) -> None:
        self._thread = None
        with self._lock:
            if self._waiting:
                self._waiting.popleft().release()
            else:
                self._tell(None)
                self._taken = False

    def share(self) -> None:
        """Called by the stream whose turn it is, between two chunks or two pieces of its input."""
        if self._waiting and time.monotonic() - self._since > SLICE_S:
            with self.given_up():
                pass

    @contextlib.contextmanager
    def given_up(self) -> Iterator[None]:
        """Lets others run while a stream's thread waits. On any other thread it does nothing."""
        if self._thread != threading.get_ident():
            yield
            return
        stream = self._announced
        self.give()
        try:
            yield
        finally:
            self.take(stream)

    def _tell(self, stream: int | None) -> None:
        if stream != self._announced:
            self._announced = stream
            self._announce(stream)
