"""Where one version's calls wait for a worker, how many may, and for how long."""

import asyncio
from collections.abc import Iterator
from typing import NamedTuple, Protocol

from inferry.core.errors import DeadlineExceeded, Unavailable, show
from inferry.core.request import BACKGROUND
from inferry.core.settings import ModelSpec
from inferry.engine.call import Call
from inferry.engine.checks import Form
from inferry.engine.queue import BatchQueue
from inferry.engine.seat import Seat


class Terms(NamedTuple):
    """How one request waits."""

    rank: int = 0
    #: After this long in the queue it is refused, or if it `delays`, goes behind the others of its rank.
    timeout: float | None = None
    delays: bool = False
    #: The most of its rank that may wait. 0 is any number.
    limit: int = 0


class Staff(Protocol):
    seats: set[Seat]
    #: What a batch has lately taken.
    batch_seconds: float


class Waiting:
    """Whatever refuses a call here does so at once, with `Unavailable`."""

    def __init__(self, spec: ModelSpec, staff: Staff) -> None:
        self._spec = spec
        self._staff = staff
        self._max_count, self._max_size = spec.settings.max_queue, spec.settings.max_queue_mb << 20
        wait, config = spec.settings.max_wait_ms / 1000, spec.config or {}
        preferred = {*config.get("dynamic_batching", {}).get("preferred_batch_size", ())}
        self.plain = BatchQueue(wait, preferred)
        #: Calls that overlap in a worker wait for room in one, and not for it to fall idle.
        self.overlapping = BatchQueue(wait)
        self.streams = BatchQueue(wait, preferred)
        self.queues = (self.plain, self.overlapping, self.streams)
        #: The calls that wait for their turn in a sequence.
        self.held: set[Call] = set()
        self._held_size = 0

    def __len__(self) -> int:
        return len(self.held) + sum(map(len, self.queues))

    def __iter__(self) -> Iterator[Call]:
        return (call for calls in (*self.queues, self.held) for call in calls)

    def queue_for(self, form: Form) -> BatchQueue:
        return self.streams if form.method != "predict" else self.overlapping if form.is_async else self.plain

    def add(self, call: Call, terms: Terms | None) -> BatchQueue:
        """Gives the queue that it is in."""
        form = call.form
        queue = self.queue_for(form)
        if queue.count >= self._max_count or (queue.size + form.size > self._max_size and queue.count):
            raise self._full(queue.count)
        if terms is not None or call.deadline is not None:
            self._impose(terms or Terms(), call, queue)
        queue.add(call)
        return queue

    def hold(self, call: Call) -> None:
        if len(self.held) >= self._max_count or (self.held and self._held_size + call.form.size > self._max_size):
            raise self._full(len(self.held))
        self.held.add(call)
        self._held_size += call.form.size

    def remove(self, call: Call) -> bool:
        """Also from a seat's own queue. Says whether it was waiting."""
        if call in self.held:
            self.held.remove(call)
            self._held_size -= call.form.size
            return True
        return (self.queue_for(call.form) if call.seat is None else call.seat.queue).remove(call)

    def _impose(self, terms: Terms, call: Call, queue: BatchQueue) -> None:
        """Triton's models promise that a request waits for its timeout, so they refuse none on a forecast."""
        call.rank = call.rank or terms.rank
        if (
            0 < terms.limit <= queue.count
            and sum(each.rank in (call.rank, call.rank + 1) for each in queue) >= terms.limit
        ):
            raise self._over(f"{terms.limit} requests (max_queue_size)")
        timed = call.deadline is not None or terms.timeout is not None
        if timed and queue is self.plain and self._spec.config is None and call.rank >= 0:
            self._check_time(call.form, None if call.deadline is None else call.deadline - call.arrived, terms.timeout)
        if terms.timeout is not None and call.rank != BACKGROUND:
            late = self._delay if terms.delays else self._expire
            call.timer = asyncio.get_running_loop().call_later(terms.timeout, late, call, terms.timeout)

    def _check_time(self, form: Form, time_left: float | None, queue_timeout: float | None) -> None:
        queue, batch_seconds = self.plain, self._staff.batch_seconds
        ahead = min(queue.count, queue.rows // form.max_rows) if form.max_rows else queue.count
        if not ahead:
            return
        # One more batch is running now. Requests admitted with no margin would all end just too late.
        wait = 1.25 * (ahead / max(len(self._staff.seats), 1) + 1) * batch_seconds
        if (queue_timeout is not None and wait > queue_timeout) or (
            time_left is not None and wait + batch_seconds > time_left
        ):
            raise Unavailable(
                f"model {show(self._spec.name)} cannot meet this request's deadline: "
                f"the {queue.count} requests ahead need about {wait:.3g} s"
            )

    def _expire(self, call: Call, timeout: float) -> None:
        # Waiting behind another batch of the same handful is time in the queue too.
        started = any(call.id in seat.overlapping or call.id in seat.running() for seat in self._staff.seats)
        if not (started or call.alone):
            kind = DeadlineExceeded if self._spec.config is None else Unavailable  # As Triton's clients expect.
            call.abort(kind(f"Request timeout expired after {timeout:g} s in the queue"))

    def _delay(self, call: Call, timeout: float) -> None:
        if self.remove(call):
            call.rank += 1
            self.queue_for(call.form).add(call)

    def _full(self, count: int) -> Unavailable:
        if count >= self._max_count:
            return self._over(f"{self._max_count} requests (max_queue)")
        return self._over(f"{self._max_size >> 20} MB (max_queue_mb)")

    def _over(self, bound: str) -> Unavailable:
        return Unavailable(f"Exceeds maximum queue size: model {show(self._spec.name)} holds at most {bound}")
