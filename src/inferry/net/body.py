"""The buffer between the connection that receives a request's body and the handler that reads it.

The connection reads ahead only a little. The rest arrives while the handler waits in `read`, and goes straight into the
buffer that `read` will return.
"""

import asyncio
from collections import deque
from collections.abc import Callable, Sequence

import msgspec

from inferry.core.errors import Error, TooLarge, Unavailable
from inferry.net.limits import MIN_PROGRESS_BYTES, BodyMemory, StallDetector
from inferry.net.status import TooSlow

#: A body up to this size does not count against `BodyMemory`, so probes and small requests always pass.
_MAX_UNCOUNTED_BYTES = 64 * 1024


class Body(msgspec.Struct, eq=False):
    """The body of one request. One that has arrived with its headers is created as `ended`, with its bytes."""

    _memory: BodyMemory
    #: The size that the client has announced, if any.
    length: int | None
    ended: bool = False
    #: The number of bytes that have arrived and are still unread. They are in `_next`, followed by `_later`.
    buffered: int = 0
    _next: bytes | memoryview = b""
    has_waiting_reader: bool = False
    #: Whether accepted work depends on the rest of the body, so that a drain must wait for it.
    blocks_drain: bool = False
    #: The part of the waiting reader's buffer that is still empty.
    window: memoryview | None = None
    #: This is called when the reader has to wait, so that the connection lets the client send more.
    on_demand: Callable[[], None] | None = None
    _later: deque[bytes | memoryview] | None = None
    _filled: int = 0
    _counted: int = 0
    _received: int = 0
    _waiter: asyncio.Future[None] | None = None
    _patient: bool = False
    _stall_detector: StallDetector | None = None
    _error: Error | None = None

    # The handler calls these methods.

    def read_whole(self, limit: int) -> bytes | memoryview | None:
        """Return the whole body, if it is small and has arrived in one chunk. This saves most requests a coroutine."""
        data = self._next
        if not self.ended or self._later or self._counted or self._error is not None or len(data) > limit:
            return None
        self._next, self.buffered = b"", 0
        return data

    async def read(self, size: int, *, patient: bool = False) -> bytes | memoryview:
        """Return the next `size` bytes, or fewer if the body ends first.

        With `patient`, there is no timeout before the first byte, as between the messages of a stream.
        """
        self._raise_if_failed()
        try:
            if len(self._next) >= size or (self.ended and not self._later):
                return self._take(size)
            if size > _MAX_UNCOUNTED_BYTES and self._memory.used - self._counted + size > self._memory.capacity:
                raise _out_of_memory()
            target = self._memory.allocate(size)
            chunks = [self._next, *(self._later or ())]
            self.window, self._next, self._later, self.buffered = target, b"", None, 0
            self.feed(chunks)
            while self.window is not None and not self.ended:
                await self._wait(patient)
            if size > _MAX_UNCOUNTED_BYTES:  # Pace here, so that the body counts against the limit while it waits.
                self._update_memory_use()
                self._raise_if_failed()
                await self._memory.pacer.wait_for_turn()
            self._raise_if_failed()
            return target[: self._filled]
        finally:
            self.window, self._filled = None, 0
            if self._counted:
                self._update_memory_use()

    async def read_all(self, limit: int) -> bytes | memoryview:
        if self.length is not None:
            if self.length > limit:
                raise too_large(f"the body of {self.length} bytes", limit)
            return await self.read(self.length)
        while not self.ended and self.buffered <= limit:
            await self._wait(patient=False)
        if self.buffered > limit:
            raise too_large("the body", limit)
        return await self.read(self.buffered)

    # The connection calls these methods.

    def feed_whole(self, data: bytes | memoryview) -> None:
        """Supply the whole body as one chunk."""
        self._next, self.buffered, self.ended = data, len(data), True

    def feed(self, chunks: Sequence[bytes | memoryview]) -> None:
        if self.window is not None:
            chunks = self._fill(self.window, chunks)
        if self._error is not None or not chunks:
            return
        for chunk in filter(None, chunks):
            if not self._next:
                self._next = chunk
            elif self._later is None:
                self._later = deque([chunk])
            else:
                self._later.append(chunk)
            self.buffered += len(chunk)
            self._received += len(chunk)
        self._update_memory_use()
        self._wake()

    def advance(self, size: int) -> None:
        """Record that `size` bytes have been written at the start of `window`."""
        assert self.window is not None
        self._received += size
        self._filled += size
        self.window = self.window[size:] or None
        if self.window is None:
            self._wake()
        elif self._filled - self._counted > _MAX_UNCOUNTED_BYTES:
            self._update_memory_use()

    def end(self) -> None:
        self.ended, self.on_demand = True, None
        if self.has_waiting_reader:
            self._wake()

    def fail(self, error: Error) -> None:
        """Discard all received and future data. The reader gets `error`."""
        self._error = self._error or error
        self._later = self.window = self.on_demand = None
        self._next, self.buffered, self._filled = b"", 0, 0
        self._update_memory_use()
        self._wake()

    def check_stalls(self, now: float, timeout: float, *, stopping: bool = False) -> None:
        # The reader may be waiting for a message that the client has not begun and need never send.
        idle = self.has_waiting_reader and self._patient and not self._filled
        if idle and stopping and not self.blocks_drain:
            self.fail(Unavailable("the server is stopping"))
        elif idle or not self.has_waiting_reader:
            self._stall_detector = None
        elif self._stall_detector is None:
            self._stall_detector = StallDetector(self._received, now)
        elif self._stall_detector.stalled(self._received, now, timeout):
            self.fail(TooSlow(f"the body stalled: under {MIN_PROGRESS_BYTES} bytes came in {timeout:g} s"))

    def _fill(self, window: memoryview, chunks: Sequence[bytes | memoryview]) -> list[bytes | memoryview]:
        """Copy what fits into the window, and return the rest."""
        start, room = 0, len(window)
        rest = iter(chunks)
        for chunk in rest:
            if (stop := start + len(chunk)) > room:
                view = memoryview(chunk)
                window[start:] = view[: room - start]
                self.advance(room)
                return [view[room - start :], *rest]
            window[start:stop] = chunk
            start = stop
        self.advance(start)
        return []

    def _take(self, size: int) -> bytes | memoryview:
        chunk = self._next
        if len(chunk) > size:
            view = memoryview(chunk)
            chunk, self._next = view[:size], view[size:]
        else:
            self._next = self._later.popleft() if self._later else b""
        self.buffered -= len(chunk)
        return chunk

    def _update_memory_use(self) -> None:
        size = self.buffered + self._filled
        growth = (size if size > _MAX_UNCOUNTED_BYTES else 0) - self._counted
        self._counted += growth
        self._memory.used += growth
        if growth > 0 and self._memory.used > self._memory.capacity:
            self.fail(_out_of_memory())

    async def _wait(self, patient: bool) -> None:
        if self._error is None:
            self.has_waiting_reader, self._patient = True, patient
            self._waiter = asyncio.get_running_loop().create_future()
            if self.on_demand is not None:
                self.on_demand()
            await self._waiter
        self._raise_if_failed()

    def _raise_if_failed(self) -> None:
        if self._error is not None:
            raise type(self._error)(*self._error.args)

    def _wake(self) -> None:
        if self.has_waiting_reader:
            self.has_waiting_reader = False
            if self._waiter is not None and not self._waiter.done():
                self._waiter.set_result(None)


def too_large(what: str, limit: int) -> TooLarge:
    flag = " (--max-request-mb)" if limit >= 1 << 20 else ""  # The flag cannot set a limit below 1 MiB.
    return TooLarge(f"{what} is over the limit of {limit} bytes{flag}")


def _out_of_memory() -> Unavailable:
    return Unavailable("the server is reading too many large requests at once")
