"""The batching policy. It does no I/O: it is told of arrivals, departures and the time, and says what to run."""

from collections import OrderedDict
from collections.abc import Collection, Iterator, Sequence
from itertools import accumulate, islice
from operator import attrgetter

from inferry.core.request import BACKGROUND
from inferry.engine.requests.pending import PendingRequest
from inferry.engine.requests.validation import RequestInfo

#: How many queued requests are examined for one batch.
_LOOKAHEAD = 4096
_RANK = attrgetter("rank")


class BatchQueue:
    """A queue that forms batches. The oldest request of the lowest rank goes next, with the later ones that fit."""

    def __init__(self, max_wait: float = 0, preferred_sizes: Collection[int] = ()) -> None:
        """A batch that has one of the `preferred_sizes`, in rows, is released without waiting for more requests."""
        self._preferred_sizes = preferred_sizes
        self._max_wait = max_wait
        self.requests: OrderedDict[PendingRequest, None] = OrderedDict()
        #: These totals exclude background requests, which delay no other request.
        self.count = self.rows = self.size = 0
        #: While no request has a rank, arrival order is dispatch order and nothing needs sorting.
        self._ranked_count = 0
        #: The `RequestInfo` that all queued requests share, unless they differ or one of them needs special treatment.
        self._common_info: RequestInfo | None = None

    def __len__(self) -> int:
        return len(self.requests)

    def __iter__(self) -> Iterator[PendingRequest]:
        return iter(self.requests)

    def add(self, pending: PendingRequest) -> None:
        info = pending.info
        if info is not self._common_info:
            self._common_info = None if self.requests else info
        self.requests[pending] = None
        if pending.rank or pending.runs_alone:
            self._common_info = None
            self._ranked_count += pending.rank != 0
            if pending.rank == BACKGROUND:
                return
        self.count += 1
        self.rows += info.rows
        self.size += info.size

    def put_back(self, requests: Sequence[PendingRequest]) -> None:
        """Return requests to the front of the queue, in their order."""
        for pending in reversed(requests):
            self.add(pending)
            self.requests.move_to_end(pending, last=False)

    def remove(self, pending: PendingRequest) -> bool:
        if pending not in self.requests:
            return False
        del self.requests[pending]
        self._ranked_count -= pending.rank != 0
        if pending.rank != BACKGROUND:
            self.count -= 1
            self.rows -= pending.info.rows
            self.size -= pending.info.size
        return True

    @property
    def first(self) -> PendingRequest:
        return min(self.requests, key=_RANK) if self._ranked_count else next(iter(self.requests))

    @property
    def due_at(self) -> float:
        """When the first request stops waiting for its batch to fill."""
        return self.first.arrived_at + self._max_wait

    def take(self, now: float) -> list[PendingRequest]:
        """Remove and return the next batch. It is empty if the queue is, or if the batch may wait until `due_at`."""
        if self._common_info is not None and not self._max_wait and not self._preferred_sizes:
            return self._take_alike(self._common_info)
        candidates = islice(sorted(self.requests, key=_RANK) if self._ranked_count else self.requests, _LOOKAHEAD)
        first = next(candidates, None)
        if first is None:
            return []
        batch = [first]
        info = first.info
        key, rows, size, limit = info.batch_key, info.rows, info.size, info.max_rows
        may_wait = False
        if rows < limit and not first.runs_alone:
            for pending in candidates:
                info = pending.info
                if info.batch_key == key and info.rows and not pending.runs_alone:
                    if rows + info.rows > limit:
                        break
                    batch.append(pending)
                    rows += info.rows
                    size += info.size
            else:
                may_wait = rows < limit and now < first.arrived_at + self._max_wait
        if self._preferred_sizes and not 0 < self._max_wait <= now - first.arrived_at:
            totals = enumerate(accumulate(pending.info.rows for pending in batch), 1)
            if count := max((count for count, total in totals if total in self._preferred_sizes), default=0):
                return [pending for pending in batch[:count] if self.remove(pending)]
        if may_wait:
            return []
        if self._ranked_count:
            return [pending for pending in batch if self.remove(pending)]
        for pending in batch:
            del self.requests[pending]
        self.count -= len(batch)
        self.rows -= rows
        self.size -= size
        return batch

    def _take_alike(self, info: RequestInfo) -> list[PendingRequest]:
        """Requests that were validated by one plan all fit together, so none of them needs to be examined."""
        room = info.max_rows // info.rows if info.max_rows > info.rows else 1
        batch = list(islice(self.requests, min(room, _LOOKAHEAD)))
        if (count := len(batch)) == self.count:
            self.requests.clear()
        else:
            for pending in batch:
                del self.requests[pending]
        self.count -= count
        self.rows -= count * info.rows
        self.size -= count * info.size
        return batch
