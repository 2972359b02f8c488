"""What one version has done. It is counted a batch of endings at a time, and shaped only when someone asks."""

import asyncio
import dataclasses
import time
from collections import Counter
from collections.abc import Iterable

from inferry.core.errors import Interrupted
from inferry.core.request import Response
from inferry.engine.call import Call


@dataclasses.dataclass
class Tally:
    count: int = 0
    seconds: float = 0.0

    def add(self, seconds: float, count: int = 1) -> None:
        self.count += count
        self.seconds += seconds


class Statistics:
    def __init__(self) -> None:
        #: From arrival to end. The next three split those that succeeded.
        self.success, self.failure = Tally(), Tally()
        self.queue, self.compute, self.cache_hit = Tally(), Tally(), Tally()
        self.cache_misses = 0
        #: By Triton's reason: REJECTED, CANCELED, BACKEND or OTHER.
        self.failures: Counter[str] = Counter()
        #: The rows that the model has answered, and its calls by their number of rows.
        self.rows = 0
        self.batches: dict[int, Tally] = {}
        #: On the wall clock.
        self.last = 0.0

    @property
    def executions(self) -> int:
        return sum(tally.count for tally in self.batches.values())

    def executed(self, rows: int, seconds: float) -> None:
        if rows not in self.batches:
            self.batches[rows] = Tally()
        self.batches[rows].add(seconds)

    def ended(self, calls: Iterable[Call], now: float) -> None:
        count = rows = 0
        queued = computed = 0.0
        for call in calls:
            if type(call.outcome) is Response and call.started and call.counted:
                count += 1
                rows += call.form.rows
                queued += call.started - call.arrived
                computed += now - call.started
            elif call.counted:
                self._ended_otherwise(call, now)
        if count:
            self.last = time.time()
        self.rows += rows
        self.success.add(queued + computed, count)
        self.queue.add(queued, count)
        self.compute.add(computed, count)

    def refused(self) -> None:
        self.failure.add(0)
        self.failures["REJECTED"] += 1

    def _ended_otherwise(self, call: Call, now: float) -> None:
        outcome, seconds = call.outcome, now - call.arrived
        self.last = time.time()
        if isinstance(outcome, Response):  # No worker has seen it.
            self.success.add(seconds)
            self.queue.add(0)
            self.cache_hit.add(seconds)
            return
        self.failure.add(seconds)
        if isinstance(outcome, asyncio.CancelledError):
            self.failures["CANCELED"] += 1
        else:
            self.failures[
                "OTHER" if isinstance(outcome, Interrupted) else "BACKEND" if call.started else "REJECTED"
            ] += 1
