"""The embedded server's model backends: one for its own event loop, and one for synchronous code on other threads."""

import concurrent.futures
import weakref
from collections.abc import Callable, Coroutine
from typing import Any, TypeVar

from inferry.core.backend import CallStream, ModelInfo
from inferry.core.errors import Interrupted, Unavailable
from inferry.core.jobs import JobStatus
from inferry.core.request import Request, Response
from inferry.engine.backend import EngineBackend
from inferry.engine.requests.streams import ResponseStream, SingleResponse
from inferry.service import Service

_T = TypeVar("_T")
#: A function that runs a coroutine on the server's loop.
Submit = Callable[[Coroutine[Any, Any, Any]], concurrent.futures.Future[Any]]


class OpenStreams:
    """The streams to abort at close. The program that closes the server also reads them, so closing cannot wait."""

    def __init__(self) -> None:
        self._streams: weakref.WeakSet[ResponseStream] = weakref.WeakSet()
        self._closed = False

    def add(self, stream: ResponseStream | SingleResponse) -> None:
        if isinstance(stream, ResponseStream):
            self._streams.add(stream)
            if self._closed:  # The stream was still opening when the server closed.
                self.abort()

    def abort(self) -> None:
        self._closed = True
        for stream in list(self._streams):
            stream.abort(Interrupted("the server was closed before this stream had ended"))


class EmbeddedBackend(EngineBackend):
    """Calls a model and its jobs from the server's own event loop. `get_service` raises once the server is closed."""

    def __init__(self, get_service: Callable[[], Service], streams: OpenStreams, name: str, version: str) -> None:
        super().__init__(lambda: get_service().engine, name, version)
        self._get_service = get_service
        self._streams = streams

    async def open(self, request: Request) -> ResponseStream | SingleResponse:
        stream = await super().open(request)
        self._streams.add(stream)
        return stream

    async def put_job(self, id: str, request: Request) -> JobStatus:
        return await self._get_service().jobs.put(self._name, self._version, id, "tensors", request)

    async def get_job(self, id: str, wait_s: float) -> JobStatus:
        return await self._get_service().jobs.get(self._name, id, wait_s)

    async def cancel_job(self, id: str) -> JobStatus:
        return await self._get_service().jobs.cancel(self._name, id)

    async def purge_job(self, id: str) -> JobStatus:
        return await self._get_service().jobs.purge(self._name, id)


class ThreadBackend:
    """Runs each method of an `EngineBackend` on the server's loop, while the calling thread waits."""

    def __init__(
        self, backend: EngineBackend, submit: Submit, call_soon: Callable[[Callable[[], None]], object]
    ) -> None:
        self._backend = backend
        self.submit = submit
        self.call_soon = call_soon

    @property
    def cached_info(self) -> ModelInfo | None:
        return self._backend.cached_info

    async def describe(self) -> ModelInfo:
        return self.wait_for(self._backend.describe())

    async def call(self, request: Request) -> Response:
        return self.wait_for(self._backend.call(request))

    async def open(self, request: Request) -> CallStream:
        return _ThreadStream(self.wait_for(self._backend.open(request)), self)

    def wait_for(self, coroutine: Coroutine[Any, Any, _T]) -> _T:
        pending: concurrent.futures.Future[_T] = self.submit(coroutine)
        return _result(pending)


class EmbeddedThreadBackend(ThreadBackend):
    """Adds the jobs of an `EmbeddedBackend`."""

    _backend: EmbeddedBackend

    async def put_job(self, id: str, request: Request) -> JobStatus:
        return self.wait_for(self._backend.put_job(id, request))

    async def get_job(self, id: str, wait_s: float) -> JobStatus:
        return self.wait_for(self._backend.get_job(id, wait_s))

    async def cancel_job(self, id: str) -> JobStatus:
        return self.wait_for(self._backend.cancel_job(id))

    async def purge_job(self, id: str) -> JobStatus:
        return self.wait_for(self._backend.purge_job(id))


class _ThreadStream:
    """A `CallStream` whose operations run on the server's loop, while the calling thread waits."""

    def __init__(self, stream: ResponseStream | SingleResponse, backend: ThreadBackend) -> None:
        self._stream = stream
        self._backend = backend

    @property
    def ended(self) -> bool:
        return self._stream.ended

    async def send(self, request: Request | None) -> None:
        self._backend.wait_for(self._stream.send(request))

    async def receive(self) -> Response | None:
        # A `SingleResponse` is always read on the loop, because it has a timer there.
        if isinstance(self._stream, ResponseStream) and self.ended:
            return self._stream.receive_nowait()
        try:
            pending: concurrent.futures.Future[Response | None] = self._backend.submit(self._stream.receive())
        except Unavailable:  # The server has closed, and the remaining responses can be read without the loop.
            return self._stream.receive_nowait()
        return _result(pending)

    def close(self) -> None:
        self._backend.call_soon(self._stream.close)


def _result(pending: concurrent.futures.Future[_T]) -> _T:
    try:
        return pending.result()
    finally:
        pending.cancel()  # After Ctrl-C, the coroutine is still running.
