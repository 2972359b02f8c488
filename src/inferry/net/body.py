"""A request's body, between the connection that feeds it and the handler that reads it.

The connection reads ahead only a little. The rest comes while the handler waits in `read`, and goes
straight into the buffer that `read` will return.
"""

import asyncio
from collections import deque
from collections.abc import Callable, Sequence

import msgspec

from inferry.core.errors import Error, TooLarge, Unavailable
from inferry.net.limits import MIN_PROGRESS, BodyMemory, StallWatch
from inferry.net.status import TooSlow

#: Bodies up to this size are not counted against the memory for bodies, so probes and small requests pass.
_UNCOUNTED = 64 * 1024


class Body(msgspec.Struct, eq=False):
    _memory: BodyMemory
    #: The announced size, if there is one.
    length: int | None
    ended: bool = False
    #: Bytes that have come and that no reader has asked for: `_next`, and then `_later`.
    buffered: int = 0
    #: Whether a reader is waiting for more than has come.
    wanted: bool = False
    #: Set while accepted work depends on what is still to come, so that a drain waits for it.
    held: bool = False
    #: What is still to be filled of the buffer that a reader waits for.
    window: memoryview | None = None
    #: Called when the reader has to wait, so that the connection lets the client send more.
    demand: Callable[[], None] | None = None
    _next: bytes | memoryview = b""
    _later: deque[bytes | memoryview] | None = None
    _filled: int = 0
    _counted: int = 0
    _received: int = 0
    _waiter: asyncio.Future[None] | None = None
    _patient: bool = False
    _watch: StallWatch | None = None
    _error: Error | None = None

    # The handler's side.

    def read_whole(self, limit: int) -> bytes | memoryview | None:
        """All of the body, if it is small and has come in one piece. That saves most requests a coroutine."""
        data = self._next
        if not self.ended or self._later or self._counted or self._error is not None or len(data) > limit:
            return None
        self._next, self.buffered = b"", 0
        return data

    async def read(self, size: int, *, patient: bool = False) -> bytes | memoryview:
        """The next `size` bytes, or fewer if the body ends first.

        `patient` lets the client take as long as it likes to begin, as it may between a stream's messages.
        """
        self._raise_if_failed()
        try:
            if len(self._next) >= size or (self.ended and not self._later):
                return self._take(size)
            if size > _UNCOUNTED and self._memory.used - self._counted + size > self._memory.capacity:
                raise _busy()
            target = self._memory.allocate(size)
            chunks = [self._next, *(self._later or ())]
            self.window, self._next, self._later, self.buffered = target, b"", None, 0
            self.feed(chunks)
            while self.window is not None and not self.ended:
                await self._wait(patient)
            if size > _UNCOUNTED:  # Here, so that the body still counts against the bound while it waits.
                self._account()
                self._raise_if_failed()
                await self._memory.pacer.wait_for_turn()
            self._raise_if_failed()
            return target[: self._filled]
        finally:
            self.window, self._filled = None, 0
            if self._counted:
                self._account()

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

    def feed_whole(self, data: bytes | memoryview) -> None:
        """The first and last that comes of the body."""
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
        self._account()
        self._wake()

    def advance(self, size: int) -> None:
        """`size` bytes have been put at the start of `window`."""
        assert self.window is not None
        self._received += size
        self._filled += size
        self.window = self.window[size:] or None
        if self.window is None:
            self._wake()
        elif self._filled - self._counted > _UNCOUNTED:
            self._account()

    def end(self) -> None:
        self.ended, self.demand = True, None
        if self.wanted:
            self._wake()

    def fail(self, error: Error) -> None:
        """Drop what has come and what is still to come. A reader gets `error`."""
        self._error = self._error or error
        self._later = self.window = self.demand = None
        self._next, self.buffered, self._filled = b"", 0, 0
        self._account()
        self._wake()

    def check_pace(self, now: float, timeout: float, *, stopping: bool = False) -> None:
        # The reader may be waiting for something that the client has not begun, and need never send.
        idle = self.wanted and self._patient and not self._filled
        if idle and stopping and not self.held:
            self.fail(Unavailable("the server is stopping"))
        elif idle or not self.wanted:
            self._watch = None
        elif self._watch is None:
            self._watch = StallWatch(self._received, now)
        elif self._watch.stalled(self._received, now, timeout):
            self.fail(TooSlow(f"the body stalled: under {MIN_PROGRESS} bytes came in {timeout:g} s"))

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

    def _account(self) -> None:
        held = self.buffered + self._filled
        growth = (held if held > _UNCOUNTED else 0) - self._counted
        self._counted += growth
        self._memory.used += growth
        if growth > 0 and self._memory.used > self._memory.capacity:
            self.fail(_busy())

    async def _wait(self, patient: bool) -> None:
        if self._error is None:
            self.wanted, self._patient = True, patient
            self._waiter = asyncio.get_running_loop().create_future()
            if self.demand is not None:
                self.demand()
            await self._waiter
        self._raise_if_failed()

    def _raise_if_failed(self) -> None:
        if self._error is not None:
            raise type(self._error)(*self._error.args)

    def _wake(self) -> None:
        if self.wanted:
            self.wanted = False
            if self._waiter is not None and not self._waiter.done():
                self._waiter.set_result(None)


def too_large(what: str, limit: int) -> TooLarge:
    flag = " (--max-request-mb)" if limit >= 1 << 20 else ""  # It cannot be what set a lower one.
    return TooLarge(f"{what} is over the limit of {limit} bytes{flag}")


def _busy() -> Unavailable:
    return Unavailable("the server is reading too many large requests at once")
