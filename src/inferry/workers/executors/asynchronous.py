"""Runs a model's async methods, many calls at once, on the worker's one event loop.

A call that awaits for longer than `timeout_s` is cancelled here, and only that call fails. If a call blocks the event
loop, the heartbeats stop and the front kills the worker.
"""

import asyncio
import contextlib
import time
from collections.abc import AsyncGenerator, AsyncIterator, Awaitable, Callable, Coroutine
from typing import Any, cast

from inferry.core.errors import DeadlineExceeded, Error, Unavailable
from inferry.core.failure import Failure
from inferry.ipc.messages import Batch, WorkResult
from inferry.runtimes.base import Outputs, Runtime, Tensors
from inferry.runtimes.loop import model_loop
from inferry.workers import forks, nested_calls
from inferry.workers.executors.batched import BatchExecutor, Report
from inferry.workers.executors.execution_lock import TIME_SLICE_S
from inferry.workers.executors.streamed import ConcurrentWork, End, Send, StreamExecutor
from inferry.workers.failures import describe


class AsyncExecutor:
    """Runs tasks on the model's event loop, and sends heartbeats while any task is running."""

    def __init__(self, runtime: Runtime, timeout_s: float, send_heartbeat: Callable[[], None]) -> None:
        self._runtime = runtime
        self.loop = model_loop()
        self.timeout_s = min(timeout_s, 1e9)
        self._send_heartbeat = send_heartbeat
        self._tasks: set[asyncio.Task[None]] = set()
        self._is_heartbeat_scheduled = False

    def spawn(self, work: Coroutine[Any, Any, None]) -> None:
        """Start a task on the model's event loop. Any thread may call this."""
        self.loop.call_soon_threadsafe(self._spawn, work)

    def timeout_error(self) -> DeadlineExceeded:
        return DeadlineExceeded(f"the model ran past {self.timeout_s:g} s (timeout_s)")

    async def timeout_extension(self) -> float:
        """Return the seconds left to a call that is past its timeout, if that counts from a later time.

        That is the runtime's last progress, or the restart of a called model.
        """
        if (time_left := self.timeout_s - (time.monotonic() - self._runtime.progress_at)) > 0:
            return time_left
        if (calls := nested_calls.NestedCallClient.current) is not None and calls.cached_infos:
            with contextlib.suppress(Error):
                return self.timeout_s - (await calls.request("restarting", blocking=False)).value
        return 0

    def _spawn(self, work: Coroutine[Any, Any, None]) -> None:
        task = self.loop.create_task(work)
        self._tasks.add(task)
        task.add_done_callback(self._tasks.discard)
        if not self._is_heartbeat_scheduled:
            self._heartbeat(first=True)

    def _heartbeat(self, *, first: bool = False) -> None:
        self._is_heartbeat_scheduled = bool(self._tasks)
        if self._is_heartbeat_scheduled:
            if not first:
                self._send_heartbeat()
            self.loop.call_later(min(self.timeout_s / 8, 1), self._heartbeat)


class AsyncBatch(ConcurrentWork):
    """One batch of an async `predict`. The call is cancelled once all of its requests have been cancelled."""

    def __init__(
        self, runtime: Runtime, batch: Batch, report: Report, executor: AsyncExecutor, *, repeatable: bool
    ) -> None:
        self._batch = batch
        self._executor = executor
        self._runner = BatchExecutor(runtime, report, repeatable=repeatable, with_timeout=self._call_with_timeout)
        self._uncancelled_ids = {work.id for work in batch.work}
        self._attempt: asyncio.Task[Outputs | BaseException] | None = None

    def start(self) -> None:
        self._executor.spawn(self._run())

    def cancel(self, work_id: int) -> None:
        self._executor.loop.call_soon_threadsafe(self._cancel, work_id)

    async def _run(self) -> None:
        nested_calls.CURRENT_WORK.set(self._batch.ids)
        await self._runner.run(self._batch)

    def _cancel(self, work_id: int) -> None:
        self._uncancelled_ids.discard(work_id)
        if not self._uncancelled_ids and self._attempt is not None:
            self._attempt.cancel()

    async def _call_with_timeout(self, call: Coroutine[Any, Any, Outputs]) -> Outputs:
        """Await a call in a separate task, so that the client gets a response even if the model ignores a cancel."""
        if not self._uncancelled_ids:
            call.close()
            raise Unavailable("the request was cancelled")
        attempt = self._attempt = asyncio.create_task(_outcome(call))
        time_left = self._executor.timeout_s
        while not (await asyncio.wait([attempt], timeout=time_left))[0]:
            if (time_left := await self._executor.timeout_extension()) <= 0 and not attempt.done():
                attempt.cancel()
                raise self._executor.timeout_error()
        call.close()  # The task may have been cancelled before the coroutine started.
        if isinstance(outcome := attempt.result(), BaseException):
            raise outcome
        return outcome


class AsyncStream(StreamExecutor):
    """One call of an async `generate` or `stream`. The timeout applies to each chunk."""

    def __init__(self, runtime: Runtime, batch: Batch, send: Send, end: End, executor: AsyncExecutor) -> None:
        super().__init__(runtime, batch, send, end)
        self._executor = executor
        self._changed = asyncio.Event()
        self._task: asyncio.Task[Any] | None = None
        #: When the model started on its next chunk, and when the stream last yielded to the event loop.
        self._chunk_started_at = self._yielded_at = 0.0
        #: The number of waits for the client. There may be two, if the model reads its input in another task.
        self._client_waits = 0
        self._timer: asyncio.TimerHandle | None = None
        self._ended = False

    def start(self) -> None:
        self._executor.spawn(self._run())

    def cancel(self, work_id: int) -> None:
        self._executor.loop.call_soon_threadsafe(self._cancel)

    async def _run(self) -> None:
        self._task = asyncio.current_task()
        self._chunk_started_at = self._yielded_at = time.monotonic()
        self._check_timeout()
        try:
            if not self._cancelled:
                await self._produce()
        except BaseException as error:
            self._finish(describe(error))
        self._finish(None)

    async def _produce(self) -> None:
        chunks = cast(AsyncGenerator[Tensors, None], self._open(self._source()))
        async with contextlib.aclosing(chunks):
            async for outputs in chunks:
                if self._cancelled:  # The model has swallowed its cancellation.
                    return
                self._emit(outputs)
                self._chunk_started_at = time.monotonic()
                if not self._has_credit() or self._chunk_started_at - self._yielded_at > TIME_SLICE_S:
                    await self._wait_for(self._has_credit)

    async def _source(self) -> AsyncIterator[Tensors]:
        while True:
            self._chunk_started_at = time.monotonic()
            if self._cancelled or not self._has_input() or self._chunk_started_at - self._yielded_at > TIME_SLICE_S:
                await self._wait_for(self._has_input)
            if (inputs := self._take_input()) is None:
                return
            yield inputs

    async def _wait_for(self, condition: Callable[[], bool]) -> None:
        """Wait for the condition. Always yield to the event loop, which a generator that never awaits would not do."""
        self._client_waits += 1
        try:
            if condition():
                await asyncio.sleep(0)
            while not (condition() or self._cancelled):
                self._changed.clear()
                await self._changed.wait()
        finally:
            self._client_waits -= 1
            self._chunk_started_at = self._yielded_at = time.monotonic()
        if self._cancelled:  # This stops another task of the model, or a task that has swallowed its cancellation.
            raise asyncio.CancelledError

    def _check_timeout(self) -> None:
        """Keep one timer per stream and reschedule it when it fires, which costs less than one timer per chunk."""
        left = self._executor.timeout_s - (0 if self._client_waits else time.monotonic() - self._chunk_started_at)
        if left > 0:
            self._timer = self._executor.loop.call_later(left + 0.001, self._check_timeout)
        else:
            self._executor.spawn(self._time_out(self._chunk_started_at))

    async def _time_out(self, started_at: float) -> None:
        extension = await self._executor.timeout_extension()
        if self._ended:
            return
        if extension > 0 or self._chunk_started_at != started_at:
            self._timer = self._executor.loop.call_later(max(extension, 0), self._check_timeout)
        else:
            self._finish(Failure.of(self._executor.timeout_error()))
            self._cancel()

    def _cancel(self) -> None:
        if self._task is not None:
            self._task.cancel()
        self._cancelled = True
        self._changed.set()

    def _finish(self, failure: Failure | None) -> None:
        if not self._ended:
            self._ended = self._cancelled = True
            self._changed.set()
            if self._timer is not None:
                self._timer.cancel()
            self._end(WorkResult(self._work.id, failure=failure))

    def _wake(self) -> None:
        self._executor.loop.call_soon_threadsafe(self._changed.set)


async def _outcome(call: Awaitable[Outputs]) -> Outputs | BaseException:
    """Return the call's result or its exception. A `sys.exit()` that escaped its task would stop the event loop."""
    try:
        return await call
    except BaseException as error:
        if forks.in_child:
            forks.exit_child(error)
        return error
