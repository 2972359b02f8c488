"""The `core.link.Link` to a model on a server. It sends again only what is known not to have started."""

import asyncio
import random
import time
from collections.abc import Awaitable, Callable
from typing import TypeVar

from inferry.client.transport import Transport, method_of
from inferry.core.errors import Unavailable
from inferry.core.link import Flow, Served
from inferry.core.request import Request, Response

_T = TypeVar("_T")

_FIRST_PAUSE_S = 0.2
_MAX_PAUSE_S = 5.0


class Retries:
    def __init__(self, count: int, *, blocking: bool) -> None:
        self._count = count
        self._blocking = blocking

    async def run(self, attempt: Callable[[], Awaitable[_T]], deadline: float | None) -> _T:
        tries = 0
        while True:
            try:
                return await attempt()
            except Unavailable as error:
                tries += 1
                await self.pause_or_raise(error, tries, deadline)

    async def pause_or_raise(self, error: Unavailable, tries: int, deadline: float | None) -> None:
        # Uneven, so that callers who were refused together do not come back together.
        pause = min(_FIRST_PAUSE_S * 2 ** min(tries - 1, 8), _MAX_PAUSE_S) * random.uniform(0.75, 1.25)
        late = deadline is not None and time.monotonic() + pause >= deadline
        if type(error) is not Unavailable or tries > self._count or late:
            raise error
        await self.sleep(pause)

    async def sleep(self, seconds: float) -> None:
        if self._blocking:
            time.sleep(seconds)
        else:
            await asyncio.sleep(seconds)


class RemoteLink:
    def __init__(self, transport: Transport, retries: Retries, name: str, version: str, timeout: float | None) -> None:
        self._transport = transport
        self._retries = retries
        self._model = (name, version)
        self._timeout = timeout
        self.served: Served | None = None

    async def describe(self) -> Served:
        deadline = None if self._timeout is None else time.monotonic() + min(max(self._timeout, 10), 86_400)
        served = await self._retries.run(lambda: self._transport.describe(*self._model, deadline), deadline)
        self.served = served
        return served

    async def call(self, request: Request) -> Response:
        served = self.served or await self.describe()
        return await self._retries.run(lambda: self._transport.call(*self._model, served, request), request.deadline)

    async def open(self, request: Request) -> Flow:
        served = self.served or await self.describe()

        def start() -> Awaitable[Flow]:
            return self._transport.open(*self._model, served, request)

        flow = await self._retries.run(start, request.deadline)
        # What a caller's iterator has given cannot be given again.
        fed = method_of(served, request) == "stream"
        return flow if fed else _RetriedFlow(flow, start, self._retries, request.deadline)


class _RetriedFlow:
    """A refusal comes in place of the first response."""

    ended = True

    def __init__(
        self, flow: Flow, start: Callable[[], Awaitable[Flow]], retries: Retries, deadline: float | None
    ) -> None:
        self._flow: Flow | None = flow
        self._start = start
        self._retries = retries
        self._deadline = deadline
        self._answered = self._closed = False

    async def send(self, request: Request | None) -> None:
        """It takes no more input."""

    async def receive(self) -> Response | None:
        if self._answered and self._flow is not None:
            return await self._flow.receive()
        return await self._retries.run(self._first, self._deadline)

    def close(self) -> None:
        self._closed = True
        if (flow := self._flow) is not None:
            flow.close()

    async def _first(self) -> Response | None:
        if self._closed:  # During the pause.
            return None
        flow = self._flow = self._flow or await self._start()
        if self._closed:
            flow.close()
        try:
            response = await flow.receive()
        except Unavailable:
            self._flow = None
            raise
        self._answered = True
        return response
