"""Runs the batches of a Triton model, which receives its requests separately and may respond later, on any thread."""

import contextlib
import threading
import time
from collections.abc import Callable, Sequence
from itertools import chain
from typing import TypeAlias

from msgspec.structs import replace

from inferry.core.tensors import byte_size, concatenate
from inferry.ipc import channel
from inferry.ipc.messages import (
    MAX_JOINED_BYTES,
    Batch,
    Chunk,
    Credit,
    ExecuteReturned,
    Health,
    JoinedResults,
    WorkItem,
    WorkResult,
    window_cost,
)
from inferry.runtimes.python import wait_for
from inferry.workers.failures import describe

#: Triton's response senders never block, and models rely on that. These block only for a client this far behind.
_STREAM_WINDOW = 64 << 20
_HEALTH_INTERVAL_S = 0.25

#: Calls the model and returns the results that it gives at once. The callback takes an error that it raises later.
Execute: TypeAlias = Callable[[list[WorkItem], Callable[[BaseException], None]], list[WorkResult]]


class TritonExecutor:
    """Gives each work item exactly one result, and drops whatever the model sends for it afterwards."""

    def __init__(
        self,
        execute: Execute,
        send: Callable[[channel.ToFront], None],
        poll: Callable[[], None],
        *,
        decoupled: bool,
        repeatable: bool,
    ) -> None:
        self._execute, self._send, self._poll = execute, send, poll
        self._decoupled = decoupled
        self._repeatable = repeatable and not decoupled
        #: This guards the two fields below. It is reentrant because the garbage collector may end a stream.
        self._changed = threading.Condition()
        #: The work items that have no result yet, each with the remainder of its window.
        self._open: dict[int, int] = {}
        self._cancelled: set[int] = set()

    # These four methods implement `Executor`.

    def accept(self, batch: Batch) -> None:
        self._open.update(dict.fromkeys([item.id for item in batch.work], _STREAM_WINDOW))

    def run(self, batch: Batch) -> None:
        if batch.work:
            self._attempt(batch.work)
        if self._decoupled:
            self._send(ExecuteReturned())
        elif self._open:
            with self._changed:
                if deferred := [item.id for item in batch.work if item.id in self._open]:
                    self._send(ExecuteReturned(deferred))

    def cancel(self, work_id: int) -> None:
        with self._changed:
            if self._decoupled:  # The model may never send a final response for a cancelled request.
                self.end([WorkResult(work_id)])
            elif work_id in self._open:
                self._cancelled.add(work_id)

    def credit(self, credit: Credit) -> None:
        with self._changed:
            if credit.id in self._open:
                self._open[credit.id] += credit.amount
                self._changed.notify_all()

    # The model's response senders call these three methods, from any thread.

    def send(self, chunk: Chunk) -> None:
        with self._changed:
            self._changed.wait_for(lambda: self._open.get(chunk.id, 1) > 0)
            if chunk.id in self._open:
                self._open[chunk.id] -= window_cost(chunk.outputs)
                self._send(chunk)
        if chunk.last:
            self.end([WorkResult(chunk.id)])

    def end(self, results: list[WorkResult], batch: Sequence[WorkItem] = ()) -> None:
        """`batch` is given with the results that `execute` has just returned for it, which may then be sent as one."""
        with self._changed:
            if due := [result for result in results if self._open.pop(result.id, None) is not None]:
                if self._cancelled:
                    self._cancelled.intersection_update(self._open)
                self._send(_joined(due, batch) or channel.WorkResults(due))
                self._changed.notify_all()

    def is_cancelled(self, work_id: int) -> bool:
        self._poll()
        return work_id in self._cancelled or (self._decoupled and work_id not in self._open)

    def _attempt(self, items: list[WorkItem]) -> None:
        """Run the items. If that raises and the model is repeatable, retry each half, to find the item at fault."""

        def fail(error: BaseException) -> None:
            failure = describe(error)
            self.end([WorkResult(item.id, failure=failure) for item in items])

        copies = [replace(item) for item in items] if self._repeatable and len(items) > 1 else []
        try:
            self.end(self._execute(items, fail), items)
            return
        except BaseException as error:  # A model's `sys.exit()` fails its requests, and does not end the worker.
            if not copies:
                fail(error)
        for half in (copies[: len(copies) // 2], copies[len(copies) // 2 :]):
            if unfinished := [item for item in half if item.id in self._open]:
                self._attempt(unfinished)


def _joined(results: list[WorkResult], batch: Sequence[WorkItem]) -> JoinedResults | None:
    """Join the results of a whole batch, if each is a success with the same outputs and one row for each input row."""
    ids, rows = [item.id for item in batch], [item.rows for item in batch]
    if ids != [result.id for result in results] or not all(rows) or any(result.parameters for result in results):
        return None
    outputs = [result.outputs or {} for result in results]
    if not outputs[0] or len({*map(tuple, outputs)}) > 1:
        return None
    columns = {name: [each[name] for each in outputs] for name in outputs[0]}
    if sum(map(byte_size, chain.from_iterable(columns.values()))) > MAX_JOINED_BYTES:
        return None
    for parts in columns.values():
        datatype, row_shape = parts[0].datatype, parts[0].shape[1:]
        if [(part.datatype, part.shape) for part in parts] != [(datatype, (count, *row_shape)) for count in rows]:
            return None
    return JoinedResults(ids, rows, {name: concatenate(parts) for name, parts in columns.items()})


def report_health(is_ready: Callable[[], object], send: Callable[[Health], None]) -> None:
    """Poll the model's `is_ready`. The first check runs at once, so that an unready model never shows as ready."""

    def check(was_ready: bool) -> bool:
        try:
            ready = wait_for(is_ready()) is True
        except Exception:
            ready = False
        if ready != was_ready:
            send(Health(ready))
        return ready

    def poll(ready: bool) -> None:
        with contextlib.suppress(OSError):  # The channel closes when the worker exits.
            while True:
                time.sleep(_HEALTH_INTERVAL_S)
                ready = check(ready)

    threading.Thread(target=poll, args=(check(True),), name="inferry-health", daemon=True).start()
