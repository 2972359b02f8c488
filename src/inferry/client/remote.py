"""The `core.link.Link` to a model on a server. It sends again only what is known not to have started."""

import asyncio
import contextlib
import functools
import random
import time
from collections.abc import Awaitable, Callable
from typing import TypeVar

from msgspec.structs import replace

from inferry.client.transport import DESCRIBE, Transport, method_of
from inferry.core.backend import CallStream, ModelInfo
from inferry.core.errors import Error, Unavailable
from inferry.core.jobs import JobStatus
from inferry.core.request import Request, Response
from inferry.wire import jobs

_T = TypeVar("_T")

_FIRST_PAUSE_S = 0.2
_MAX_PAUSE_S = 5.0


class Retries:
    def __init__(self, count: int, *, blocking: bool) -> None:
        self._count = count
        self._blocking = blocking

    async def run(
        self, attempt: Callable[[], Awaitable[_T]], deadline: float | None, *, idempotent: bool = False
    ) -> _T:
        tries = 0
        while True:
            try:
                return await attempt()
            except Unavailable as error:
                tries += 1
                await self.pause_or_raise(Unavailable(*error.args) if idempotent else error, tries, deadline)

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


class RemoteBackend:
    def __init__(self, transport: Transport, retries: Retries, name: str, version: str, timeout: float | None) -> None:
        self._transport = transport
        self._retries = retries
        self._model = (name, version)
        self._timeout = timeout
        self.served: ModelInfo | None = None

    async def describe(self) -> ModelInfo:
        deadline = None if self._timeout is None else time.monotonic() + min(max(self._timeout, 10), 86_400)
        served = await self._retries.run(lambda: self._transport.describe(*self._model, deadline), deadline)
        self.served = served
        return served

    async def call(self, request: Request) -> Response:
        served = self.served or await self.describe()
        response = await self._retries.run(
            lambda: self._transport.call(*self._model, served, request), request.deadline
        )
        if response.version != served.version and served.native and self.served is served:
            self.served = replace(served, version=response.version)  # So that only one caller asks.
            with contextlib.suppress(Error):
                await self.describe()
        return response

    async def open(self, request: Request) -> CallStream:
        served = self.served or await self.describe()

        def start() -> Awaitable[CallStream]:
            return self._transport.open(*self._model, served, request)

        flow = await self._retries.run(start, request.deadline)
        # What a caller's iterator has given cannot be given again.
        fed = method_of(served, request) == "stream"
        return flow if fed else _RetriedFlow(flow, start, self._retries, request.deadline)

    async def put_job(self, id: str, request: Request) -> JobStatus:
        return await self._ask_jobs("PutJob", jobs.encode_put(*self._model, id, request), 0)

    async def get_job(self, id: str, wait_s: float) -> JobStatus:
        message = jobs.GetRequest(model_name=self._model[0], id=id, wait_seconds=wait_s)
        return await self._ask_jobs("GetJob", message.SerializeToString(), wait_s)

    async def cancel_job(self, id: str) -> JobStatus:
        return await self._ask_jobs(
            "CancelJob", jobs.CancelRequest(model_name=self._model[0], id=id).SerializeToString(), 0
        )

    async def purge_job(self, id: str) -> JobStatus:
        message = jobs.PurgeRequest(model_name=self._model[0], id=id)
        return await self._ask_jobs("PurgeJob", message.SerializeToString(), 0, purges=True)

    async def _ask_jobs(self, method: str, message: bytes, wait_s: float, *, purges: bool = False) -> JobStatus:
        """A call is retried after a lost connection, except for a purge, which would not find its job again."""
        deadline = None if self._timeout is None else time.monotonic() + min(self._timeout + wait_s, 86_400)
        call = functools.partial(self._transport.unary, f"/{jobs.SERVICE}/{method}", message, DESCRIBE, deadline)
        return jobs.decode_job(await self._retries.run(call, deadline, idempotent=not purges), purged=purges)


class _RetriedFlow:
    """A refusal comes in place of the first response."""

    ended = True

    def __init__(
        self, flow: CallStream, start: Callable[[], Awaitable[CallStream]], retries: Retries, deadline: float | None
    ) -> None:
        self._flow: CallStream | None = flow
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
