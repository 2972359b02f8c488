"""A request's body, between the connection that feeds it and the handler that reads it.

The connection reads ahead only a little. The rest comes while the handler waits in `read`, and goes
straight into the buffer that `read` will return.
"""

import asyncio
from collections import deque
from collections.abc import Callable

from inferry.core.errors import Error, TooLarge, Unavailable
from inferry.net.limits import MIN_PROGRESS, BodyMemory, StallWatch
from inferry.net.status import TooSlow

#: Bodies up to this size pass even when the memory for bodies is spent, so probes and small requests do.
_ALWAYS_ALLOWED = 64 * 1024


class Body:
    __slots__ = (
        *("_chunks", "_error", "_filled", "_held", "_memory", "_patient", "_received", "_target", "_waiter"),
        *("_watch", "buffered", "demand", "ended", "length"),
    )

    def __init__(self, memory: BodyMemory, length: int | None, demand: Callable[[], None] | None) -> None:
        #: The announced size, if there is one.
        self.length = length
        #: Called when the reader has to wait, so that the connection lets the client send more.
        self.demand = demand
        self.ended = False
        #: Bytes that have come and that no reader has asked for.
        self.buffered = 0
        self._memory = memory
        self._chunks: deque[bytes | memoryview] = deque()
        self._target: memoryview | None = None
        self._filled = 0
        self._held = 0
        self._received = 0
        self._waiter: asyncio.Future[None] | None = None
        self._patient = False
        self._watch: StallWatch | None = None
        self._error: Error | None = None

    # The handler's side.

    async def read(self, size: int, *, patient: bool = False) -> bytes | memoryview:
        """The next `size` bytes, or fewer if the body ends first.

        `patient` lets the client take as long as it likes, as it may between a stream's messages.
        """
        chunks = self._chunks
        if chunks and len(chunks[0]) >= size:
            return self._take(size)
        self._raise_if_failed()
        if not size or (self.ended and not chunks):
            return b""
        if size > _ALWAYS_ALLOWED and self._memory.used - self._held + size > self._memory.capacity:
            raise _busy()
        target = self._memory.allocate(size)
        self._filled = 0
        while chunks and self._filled < size:
            piece = self._take(size - self._filled)
            target[self._filled : self._filled + len(piece)] = piece
            self._filled += len(piece)
        if self._filled < size:
            self._hold(self._filled)
            self._target = target
            try:
                while self._target is not None and not self.ended:
                    await self._wait(patient)
            finally:
                self._target = None
                self._hold(-min(self._filled, self._held))
        return target[: self._filled]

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

    # The connection's side.

    @property
    def wanted(self) -> bool:
        """Whether a reader is waiting for more than has come."""
        return self._waiter is not None and not self._waiter.done()

    def feed(self, data: bytes | memoryview) -> None:
        if self._error is not None:
            return
        if (window := self.window()) is not None:
            size = min(len(window), len(data))
            window[:size] = memoryview(data)[:size]
            self.advance(size)
            data = memoryview(data)[size:]
        if data and self._error is None:
            self._chunks.append(data)
            self.buffered += len(data)
            self._count(len(data))
            self._wake()

    def window(self) -> memoryview | None:
        """Where the next bytes belong, for a connection that can read them there and then call `advance`."""
        return None if self._target is None else self._target[self._filled :]

    def advance(self, size: int) -> None:
        self._filled += size
        if self._target is not None and self._filled == len(self._target):
            self._target = None
            self._wake()
        self._count(size)

    def end(self) -> None:
        self.ended = True
        self._wake()

    def fail(self, error: Error) -> None:
        """Drop what has come and what is still to come. A reader gets `error`."""
        self._error = self._error or error
        self._chunks.clear()
        self._target = self.demand = None
        self.buffered = 0
        self._hold(-self._held)
        self._wake()

    def check_pace(self, now: float, timeout: float) -> None:
        if not self.wanted or self._patient:
            self._watch = None
        elif self._watch is None:
            self._watch = StallWatch(self._received, now)
        elif self._watch.stalled(self._received, now, timeout):
            self.fail(TooSlow(f"the body stalled: under {MIN_PROGRESS} bytes came in {timeout:g} s"))

    def _take(self, size: int) -> bytes | memoryview:
        chunk = self._chunks.popleft()
        if len(chunk) > size:
            view = memoryview(chunk)
            self._chunks.appendleft(view[size:])
            chunk = view[:size]
        self.buffered -= len(chunk)
        self._hold(-len(chunk))
        return chunk

    def _count(self, size: int) -> None:
        self._received += size
        self._hold(size)
        if self._held > _ALWAYS_ALLOWED and self._memory.used > self._memory.capacity:
            self.fail(_busy())

    def _hold(self, size: int) -> None:
        self._held += size
        self._memory.used += size

    async def _wait(self, patient: bool) -> None:
        if self._error is None:
            self._patient = patient
            self._waiter = asyncio.get_running_loop().create_future()
            if self.demand is not None:
                self.demand()
            await self._waiter
        self._raise_if_failed()

    def _raise_if_failed(self) -> None:
        if self._error is not None:
            raise type(self._error)(*self._error.args)

    def _wake(self) -> None:
        if self._waiter is not None and not self._waiter.done():
            self._waiter.set_result(None)


def too_large(what: str, limit: int) -> TooLarge:
    return TooLarge(f"{what} is over the limit of {limit} bytes (--max-request-mb)")


def _busy() -> Unavailable:
    return Unavailable("the server is reading too many large requests at once")
