"""The queues of one model version, with their limits on length, size and waiting time."""

import asyncio
from collections.abc import Iterator
from typing import NamedTuple, Protocol

from inferry.core.errors import ERRORS_BY_NAME, Unavailable, show
from inferry.core.request import BACKGROUND
from inferry.core.settings import ModelSpec
from inferry.engine.pool.worker_state import WorkerState
from inferry.engine.requests.pending import PendingRequest
from inferry.engine.requests.validation import RequestInfo
from inferry.engine.scheduling.batch_queue import BatchQueue

#: Without a margin on the predicted wait, the requests that were only just admitted would all finish too late.
_WAIT_MARGIN = 1.25


class QueuePolicy(NamedTuple):
    """How one request waits."""

    rank: int = 0
    #: The seconds after which a queued request fails or, with `demotes`, moves behind the others of its rank.
    timeout: float | None = None
    demotes: bool = False
    #: How many requests of this rank may be queued. 0 means any number.
    limit: int = 0


class WorkerPool(Protocol):
    """What the queues need to know about the workers. The dispatcher provides it."""

    workers: dict[int, WorkerState]
    batch_seconds: float


class RequestQueues:
    """Holds the requests that have no worker yet. A request that does not fit is refused at once with `Unavailable`."""

    def __init__(self, spec: ModelSpec, pool: WorkerPool) -> None:
        self._spec = spec
        self._pool = pool
        self._max_count, self._max_size = spec.settings.max_queue, spec.settings.max_queue_mb << 20
        wait, preferred_sizes = spec.settings.max_wait_ms / 1000, {*spec.serving.preferred_batch_sizes}
        #: The requests of a synchronous `predict` wait for an idle worker. The others wait for room in a worker.
        self.ordered = BatchQueue(wait, preferred_sizes)
        self.concurrent = BatchQueue(wait)
        self.streams = BatchQueue(wait, preferred_sizes)
        self.all = (self.ordered, self.concurrent, self.streams)
        #: The requests that an admission policy will assign to a worker later.
        self.held: set[PendingRequest] = set()
        self._held_size = 0

    def __len__(self) -> int:
        return len(self.held) + sum(map(len, self.all))

    def __iter__(self) -> Iterator[PendingRequest]:
        return (pending for requests in (*self.all, self.held) for pending in requests)

    def queue_for(self, info: RequestInfo) -> BatchQueue:
        return self.streams if info.method != "predict" else self.concurrent if info.is_async else self.ordered

    def add(self, pending: PendingRequest, policy: QueuePolicy | None) -> BatchQueue:
        """Queue a request, and return the queue that holds it."""
        info = pending.info
        queue = self.queue_for(info)
        if queue.count >= self._max_count or (queue.size + info.size > self._max_size and queue.count):
            raise self._full_error(queue.count)
        if policy is not None or pending.deadline is not None:
            self._apply(policy or QueuePolicy(), pending, queue)
        queue.add(pending)
        return queue

    def hold(self, pending: PendingRequest) -> None:
        if len(self.held) >= self._max_count or (self.held and self._held_size + pending.info.size > self._max_size):
            raise self._full_error(len(self.held))
        self.held.add(pending)
        self._held_size += pending.info.size

    def remove(self, pending: PendingRequest) -> bool:
        """Remove a request from these queues or from its worker's own. Return whether it was queued."""
        if pending in self.held:
            self.held.remove(pending)
            self._held_size -= pending.info.size
            return True
        if pending.worker_id is None:
            return self.queue_for(pending.info).remove(pending)
        state = self._pool.workers.get(pending.worker_id)
        return state is not None and state.queue.remove(pending)

    def _apply(self, policy: QueuePolicy, pending: PendingRequest, queue: BatchQueue) -> None:
        rank = pending.rank = pending.rank or policy.rank
        if 0 < policy.limit <= queue.count and sum(each.rank in (rank, rank + 1) for each in queue) >= policy.limit:
            raise self._limit_error(f"{policy.limit} requests (max_queue_size)")
        time_left = None if pending.deadline is None else pending.deadline - pending.arrived_at
        has_time_limit = time_left is not None or policy.timeout is not None
        if has_time_limit and queue is self.ordered and self._spec.serving.rejects_early and rank >= 0:
            self._reject_if_late(pending.info, time_left, policy.timeout)
        if policy.timeout is not None and rank != BACKGROUND:
            loop = asyncio.get_running_loop()
            pending.queue_timer = loop.call_later(policy.timeout, self._on_timeout, pending, policy)

    def _reject_if_late(self, info: RequestInfo, time_left: float | None, queue_timeout: float | None) -> None:
        queue, batch_seconds = self.ordered, self._pool.batch_seconds
        batches_ahead = min(queue.count, queue.rows // info.max_rows) if info.max_rows else queue.count
        if not batches_ahead:
            return
        # The extra batch is the one that is running now.
        wait = _WAIT_MARGIN * (batches_ahead / max(len(self._pool.workers), 1) + 1) * batch_seconds
        if (queue_timeout is not None and wait > queue_timeout) or (
            time_left is not None and wait + batch_seconds > time_left
        ):
            raise Unavailable(
                f"model {show(self._spec.name)} cannot meet this request's deadline: "
                f"the {queue.count} requests ahead need about {wait:.3g} s"
            )

    def _on_timeout(self, pending: PendingRequest, policy: QueuePolicy) -> None:
        if policy.demotes:
            if self.remove(pending):
                pending.rank += 1
                self.queue_for(pending.info).add(pending)
            return
        # A request that waits inside a worker, behind another batch, still counts as queued.
        workers = self._pool.workers.values()
        has_started = any(pending.id in state.concurrent or pending.id in state.running_ids() for state in workers)
        if not (has_started or pending.runs_alone):
            kind = ERRORS_BY_NAME[self._spec.serving.queue_timeout_error]
            pending.abort(kind(f"Request timeout expired after {policy.timeout:g} s in the queue"))

    def _full_error(self, count: int) -> Unavailable:
        if count >= self._max_count:
            return self._limit_error(f"{self._max_count} requests (max_queue)")
        return self._limit_error(f"{self._max_size >> 20} MB (max_queue_mb)")

    def _limit_error(self, limit: str) -> Unavailable:
        return Unavailable(f"Exceeds maximum queue size: model {show(self._spec.name)} holds at most {limit}")
