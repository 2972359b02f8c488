"""Runs the batches of a model that gets its requests separately, and may answer them later and from any thread."""

import contextlib
import threading
import time
from collections.abc import Callable

from msgspec.structs import replace

from inferry.core.worker import Answer, Batch, Chunk, Credit, Health, Returned, Work, cost
from inferry.runtimes.python import wait_for
from inferry.runtimes.triton import TritonRuntime
from inferry.workers import channel
from inferry.workers.errands import sendable
from inferry.workers.failures import describe

#: Triton's senders never wait, and models count on that. Ours do, but only for a reader who is this far behind.
_WINDOW = 64 << 20
_HEALTH_EVERY_S = 0.25


class Desk:
    """Each request gets exactly one answer. Whatever the model sends for it after that is dropped."""

    def __init__(
        self,
        runtime: TritonRuntime,
        send: Callable[[channel.ToFront], None],
        poll: Callable[[], None],
        *,
        repeatable: bool,
    ) -> None:
        sendable(channel.Loaded(runtime.description))  # The model may have put anything in its configuration.
        self._runtime = runtime
        self._send = send
        self._poll = poll
        self._decoupled = runtime.description.main.method != "predict"
        self._repeatable = repeatable and not self._decoupled
        #: Guards the two below. Reentrant, since the collector may end a stream from within any code.
        self._changed = threading.Condition()
        #: The requests that are owed an answer, each with what is left of its window.
        self._owed: dict[int, int] = {}
        self._cancelled: set[int] = set()
        runtime.attach(self)

    def watch_health(self) -> None:
        """Before the worker says that it has loaded, so that it never shows as ready when it is not."""
        if self._runtime.is_ready is not None:
            threading.Thread(
                target=self._report_health, args=(self._health(True),), name="inferry-health", daemon=True
            ).start()

    def admit(self, batch: Batch) -> None:
        self._owed.update(dict.fromkeys([work.id for work in batch.work], _WINDOW))

    def run(self, batch: Batch) -> None:
        if batch.work:
            self._attempt(batch.work)
        if self._decoupled:
            self._send(Returned())
        elif self._owed:
            with self._changed:
                if late := [work.id for work in batch.work if work.id in self._owed]:
                    self._send(Returned(late))

    def cancel(self, work_id: int) -> None:
        with self._changed:
            if self._decoupled:  # Its model may never send a last response now.
                self.end([Answer(work_id)])
            elif work_id in self._owed:
                self._cancelled.add(work_id)

    def credit(self, credit: Credit) -> None:
        with self._changed:
            if credit.id in self._owed:
                self._owed[credit.id] += credit.amount
                self._changed.notify_all()

    # For the model.

    def send(self, chunk: Chunk) -> None:
        with self._changed:
            self._changed.wait_for(lambda: self._owed.get(chunk.id, 1) > 0)
            if chunk.id in self._owed:
                self._owed[chunk.id] -= cost(chunk.outputs)
                self._send(chunk)
        if chunk.last:
            self.end([Answer(chunk.id)])

    def end(self, answers: list[Answer]) -> None:
        with self._changed:
            if due := [answer for answer in answers if self._owed.pop(answer.id, None) is not None]:
                if self._cancelled:
                    self._cancelled.intersection_update(self._owed)
                self._send(channel.Answers(due))
                self._changed.notify_all()

    def is_cancelled(self, work_id: int) -> bool:
        self._poll()
        return work_id in self._cancelled or (self._decoupled and work_id not in self._owed)

    def _attempt(self, group: list[Work]) -> None:
        def fail(error: BaseException) -> None:
            failure = describe(error)
            self.end([Answer(work.id, failure=failure) for work in group])

        copies = [replace(work) for work in group] if self._repeatable and len(group) > 1 else []
        try:
            self.end(self._runtime.execute(group, fail))
            return
        except BaseException as error:  # A model's sys.exit() fails requests, not a worker.
            if not copies:
                fail(error)
        for half in (copies[: len(copies) // 2], copies[len(copies) // 2 :]):
            if unanswered := [work for work in half if work.id in self._owed]:
                self._attempt(unanswered)

    def _report_health(self, ready: bool) -> None:
        with contextlib.suppress(OSError):  # The worker is ending.
            while True:
                time.sleep(_HEALTH_EVERY_S)
                ready = self._health(ready)

    def _health(self, before: bool) -> bool:
        assert self._runtime.is_ready is not None
        try:
            ready = wait_for(self._runtime.is_ready()) is True
        except Exception:
            ready = False
        if ready != before:
            self._send(Health(ready))
        return ready
