"""A request from its admission to its outcome."""

import asyncio
import contextvars
import copy
import hashlib
import secrets
from collections.abc import Callable, Generator, Mapping
from typing import Any, Protocol, TypeAlias

import msgspec

from inferry.core.batch_response import BatchEncoder, BatchResponse
from inferry.core.columns import Columns
from inferry.core.errors import Error
from inferry.core.request import Request, Response
from inferry.core.request_context import RequestContext
from inferry.core.tensors import RawTensor
from inferry.engine.pool.worker import Worker
from inferry.engine.requests.validation import RequestInfo
from inferry.ipc.messages import AnyBatch, Batch, JoinedBatch, WorkItem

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
    inputs: Mapping[str, RawTensor]
    info: RequestInfo
    arrived_at: float
    deadline: float | None = None
    context: RequestContext | None = None
    #: `rank` and `version` are copied from the `Request`.
    rank: int = 0
    version: str = ""
    #: The id of the only `WorkerState` that may run the request. The request fails if that worker ends.
    worker_id: int | None = None
    outcome: Response | BatchResponse | Error | asyncio.CancelledError | None = None
    #: If the outcome is that of a whole batch, the request's position in it.
    position: int = 0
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
        return Request(dict(self.inputs), self.info.options, outputs, self.request_id)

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
        if (waiter := self._waiter) is None:
            return
        self._waiter = None
        if self._waiter_context is None:
            waiter(self)
        else:
            self._waiter_context.run(waiter, self)

    # The remaining methods are asyncio's future protocol.

    def __await__(self) -> Generator[Any, None, Response]:
        if self.outcome is None:
            self._asyncio_future_blocking = True
            yield self
        return self.result()

    def done(self) -> bool:
        return self.outcome is not None

    def result(self) -> Response:
        if isinstance(self.outcome, BatchResponse):
            return self.outcome.response_to(self.position)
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


#: Await it for the response, or cancel it to withdraw the request.
PendingResponse: TypeAlias = PendingRequest | asyncio.Task[Response]


def encode_with_batch(pending: PendingResponse, encoder: BatchEncoder) -> bytes | None:
    """Return the encoded response of a request that has ended, or `None` if `result` has to be encoded instead."""
    if type(pending) is PendingRequest and type(batch := pending.outcome) is BatchResponse:
        return batch.encode(encoder, pending.position)
    return None


def end_together(requests: list[PendingRequest], batch: BatchResponse) -> list[PendingRequest]:
    """End the requests of a batch that has succeeded, and return those whose clients the caller must wake."""
    to_wake = []
    for position, pending in enumerate(requests):
        if pending.outcome is None and pending.on_end is None and pending.queue_timer is None:
            pending.outcome = batch
            pending.position = position
            to_wake.append(pending)
        else:
            pending.end(batch.response_to(position))
    return to_wake


def as_batch(requests: list[PendingRequest]) -> AnyBatch:
    """Build the message that gives these requests to a worker. Columns of one schema are joined here."""
    info, columns = requests[0].info, requests[0].inputs
    options = {} if info.separate else info.options
    if type(columns) is Columns:
        schema, ids, rows, values = columns.schema, [], [], []
        for pending in requests:
            own = pending.inputs
            if type(own) is not Columns or own.schema is not schema or pending.parameters:
                break
            if pending.info is not info and pending.info.outputs != info.outputs:
                break
            ids.append(pending.id)
            rows.append(own.rows)
            values.append(own.values_by_source)
        else:
            inputs = schema.join(values, sum(rows))
            request_ids = [each.request_id for each in requests] if info.separate else []
            # A model that is not batched may take any first axis, which then does not count rows.
            return JoinedBatch(
                info.name, options, inputs, info.outputs, ids, rows if info.max_rows else [info.rows], request_ids
            )
    return Batch(info.name, options, list(map(_as_work_item, requests)))


def _as_work_item(pending: PendingRequest) -> WorkItem:
    info = pending.info
    if info.separate:
        return WorkItem(
            pending.id, dict(pending.inputs), info.outputs, info.rows, pending.request_id, pending.parameters
        )
    return WorkItem(pending.id, dict(pending.inputs), info.outputs, info.rows)
