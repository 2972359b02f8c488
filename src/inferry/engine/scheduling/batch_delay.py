"""Decides whether an idle worker briefly waits for the clients that it has just answered. It does no I/O.

Clients that each send a new request at once would settle into two groups that alternate, and a model with a high fixed
cost per call would pay that cost twice for each round. So the worker waits, for less than one such cost, and only while
clients do return. A single client is never delayed, since it is the one that the worker waits for.

A fast model's delay would be shorter than a timer can be. If its worker shares one CPU with the front, it cannot run
while the front is reading requests anyway, so it waits for as long as each turn of the event loop brings more of them.
"""

import math

from inferry.engine.scheduling.batch_queue import BatchQueue

_DELAY_PER_CALL_SECOND = 0.75
#: The event loop's timers are too coarse for a shorter delay.
_MIN_DELAY_S = 0.002
_MAX_DELAY_S = 0.02
_MAX_BACKOFF_BATCHES = 256
#: The responses are written in one turn of the event loop, and the first clients return in the next.
_QUIET_TURNS = 2


class AdaptiveBatchDelay:
    """The delay before a model's next batch. It backs off when clients do not return."""

    def __init__(self, *, shares_cpu: bool = False) -> None:
        self._shares_cpu = shares_cpu
        #: Whether the current delay is counted in turns of the event loop. The caller must then ask again in each turn.
        self.counts_turns = False
        self._turns_left = self._last_count = 0
        #: When the current delay ends at the latest, or 0 if there is none.
        self.until = 0.0
        #: The duration of the fastest batch so far, which is an upper bound on the fixed cost of a call.
        self._call_seconds = math.inf
        self._queued_before = self._expected = 0
        self._batches_to_skip, self._backoff = 0, 1

    def on_batch_done(self, request_count: int, seconds: float, queue: BatchQueue, now: float) -> None:
        self._call_seconds = min(self._call_seconds, seconds)
        self.until, delay = 0.0, _DELAY_PER_CALL_SECOND * self._call_seconds
        self._queued_before, self._expected, self.counts_turns = queue.count, request_count, delay < _MIN_DELAY_S
        if self.counts_turns:
            if self._shares_cpu and queue.count + request_count > 1:
                self.until, self._turns_left, self._last_count = now + _MAX_DELAY_S, _QUIET_TURNS, queue.count
        elif self._batches_to_skip:
            self._batches_to_skip -= 1
        else:
            self.until = now + min(delay, _MAX_DELAY_S)

    def should_wait(self, queue: BatchQueue, now: float) -> bool:
        """Call this only while `until` is set and the queue is not empty."""
        returned, first = queue.count - self._queued_before, queue.first
        has_room = queue.rows < first.info.max_rows and not first.runs_alone
        is_worth_waiting = has_room and returned < self._expected and now < self.until
        if self.counts_turns:
            self._turns_left = _QUIET_TURNS if queue.count > self._last_count else self._turns_left - 1
            self._last_count = queue.count
            if not is_worth_waiting or self._turns_left < 0:
                self.until = 0.0
            return bool(self.until)
        if is_worth_waiting:
            return True
        if 2 * returned >= self._expected:
            self._backoff = max(1, self._backoff // 2)
        elif has_room:
            self._batches_to_skip, self._backoff = self._backoff, min(4 * self._backoff, _MAX_BACKOFF_BATCHES)
        self.until = 0.0
        return False
