"""Keeps each model's last five minutes of traffic and its latest failed requests, for the console.

The history is kept here and not in the page, so that it includes the time before the page was opened.
"""

import asyncio
import time
from collections import deque
from typing import Any, NamedTuple

import numpy as np

from inferry.core.tensors import Array
from inferry.engine.engine import Engine
from inferry.engine.models.version import ModelVersion
from inferry.engine.scheduling.statistics import MAX_RECENT_FAILURES, FailedRequest, Statistics

KEPT_S = 300
#: The figures of one second. Rates are per second, and times are in seconds. A figure that is not known is NaN.
SERIES = ("answered", "failed", "p50", "p95", "p99", "in_queue", "in_model", "batch", "queued", "streams", "memory")
_IDLE = (0, 0, *[np.nan] * 6, 0, 0, np.nan)
#: An idle model is sampled for this long after the console has asked for it, so that its memory is charted.
_WATCHED_S = 5
#: The event loop runs other work after this many models have been sampled.
_MODELS_AT_ONCE = 16


class _Counters(NamedTuple):
    """The totals of one version at one time, or the difference between two such readings."""

    answered: Any = 0
    failed: Any = 0
    latency_counts: Any = 0
    total_s: Any = 0
    queue_s: Any = 0
    model_s: Any = 0
    rows: Any = 0
    batches: Any = 0

    @classmethod
    def of(cls, counts: Statistics) -> "_Counters":
        outcomes, batches = counts.flushed().outcomes, counts.batches.items()
        failed = sum(outcomes.values()) - outcomes["ok"] - outcomes["cancelled"]
        seconds = counts.total.sum, counts.queue.sum, counts.compute.sum
        rows = sum(size * tally.count for size, tally in batches)
        return cls(outcomes["ok"], failed, counts.total.counts.copy(), *seconds, rows, counts.executions)


class _Tracked(NamedTuple):
    """What is remembered of a version between two samples."""

    model: str
    version: str
    ended_count: int
    counters: _Counters


class ActivityRecorder:
    """Samples the engine each second. A model that is idle and that nobody is looking at costs no sample."""

    def __init__(self, engine: Engine) -> None:
        self._engine = engine
        self._tracked: dict[Statistics, _Tracked] = {}
        #: By model, a ring buffer that has a row for each second: its number, and then the `SERIES`.
        self._rings: dict[str, Array] = {}
        #: By model and team, so that one team's errors do not push out another's.
        self._failures: dict[str, dict[str, deque[tuple[str, FailedRequest]]]] = {}
        self._watched_until: dict[str, int] = {}
        self._second = 0
        self._sampled_at = time.monotonic()
        # A version may come and go between two samples.
        engine.extensions.switch_listeners.append(lambda model: self._track(model.all_versions))

    async def run(self) -> None:
        while True:
            await asyncio.sleep(1 - (time.monotonic() - self._sampled_at) % 1)
            await self.sample()

    def series(self, model: str) -> dict[str, list[float]]:
        """Return each series, oldest first, with one value for each second up to now."""
        self._watched_until[model] = self._second + _WATCHED_S
        seconds = np.arange(max(self._second - KEPT_S, 0), self._second) + 1
        values = np.tile(_IDLE, (len(seconds), 1))
        if model in self._rings:
            rows = self._rings[model][seconds % KEPT_S]
            values = np.where((rows[:, :1] == seconds[:, None]), rows[:, 1:], values)
        return {name: [float(f"{each:.4g}") for each in column] for name, column in zip(SERIES, values.T, strict=True)}

    def rate(self, model: str) -> float:
        """Return the number of requests that ended in the last second."""
        if model not in self._rings:
            return 0
        second, answered, failed = self._rings[model][self._second % KEPT_S, :3]
        return float(answered + failed) if second == self._second else 0

    def failures(self, model: str, team: str) -> list[tuple[str, FailedRequest]]:
        """Return the latest failed requests of a team, or else of all, with their versions. The newest is first."""
        found = [each for name, kept in self._failures.get(model, {}).items() if team in ("", name) for each in kept]
        return sorted(found, key=lambda each: each[1].time, reverse=True)[:MAX_RECENT_FAILURES]

    async def sample(self) -> None:
        now = time.monotonic()
        elapsed, self._sampled_at, second = now - self._sampled_at, now, self._second + 1
        versions = self._engine.all_versions()
        self._track(versions)
        gone = self._tracked.keys() - {each.scheduler.statistics for each in versions}
        self._watched_until = {name: until for name, until in self._watched_until.items() if until >= second}
        # The versions that have gone since the last sample are read once more, for their last requests.
        active: dict[str, list[Statistics]] = {name: [] for name in self._watched_until}
        active |= {each.spec.name: [] for each in versions if each.scheduler.has_clients}
        for counts, tracked in self._tracked.items():
            if counts.ended_count != tracked.ended_count:
                active.setdefault(tracked.model, []).append(counts)
        for index, (model, changed) in enumerate(active.items(), 1):
            row = (second, *self._traffic(changed, elapsed), *self._levels(model))
            if model not in self._rings:
                self._rings[model] = np.zeros((KEPT_S, len(row)))
            self._rings[model][second % KEPT_S] = row
            if index % _MODELS_AT_ONCE == 0:
                await asyncio.sleep(0)
        self._second = second
        for counts in gone:
            del self._tracked[counts]
        if second % KEPT_S == 0:
            self._rings = {name: ring for name, ring in self._rings.items() if ring[:, 0].max() > second - KEPT_S}
            self._failures = {name: each for name, each in self._failures.items() if name in self._engine.models}

    def _track(self, versions: list[ModelVersion]) -> None:
        for version in versions:
            if (counts := version.scheduler.statistics) not in self._tracked:
                self._tracked[counts] = _Tracked(version.spec.name, version.spec.version, 0, _Counters())

    def _traffic(self, changed: list[Statistics], elapsed: float) -> tuple[float, ...]:
        gain = _Counters()
        for counts in changed:
            before, after = self._tracked[counts], _Counters.of(counts)
            gain = _Counters(*(sum_ + new - old for sum_, new, old in zip(gain, after, before.counters, strict=True)))
            self._tracked[counts] = before._replace(ended_count=counts.ended_count, counters=after)
            while counts.recent_failures:
                failure, by_team = counts.recent_failures.popleft(), self._failures.setdefault(before.model, {})
                by_team.setdefault(failure.team, deque(maxlen=MAX_RECENT_FAILURES)).append((before.version, failure))
        rates = gain.answered / elapsed, gain.failed / elapsed
        if not gain.answered:
            return *rates, *_IDLE[2:8]
        if gain.answered == 1:  # The time of a single request is known exactly.
            percentiles = [gain.total_s] * 3
        else:
            percentiles = estimate_percentiles(changed[0].total.bounds, gain.latency_counts, (0.5, 0.95, 0.99))
        batch_size = gain.rows / gain.batches if gain.batches else np.nan
        return *rates, *percentiles, gain.queue_s / gain.answered, gain.model_s / gain.answered, batch_size

    def _levels(self, name: str) -> tuple[float, ...]:
        if (model := self._engine.snapshot_model(name)) is None:
            return _IDLE[8:]
        queued = sum(version.queued_count for version in model.serving)
        streams = sum(version.stream_count for version in model.serving)
        return queued, streams, sum(worker.memory_bytes for worker in model.workers)


def estimate_percentiles(bounds: tuple[float, ...], counts: Array, shares: tuple[float, ...]) -> list[float]:
    """Estimate as Prometheus does: linearly within a bucket, and never above the last bound."""
    edges, totals = (0, *bounds, bounds[-1]), np.cumsum([0, *counts])
    estimates = []
    for rank in np.multiply(shares, totals[-1]):
        end = int(np.searchsorted(totals, rank))
        estimates.append(float(np.interp(rank, totals[end - 1 : end + 1], edges[end - 1 : end + 1])))
    return estimates
