"""Moves one model version's requests from its queue to its workers, and their answers back.

Invariants:
- A call that has not ended is in exactly one place: `_waiting`, one seat's own queue, or one seat.
- A seat keeps a call until the worker answers it or dies, even if the caller has left.
- A call runs a second time only if the model is repeatable and nothing of its answer has been sent.
"""

import asyncio
import itertools
import math
import time
from collections import deque
from collections.abc import Callable, Iterable, Sequence
from typing import Protocol, TypeAlias

from msgspec.structs import replace

from inferry.core.errors import Error, Interrupted, Unavailable
from inferry.core.logs import logger
from inferry.core.request import Request, Response
from inferry.core.settings import ModelSpec
from inferry.core.tensors import RawTensor
from inferry.core.worker import Answer, Beat, Chunk, Credit, Failure, Returned, Turn
from inferry.engine.blame import condemned, explain, is_models_fault
from inferry.engine.call import Call, as_batch
from inferry.engine.checks import Form
from inferry.engine.labels import end_relabelled
from inferry.engine.linger import Linger
from inferry.engine.queue import BatchQueue
from inferry.engine.seat import Seat
from inferry.engine.statistics import Statistics
from inferry.engine.waiting import Terms, Waiting
from inferry.engine.watchdog import watch

#: A worker gets about this many seconds of work at once. More would save no hops worth having, and would
#: keep requests from a worker that falls free sooner.
_HANDFUL = 0.002
_MAX_HANDFUL = 64
#: With no such limit, a worker would never be busy, and no batch would form.
_MAX_OPEN_BATCHES = 4
#: What a request may hold beside its tensors before that counts against `max_queue_mb`.
_UNCOUNTED = 16 * 1024
#: One count for all versions, since a waiting call may pass from one to the next.
_numbers = itertools.count()

Observer: TypeAlias = Callable[[ModelSpec, Sequence[Call], float], None]


class ProbationObserver(Protocol):
    """Is told how calls fare, while a swap may still be rolled back."""

    def answered(self, call: Call) -> None: ...

    def failed(self, call: Call, error: Error, *, is_models_fault: bool) -> None:
        """It ends the call."""

    def would_retry(self, call: Call) -> bool: ...

    def began_answering(self, call: Call) -> None: ...

    def cannot_serve(self, cause: str) -> bool: ...


class Scheduler:
    def __init__(self, spec: ModelSpec) -> None:
        self._spec = spec
        self._settings = spec.settings
        self._loop = asyncio.get_running_loop()
        self._waiting = Waiting(spec, self)
        #: A Triton model's batches are as its configuration says.
        self._linger = Linger() if spec.config is None and not spec.settings.max_wait_ms else None
        self.seats: set[Seat] = set()
        #: When a worker last left.
        self.vacated_at = 0.0
        #: When a worker last opened while there was no other.
        self.staffed_at = 0.0
        self.deaths = 0
        self.statistics = Statistics()
        #: Each is told of the calls that have ended, before their callers are.
        self.observers: Sequence[Observer] = ()
        #: Whether callers are told a model's tracebacks.
        self.debug = False
        self._idle: list[Seat] = []
        #: The seats whose own queues hold calls.
        self._reserved: set[Seat] = set()
        self._dispatch_is_due = False
        self._batch_timer: asyncio.TimerHandle | None = None
        #: Recent seconds a batch, hop included. Their median shrugs off one slow call.
        self._timings: deque[float] = deque(maxlen=9)
        self.batch_seconds = 0.0
        self._to_wake: list[Call] = []
        self._emptied = asyncio.Event()
        #: Edits the outputs of each answer.
        self.relabel: Callable[[Call, dict[str, RawTensor]], dict[str, RawTensor]] | None = None
        self.probation: ProbationObserver | None = None
        #: While it is set, waiting calls are given to no worker.
        self.is_paused = False

    @property
    def has_waiting(self) -> bool:
        return bool(self._waiting)

    @property
    def queued(self) -> int:
        return len(self._waiting) + sum(len(seat.queue) for seat in self.seats)

    @property
    def streams(self) -> int:
        return sum(seat.streams for seat in self.seats)

    @property
    def has_callers(self) -> bool:
        return self.has_waiting or any(seat.has_callers for seat in self.seats)

    def submit(self, request: Request, inputs: dict[str, RawTensor], form: Form, terms: Terms | None) -> Call:
        """Queue a checked request, or refuse it at once with `Unavailable`."""
        if request.size > form.size + _UNCOUNTED:
            form = replace(form, size=request.size)
        now = time.monotonic()
        label, deadline, caller = request.id, request.deadline, request.caller
        call = Call(self, next(_numbers), label, inputs, form, now, deadline, caller, request.rank, request.version)
        queue = self._waiting.add(call, terms)
        if not self._dispatch_is_due and (self._idle or queue is not self._waiting.plain):
            self.dispatch_soon()
        return call

    def new_call(self, request: Request, inputs: dict[str, RawTensor], form: Form) -> Call:
        """One that its maker will `assign` or end at once."""
        return Call(self, next(_numbers), request.id, inputs, form, time.monotonic(), request.deadline, request.caller)

    def hold(self, request: Request, inputs: dict[str, RawTensor], form: Form) -> Call:
        """One that its maker will `assign` later."""
        self._waiting.hold(call := self.new_call(request, inputs, form))
        return call

    def assign(self, call: Call, seat: Seat) -> None:
        """Queue a call for one worker, whether or not that is open."""
        self._waiting.remove(call)
        call.seat = seat
        seat.queue.add(call)
        self._reserved.add(seat)
        self.dispatch_soon()

    def take_waiting(self) -> list[Call]:
        calls = [call for queue in self._waiting.queues for call in queue]
        for call in calls:
            self._waiting.remove(call)
        self._emptied.set()
        return calls

    def adopt(self, call: Call) -> None:
        """Take over a call that waited for another version. It was accepted there, so no limit applies."""
        call.owner = self
        self._waiting.queue_for(call.form).add(call)
        self.dispatch_soon()

    def attach(self, seat: Seat) -> None:
        self.seats.add(seat)

    def open(self, seat: Seat) -> None:
        if not any(each.open for each in self.seats):
            self.staffed_at = time.monotonic()
        seat.open = True
        if not seat.calls:
            self._idle.append(seat)
        self._dispatch()

    def close(self, seat: Seat) -> None:
        if seat.open:
            seat.open, self.vacated_at = False, time.monotonic()
        if seat in self._idle:
            self._idle.remove(seat)

    def answered(self, seat: Seat, answers: Sequence[Answer]) -> None:
        now = time.monotonic()
        seat.has_answered = True
        name, version = self._spec.name, self._spec.version
        in_order = bool(seat.calls) and (not answers or answers[0].id in seat.calls)
        rows, relabel = 0, self.relabel
        for answer in answers:
            call = seat.calls.pop(answer.id) if in_order else seat.remove_overlapping(answer.id)
            if answer.failure is None:
                rows += call.form.rows
                if self.probation is not None and not call.ended:
                    self.probation.answered(call)
                response = Response(name, version, call.label, answer.outputs or {}, answer.parameters)
                if relabel is None:
                    call.end(response)
                else:
                    end_relabelled(call, response, relabel)
            elif not call.ended:
                rows += call.form.rows
                self._fail(call, answer.failure, is_models_fault=is_models_fault(call, answer.failure, self._spec))
        if rows and call.counted:
            self.statistics.executed(rows, now - (max(call.started, seat.heard_at) if in_order else call.started))
        if seat.relay is not None:
            seat.relay.drop_orphans()
        if not in_order:
            if not answers or call.form.is_async:
                seat.beat_at = now
            self._dispatch()
        else:
            self._got_on(seat, now)

    def _fail(self, call: Call, failure: Failure, *, is_models_fault: bool) -> None:
        error = explain(call, failure, self._spec, debug=self.debug)
        if self.probation is None or call.ended:
            call.end(error)
        else:
            self.probation.failed(call, error, is_models_fault=is_models_fault)

    def _got_on(self, seat: Seat, now: float) -> None:
        """Its sync code is done with a batch."""
        if seat.turn is None:
            seat.heard_at = now
        if not seat.calls and seat.hung is None:
            self._timings.append((now - seat.given_at) / len(seat.batches))
            self.batch_seconds = sorted(self._timings)[(len(self._timings) - 1) // 2]
            if self._linger is not None and len(self.seats) == 1:
                self._linger.answered(len(seat.batches[-1]), self._timings[-1], self._waiting.plain, now)
            seat.batches = []
            if seat.open:
                self._idle.append(seat)
            self._dispatch()

    def heard(self, seat: Seat, event: Chunk | Credit | Turn | Beat | Returned) -> None:
        now = time.monotonic()
        if isinstance(event, Returned) and event.late:
            seat.add_overlapping([seat.calls.pop(id) for id in event.late], now)
            self._got_on(seat, now)
            return
        if isinstance(event, Returned):
            seat.executing = []
            self._dispatch()
            return
        if isinstance(event, Beat):
            seat.beat_at = now
            return
        if isinstance(event, Turn):
            seat.turn, seat.heard_at = event.id, now
            if seat.watchdog is None:
                watch(seat, self._spec)
            return
        if (call := seat.overlapping.get(event.id)) is None:
            return
        if call.form.is_async:
            seat.beat_at = now
        elif seat.turn == event.id or event.id in seat.executing:
            seat.heard_at = now
        seat.has_answered = True
        if call.stream is not None and isinstance(event, Chunk):
            if self.probation is not None:
                self.probation.began_answering(call)
            outputs = self.relabel(call, event.outputs) if self.relabel else event.outputs
            call.stream.received(
                Response(self._spec.name, self._spec.version, call.label, outputs, event.parameters, event.last)
            )
        elif call.stream is not None and isinstance(event, Credit):
            call.stream.credited(event.amount)
        if call is seat.on_trial:
            seat.on_trial = None
            self._dispatch()

    def detach(self, seat: Seat, ending: str) -> bool:
        """Settle the calls of a worker that has ended. Says whether a request may have been the cause."""
        self.seats.discard(seat)
        self.deaths += 1
        self._reserved.discard(seat)
        self.close(seat)
        if seat.watchdog is not None:
            seat.watchdog.cancel()
        explained = bool(seat.running()) and not seat.is_blameless
        has_fallback = (lambda _: False) if self.probation is None else self.probation.would_retry
        failures = dict(condemned(seat, ending, self._settings, has_fallback))
        for call, failure in failures.items():
            self._fail(call, failure, is_models_fault=not seat.is_blameless)
        for call in [*seat.held(), *seat.queue]:
            if call.seat is not None:
                seat.queue.remove(call)
                call.end(Interrupted(f"this request's worker {ending}, and no other can run it"))
        unsettled = [call for call in seat.held() if not call.ended and call not in failures]
        for queue in self._waiting.queues:
            queue.put_back([call for call in unsettled if self._waiting.queue_for(call.form) is queue])
        seat.calls, seat.overlapping, seat.batches = {}, {}, []
        self._dispatch()
        return explained

    def withdraw(self, call: Call) -> None:
        if not self._waiting.remove(call):
            for seat in self.seats:
                # A lone batch has started already, unless streams take turns with it. A Triton model may look.
                waits = call.id in seat.calls and (len(seat.batches) > 1 or seat.streams or call.form.separate)
                if waits or call.id in seat.overlapping:
                    seat.worker.cancel(call.id)
                if seat.relay is not None:
                    seat.relay.drop_orphans()
        self._emptied.set()

    def is_waiting(self, call: Call) -> bool:
        return call in self._waiting.queue_for(call.form).calls

    def wake_soon(self, call: Call) -> None:
        if not self._to_wake:
            self._loop.call_soon(self._wake)
        self._to_wake.append(call)

    def fail_waiting(self, error: Error) -> None:
        for call in self.take_waiting():
            call.end(error)
        for call in list(self._waiting.held):
            call.abort(error)

    def fail_running(self, error: Error) -> None:
        for seat in self.seats:
            for call in [*seat.held(), *seat.queue]:
                call.end(error)

    def end_streams(self, message: str, seats: Iterable[Seat] | None = None) -> None:
        """End the streams in those workers, or else all streams, with an error after the chunks that have come."""
        held = [call for seat in (self.seats if seats is None else seats) for call in (*seat.held(), *seat.queue)]
        for call in [*held, *(self._waiting if seats is None else ())]:
            if call.form.method != "predict":
                call.abort(Interrupted(message) if call.started else Unavailable(message))

    async def finish_accepted(self) -> None:
        """Wait for the plain calls accepted so far. Another model's own threads may never stop calling, or reading."""
        held = (call for seat in self.seats for call in (*seat.held(), *seat.queue))
        calls = [call for call in (*self._waiting, *held) if call.form.method == "predict"]
        await self.wait_until(lambda: all(call.ended or call.owner is not self for call in calls))

    async def wait_until(self, condition: Callable[[], object]) -> None:
        """For a condition on calls and seats. It is looked at whenever one may have ended, or a seat has opened."""
        while not condition():
            self._emptied.clear()
            await self._emptied.wait()

    def dispatch_soon(self) -> None:
        """Not at once: the requests read in this turn of the loop go to the worker together."""
        if not self._dispatch_is_due:
            self._dispatch_is_due = True
            self._loop.call_soon(self._dispatch)

    def _dispatch(self) -> None:
        self._dispatch_is_due = False
        if self.is_paused:
            self._emptied.set()
            return
        queue = self._waiting.plain
        now = time.monotonic()
        if self._reserved:
            self._reserved = {seat for seat in self._reserved if self._give_own(seat, now)}
        while self._idle and queue.calls:
            if (linger := self._linger) is not None and linger.until and linger.holds(queue, now):
                self._dispatch_at(linger.until, now)
                break
            count = 1
            # Where nothing may run twice, a dead worker must leave no doubt about what had started.
            if len(queue.calls) > 1 and self._settings.repeatable and self.batch_seconds:
                fair_share = math.ceil(len(queue.calls) / len(self._idle))
                count = max(1, min(int(_HANDFUL / self.batch_seconds), fair_share, _MAX_HANDFUL))
            batches: list[list[Call]] = []
            while len(batches) < count and (batch := queue.take(now)):
                batches.append(batch)
            if not batches:
                self._dispatch_at(queue.due, now)
                break
            self._give(self._idle.pop(), batches, now)
        if self._waiting.overlapping.calls:
            self._fill(self._waiting.overlapping, lambda seat: len(seat.open_batches), now)
        if self._waiting.streams.calls:
            self._fill(self._waiting.streams, lambda seat: seat.streams, now)
        self._emptied.set()

    def _dispatch_at(self, due: float, now: float) -> None:
        if self._batch_timer is not None:
            self._batch_timer.cancel()
        self._batch_timer = self._loop.call_later(max(due - now, 0.001), self._dispatch)

    def _give(self, seat: Seat, batches: list[list[Call]], now: float) -> None:
        for batch in batches:
            for call in batch:
                seat.calls[call.id] = call
                call.started = now
        seat.batches = batches
        seat.given_at = now
        if seat.turn is None:
            seat.heard_at = now
        self._hand_over(seat, batches)

    def _give_own(self, seat: Seat, now: float) -> bool:
        """Says whether calls are left in the seat's own queue."""
        while seat.queue and seat.hung is None and not seat.executing:
            if self._waiting.queue_for(seat.queue.head.form) is not self._waiting.plain:
                self._give_overlapping(seat, seat.queue.take(now), now)
            elif seat.calls:
                break
            else:
                if seat in self._idle:
                    self._idle.remove(seat)
                self._give(seat, [seat.queue.take(now)], now)
        return bool(seat.queue)

    def _give_overlapping(self, seat: Seat, batch: list[Call], now: float) -> None:
        seat.add_overlapping(batch, now)
        self._hand_over(seat, [batch])
        for call in batch:
            call.started = now
            if call.stream is not None:
                call.stream.seated(seat.worker)

    def _fill(self, queue: BatchQueue, load: Callable[[Seat], int], now: float) -> None:
        """Give calls that overlap to the least loaded workers, while those have room."""
        while queue.calls:
            room = self._settings.max_streams
            if queue is self._waiting.overlapping and queue.head.form.max_rows:
                room = min(room, _MAX_OPEN_BATCHES)
            seats = [seat for seat in self.seats if load(seat) < room and seat.takes_overlapping()]
            if not seats:
                return
            if not (batch := queue.take(now)):
                self._dispatch_at(queue.due, now)
                return
            self._give_overlapping(min(seats, key=load), batch, now)

    def _hand_over(self, seat: Seat, batches: list[list[Call]]) -> None:
        if seat.watchdog is None:
            watch(seat, self._spec)
        seat.worker.run(list(map(as_batch, batches)))

    def _wake(self) -> None:
        calls, self._to_wake, now = self._to_wake, [], time.monotonic()
        self.statistics.ended(calls, now)
        for observer in self.observers:
            observer(self._spec, calls, now)
        for call in calls:
            try:
                call.wake()
            except Exception:  # One caller's fault must not leave the rest of its batch waiting.
                logger.exception("internal error")
