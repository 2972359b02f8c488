"""Follows each request of one model version from its admission to its result. The dispatcher decides when it runs.

Invariants:
- A request that has not ended is in exactly one place: the shared queues, one worker's own queue, or one worker.
- A worker holds a request until it returns a result or dies, even if the client has disconnected.
- A request runs a second time only if the model is repeatable and no part of its response has been sent.
"""

import asyncio
import itertools
import time
from collections.abc import Callable, Iterable, Mapping, Sequence
from operator import attrgetter
from typing import Protocol, TypeAlias

from msgspec.structs import replace

from inferry.core.batch_response import BatchResponse
from inferry.core.errors import Error, Interrupted, Unavailable
from inferry.core.failure import Failure
from inferry.core.logs import logger
from inferry.core.request import Request, Response
from inferry.core.request_context import RequestContext
from inferry.core.settings import ModelSpec
from inferry.core.tensors import RawTensor
from inferry.engine.pool.watchdog import watch
from inferry.engine.pool.worker_state import WorkerState
from inferry.engine.requests.labels import LabelEditor
from inferry.engine.requests.pending import PendingRequest, end_together
from inferry.engine.requests.validation import RequestInfo
from inferry.engine.scheduling import crash_recovery
from inferry.engine.scheduling.dispatcher import Dispatcher
from inferry.engine.scheduling.request_queues import QueuePolicy
from inferry.engine.scheduling.statistics import Statistics
from inferry.ipc.messages import (
    Chunk,
    Credit,
    ExecuteReturned,
    Heartbeat,
    JoinedResults,
    LockHolder,
    ProgressEvent,
    WorkResult,
)

#: A request's bytes beyond its tensors count against `max_queue_mb` only if they exceed this.
_UNCOUNTED_BYTES = 16 * 1024
#: All versions share one counter, since a queued request may move from one version to another.
_request_ids = itertools.count()
_REQUEST_ID = attrgetter("request_id")

#: Is given the requests that have ended, and the time, before their clients are woken.
Observer: TypeAlias = Callable[[ModelSpec, Sequence[PendingRequest], float], None]


class ProbationObserver(Protocol):
    """Is told the results of requests while a swap can still be rolled back. `Probation` documents the methods."""

    def on_success(self, pending: PendingRequest) -> None: ...

    def on_chunk(self, pending: PendingRequest) -> None: ...

    def on_failure(self, pending: PendingRequest, error: Error, *, is_models_fault: bool) -> None: ...

    def on_no_workers(self, cause: str) -> bool: ...

    def would_retry(self, pending: PendingRequest) -> bool: ...


class Scheduler:
    """Owns the queues of one model version and the state of its workers."""

    def __init__(
        self, spec: ModelSpec, observers: Sequence[Observer] = (), *, debug: bool = False, shares_cpu: bool = False
    ) -> None:
        """With `debug`, errors show clients the model's traceback. `shares_cpu` means that the server has one CPU."""
        self.workers: dict[int, WorkerState] = {}
        self.last_worker_closed_at = 0.0
        #: When a worker last opened while no other was open.
        self.first_worker_opened_at = 0.0
        self.removed_worker_count = 0
        self.statistics = Statistics()
        self.label_editor: LabelEditor | None = None
        self.probation: ProbationObserver | None = None
        self.observers = tuple(observers)
        self._spec, self._settings = spec, spec.settings
        self._debug = debug
        self._loop = asyncio.get_running_loop()
        self._to_wake: list[PendingRequest] = []
        self._changed = asyncio.Event()
        self.dispatcher = Dispatcher(spec, self.workers, self._changed, shares_cpu=shares_cpu)
        self._queues = self.dispatcher.queues

    @property
    def has_queued(self) -> bool:
        return bool(self._queues)

    @property
    def queued_count(self) -> int:
        return len(self._queues) + sum(len(state.queue) for state in self.workers.values())

    @property
    def has_clients(self) -> bool:
        return self.has_queued or any(state.has_clients for state in self.workers.values())

    @property
    def has_open_worker(self) -> bool:
        return any(state.is_open for state in self.workers.values())

    @property
    def last_dispatched_at(self) -> float:
        """When a worker last got or answered a request, or 0 if the current workers have had none."""
        return max((max(each.last_progress_at, each.last_heartbeat_at) for each in self.workers.values()), default=0)

    @property
    def last_used_at(self) -> float:
        return max(self.last_dispatched_at, self.first_worker_opened_at)

    def context_of(self, id: int) -> RequestContext | None:
        """Return the context of a request that a worker holds."""
        return next((pending.context for state in self.workers.values() for pending in state.find([id])), None)

    # Admitting requests.

    def submit(
        self, request: Request, inputs: Mapping[str, RawTensor], info: RequestInfo, policy: QueuePolicy | None
    ) -> PendingRequest:
        """Queue a validated request, or refuse it at once with `Unavailable`."""
        if request.size > info.size + _UNCOUNTED_BYTES:
            info = replace(info, size=request.size)
        pending = PendingRequest(
            self,
            next(_request_ids),
            request.id,
            inputs,
            info,
            time.monotonic(),
            request.deadline,
            request.context,
            request.rank,
            request.version,
        )
        self.dispatcher.enqueue(pending, policy)
        return pending

    def create(self, request: Request, inputs: Mapping[str, RawTensor], info: RequestInfo) -> PendingRequest:
        """Create a request without queueing it. The caller must `assign` or end it at once."""
        id, now = next(_request_ids), time.monotonic()
        return PendingRequest(self, id, request.id, inputs, info, now, request.deadline, request.context)

    def hold(self, request: Request, inputs: Mapping[str, RawTensor], info: RequestInfo) -> PendingRequest:
        """Create a request that the caller will `assign` later. It counts against the queue limits meanwhile."""
        self._queues.hold(pending := self.create(request, inputs, info))
        return pending

    def assign(self, pending: PendingRequest, state: WorkerState) -> None:
        """Queue a request for one particular worker, even if that worker is not open."""
        self.dispatcher.enqueue_for(state, pending)

    def adopt(self, pending: PendingRequest) -> None:
        """Queue a request that another version has already admitted. No queue limit applies to it."""
        pending.owner = self
        self._queues.queue_for(pending.info).add(pending)
        self.dispatcher.dispatch_soon()

    # Ending requests early, and waiting for them.

    def withdraw(self, pending: PendingRequest) -> None:
        if not self._queues.remove(pending):
            for state in self.workers.values():
                # A single batch has already started, unless it shares the execution lock with streams. A model that
                # receives requests separately can check for cancellation while it runs.
                can_cancel = len(state.batches) > 1 or state.stream_count or pending.info.separate
                if (can_cancel and pending.id in state.ordered) or pending.id in state.concurrent:
                    state.worker.cancel(pending.id)
                if state.nested_calls is not None:
                    state.nested_calls.cancel_orphans()
        self._changed.set()

    def is_queued(self, pending: PendingRequest) -> bool:
        return pending in self._queues.queue_for(pending.info).requests

    def take_queued(self) -> list[PendingRequest]:
        requests = [pending for queue in self._queues.all for pending in queue]
        for pending in requests:
            self._queues.remove(pending)
        self._changed.set()
        return requests

    def fail_queued(self, error: Error) -> None:
        for pending in self.take_queued():
            pending.end(error)
        for pending in list(self._queues.held):
            pending.abort(error)

    def fail_running(self, error: Error) -> None:
        for pending in _requests_of(self.workers.values()):
            pending.end(error)

    def end_streams(self, message: str, workers: Iterable[WorkerState] | None = None) -> None:
        """End the streams of those workers, or else all streams. Each gets an error after its buffered chunks."""
        requests = [*_requests_of(self.workers.values()), *self._queues] if workers is None else _requests_of(workers)
        for pending in requests:
            if pending.info.method != "predict":
                pending.abort(Interrupted(message) if pending.started_at else Unavailable(message))

    async def finish_accepted(self) -> None:
        """Wait for the `predict` requests that were accepted so far.

        Later requests and streams are left out, since a model's background thread may never stop calling or reading.
        """
        accepted = [*self._queues, *_requests_of(self.workers.values())]
        requests = [pending for pending in accepted if pending.info.method == "predict"]
        await self.wait_until(lambda: all(pending.ended or pending.owner is not self for pending in requests))

    async def wait_until(self, condition: Callable[[], object]) -> None:
        """Wait for a condition, which is checked whenever a request may have ended or a worker has opened."""
        while not condition():
            self._changed.clear()
            await self._changed.wait()

    # Adding and removing workers.

    def add_worker(self, state: WorkerState) -> None:
        """Register a worker that has loaded. It runs only assigned requests until it is opened."""
        self.workers[state.id] = state

    def open_worker(self, state: WorkerState) -> None:
        if not self.has_open_worker:
            self.first_worker_opened_at = time.monotonic()
        state.is_open = True
        self.dispatcher.on_worker_opened(state)

    def close_worker(self, state: WorkerState) -> None:
        if state.is_open:
            state.is_open, self.last_worker_closed_at = False, time.monotonic()
        self.dispatcher.on_worker_closed(state)

    def remove_worker(self, state: WorkerState, ending: str) -> bool:
        """Fail or requeue the requests of a worker that has ended. Return whether a request may have ended it."""
        self.workers.pop(state.id, None)
        self.removed_worker_count += 1
        self.dispatcher.on_worker_removed(state)
        self.close_worker(state)
        if state.watchdog is not None:
            state.watchdog.cancel()
        is_explained = bool(state.running_ids()) and not state.is_blameless
        has_fallback = (lambda _: False) if self.probation is None else self.probation.would_retry
        failures = dict(crash_recovery.requests_to_fail(state, ending, self._settings, has_fallback))
        for pending, failure in failures.items():
            self._fail(pending, failure, is_models_fault=not state.is_blameless)
        for pending in _requests_of([state]):
            if pending.worker_id is not None:
                state.queue.remove(pending)
                pending.end(Interrupted(f"this request's worker {ending}, and no other can run it"))
        to_retry = [pending for pending in state.held() if not pending.ended and pending not in failures]
        for queue in self._queues.all:
            queue.put_back([pending for pending in to_retry if self._queues.queue_for(pending.info) is queue])
        state.ordered, state.concurrent, state.batches = {}, {}, []
        self.dispatcher.dispatch()
        return is_explained

    # Handling messages from workers.

    def on_results(self, state: WorkerState, results: Sequence[WorkResult] | JoinedResults) -> None:
        now = time.monotonic()
        state.has_responded = True
        if isinstance(results, JoinedResults):
            if self.probation is None and self.label_editor is None:
                self._on_joined_results(state, results, now)
                return
            results = results.separated()
        name, version = self._spec.name, self._spec.version
        is_ordered = bool(state.ordered) and (not results or results[0].id in state.ordered)
        rows, label_editor = 0, self.label_editor
        for result in results:
            pending = state.ordered.pop(result.id) if is_ordered else state.remove_concurrent(result.id)
            if result.failure is None:
                rows += pending.info.rows
                if self.probation is not None and not pending.ended:
                    self.probation.on_success(pending)
                response = Response(name, version, pending.request_id, result.outputs or {}, result.parameters)
                if label_editor is None:
                    pending.end(response)
                else:
                    label_editor.edit_and_end(pending, response)
            elif not pending.ended:
                rows += pending.info.rows
                is_models_fault = crash_recovery.is_models_fault(pending, result.failure, self._spec)
                self._fail(pending, result.failure, is_models_fault=is_models_fault)
        if rows and not pending.is_warmup:
            began_at = max(pending.started_at, state.last_progress_at) if is_ordered else pending.started_at
            self.statistics.record_batch(rows, now - began_at)
        if state.nested_calls is not None:
            state.nested_calls.cancel_orphans()
        if is_ordered:
            self.dispatcher.on_batch_done(state, now)
            return
        if not results or pending.info.is_async:
            state.last_heartbeat_at = now
        self.dispatcher.dispatch()

    def _on_joined_results(self, state: WorkerState, results: JoinedResults, now: float) -> None:
        """End a batch of ordered requests, give the worker its next batch, and then wake the clients at once."""
        requests = list(map(state.ordered.pop, results.ids))
        request_ids, first = list(map(_REQUEST_ID, requests)), requests[0]
        batch = BatchResponse(self._spec.name, self._spec.version, results.outputs, request_ids, results.rows)
        ended = end_together(requests, batch)
        if (rows := sum(results.rows)) and not first.is_warmup:
            self.statistics.record_batch(rows, now - max(first.started_at, state.last_progress_at))
        if state.nested_calls is not None:
            state.nested_calls.cancel_orphans()
        self.dispatcher.on_batch_done(state, now)
        self._wake_clients(ended, now)

    def on_progress(self, state: WorkerState, event: ProgressEvent) -> None:
        now = time.monotonic()
        if isinstance(event, Chunk | Credit):
            self._on_stream_event(state, event, now)
        elif isinstance(event, Heartbeat):
            state.last_heartbeat_at = now
        elif isinstance(event, LockHolder):
            state.lock_holder, state.last_progress_at = event.id, now
            if state.watchdog is None:
                watch(state, self._spec)
        elif isinstance(event, ExecuteReturned) and event.deferred:
            state.add_concurrent([state.ordered.pop(id) for id in event.deferred], now)
            self.dispatcher.on_batch_done(state, now)
        else:
            state.executing = []
            self.dispatcher.dispatch()

    def _on_stream_event(self, state: WorkerState, event: Chunk | Credit, now: float) -> None:
        if (pending := state.concurrent.get(event.id)) is None:
            return
        if pending.info.is_async:
            state.last_heartbeat_at = now
        elif state.lock_holder == event.id or event.id in state.executing:
            state.last_progress_at = now
        state.has_responded = True
        if pending.sink is not None and isinstance(event, Chunk):
            if self.probation is not None:
                self.probation.on_chunk(pending)
            outputs = self.label_editor.edit(pending.info, event.outputs) if self.label_editor else event.outputs
            pending.sink.on_chunk(
                Response(self._spec.name, self._spec.version, pending.request_id, outputs, event.parameters, event.last)
            )
        elif pending.sink is not None and isinstance(event, Credit):
            pending.sink.on_credit(event.amount)
        if pending is state.isolated_request:
            state.isolated_request = None
            self.dispatcher.dispatch()

    def _fail(self, pending: PendingRequest, failure: Failure, *, is_models_fault: bool) -> None:
        error = crash_recovery.to_client_error(pending, failure, self._spec, debug=self._debug)
        if self.probation is None or pending.ended:
            pending.end(error)
        else:
            self.probation.on_failure(pending, error, is_models_fault=is_models_fault)

    def wake_soon(self, pending: PendingRequest) -> None:
        if not self._to_wake:
            self._loop.call_soon(self._wake_due_clients)
        self._to_wake.append(pending)

    def _wake_due_clients(self) -> None:
        requests, self._to_wake = self._to_wake, []
        self._wake_clients(requests, time.monotonic())

    def _wake_clients(self, requests: list[PendingRequest], now: float) -> None:
        self.statistics.record_ended(requests, now)
        for observer in self.observers:
            observer(self._spec, requests, now)
        for pending in requests:
            try:
                pending.wake()
            except Exception:  # An error in one client's handler must not leave the rest of the batch waiting.
                logger.exception("internal error")


def _requests_of(workers: Iterable[WorkerState]) -> list[PendingRequest]:
    return [pending for state in workers for pending in (*state.held(), *state.queue)]
