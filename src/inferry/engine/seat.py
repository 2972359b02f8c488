"""What the scheduler knows of one worker: the calls that it holds, and which of them are running."""

import asyncio
from collections import Counter
from collections.abc import Iterable
from typing import TYPE_CHECKING

from inferry.core.worker import Quit, Worker
from inferry.engine.call import Call
from inferry.engine.queue import BatchQueue

if TYPE_CHECKING:
    from inferry.engine.relay import Relay

#: An async method's own timeouts end it unless its loop is blocked, so they get the time to act first.
_LOOP_PATIENCE = 1.25


class Seat:
    def __init__(self, worker: Worker) -> None:
        self.worker = worker
        #: Whether it takes from the queues that all workers share: not while it warms up, nor once it is to stop.
        self.open = False
        #: The calls that wait for this worker and no other.
        self.queue = BatchQueue()
        #: Those of a sync `predict`, and their last handful of batches, in the order that it runs.
        self.calls: dict[int, Call] = {}
        self.batches: list[list[Call]] = []
        #: Those that overlap: streams, the calls of an async `predict`, and those that a Triton model answers late.
        self.overlapping: dict[int, Call] = {}
        #: A suspect among those. Until it has shown its innocence, no more are added.
        self.on_trial: Call | None = None
        #: The stream whose sync code is running.
        self.turn: int | None = None
        self.given_at = 0.0
        #: When the sync code last got on, and when the event loop did.
        self.heard_at = 0.0
        self.beat_at = 0.0
        self.watchdog: asyncio.TimerHandle | None = None
        #: The ids that were running when it was killed for hanging.
        self.hung: list[int] | None = None
        #: What it said before it exited, if it could not go on.
        self.quit: Quit | None = None
        #: The value of `heard_at` when its calls to other models were last ended for running past the timeout.
        self.interrupted_since: float | None = None
        self.has_answered = False
        #: Made when the model first calls another.
        self.relay: Relay | None = None
        self.streams = 0
        #: The streams that were given together to a call which has not returned yet.
        self.executing: list[int] = []
        #: The places that sequences have taken in it.
        self.slots: set[int] = set()
        #: What the model says of itself.
        self.healthy = True
        #: The unanswered calls of each overlapping batch, by the id of its first.
        self.open_batches: Counter[int] = Counter()
        self._first_of: dict[int, int] = {}
        self._async = 0

    @property
    def has_callers(self) -> bool:
        return bool(self.slots) or any(not call.ended for call in (*self.held(), *self.queue))

    def held(self) -> list[Call]:
        return [*self.calls.values(), *self.overlapping.values()]

    def find(self, ids: Iterable[int]) -> list[Call]:
        """Those of the calls that it still holds."""
        return [call for id in ids if (call := self.calls.get(id) or self.overlapping.get(id)) is not None]

    def takes_overlapping(self) -> bool:
        """Not while a suspect of either kind is on trial, or it could not be told from the newcomer."""
        if self.on_trial is not None or self.hung is not None or self.executing or not self.open:
            return False
        return not any(batch[0].alone and batch[0].id in self.calls for batch in self.batches)

    def add_overlapping(self, batch: list[Call], now: float) -> None:
        head = batch[0]
        if not self._async:
            self.beat_at = now
        self._async += len(batch) * head.form.is_async
        self.overlapping.update({call.id: call for call in batch})
        if head.alone:
            self.on_trial = head
        if head.form.method != "predict":
            self.streams += len(batch)
            if head.form.separate and not head.form.is_async:
                self.executing, self.heard_at = [call.id for call in batch], now
        else:
            self.open_batches[head.id] = len(batch)
            self._first_of.update({call.id: head.id for call in batch})

    def remove_overlapping(self, call_id: int) -> Call:
        call = self.overlapping.pop(call_id)
        self._async -= call.form.is_async
        if call is self.on_trial:
            self.on_trial = None
        if (first := self._first_of.pop(call_id, None)) is None:
            self.streams -= 1
        else:
            self.open_batches[first] -= 1
            if not self.open_batches[first]:
                del self.open_batches[first]
        return call

    @property
    def is_blameless(self) -> bool:
        """Whether it has ended for a reason that has nothing to do with its requests."""
        return self.quit is not None and self.quit.running != "suspect"

    def running(self) -> list[int]:
        return self._running_sync() + self._running_async()

    def due(self, timeout: float) -> float | None:
        """When the worker counts as hung, unless it is heard from. `None` while it owes nothing."""
        times = [self.heard_at + timeout] if self.calls or self.turn is not None or self.executing else []
        if self._async:
            times.append(self.beat_at + _LOOP_PATIENCE * timeout)
        return min(times, default=None)

    def stuck(self, now: float, timeout: float) -> list[int]:
        """Native code that holds the GIL silences both kinds of work, and then both are suspects."""
        sync = self._running_sync() if now - self.heard_at > timeout / 2 else []
        return sync + (self._running_async() if now - self.beat_at > timeout / 2 else [])

    def _running_sync(self) -> list[int]:
        if self.executing:
            return [id for id in self.executing if id in self.overlapping]
        if self.turn is not None:
            return [self.turn] if self.turn in self.overlapping else []
        unanswered = ([call.id for call in batch if call.id in self.calls] for batch in self.batches)
        return next(filter(None, unanswered), [])

    def _running_async(self) -> list[int]:
        if self.on_trial is not None and self.on_trial.form.is_async:
            return [self.on_trial.id]
        return [call.id for call in self.overlapping.values() if call.form.is_async]
