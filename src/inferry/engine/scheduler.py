"""Moves one model version's requests from its queue to its workers, and their answers back.

Invariants:
- A call that has not ended is in exactly one place: the queue, or one seat.
- A seat keeps a call until the worker answers it or dies, even if the caller has left.
- A call runs a second time only if the model is repeatable.
"""

import asyncio
import itertools
import logging
import math
import secrets
import time
from collections import deque
from collections.abc import Sequence

from inferry.core.errors import ERRORS_BY_NAME, DeadlineExceeded, Error, ModelError, Unavailable, show
from inferry.core.request import Request, Response
from inferry.core.settings import ModelSpec
from inferry.core.tensors import RawTensor
from inferry.core.worker import Answer, Batch, Failure, Work, Worker
from inferry.engine.call import Call
from inferry.engine.checks import Form
from inferry.engine.queue import BatchQueue

logger = logging.getLogger("inferry")

#: A worker gets about this many seconds of work at once. More would save no hops worth having, and would
#: keep requests from a worker that falls free sooner.
_HANDFUL = 0.002
_MAX_HANDFUL = 64
#: A request that was alone in this many dying workers is the cause.
_DEATHS_TO_BLAME = 2
_LAST_LOOK_S = 0.05


class Seat:
    """A worker, and the calls that it has been given."""

    def __init__(self, worker: Worker) -> None:
        self.worker = worker
        self.calls: dict[int, Call] = {}
        #: The last handful, in the order that it runs.
        self.batches: list[list[Call]] = []
        self.given_at = 0.0
        self.heard_at = 0.0
        self.watchdog: asyncio.TimerHandle | None = None
        #: The ids that were running when it was killed for hanging.
        self.hung: list[int] | None = None
        self.has_answered = False

    def running(self) -> list[int]:
        unanswered = ([call.id for call in batch if call.id in self.calls] for batch in self.batches)
        return next(filter(None, unanswered), [])


class Scheduler:
    def __init__(self, spec: ModelSpec) -> None:
        self._spec = spec
        self._settings = spec.settings
        self._loop = asyncio.get_running_loop()
        self._queue = BatchQueue(spec.settings.max_wait_ms / 1000)
        self._numbers = itertools.count()
        self.seats: set[Seat] = set()
        self._idle: list[Seat] = []
        self._dispatch_is_due = False
        self._batch_timer: asyncio.TimerHandle | None = None
        #: Recent seconds a batch, hop included. Their median shrugs off one slow call.
        self._timings: deque[float] = deque(maxlen=9)
        self._batch_seconds = 0.0
        self._to_wake: list[Call] = []
        self._emptied = asyncio.Event()

    @property
    def has_waiting(self) -> bool:
        return bool(self._queue)

    def submit(self, request: Request, inputs: dict[str, RawTensor], form: Form, queue_timeout: float | None) -> Call:
        """Queue a checked request, or refuse it at once with `Unavailable`."""
        now, queue = time.monotonic(), self._queue
        if len(queue.calls) >= self._settings.max_queue:
            raise self._full(f"{self._settings.max_queue} requests (max_queue)")
        if queue.size + form.size > self._settings.max_queue_mb << 20 and queue.calls:
            raise self._full(f"{self._settings.max_queue_mb} MB (max_queue_mb)")
        if request.deadline is not None or queue_timeout is not None:
            self._check_time(form, None if request.deadline is None else request.deadline - now, queue_timeout)
        call = Call(self, next(self._numbers), request.id, inputs, form, now)
        queue.add(call)
        if queue_timeout is not None:
            call.timer = self._loop.call_later(queue_timeout, self._expire, call, queue_timeout)
        if self._idle and not self._dispatch_is_due:
            # Not at once: the requests read in this turn of the loop go to the worker together.
            self._dispatch_is_due = True
            self._loop.call_soon(self._dispatch)
        return call

    def attach(self, seat: Seat) -> None:
        self.seats.add(seat)
        self._idle.append(seat)
        self._dispatch()

    def answered(self, seat: Seat, answers: Sequence[Answer]) -> None:
        now = seat.heard_at = time.monotonic()
        seat.has_answered = True
        name, version = self._spec.name, self._spec.version
        for answer in answers:
            call = seat.calls.pop(answer.id)
            if call.timer is not None:
                call.timer.cancel()
            if answer.failure is None:
                call.end(Response(name, version, call.label, answer.outputs or {}))
            else:
                call.end(self._error(call, answer.failure))
        if not seat.calls and seat.hung is None:
            self._timings.append((now - seat.given_at) / len(seat.batches))
            self._batch_seconds = sorted(self._timings)[(len(self._timings) - 1) // 2]
            seat.batches = []
            self._idle.append(seat)
            self._dispatch()

    def detach(self, seat: Seat, ending: str) -> bool:
        """Settle the calls of a worker that has ended. Says whether a request may have been the cause."""
        self.seats.discard(seat)
        if seat in self._idle:
            self._idle.remove(seat)
        if seat.watchdog is not None:
            seat.watchdog.cancel()
        running = seat.running()
        hung = running == seat.hung
        for call in [seat.calls[number] for number in running]:
            if call.timer is not None:
                call.timer.cancel()
            call.alone = True
            call.deaths += len(running) == 1
            guilty = len(running) == 1 and (hung or call.deaths >= _DEATHS_TO_BLAME)
            if guilty or not self._settings.repeatable:
                if hung:
                    failure = Failure(
                        "DeadlineExceeded", f"the model ran past {self._settings.timeout_s:g} s (timeout_s)"
                    )
                else:
                    failure = Failure("ModelError", f"the worker {ending} while running this request")
                call.end(self._error(call, failure))
        self._queue.put_back([call for call in seat.calls.values() if not call.ended])
        seat.calls, seat.batches = {}, []
        self._dispatch()
        return bool(running)

    def withdraw(self, call: Call) -> None:
        if not self._dequeue(call):
            for seat in self.seats:
                if call.id in seat.calls and len(seat.batches) > 1:  # A lone batch has started already.
                    seat.worker.cancel(call.id)
        self._emptied.set()

    def wake_soon(self, call: Call) -> None:
        if not self._to_wake:
            self._loop.call_soon(self._wake)
        self._to_wake.append(call)

    def fail_waiting(self, error: Error) -> None:
        for call in list(self._queue):
            self._dequeue(call)
            call.end(error)
        self._emptied.set()

    def fail_running(self, error: Error) -> None:
        for seat in self.seats:
            for call in seat.calls.values():
                call.end(error)

    async def drain(self) -> None:
        """Wait until no caller is waiting."""
        while self._queue or any(not call.ended for seat in self.seats for call in seat.calls.values()):
            self._emptied.clear()
            await self._emptied.wait()

    def _check_time(self, form: Form, time_left: float | None, queue_timeout: float | None) -> None:
        queue = self._queue
        ahead = min(len(queue), queue.rows // form.max_rows) if form.max_rows else len(queue)
        if not ahead:
            return
        # One more batch is running now. Requests admitted with no margin would all end just too late.
        wait = 1.25 * (ahead / max(len(self.seats), 1) + 1) * self._batch_seconds
        if (queue_timeout is not None and wait > queue_timeout) or (
            time_left is not None and wait + self._batch_seconds > time_left
        ):
            raise Unavailable(
                f"model {show(self._spec.name)} cannot meet this request's deadline: "
                f"the {len(queue)} requests ahead need about {wait:.3g} s"
            )

    def _full(self, bound: str) -> Unavailable:
        return Unavailable(f"Exceeds maximum queue size: model {show(self._spec.name)} holds at most {bound}")

    def _dispatch(self) -> None:
        self._dispatch_is_due = False
        queue = self._queue
        now = time.monotonic()
        while self._idle and queue:
            count = 1
            # Where nothing may run twice, a dead worker must leave no doubt about what had started.
            if self._settings.repeatable and self._batch_seconds:
                fair_share = math.ceil(len(queue) / len(self._idle))
                count = max(1, min(int(_HANDFUL / self._batch_seconds), fair_share, _MAX_HANDFUL))
            batches: list[list[Call]] = []
            while len(batches) < count and (batch := queue.take(now)):
                batches.append(batch)
            if not batches:
                if self._batch_timer is not None:
                    self._batch_timer.cancel()
                self._batch_timer = self._loop.call_later(max(queue.due - now, 0.001), self._dispatch)
                return
            self._give(self._idle.pop(), batches, now)
        if not queue:
            self._emptied.set()

    def _give(self, seat: Seat, batches: list[list[Call]], now: float) -> None:
        for batch in batches:
            for call in batch:
                seat.calls[call.id] = call
        seat.batches = batches
        seat.given_at = seat.heard_at = now
        if seat.watchdog is None:
            self._watch(seat)
        seat.worker.run([_as_batch(batch) for batch in batches])

    def _watch(self, seat: Seat, overdue: bool = False) -> None:
        """One timer a worker, moved on when it fires, costs less than one a batch."""
        seat.watchdog = None
        if not seat.calls:
            return
        left = seat.heard_at + self._settings.timeout_s - time.monotonic()
        if left > 0:
            seat.watchdog = self._loop.call_later(min(left + 0.001, 3600), self._watch, seat)
            return
        if not overdue:  # If it was the front that was held up, the answer is waiting to be read.
            seat.watchdog = self._loop.call_later(_LAST_LOOK_S, self._watch, seat, True)
            return
        logger.error("model %s ran past timeout_s (%g s)", show(self._spec.name), self._settings.timeout_s)
        seat.hung = seat.running()
        seat.worker.kill()

    def _wake(self) -> None:
        calls, self._to_wake = self._to_wake, []
        for call in calls:
            try:
                call.wake()
            except Exception:  # One caller's fault must not leave the rest of its batch waiting.
                logger.exception("internal error")

    def _dequeue(self, call: Call) -> bool:
        if call.timer is not None:
            call.timer.cancel()
        return self._queue.remove(call)

    def _expire(self, call: Call, timeout: float) -> None:
        # Waiting behind another batch of the same handful is time in the queue too.
        if any(call.id in seat.calls and call.id in seat.running() for seat in self.seats):
            return
        call.end(DeadlineExceeded(f"Request timeout expired after {timeout:g} s in the queue"))
        self.withdraw(call)

    def _error(self, call: Call, failure: Failure) -> Error:
        kind = ERRORS_BY_NAME.get(failure.error, ModelError)
        if kind is not ModelError:
            return kind(failure.message)
        request_id = show(call.label or secrets.token_hex(6))
        # Indented, so that a caller's text inside an exception cannot pass for a line of the log.
        detail = "".join(f"\n    {line}" for line in (failure.traceback or failure.message).splitlines())
        logger.error("model %s failed request %s:%s", show(self._spec.name), request_id, detail)
        return ModelError(f"{failure.message} (request {request_id})")


def _as_batch(calls: list[Call]) -> Batch:
    work = [Work(call.id, call.inputs, call.form.outputs, call.form.rows) for call in calls]
    return Batch(calls[0].form.method, calls[0].form.options, work)
