"""The backend for a model on a server. An inference request is retried only if it is known not to have started."""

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

_FIRST_BACKOFF_S = 0.2
_MAX_BACKOFF_S = 5.0


class Retries:
    """Retries calls that were rejected as `Unavailable`, with exponential backoff."""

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
                await self._back_off_or_raise(Unavailable(*error.args) if idempotent else error, tries, deadline)

    async def _back_off_or_raise(self, error: Unavailable, tries: int, deadline: float | None) -> None:
        # The jitter keeps clients that were rejected together from retrying together.
        backoff = min(_FIRST_BACKOFF_S * 2 ** min(tries - 1, 8), _MAX_BACKOFF_S) * random.uniform(0.75, 1.25)
        late = deadline is not None and time.monotonic() + backoff >= deadline
        if type(error) is not Unavailable or tries > self._count or late:
            raise error
        await self.sleep(backoff)

    async def sleep(self, seconds: float) -> None:
        if self._blocking:
            time.sleep(seconds)
        else:
            await asyncio.sleep(seconds)


class RemoteBackend:
    """A `ModelBackend` and `JobBackend` that reaches a model through a `Transport`."""

    def __init__(self, transport: Transport, retries: Retries, name: str, version: str, timeout: float | None) -> None:
        self._transport = transport
        self._retries = retries
        self._model = (name, version)
        self._timeout = timeout
        self.cached_info: ModelInfo | None = None

    async def describe(self) -> ModelInfo:
        deadline = None if self._timeout is None else time.monotonic() + min(max(self._timeout, 10), 86_400)
        info = await self._retries.run(lambda: self._transport.describe(*self._model, deadline), deadline)
        self.cached_info = info
        return info

    async def call(self, request: Request) -> Response:
        info = self.cached_info or await self.describe()
        response = await self._retries.run(lambda: self._transport.call(*self._model, info, request), request.deadline)
        if response.version != info.version and info.native and self.cached_info is info:
            # Only one call then refreshes the description.
            self.cached_info = replace(info, version=response.version)
            with contextlib.suppress(Error):
                await self.describe()
        return response

    async def open(self, request: Request) -> CallStream:
        info = self.cached_info or await self.describe()

        def start() -> Awaitable[CallStream]:
            return self._transport.open(*self._model, info, request)

        stream = await self._retries.run(start, request.deadline)
        # The pieces that were taken from an input iterator cannot be sent again.
        streams_input = method_of(info, request) == "stream"
        return stream if streams_input else _RetriedStream(stream, start, self._retries, request.deadline)

    async def put_job(self, id: str, request: Request) -> JobStatus:
        return await self._call_jobs("PutJob", jobs.encode_put(*self._model, id, request), 0)

    async def get_job(self, id: str, wait_s: float) -> JobStatus:
        message = jobs.GetRequest(model_name=self._model[0], id=id, wait_seconds=wait_s)
        return await self._call_jobs("GetJob", message.SerializeToString(), wait_s)

    async def cancel_job(self, id: str) -> JobStatus:
        message = jobs.CancelRequest(model_name=self._model[0], id=id)
        return await self._call_jobs("CancelJob", message.SerializeToString(), 0)

    async def purge_job(self, id: str) -> JobStatus:
        message = jobs.PurgeRequest(model_name=self._model[0], id=id)
        return await self._call_jobs("PurgeJob", message.SerializeToString(), 0, purges=True)

    async def _call_jobs(self, method: str, message: bytes, wait_s: float, *, purges: bool = False) -> JobStatus:
        """A call is retried after a lost connection, except for a purge, which would not find its job again."""
        deadline = None if self._timeout is None else time.monotonic() + min(self._timeout + wait_s, 86_400)
        call = functools.partial(self._transport.unary, f"/{jobs.SERVICE}/{method}", message, DESCRIBE, deadline)
        return jobs.decode_job(await self._retries.run(call, deadline, idempotent=not purges), purged=purges)


class _RetriedStream:
    """A `CallStream` that retries the call if a rejection arrives in place of the first response."""

    ended = True

    def __init__(
        self, stream: CallStream, start: Callable[[], Awaitable[CallStream]], retries: Retries, deadline: float | None
    ) -> None:
        self._stream: CallStream | None = stream
        self._start = start
        self._retries = retries
        self._deadline = deadline
        self._has_responded = self._closed = False

    async def send(self, request: Request | None) -> None:
        """Do nothing, since this kind of call takes no more input."""

    async def receive(self) -> Response | None:
        if self._has_responded and self._stream is not None:
            return await self._stream.receive()
        return await self._retries.run(self._receive_first, self._deadline)

    def close(self) -> None:
        self._closed = True
        if (stream := self._stream) is not None:
            stream.close()

    async def _receive_first(self) -> Response | None:
        if self._closed:  # The stream was closed during the backoff.
            return None
        stream = self._stream = self._stream or await self._start()
        if self._closed:
            stream.close()
        try:
            response = await stream.receive()
        except Unavailable:
            self._stream = None
            raise
        self._has_responded = True
        return response
