"""Decides when the queued requests of one model version run, and on which worker."""

import asyncio
import math
import time
from collections import deque
from collections.abc import Callable

from inferry.core.settings import ModelSpec
from inferry.engine.pool.watchdog import watch
from inferry.engine.pool.worker_state import WorkerState
from inferry.engine.requests.pending import PendingRequest, as_batch
from inferry.engine.scheduling.batch_delay import AdaptiveBatchDelay
from inferry.engine.scheduling.batch_queue import BatchQueue
from inferry.engine.scheduling.request_queues import QueuePolicy, RequestQueues

#: One dispatch gives a worker about this many seconds of work. More would save few round trips, and would keep
#: requests from another worker that becomes idle sooner.
_DISPATCH_BUDGET_S = 0.002
_MAX_BATCHES_PER_DISPATCH = 64
#: If a batch is this fast, requests that arrive together lose little when the first of them runs alone.
_FAST_BATCH_S = 0.001
#: Without this limit an async model's worker would always have room, so no batch would form.
_MAX_OPEN_BATCHES = 4


class Dispatcher:
    """Takes batches from the queues, and sends them to the workers that have room."""

    def __init__(
        self, spec: ModelSpec, workers: dict[int, WorkerState], changed: asyncio.Event, *, shares_cpu: bool
    ) -> None:
        """The scheduler keeps `workers` up to date. Each dispatch sets `changed`, which wakes its `wait_until`."""
        self.workers = workers
        self.queues = RequestQueues(spec, self)
        #: The median duration of recent batches, including the round trip to the worker.
        self.batch_seconds = 0.0
        self._is_paused = False
        self._spec, self._settings = spec, spec.settings
        self._changed = changed
        self._loop = asyncio.get_running_loop()
        has_delay = spec.serving.adaptive_batch_delay and not spec.settings.max_wait_ms
        self._batch_delay = AdaptiveBatchDelay(shares_cpu=shares_cpu) if has_delay else None
        self._idle: list[WorkerState] = []
        self._with_own_queue: set[WorkerState] = set()
        self._is_dispatch_scheduled = False
        #: Whether a fast model's last batch had one request, with none queued. The next is then dispatched at once.
        self._has_lone_client = False
        self._batch_timer: asyncio.TimerHandle | None = None
        self._recent_batch_seconds: deque[float] = deque(maxlen=9)

    def enqueue(self, pending: PendingRequest, policy: QueuePolicy | None) -> None:
        """Queue a request for any worker, or raise `Unavailable` if it does not fit."""
        queue = self.queues.add(pending, policy)
        if not self._is_dispatch_scheduled and (self._idle or queue is not self.queues.ordered):
            if self._has_lone_client and policy is None:
                self.dispatch()
            else:
                self.dispatch_soon()

    def enqueue_for(self, state: WorkerState, pending: PendingRequest) -> None:
        """Move a request to one worker's own queue."""
        self.queues.remove(pending)
        pending.worker_id = state.id
        state.queue.add(pending)
        self._with_own_queue.add(state)
        self.dispatch_soon()

    def set_paused(self, is_paused: bool) -> None:
        self._is_paused = is_paused
        self.dispatch_soon()

    def on_worker_opened(self, state: WorkerState) -> None:
        if not state.ordered:
            self._idle.append(state)
        self.dispatch()

    def on_worker_closed(self, state: WorkerState) -> None:
        if state in self._idle:
            self._idle.remove(state)

    def on_worker_removed(self, state: WorkerState) -> None:
        self._with_own_queue.discard(state)

    def on_batch_done(self, state: WorkerState, now: float) -> None:
        """Once a worker has finished all of its ordered batches, record their duration and give it more."""
        if state.lock_holder is None:
            state.last_progress_at = now
        if not state.ordered and state.hung_ids is None:
            recent = self._recent_batch_seconds
            recent.append((now - state.dispatched_at) / len(state.batches))
            self.batch_seconds = sorted(recent)[(len(recent) - 1) // 2]
            if self._batch_delay is not None and len(self.workers) == 1:
                self._batch_delay.on_batch_done(len(state.batches[-1]), recent[-1], self.queues.ordered, now)
            is_lone = len(state.batches[-1]) == 1 and not self.queues.ordered.requests
            self._has_lone_client = is_lone and 0 < self.batch_seconds < _FAST_BATCH_S
            state.batches = []
            if state.is_open:
                self._idle.append(state)
            self.dispatch()

    def dispatch_soon(self) -> None:
        """Dispatch in the next iteration of the event loop, so that requests which arrive together share a batch."""
        if not self._is_dispatch_scheduled:
            self._is_dispatch_scheduled = True
            self._loop.call_soon(self.dispatch)

    def dispatch(self) -> None:
        self._is_dispatch_scheduled = False
        self._changed.set()
        queues = self.queues
        queue = queues.ordered
        has_work = queue.requests or queues.concurrent.requests or queues.streams.requests or self._with_own_queue
        if self._is_paused or not has_work:
            return
        now, delay = time.monotonic(), self._batch_delay
        if self._with_own_queue:
            self._with_own_queue = {state for state in self._with_own_queue if self._dispatch_own_queue(state, now)}
        while self._idle and queue.requests:
            if delay is not None and delay.until and delay.should_wait(queue, now):
                if delay.counts_turns:
                    self.dispatch_soon()
                else:
                    self._dispatch_at(delay.until, now)
                break
            count = 1
            # A model that is not repeatable gets one batch at a time, so that a crash leaves no doubt about what ran.
            if len(queue.requests) > 1 and self._settings.repeatable and self.batch_seconds:
                fair_share = math.ceil(len(queue.requests) / len(self._idle))
                count = max(1, min(int(_DISPATCH_BUDGET_S / self.batch_seconds), fair_share, _MAX_BATCHES_PER_DISPATCH))
            batches: list[list[PendingRequest]] = []
            while len(batches) < count and (batch := queue.take(now)):
                batches.append(batch)
            if not batches:
                self._dispatch_at(queue.due_at, now)
                break
            self._start_ordered(self._idle.pop(), batches, now)
        if queues.concurrent.requests:
            self._dispatch_concurrent(queues.concurrent, lambda state: len(state.open_batches), now)
        if queues.streams.requests:
            self._dispatch_concurrent(queues.streams, lambda state: state.stream_count, now)

    def _dispatch_at(self, due_at: float, now: float) -> None:
        if self._batch_timer is not None:
            self._batch_timer.cancel()
        self._batch_timer = self._loop.call_later(max(due_at - now, 0.001), self.dispatch)

    def _dispatch_own_queue(self, state: WorkerState, now: float) -> bool:
        """Return whether requests remain in the worker's own queue."""
        while state.queue and state.hung_ids is None and not state.executing:
            if self.queues.queue_for(state.queue.first.info) is not self.queues.ordered:
                self._start_concurrent(state, state.queue.take(now), now)
            elif state.ordered:
                break
            else:
                if state in self._idle:
                    self._idle.remove(state)
                self._start_ordered(state, [state.queue.take(now)], now)
        return bool(state.queue)

    def _dispatch_concurrent(self, queue: BatchQueue, load: Callable[[WorkerState], int], now: float) -> None:
        """Give concurrent requests to the least loaded workers, while those have room."""
        while queue.requests:
            limit = self._settings.max_streams
            if queue is self.queues.concurrent and queue.first.info.max_rows:
                limit = min(limit, _MAX_OPEN_BATCHES)
            available = [state for state in self.workers.values() if load(state) < limit and state.accepts_concurrent()]
            if not available:
                return
            if not (batch := queue.take(now)):
                self._dispatch_at(queue.due_at, now)
                return
            self._start_concurrent(min(available, key=load), batch, now)

    def _start_ordered(self, state: WorkerState, batches: list[list[PendingRequest]], now: float) -> None:
        for batch in batches:
            for pending in batch:
                state.ordered[pending.id] = pending
                pending.started_at = now
        state.batches, state.dispatched_at = batches, now
        if state.lock_holder is None:
            state.last_progress_at = now
        self._send(state, batches)

    def _start_concurrent(self, state: WorkerState, batch: list[PendingRequest], now: float) -> None:
        state.add_concurrent(batch, now)
        self._send(state, [batch])
        for pending in batch:
            pending.started_at = now
            if pending.sink is not None:
                pending.sink.on_dispatch(state.worker)

    def _send(self, state: WorkerState, batches: list[list[PendingRequest]]) -> None:
        if state.watchdog is None:
            watch(state, self._spec)
        state.worker.run(list(map(as_batch, batches)))
