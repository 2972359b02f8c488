"""A request from its admission to its outcome."""

import asyncio
import contextvars
import copy
import hashlib
import secrets
from collections.abc import Callable, Generator
from typing import Any, Protocol

import msgspec

from inferry.core.errors import Error
from inferry.core.request import Request, Response
from inferry.core.request_context import RequestContext
from inferry.core.tensors import RawTensor
from inferry.engine.pool.worker import Worker
from inferry.engine.requests.validation import RequestInfo
from inferry.ipc.messages import Batch, WorkItem

_LOG_ID_KEY = secrets.token_bytes(16)


class RequestOwner(Protocol):
    """The scheduler that currently holds a request."""

    def withdraw(self, pending: "PendingRequest") -> None:
        """Drop a request that has ended before its worker returned a result."""

    def is_queued(self, pending: "PendingRequest") -> bool: ...

    def wake_soon(self, pending: "PendingRequest") -> None:
        """Call `pending.wake` in a later iteration of the event loop."""


class ChunkSink(Protocol):
    """Receives what the scheduler learns about a streaming request."""

    #: Whether data has been sent or consumed, so that the request cannot be restarted on another worker.
    is_committed: bool

    def on_dispatch(self, worker: Worker) -> None: ...

    def on_chunk(self, response: Response) -> None: ...

    def on_credit(self, amount: int) -> None: ...

    def on_end(self) -> None: ...


class PendingRequest(msgspec.Struct, eq=False):
    """An admitted request. It ends exactly once: with a response, with an error, or by cancellation.

    Await it for the response; cancelling that wait withdraws the request. It implements asyncio's future protocol
    for a single waiter, so that one callback of the event loop can wake all the clients of a batch.
    """

    owner: RequestOwner
    id: int
    #: The id that the client gave the request, if any.
    request_id: str
    inputs: dict[str, RawTensor]
    info: RequestInfo
    arrived_at: float
    deadline: float | None = None
    context: RequestContext | None = None
    #: `rank` and `version` are copied from the `Request`.
    rank: int = 0
    version: str = ""
    #: The id of the only `WorkerState` that may run the request. The request fails if that worker ends.
    worker_id: int | None = None
    outcome: Response | Error | asyncio.CancelledError | None = None
    #: When the request was dispatched to a worker, or 0 while it has not been.
    started_at: float = 0.0
    #: For a model that receives requests separately: the request's options and controls.
    parameters: dict[str, Any] | None = None
    #: Called when the request ends, before its client is woken. The callback may still replace the outcome.
    on_end: Callable[["PendingRequest"], None] | None = None
    #: Warm-up requests are left out of statistics, logs and traces.
    is_warmup: bool = False
    #: Set once the request is suspected of having crashed or hung a worker. It then shares no batch.
    runs_alone: bool = False
    #: The number of workers that died while this request was their only suspect.
    crash_count: int = 0
    queue_timer: asyncio.TimerHandle | None = None
    #: Set for a streaming request, whose own response has no outputs.
    sink: ChunkSink | None = None
    _waiter: Callable[["PendingRequest"], None] | None = None
    _waiter_context: contextvars.Context | None = None
    _asyncio_future_blocking: bool = False

    @property
    def ended(self) -> bool:
        return self.outcome is not None

    @property
    def is_committed(self) -> bool:
        return self.sink is not None and self.sink.is_committed

    @property
    def log_id(self) -> str:
        """The request's id in logs, errors and traces: the client's own, or else one that is derived on demand."""
        given = self.request_id or (self.context and self.context.request_id)
        return given[:200] if given else hashlib.blake2s(b"%d" % self.id, key=_LOG_ID_KEY, digest_size=6).hexdigest()

    def as_request(self) -> Request:
        """Rebuild the request for another version. Options and outputs that were omitted get that one's defaults."""
        outputs = self.info.outputs if self.info.chose_outputs else ()
        return Request(self.inputs, self.info.options, outputs, self.request_id)

    def end(self, outcome: Response | Error | asyncio.CancelledError) -> None:
        """Set the outcome, unless the request has already ended."""
        if self.outcome is None:
            self.outcome = outcome
            if self.queue_timer is not None:
                self.queue_timer.cancel()
            if self.on_end is not None:
                on_end, self.on_end = self.on_end, None
                on_end(self)
            if self.sink is not None:
                self.sink.on_end()
            self.owner.wake_soon(self)

    def abort(self, error: Error | asyncio.CancelledError) -> bool:
        """End the request without waiting for its worker. Return False if it had already ended."""
        if self.outcome is not None:
            return False
        self.end(error)
        self.owner.withdraw(self)
        return True

    def wake(self) -> None:
        waiter, self._waiter = self._waiter, None
        if waiter is None:
            return
        if self._waiter_context is None:
            waiter(self)
        else:
            self._waiter_context.run(waiter, self)

    # The remaining methods are asyncio's future protocol.

    def __await__(self) -> Generator[Any, None, Response]:
        if self.outcome is None:
            self._asyncio_future_blocking = True
            yield self
        return self.outcome if type(self.outcome) is Response else self.result()

    def result(self) -> Response:
        if isinstance(self.outcome, BaseException):
            # Raising the stored error would create a reference cycle through its traceback, and the request's shared
            # memory would stay allocated until the garbage collector ran. A copy avoids that.
            raise copy.copy(self.outcome)
        assert self.outcome is not None
        return self.outcome

    def cancel(self, msg: object = None) -> bool:
        return self.abort(asyncio.CancelledError())

    def add_done_callback(
        self, waiter: Callable[["PendingRequest"], None], *, context: contextvars.Context | None = None
    ) -> None:
        self._waiter, self._waiter_context = waiter, context

    def get_loop(self) -> asyncio.AbstractEventLoop:
        return asyncio.get_running_loop()


def as_batch(requests: list[PendingRequest]) -> Batch:
    """Build the message that gives these requests to a worker."""
    info = requests[0].info
    if info.separate:
        work = [
            WorkItem(each.id, each.inputs, each.info.outputs, each.info.rows, each.request_id, each.parameters)
            for each in requests
        ]
        return Batch(info.name, {}, work)
    work = [WorkItem(each.id, each.inputs, each.info.outputs, each.info.rows) for each in requests]
    return Batch(info.name, info.options, work)
