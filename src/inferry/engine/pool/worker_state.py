"""The scheduler's record of one worker.

A worker holds two kinds of requests. *Ordered* requests are those of a synchronous `predict`, whose batches run one
after another. *Concurrent* requests are streams, calls of an async `predict`, and requests that the model has deferred.
"""

import asyncio
import itertools
from collections import Counter
from collections.abc import Collection, Iterable
from typing import Protocol

from inferry.core.errors import DeadlineExceeded
from inferry.engine.pool.shared_process import SharedWorker
from inferry.engine.pool.worker import Worker
from inferry.engine.requests.pending import PendingRequest
from inferry.engine.scheduling.batch_queue import BatchQueue
from inferry.ipc.messages import FatalExit, NestedCall

#: An async method is timed out inside its worker unless the event loop is blocked, so the watchdog waits longer.
_ASYNC_TIMEOUT_FACTOR = 1.25
_ids = itertools.count()


class NestedCalls(Protocol):
    """The calls that a worker's model is making to other models. `NestedCallHandler` documents the methods."""

    @property
    def delayed_at(self) -> float: ...

    def handle(self, step: NestedCall) -> None: ...

    def cancel_orphans(self) -> None: ...

    def time_out(self, parent_ids: Collection[int], error: DeadlineExceeded) -> bool: ...

    def close(self) -> None: ...


class WorkerState:
    """The requests that one worker holds, and which of them are running. A replacement worker gets a new state."""

    def __init__(self, worker: Worker) -> None:
        self.id = next(_ids)
        self.worker = worker
        #: The same worker, if it runs in a shared process.
        self.shared = worker if isinstance(worker, SharedWorker) else None
        #: Whether the worker takes requests from the shared queues. It does not while it warms up or drains.
        self.is_open = False
        #: The requests that wait for this worker and no other.
        self.queue = BatchQueue()
        self.ordered: dict[int, PendingRequest] = {}
        #: The batches of ordered requests that were dispatched last, in the order in which they run.
        self.batches: list[list[PendingRequest]] = []
        self.concurrent: dict[int, PendingRequest] = {}
        #: A concurrent request that is being rerun to see whether it caused the last crash. No other concurrent
        #: request starts until it has made progress.
        self.isolated_request: PendingRequest | None = None
        #: The id of the stream that holds the worker's execution lock.
        self.lock_holder: int | None = None
        #: The ids of the streams that were passed to one call of the model, while that call has not returned.
        self.executing: list[int] = []
        self.stream_count = 0
        #: For each batch of concurrent `predict` requests, by the id of its first, how many have no result yet.
        self.open_batches: Counter[int] = Counter()
        #: The slots that an admission policy has reserved in this worker. The worker does not stop while it has any.
        self.slots: set[int] = set()
        self.dispatched_at = self.last_progress_at = self.last_heartbeat_at = 0.0
        self.watchdog: asyncio.TimerHandle | None = None
        #: If the watchdog has killed the worker, the ids of the requests that were running.
        self.hung_ids: list[int] | None = None
        self.fatal_exit: FatalExit | None = None
        self.nested_calls: NestedCalls | None = None
        #: The value of `last_progress_at` when the watchdog last timed out the worker's nested calls.
        self.interrupted_at_progress: float | None = None
        self.has_responded = False
        #: The last answer of the model's own readiness check.
        self.is_healthy = True
        self._batch_of: dict[int, int] = {}
        self._async_count = 0

    @property
    def has_clients(self) -> bool:
        return bool(self.slots) or any(not pending.ended for pending in (*self.held(), *self.queue))

    @property
    def is_blameless(self) -> bool:
        """Whether the worker has ended for a reason that has nothing to do with its requests."""
        return self.is_displaced or (self.fatal_exit is not None and self.fatal_exit.running != "suspect")

    @property
    def sharer_count(self) -> int:
        """The number of versions that run in the worker's process."""
        return 1 if self.shared is None else self.shared.sharer_count

    @property
    def is_displaced(self) -> bool:
        """Whether the worker has only lost its place in a shared process."""
        return self.shared is not None and self.shared.is_displaced

    def held(self) -> list[PendingRequest]:
        return [*self.ordered.values(), *self.concurrent.values()]

    def find(self, ids: Iterable[int]) -> list[PendingRequest]:
        """Return those of the requests that the worker still holds."""
        return [pending for id in ids if (pending := self.ordered.get(id) or self.concurrent.get(id)) is not None]

    def accepts_concurrent(self) -> bool:
        """While a crash suspect runs alone, a new request would make the cause of another crash ambiguous."""
        if self.isolated_request is not None or self.hung_ids is not None or self.executing or not self.is_open:
            return False
        return not any(batch[0].runs_alone and batch[0].id in self.ordered for batch in self.batches)

    def add_concurrent(self, batch: list[PendingRequest], now: float) -> None:
        first = batch[0]
        if not self._async_count:
            self.last_heartbeat_at = now
        self._async_count += len(batch) * first.info.is_async
        self.concurrent.update({pending.id: pending for pending in batch})
        if first.runs_alone:
            self.isolated_request = first
        if first.info.method != "predict":
            self.stream_count += len(batch)
            if first.info.separate and not first.info.is_async:
                self.executing, self.last_progress_at = [pending.id for pending in batch], now
        else:
            self.open_batches[first.id] = len(batch)
            self._batch_of.update({pending.id: first.id for pending in batch})

    def remove_concurrent(self, id: int) -> PendingRequest:
        pending = self.concurrent.pop(id)
        self._async_count -= pending.info.is_async
        if pending is self.isolated_request:
            self.isolated_request = None
        if (batch_id := self._batch_of.pop(id, None)) is None:
            self.stream_count -= 1
        else:
            self.open_batches[batch_id] -= 1
            if not self.open_batches[batch_id]:
                del self.open_batches[batch_id]
        return pending

    def running_ids(self) -> list[int]:
        return self._running_sync() + self._running_async()

    def hang_deadline(self, timeout: float) -> float | None:
        """Return when the worker counts as hung unless it makes progress, or `None` while it has no work."""
        is_busy = self.ordered or self.lock_holder is not None or self.executing
        times = [self.last_progress_at + timeout] if is_busy else []
        if self._async_count:
            times.append(self.last_heartbeat_at + _ASYNC_TIMEOUT_FACTOR * timeout)
        return min(times, default=None)

    def stuck_ids(self, now: float, timeout: float) -> list[int]:
        """Native code that holds the GIL stops both synchronous and async work, so both kinds may be returned."""
        stuck = self._running_sync() if now - self.last_progress_at > timeout / 2 else []
        return stuck + (self._running_async() if now - self.last_heartbeat_at > timeout / 2 else [])

    def _running_sync(self) -> list[int]:
        if self.executing:
            return [id for id in self.executing if id in self.concurrent]
        if self.lock_holder is not None:
            return [self.lock_holder] if self.lock_holder in self.concurrent else []
        unfinished = ([pending.id for pending in batch if pending.id in self.ordered] for batch in self.batches)
        return next(filter(None, unfinished), [])

    def _running_async(self) -> list[int]:
        if self.isolated_request is not None and self.isolated_request.info.is_async:
            return [self.isolated_request.id]
        return [pending.id for pending in self.concurrent.values() if pending.info.is_async]
