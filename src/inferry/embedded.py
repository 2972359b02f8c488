"""The embedded server's links to its models: for its own loop, and for ordinary code on other threads."""

import concurrent.futures
import weakref
from collections.abc import Callable, Coroutine
from typing import Any, TypeVar

from inferry.core.errors import Interrupted, Unavailable
from inferry.core.jobs import JobStatus
from inferry.core.link import Flow, Served
from inferry.core.request import Request, Response
from inferry.engine.jobs import Jobs
from inferry.engine.link import EngineLink
from inferry.engine.stream import Single, Stream
from inferry.engine.version import ModelVersion

_T = TypeVar("_T")
#: Runs a coroutine on the server's loop.
Submit = Callable[[Coroutine[Any, Any, Any]], concurrent.futures.Future[Any]]


class OpenStreams:
    """The program that closes the server is also their reader, so closing cannot wait for them to be read."""

    def __init__(self) -> None:
        self._streams: weakref.WeakSet[Stream] = weakref.WeakSet()
        self._closed = False

    def add(self, flow: Stream | Single) -> None:
        if isinstance(flow, Stream):
            self._streams.add(flow)
            if self._closed:  # It was still opening then.
                self.abort()

    def abort(self) -> None:
        self._closed = True
        for stream in list(self._streams):
            stream.abort(Interrupted("the server was closed before this stream had ended"))


class LoopLink(EngineLink):
    def __init__(
        self, find: Callable[[], ModelVersion], streams: OpenStreams, jobs: Callable[[], Jobs], name: str, version: str
    ) -> None:
        super().__init__(find, version)
        self._streams = streams
        self._jobs = jobs
        self._name = name

    async def open(self, request: Request) -> Stream | Single:
        flow = await super().open(request)
        self._streams.add(flow)
        return flow

    async def put_job(self, id: str, request: Request) -> JobStatus:
        return await self._jobs().put(self._name, self._version, id, "tensors", request)

    async def get_job(self, id: str, wait_s: float) -> JobStatus:
        return await self._jobs().get(self._name, id, wait_s)

    async def cancel_job(self, id: str) -> JobStatus:
        return await self._jobs().cancel(self._name, id)

    async def purge_job(self, id: str) -> JobStatus:
        return await self._jobs().purge(self._name, id)


class ThreadLink:
    """Each step runs on the server's loop, while the calling thread waits."""

    def __init__(self, link: LoopLink, submit: Submit, call_soon: Callable[[Callable[[], None]], None]) -> None:
        self._link = link
        self.submit = submit
        self.call_soon = call_soon

    @property
    def served(self) -> Served:
        return self._link.served

    async def describe(self) -> Served:
        return self.wait_for(self._link.describe())

    async def call(self, request: Request) -> Response:
        return self.wait_for(self._link.call(request))

    async def open(self, request: Request) -> Flow:
        return _ThreadFlow(self.wait_for(self._link.open(request)), self)

    async def put_job(self, id: str, request: Request) -> JobStatus:
        return self.wait_for(self._link.put_job(id, request))

    async def get_job(self, id: str, wait_s: float) -> JobStatus:
        return self.wait_for(self._link.get_job(id, wait_s))

    async def cancel_job(self, id: str) -> JobStatus:
        return self.wait_for(self._link.cancel_job(id))

    async def purge_job(self, id: str) -> JobStatus:
        return self.wait_for(self._link.purge_job(id))

    def wait_for(self, step: Coroutine[Any, Any, _T]) -> _T:
        pending: concurrent.futures.Future[_T] = self.submit(step)
        return _result(pending)


class _ThreadFlow:
    def __init__(self, flow: Stream | Single, link: ThreadLink) -> None:
        self._flow = flow
        self._link = link

    @property
    def ended(self) -> bool:
        return self._flow.ended

    async def send(self, request: Request | None) -> None:
        self._link.wait_for(self._flow.send(request))

    async def receive(self) -> Response | None:
        if isinstance(self._flow, Stream) and self.ended:  # A `Single` has a timer, which is the loop's.
            return self._flow.take()
        try:
            pending: concurrent.futures.Future[Response | None] = self._link.submit(self._flow.receive())
        except Unavailable:  # The server has closed, and what it left can be read with no loop.
            return self._flow.take()
        return _result(pending)

    def close(self) -> None:
        self._link.call_soon(self._flow.close)


def _result(pending: concurrent.futures.Future[_T]) -> _T:
    try:
        return pending.result()
    finally:
        pending.cancel()  # After Ctrl-C.
