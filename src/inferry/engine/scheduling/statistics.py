"""Counts and times the requests of one model version.

A successful request only appends three timestamps to a list. They are added to the histograms in bulk.
"""

import asyncio
import dataclasses
import time
from collections import Counter, deque
from collections.abc import Iterable, Sequence
from typing import Literal, NamedTuple, Self, TypeAlias, get_args

import numpy as np

from inferry.core import errors
from inferry.core.batch_response import BatchResponse
from inferry.core.request import Response
from inferry.core.request_context import RequestContext, team_of
from inferry.core.tensors import Array
from inferry.engine.requests.pending import PendingRequest

Outcome: TypeAlias = Literal["ok", "invalid", "refused", "timeout", "cancelled", "error"]
#: Where a request failed: in the queue, at its client, in the model, or through the loss of its worker.
FailureSource: TypeAlias = Literal["queue", "client", "model", "worker"]

_SECONDS = (0.0001, 0.00025, 0.0005, 0.001, 0.0025, 0.005, 0.01, 0.025, 0.05, 0.1, 0.25, 0.5, 1, 2.5, 5, 10, 30, 60)
_ROWS = tuple(2**power for power in range(13))
_MAX_BUFFERED_TIMES = 3 * 1024
_SUCCESSES = (BatchResponse, Response)
MAX_RECENT_FAILURES = 20
_MAX_MESSAGE_LENGTH = 1000


def outcome_at(pending: PendingRequest, now: float) -> Outcome:
    """A gRPC client cancels its call at the deadline, slightly early by the server's clock. That is a timeout."""
    outcome, deadline = outcome_of(pending.outcome), pending.deadline
    is_late = deadline is not None and now - pending.arrived_at >= 0.9 * (deadline - pending.arrived_at)
    return "timeout" if outcome == "cancelled" and is_late else outcome


def outcome_of(result: object) -> Outcome:
    if isinstance(result, Response | BatchResponse):
        return "ok"
    if isinstance(result, errors.InvalidInput | errors.TooLarge | errors.Unsupported | errors.Forbidden):
        return "invalid"
    if isinstance(result, asyncio.CancelledError | errors.Cancelled):
        return "cancelled"
    if isinstance(result, errors.DeadlineExceeded):
        return "timeout"
    return "refused" if type(result) is errors.Unavailable else "error"


class FailedRequest(NamedTuple):
    """A request that has failed, other than by being cancelled."""

    #: When it ended, as a Unix time.
    time: float
    id: str
    outcome: Outcome
    message: str
    #: The name of the client's team, if its key has one.
    team: str


@dataclasses.dataclass
class Tally:
    """A number of events and their total duration."""

    count: int = 0
    seconds: float = 0.0

    def add(self, seconds: float) -> None:
        self.count += 1
        self.seconds += seconds


class Histogram:
    """Counts values in buckets. The counts are not cumulative, and the last is for values above every bound."""

    def __init__(self, bounds: Sequence[float]) -> None:
        self.bounds = tuple(bounds)
        self.counts = np.zeros(len(bounds) + 1, np.int64)
        self.sum = 0.0

    @property
    def tally(self) -> Tally:
        return Tally(int(self.counts.sum()), self.sum)

    def add(self, values: Array, weights: Array | int = 1) -> None:
        np.add.at(self.counts, np.searchsorted(self.bounds, values), weights)
        self.sum += float((values * weights).sum())


class Statistics:
    """The counters of one model version. Call `flushed` before reading them."""

    def __init__(self) -> None:
        #: When the counting began, as a Unix time. A reload of a version begins it again.
        self.started_at = time.time()
        self.outcomes: dict[Outcome, int] = dict.fromkeys(get_args(Outcome), 0)
        #: The seconds that successful requests spent in total, in the queue, and with a worker.
        self.total, self.queue, self.compute = (Histogram(_SECONDS) for _ in range(3))
        self.failure, self.cache_hit = Tally(), Tally()
        self.cache_misses = 0
        self.failures: Counter[FailureSource] = Counter()
        self.recent_failures: deque[FailedRequest] = deque(maxlen=MAX_RECENT_FAILURES)
        self.rows = 0
        #: The calls of the model, by their number of rows.
        self.batches: dict[int, Tally] = {}
        self.restarts = 0
        #: When the last request ended, as a Unix time.
        self.last_request_time = 0.0
        self._times: list[float] = []

    @property
    def ended_count(self) -> int:
        """The number of requests that have ended in any way. It needs no flush."""
        return sum(self.outcomes.values()) + len(self._times) // 3

    @property
    def executions(self) -> int:
        return sum(tally.count for tally in self.batches.values())

    @property
    def batch_sizes(self) -> Histogram:
        sizes, counts = Histogram(_ROWS), [tally.count for tally in self.batches.values()]
        sizes.add(np.array(list(self.batches)), np.array(counts, np.int64))
        return sizes

    def flushed(self) -> Self:
        if self._times:
            arrived, started, ended = np.array(self._times).reshape(-1, 3).T
            self._times = []
            self.outcomes["ok"] += len(ended)
            self.total.add(ended - arrived)
            self.queue.add(started - arrived)
            self.compute.add(ended - started)
            self.last_request_time = max(self.last_request_time, time.time() - (time.monotonic() - ended[-1]))
        return self

    def record_batch(self, rows: int, seconds: float) -> None:
        if rows not in self.batches:
            self.batches[rows] = Tally()
        self.batches[rows].add(seconds)

    def record_ended(self, requests: Iterable[PendingRequest], now: float) -> None:
        times, rows = self._times, 0
        for pending in requests:
            if pending.is_warmup:
                continue
            if type(pending.outcome) in _SUCCESSES and pending.started_at:
                times += (pending.arrived_at, pending.started_at, now)
                rows += pending.info.rows
            else:
                self._record_without_result(pending, now)
        self.rows += rows
        if len(times) > _MAX_BUFFERED_TIMES:
            self.flushed()

    def record_rejection(self, error: errors.Error, request_id: str, context: RequestContext | None) -> None:
        """Count a request that was never admitted. It is a failure of the model only if the model had no capacity."""
        self.outcomes[outcome := outcome_of(error)] += 1
        self._remember(request_id, outcome, error, context)
        if outcome == "refused":
            self.failure.add(0)
            self.failures["queue"] += 1

    def _record_without_result(self, pending: PendingRequest, now: float) -> None:
        """Count a request that got no successful result from a worker: a failure, or a response from a cache."""
        outcome, seconds = pending.outcome, now - pending.arrived_at
        self.last_request_time = time.time()
        self.outcomes[kind := outcome_at(pending, now)] += 1
        if isinstance(outcome, Response):
            self.total.add(np.array([seconds]))
            self.queue.add(np.zeros(1))
            self.cache_hit.add(seconds)
            return
        self.failure.add(seconds)
        if kind != "cancelled":
            self._remember(pending.log_id, kind, outcome, pending.context)
        if isinstance(outcome, asyncio.CancelledError):
            self.failures["client"] += 1
        elif isinstance(outcome, errors.Interrupted):
            self.failures["worker"] += 1
        else:
            self.failures["model" if pending.started_at else "queue"] += 1

    def _remember(self, request_id: str, outcome: Outcome, error: object, context: RequestContext | None) -> None:
        message = str(error)[:_MAX_MESSAGE_LENGTH]
        self.recent_failures.append(FailedRequest(time.time(), request_id, outcome, message, team_of(context).name))
