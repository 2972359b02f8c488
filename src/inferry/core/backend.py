"""The interface through which a model handle reaches a model: in this process, from inside a worker, or remotely.

A backend for synchronous code has the same `async` methods, but they block and never suspend. Code that uses a
backend is therefore written once, and synchronous callers run it with `run_sync`.
"""

from collections.abc import Coroutine
from typing import Any, Protocol, TypeVar, runtime_checkable

import msgspec

from inferry.core.jobs import JobStatus
from inferry.core.request import Request, Response
from inferry.core.signature import Description

_T = TypeVar("_T")


class ModelInfo(msgspec.Struct, frozen=True):
    """What a client needs to know about a model version in order to call it."""

    version: str
    description: Description
    #: False for another kind of server, where the description is derived from the protocol's metadata.
    native: bool = True
    #: Whether a request that has failed may be sent again in parts.
    repeatable: bool = True


class CallStream(Protocol):
    """A streaming call in progress. One thread or task may send while another receives."""

    @property
    def ended(self) -> bool:
        """True once the call accepts no more input. Responses may still be waiting to be read."""

    async def send(self, request: Request | None) -> None:
        """Give a `stream` method more input, or `None` to end the input. This waits while the model is behind."""

    async def receive(self) -> Response | None:
        """Return the next response, or `None` after the last. An error is raised after the responses before it."""

    def close(self) -> None:
        """Cancel the rest of the call. Any thread may call this, any number of times."""


class ModelBackend(Protocol):
    """A way to call one model. A request names its method in the parameter `method`, unless that is `predict`."""

    @property
    def cached_info(self) -> ModelInfo | None:
        """The result of `describe`, if it is known without waiting."""

    async def describe(self) -> ModelInfo: ...

    async def call(self, request: Request) -> Response: ...

    async def open(self, request: Request) -> CallStream:
        """Start a call of any method. A call of `predict` is a stream of one response."""


@runtime_checkable
class JobBackend(Protocol):
    """The additional methods of a backend whose server stores jobs."""

    async def put_job(self, id: str, request: Request) -> JobStatus: ...

    async def get_job(self, id: str, wait_s: float) -> JobStatus: ...

    async def cancel_job(self, id: str) -> JobStatus: ...

    async def purge_job(self, id: str) -> JobStatus: ...


def run_sync(coroutine: Coroutine[Any, Any, _T]) -> _T:
    """Return the result of a coroutine that never suspends."""
    try:
        coroutine.send(None)
    except StopIteration as stop:
        result: _T = stop.value
        return result
    coroutine.close()
    raise RuntimeError("a coroutine suspended with no event loop to resume it")
