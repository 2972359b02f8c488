"""Decides whether an idle worker briefly waits for the clients that it has just answered. It does no I/O.

Clients that each send a new request at once would settle into two groups that alternate, and a model with a high fixed
cost per call would pay that cost twice for each round. So the worker waits, for less than one such cost, and only while
clients do return. A single client is never delayed, since it is the one that the worker waits for.
"""

import math

from inferry.engine.scheduling.batch_queue import BatchQueue

_DELAY_PER_CALL_SECOND = 0.75
#: The event loop's timers are too coarse for a shorter delay.
_MIN_DELAY_S = 0.002
_MAX_DELAY_S = 0.02
_MAX_BACKOFF_BATCHES = 256


class AdaptiveBatchDelay:
    """The delay before a model's next batch. It backs off when clients do not return."""

    def __init__(self) -> None:
        #: When the current delay ends, or 0 if there is none.
        self.until = 0.0
        #: The duration of the fastest batch so far, which is an upper bound on the fixed cost of a call.
        self._call_seconds = math.inf
        self._queued_before = self._expected = 0
        self._batches_to_skip, self._backoff = 0, 1

    def on_batch_done(self, request_count: int, seconds: float, queue: BatchQueue, now: float) -> None:
        self._call_seconds = min(self._call_seconds, seconds)
        self.until, delay = 0.0, _DELAY_PER_CALL_SECOND * self._call_seconds
        if self._batches_to_skip:
            self._batches_to_skip -= 1
        elif delay >= _MIN_DELAY_S:
            self.until, self._queued_before, self._expected = now + min(delay, _MAX_DELAY_S), queue.count, request_count

    def should_wait(self, queue: BatchQueue, now: float) -> bool:
        """Call this only while `until` is set and the queue is not empty."""
        returned, first = queue.count - self._queued_before, queue.first
        has_room = queue.rows < first.info.max_rows and not first.runs_alone
        if has_room and returned < self._expected and now < self.until:
            return True
        if 2 * returned >= self._expected:
            self._backoff = max(1, self._backoff // 2)
        elif has_room:
            self._batches_to_skip, self._backoff = self._backoff, min(4 * self._backoff, _MAX_BACKOFF_BATCHES)
        self.until = 0.0
        return False
