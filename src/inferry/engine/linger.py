"""Decides whether a free worker waits a moment for the callers that it has just answered. It does no I/O.

Callers who each ask again at once would settle into two halves that take turns, and a model that costs much for a call
and little for a row would pay that cost twice a round. So it waits, but for less than one such cost, and only while
callers do come back. A lone caller is the one that it waits for, and so is never held.
"""

import math

from inferry.engine.queue import BatchQueue

_SHARE_OF_A_CALL = 0.75
#: The loop's timers are no finer than the first.
_LEAST_S, _MOST_S = 0.002, 0.02
_MOST_SKIPPED = 256


class Linger:
    def __init__(self) -> None:
        #: When it gives up, or 0 while it is not waiting.
        self.until = 0.0
        #: The quickest that a batch has been. No call of the model costs more than this in itself.
        self._call_seconds = math.inf
        #: The requests that were waiting when it began, and those that it waits for.
        self._before = self._awaited = 0
        #: The batches still to pass with no wait, and how many will after the next wait in vain.
        self._skipped, self._penalty = 0, 1

    def answered(self, callers: int, seconds: float, queue: BatchQueue, now: float) -> None:
        self._call_seconds = min(self._call_seconds, seconds)
        self.until, wait = 0.0, _SHARE_OF_A_CALL * self._call_seconds
        if self._skipped:
            self._skipped -= 1
        elif wait >= _LEAST_S:
            self.until, self._before, self._awaited = now + min(wait, _MOST_S), queue.count, callers

    def holds(self, queue: BatchQueue, now: float) -> bool:
        """For a queue that is not empty, while `until` is set."""
        returned, head = queue.count - self._before, queue.head
        has_room = queue.rows < head.form.max_rows and not head.alone
        if has_room and returned < self._awaited and now < self.until:
            return True
        if 2 * returned >= self._awaited:
            self._penalty = max(1, self._penalty // 2)
        elif has_room:
            self._skipped, self._penalty = self._penalty, min(4 * self._penalty, _MOST_SKIPPED)
        self.until = 0.0
        return False
