"""What a model handle asks of a model, whether that is in this process, behind a worker's channel or remote.

Links for ordinary code have the same `async` methods, but block in them and never suspend. So whatever is built
on a link is written once, and ordinary code runs it with `run_now`.
"""

from collections.abc import Coroutine
from typing import TYPE_CHECKING, Any, Protocol, TypeVar, runtime_checkable

import msgspec

from inferry.core.request import Request, Response
from inferry.core.signature import Description

if TYPE_CHECKING:
    from inferry.core.jobs import JobStatus

_T = TypeVar("_T")


class Served(msgspec.Struct, frozen=True):
    """The version of a model that a link reaches."""

    version: str
    description: Description
    #: False for another kind of server, whose description is put together from the protocol's metadata.
    native: bool = True
    #: Whether a request that has failed may be sent again in parts.
    repeatable: bool = True


class Flow(Protocol):
    """A call under way. One thread or task may send while another receives."""

    @property
    def ended(self) -> bool:
        """True once more input is known to be of no use, which may be before the reader has got so far."""

    async def send(self, request: Request | None) -> None:
        """Give a `stream` method more input, or `None` for its end. Waits while the model is behind."""

    async def receive(self) -> Response | None:
        """The next response, or `None` after the last. An error is raised after the responses before it."""

    def close(self) -> None:
        """Withdraw whatever is left of the call. Any thread may do so, and again."""


class Link(Protocol):
    """A request names its method in the parameter `method`, unless that is `predict`."""

    @property
    def served(self) -> Served | None:
        """What `describe` would give, if that is known with no waiting."""

    async def describe(self) -> Served: ...

    async def call(self, request: Request) -> Response: ...

    async def open(self, request: Request) -> Flow:
        """Start a call of any method. A plain one is a stream of one."""


@runtime_checkable
class JobLink(Protocol):
    """What a link has besides, if its server keeps jobs."""

    async def put_job(self, id: str, request: Request) -> "JobStatus": ...

    async def get_job(self, id: str, wait_s: float) -> "JobStatus": ...

    async def cancel_job(self, id: str) -> "JobStatus": ...

    async def purge_job(self, id: str) -> "JobStatus": ...


def run_now(coroutine: Coroutine[Any, Any, _T]) -> _T:
    """The result of a coroutine that never suspends."""
    try:
        coroutine.send(None)
    except StopIteration as stop:
        result: _T = stop.value
        return result
    coroutine.close()
    raise RuntimeError("a coroutine suspended with no event loop to resume it")
