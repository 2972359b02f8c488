"""Runs a model's async methods, many calls at once, on the worker's one event loop.

A call that awaits past `timeout_s` is cancelled here, and fails alone. Only one that blocks the loop costs the
worker its life: the front notices that the beats have stopped.
"""

import asyncio
import contextlib
import time
from collections.abc import AsyncGenerator, AsyncIterator, Awaitable, Callable, Coroutine
from typing import Any, cast

from inferry.core.errors import DeadlineExceeded, Error, Unavailable
from inferry.core.failure import Failure
from inferry.ipc.messages import Batch, Chunk, Credit, WorkResult
from inferry.runtimes.base import Outputs, Runtime, Tensors
from inferry.runtimes.loop import model_loop
from inferry.workers import forks, nested_calls
from inferry.workers.executors.batched import BatchExecutor
from inferry.workers.executors.execution_lock import TIME_SLICE_S
from inferry.workers.executors.streamed import ConcurrentWork, StreamExecutor
from inferry.workers.failures import describe


class AsyncExecutor:
    def __init__(self, timeout_s: float, beat: Callable[[], None]) -> None:
        self.loop = model_loop()
        self.timeout_s = min(timeout_s, 1e9)
        self._send_beat = beat
        self._tasks: set[asyncio.Task[None]] = set()
        self._beating = False

    def spawn(self, work: Coroutine[Any, Any, None]) -> None:
        """From any thread."""
        self.loop.call_soon_threadsafe(self._spawn, work)

    def too_slow(self) -> DeadlineExceeded:
        return DeadlineExceeded(f"the model ran past {self.timeout_s:g} s (timeout_s)")

    async def extension(self) -> float:
        """The seconds that a call past its timeout has left, since the timeout counts from a called model's restart."""
        if (calls := nested_calls.NestedCallClient.current) is not None and calls.cached_infos:
            with contextlib.suppress(Error):
                return self.timeout_s - (await calls.request("restarting", blocking=False)).value
        return 0

    def _spawn(self, work: Coroutine[Any, Any, None]) -> None:
        task = self.loop.create_task(work)
        self._tasks.add(task)
        task.add_done_callback(self._tasks.discard)
        if not self._beating:
            self._beat(first=True)

    def _beat(self, *, first: bool = False) -> None:
        self._beating = bool(self._tasks)
        if self._beating:
            if not first:
                self._send_beat()
            self.loop.call_later(min(self.timeout_s / 8, 1), self._beat)


class AsyncBatch(ConcurrentWork):
    def __init__(
        self,
        runtime: Runtime,
        batch: Batch,
        report: Callable[[list[WorkResult]], None],
        executor: AsyncExecutor,
        *,
        repeatable: bool,
    ) -> None:
        self._batch = batch
        self._executor = executor
        self._runner = BatchExecutor(runtime, report, repeatable=repeatable, limit=self._limit)
        self._wanted = {work.id for work in batch.work}
        self._attempt: asyncio.Task[Outputs | BaseException] | None = None

    def start(self) -> None:
        self._executor.spawn(self._run())

    def cancel(self, work_id: int) -> None:
        self._executor.loop.call_soon_threadsafe(self._cancel, work_id)

    async def _run(self) -> None:
        nested_calls.CURRENT_WORK.set(self._batch.work)
        await self._runner.run(self._batch)

    def _cancel(self, work_id: int) -> None:
        self._wanted.discard(work_id)
        if not self._wanted and self._attempt is not None:
            self._attempt.cancel()

    async def _limit(self, call: Coroutine[Any, Any, Outputs]) -> Outputs:
        """In a task of its own, so that the caller is answered even if the model ignores its cancellation."""
        if not self._wanted:
            call.close()
            raise Unavailable("the request was cancelled")
        attempt = self._attempt = asyncio.create_task(_outcome(call))
        time_left = self._executor.timeout_s
        while not (await asyncio.wait([attempt], timeout=time_left))[0]:
            if (time_left := await self._executor.extension()) <= 0 and not attempt.done():
                attempt.cancel()
                raise self._executor.too_slow()
        call.close()  # In case it was cancelled before it began.
        if isinstance(outcome := attempt.result(), BaseException):
            raise outcome
        return outcome


class AsyncStream(StreamExecutor):
    def __init__(
        self,
        runtime: Runtime,
        batch: Batch,
        send: Callable[[Chunk | Credit], None],
        end: Callable[[WorkResult], None],
        executor: AsyncExecutor,
    ) -> None:
        super().__init__(runtime, batch, send, end)
        self._executor = executor
        self._changed = asyncio.Event()
        self._task: asyncio.Task[Any] | None = None
        #: When the model began on its next chunk, and when it last let the loop turn.
        self._since = self._shared_at = 0.0
        #: The waits for its caller. There may be two, if the model reads its input in another task.
        self._waits = 0
        self._timer: asyncio.TimerHandle | None = None
        self._ended = False

    def start(self) -> None:
        self._executor.spawn(self._run())

    def cancel(self, work_id: int) -> None:
        self._executor.loop.call_soon_threadsafe(self._cancel)

    async def _run(self) -> None:
        self._task = asyncio.current_task()
        self._since = self._shared_at = time.monotonic()
        self._watch()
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
                self._since = time.monotonic()
                if not self._has_credit() or self._since - self._shared_at > TIME_SLICE_S:
                    await self._wait_for(self._has_credit)

    async def _source(self) -> AsyncIterator[Tensors]:
        while True:
            self._since = time.monotonic()
            if self._cancelled or not self._has_input() or self._since - self._shared_at > TIME_SLICE_S:
                await self._wait_for(self._has_input)
            if (inputs := self._take_input()) is None:
                return
            yield inputs

    async def _wait_for(self, condition: Callable[[], bool]) -> None:
        """It lets the loop turn in any case, which a generator that never awaits would not."""
        self._waits += 1
        try:
            if condition():
                await asyncio.sleep(0)
            while not (condition() or self._cancelled):
                self._changed.clear()
                await self._changed.wait()
        finally:
            self._waits -= 1
            self._since = self._shared_at = time.monotonic()
        if self._cancelled:  # For another task of the model's, or one that has swallowed its cancellation.
            raise asyncio.CancelledError

    def _watch(self) -> None:
        """One timer a stream, moved on when it fires, costs less than one a chunk."""
        left = self._executor.timeout_s - (0 if self._waits else time.monotonic() - self._since)
        if left > 0:
            self._timer = self._executor.loop.call_later(left + 0.001, self._watch)
        else:
            self._executor.spawn(self._time_out(self._since))

    async def _time_out(self, since: float) -> None:
        extension = await self._executor.extension()
        if self._ended:
            return
        if extension > 0 or self._since != since:
            self._timer = self._executor.loop.call_later(max(extension, 0), self._watch)
        else:
            self._finish(Failure.of(self._executor.too_slow()))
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
    """A `sys.exit()` that escaped its task would stop the loop."""
    try:
        return await call
    except BaseException as error:
        if forks.in_child:
            forks.exit_child(error)
        return error
