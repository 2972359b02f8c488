"""What one version has done. A request only leaves its three times here; they are added up in bulk, and when read."""

import asyncio
import dataclasses
import time
from collections import Counter
from collections.abc import Iterable, Sequence
from typing import Literal, Self, TypeAlias, get_args

import numpy as np

from inferry.core import errors
from inferry.core.request import Response
from inferry.core.tensors import Array
from inferry.engine.call import Call

Outcome: TypeAlias = Literal["ok", "invalid", "refused", "timeout", "cancelled", "error"]

_SECONDS = (0.0001, 0.00025, 0.0005, 0.001, 0.0025, 0.005, 0.01, 0.025, 0.05, 0.1, 0.25, 0.5, 1, 2.5, 5, 10, 30, 60)
_ROWS = tuple(2**power for power in range(13))
_MAX_UNSETTLED = 3 * 1024


def outcome_at(call: Call, now: float) -> Outcome:
    """A gRPC client cancels its call at the deadline, which by our clock is a little before."""
    outcome, deadline = outcome_of(call.outcome), call.deadline
    is_late = deadline is not None and now - call.arrived >= 0.9 * (deadline - call.arrived)
    return "timeout" if outcome == "cancelled" and is_late else outcome


def outcome_of(ending: object) -> Outcome:
    if isinstance(ending, Response):
        return "ok"
    if isinstance(ending, errors.InvalidInput | errors.TooLarge | errors.Unsupported | errors.Forbidden):
        return "invalid"
    if isinstance(ending, asyncio.CancelledError | errors.Cancelled):
        return "cancelled"
    if isinstance(ending, errors.DeadlineExceeded):
        return "timeout"
    return "refused" if type(ending) is errors.Unavailable else "error"


@dataclasses.dataclass
class Tally:
    count: int = 0
    seconds: float = 0.0

    def add(self, seconds: float, count: int = 1) -> None:
        self.count += count
        self.seconds += seconds


class Histogram:
    def __init__(self, bounds: Sequence[float]) -> None:
        self.bounds = tuple(bounds)
        #: The values up to each bound and above the one before, and last those above them all.
        self.counts = np.zeros(len(bounds) + 1, np.int64)
        self.sum = 0.0

    @property
    def tally(self) -> Tally:
        return Tally(int(self.counts.sum()), self.sum)

    def add(self, values: Array, weights: Array | int = 1) -> None:
        np.add.at(self.counts, np.searchsorted(self.bounds, values), weights)
        self.sum += float((values * weights).sum())


class Statistics:
    """Read the one that `settled` gives."""

    def __init__(self) -> None:
        self.outcomes: dict[Outcome, int] = dict.fromkeys(get_args(Outcome), 0)
        #: Of the requests that were answered: their seconds in all, in the queue, and with a worker.
        self.total, self.queue, self.compute = (Histogram(_SECONDS) for _ in range(3))
        self.failure, self.cache_hit = Tally(), Tally()
        self.cache_misses = 0
        #: By Triton's reason: REJECTED, CANCELED, BACKEND or OTHER.
        self.failures: Counter[str] = Counter()
        #: The rows that the model has answered, and its calls by their number of rows.
        self.rows = 0
        self.batches: dict[int, Tally] = {}
        #: Workers that were started in the place of one that had died or failed.
        self.restarts = 0
        #: When a request last ended, on the wall clock.
        self.last = 0.0
        #: When each of the latest answered requests came, started and ended.
        self._times: list[float] = []

    @property
    def executions(self) -> int:
        return sum(tally.count for tally in self.batches.values())

    @property
    def batch_sizes(self) -> Histogram:
        sizes, counts = Histogram(_ROWS), [tally.count for tally in self.batches.values()]
        sizes.add(np.array(list(self.batches)), np.array(counts, np.int64))
        return sizes

    def settled(self) -> Self:
        if self._times:
            arrived, started, ended = np.array(self._times).reshape(-1, 3).T
            self._times = []
            self.outcomes["ok"] += len(ended)
            self.total.add(ended - arrived)
            self.queue.add(started - arrived)
            self.compute.add(ended - started)
            self.last = max(self.last, time.time() - (time.monotonic() - ended[-1]))
        return self

    def executed(self, rows: int, seconds: float) -> None:
        if rows not in self.batches:
            self.batches[rows] = Tally()
        self.batches[rows].add(seconds)

    def ended(self, calls: Iterable[Call], now: float) -> None:
        times, rows = self._times, 0
        for call in calls:
            if type(call.outcome) is Response and call.started and call.counted:
                times += (call.arrived, call.started, now)
                rows += call.form.rows
            elif call.counted:
                self._ended_otherwise(call, now)
        self.rows += rows
        if len(times) > _MAX_UNSETTLED:
            self.settled()

    def turned_away(self, error: errors.Error) -> None:
        """For a request that never became a call. Triton counts only those that its queue has refused."""
        self.outcomes[outcome := outcome_of(error)] += 1
        if outcome == "refused":
            self.failure.add(0)
            self.failures["REJECTED"] += 1

    def _ended_otherwise(self, call: Call, now: float) -> None:
        ending, seconds = call.outcome, now - call.arrived
        self.last = time.time()
        self.outcomes[outcome_at(call, now)] += 1
        if isinstance(ending, Response):  # No worker has seen it.
            self.total.add(np.array([seconds]))
            self.queue.add(np.zeros(1))
            self.cache_hit.add(seconds)
            return
        self.failure.add(seconds)
        if isinstance(ending, asyncio.CancelledError):
            self.failures["CANCELED"] += 1
        else:
            started = "BACKEND" if call.started else "REJECTED"
            self.failures["OTHER" if isinstance(ending, errors.Interrupted) else started] += 1
