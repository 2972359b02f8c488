"""The main loop of a worker process: load one model version, then run what the front sends until it says stop.

Invariants:
- The main thread loads the model and runs the batches of a synchronous `predict`, in the order received.
- One thread at a time reads the channel. At first that is the main thread, which saves each batch a thread switch.
  Streams, async methods and nested calls need messages while the model runs, so for them a reader thread takes over.
- Every result leaves through `_send`, which withholds it after a fatal error or an overwritten memory-mapped file.
"""

import contextlib
import gc
import logging
import os
import socket
import threading
import traceback
from collections import deque
from collections.abc import Iterator
from pathlib import Path
from typing import TYPE_CHECKING, Literal, NoReturn

from inferry.core.backend import run_sync
from inferry.core.settings import ModelSpec
from inferry.core.tensors import Buffer
from inferry.ipc import channel
from inferry.ipc.messages import (
    CANCELLED,
    AnyBatch,
    Batch,
    Chunk,
    Credit,
    ExecutionChanged,
    FatalExit,
    Heartbeat,
    JoinedResults,
    LockHolder,
    Log,
    NestedCallReply,
    StreamInput,
    WorkResult,
)
from inferry.runtimes import loading
from inferry.runtimes.base import Executor, Runtime
from inferry.workers import forks, log_capture
from inferry.workers.copy_on_write import CopyOnWriteInputs
from inferry.workers.executors.batched import BatchExecutor
from inferry.workers.executors.execution_lock import ExecutionLock
from inferry.workers.executors.streamed import ConcurrentWork, SyncStream
from inferry.workers.failures import describe_load
from inferry.workers.mapped_files import MappedFiles
from inferry.workers.nested_calls import CURRENT_WORK, NestedCallClient

if TYPE_CHECKING:
    from inferry.workers.executors.asynchronous import AsyncExecutor

_GC_THRESHOLD_WHILE_LOADING = 50_000
_SHADOW_NICENESS = 19
#: The messages that hold what the model has computed.
_RESULTS = (JoinedResults, channel.WorkResults, Chunk)


@contextlib.contextmanager
def _freezing_new_objects() -> Iterator[None]:
    """Objects from a load live until the exit. Scanning them repeatedly would slow the load and every later call."""
    usual = gc.get_threshold()
    gc.set_threshold(_GC_THRESHOLD_WHILE_LOADING)
    yield
    if gc.get_threshold()[0] == _GC_THRESHOLD_WHILE_LOADING:  # Otherwise the model has set its own threshold.
        gc.set_threshold(*usual)
    gc.collect()
    gc.freeze()


class WorkerLoop:
    """Reads the channel, and passes each batch to the executor for its kind of method."""

    _spec: ModelSpec
    _runtime: Runtime
    _mapped_files: MappedFiles

    def __init__(self, connection: socket.socket, shared_inputs: CopyOnWriteInputs) -> None:
        self._connection = connection
        self._shared_inputs = shared_inputs
        self._reader: channel.Reader[channel.ToWorker] = channel.Reader(channel.ToWorker, shared_inputs.shared)
        self._read_buffer = memoryview(bytearray(256 * 1024))
        #: This lock is reentrant because the garbage collector may close a nested call in the middle of a send.
        self._send_lock = threading.RLock()
        self._unsent: deque[Buffer] = deque()
        #: The main thread holds this lock while it reads. The reader thread takes it and never releases it.
        self._read_lock = threading.Lock()
        self._reader_thread_started = threading.Lock()
        #: This lock guards `_batches`, `_concurrent` and `_is_stopping`. `_changed` signals a change to them.
        self._lock = threading.RLock()
        self._changed = threading.Condition(self._lock)
        self._batches: deque[AnyBatch] = deque()
        self._concurrent: dict[int, ConcurrentWork] = {}
        self._is_stopping = False
        self._execution_lock = ExecutionLock(lambda stream_id: self._send(LockHolder(stream_id)))
        self._async_executor: AsyncExecutor | None = None
        self._custom_executor: Executor | None = None
        self._nested_calls = NestedCallClient(self._send, self._start_reader_thread, self._execution_lock)
        NestedCallClient.current = self._nested_calls

    def serve(self) -> None:
        while not hasattr(self, "_spec"):
            self._receive()
        if self._spec.is_shadow:
            os.nice(_SHADOW_NICENESS)
        try:
            with _freezing_new_objects():
                self._runtime = loading.load(self._spec)
                custom = self._custom_executor = self._runtime.create_executor(self._send, self._poll)
        except BaseException as error:
            self._send(channel.LoadFailed(describe_load(error, self._spec)))
            return
        self._mapped_files = MappedFiles(self._spec)
        signatures = self._runtime.description.signatures.values()
        has_concurrent_work = any(signature.is_async or signature.method != "predict" for signature in signatures)
        if has_concurrent_work:
            self._start_reader_thread()
        self._send(channel.Loaded(self._runtime.description))
        self._runtime.watch_execution(lambda execution: self._send(ExecutionChanged(execution)))
        executor = BatchExecutor(
            self._runtime,
            self._report,
            repeatable=self._spec.settings.repeatable,
            report_joined=self._send,
            shared_inputs=self._shared_inputs,
        )
        while self._wait_for_batch():
            if has_concurrent_work:
                self._execution_lock.acquire(None)
            if (overwritten := self._mapped_files.changed_before_call()) is not None:
                self._exit_for_overwritten(overwritten, "unstarted")
            with self._lock:
                batch = self._batches.popleft()
                if custom is not None:
                    custom.accept(batch := batch.separated())
            if custom is not None:
                custom.run(batch.separated())
            else:
                CURRENT_WORK.set(batch.ids)
                run_sync(executor.run(batch))
            if has_concurrent_work:
                self._execution_lock.release()
        CURRENT_WORK.set(())
        with self._lock:
            self._changed.wait_for(lambda: not self._concurrent)
        self._runtime.close()

    # Receiving.

    def _poll(self) -> None:
        """Make sure that messages from the front are read, although the model's code is running."""
        if threading.current_thread() is not threading.main_thread():
            self._start_reader_thread()
        elif self._read_lock.acquire(blocking=False):
            try:
                with contextlib.suppress(BlockingIOError):
                    self._receive(socket.MSG_DONTWAIT)
            finally:
                self._read_lock.release()

    def _wait_for_batch(self) -> bool:
        """Return False once the front has said stop. This also checks for cancellations before each batch."""
        while self._read_lock.acquire(blocking=False):
            try:
                if self._batches:
                    with contextlib.suppress(BlockingIOError):
                        self._receive(socket.MSG_DONTWAIT)
                elif not self._is_stopping:
                    self._receive()
            finally:
                self._read_lock.release()
            if self._batches or self._is_stopping:
                return bool(self._batches)
        with self._lock:
            self._changed.wait_for(lambda: self._batches or self._is_stopping)
        return bool(self._batches)

    def _start_reader_thread(self) -> None:
        if self._reader_thread_started.acquire(blocking=False):
            threading.Thread(target=self._read_forever, name="inferry-channel", daemon=True).start()

    def _read_forever(self) -> None:
        self._read_lock.acquire()
        try:
            while True:
                self._receive()
                with self._lock:
                    if self._batches or self._is_stopping:
                        self._changed.notify()
        except OSError:  # The front has ended, or the main thread has closed the channel and is about to exit.
            if not self._is_stopping:
                os._exit(1)
        except BaseException:
            traceback.print_exc()
            os._exit(1)

    def _receive(self, flags: int = 0) -> None:
        size = self._connection.recv_into(self._read_buffer, 0, flags)
        if not size:
            raise ConnectionResetError
        for message in self._reader.feed(self._read_buffer[:size]):
            match message:
                case channel.Run():
                    for batch in message.batches:
                        self._accept(batch)
                case Credit() if self._custom_executor is not None:
                    self._custom_executor.credit(message)
                case Credit() | StreamInput():
                    if (work := self._concurrent.get(message.id)) is not None:
                        work.receive(message)
                case NestedCallReply():
                    self._nested_calls.on_reply(message)
                case channel.Cancel(work_id):
                    self._cancel(work_id)
                case channel.Load(spec, captures):
                    if captures:
                        log_capture.capture(self._send)
                    self._spec = spec
                case channel.Stop():
                    self._is_stopping = True

    def _accept(self, batch: AnyBatch) -> None:
        work: ConcurrentWork
        if (signature := self._runtime.description.signatures[batch.method]).is_async:
            work = self._create_async_work(batch.separated())
        elif signature.method != "predict" and self._custom_executor is None:
            work = SyncStream(self._runtime, batch.separated(), self._send, self._end_stream, self._execution_lock)
        else:
            self._batches.append(batch)
            return
        if (overwritten := self._mapped_files.changed_before_call()) is not None:
            self._exit_for_overwritten(overwritten, "innocent")
        self._concurrent.update(dict.fromkeys(batch.ids, work))
        work.start()

    def _create_async_work(self, batch: Batch) -> ConcurrentWork:
        # This import is deferred because most workers never need asyncio.
        from inferry.workers.executors.asynchronous import AsyncBatch, AsyncExecutor, AsyncStream

        settings = self._spec.settings
        executor = self._async_executor or AsyncExecutor(
            self._runtime, settings.timeout_s, lambda: self._send(Heartbeat())
        )
        self._async_executor = executor
        if batch.method == "predict":
            return AsyncBatch(self._runtime, batch, self._end_concurrent, executor, repeatable=settings.repeatable)
        return AsyncStream(self._runtime, batch, self._send, self._end_stream, executor)

    def _cancel(self, work_id: int) -> None:
        if (work := self._concurrent.get(work_id)) is not None:
            work.cancel(work_id)
            return
        with self._lock:
            for index in range(len(self._batches)):
                if work_id in self._batches[index].ids:
                    batch = self._batches[index] = self._batches[index].separated()
                    batch.work = [item for item in batch.work if item.id != work_id]
                    self._report([WorkResult(work_id, failure=CANCELLED)])
        if self._custom_executor is not None:
            self._custom_executor.cancel(work_id)

    # Sending.

    def _end_stream(self, result: WorkResult) -> None:
        self._end_concurrent([result])

    def _end_concurrent(self, results: list[WorkResult]) -> None:
        self._report(results)
        with self._lock:
            for result in results:
                del self._concurrent[result.id]
            if self._is_stopping:
                self._changed.notify()

    def _report(self, results: list[WorkResult]) -> None:
        self._send(channel.WorkResults(results))

    def _send(self, message: channel.ToFront) -> None:
        kind = type(message)
        if forks.in_child:
            if kind in (*_RESULTS, channel.Loaded):
                forks.exit_child()
            raise ChildProcessError("a process that the model has forked cannot call the server")
        if type(message) is channel.WorkResults:
            for result in message.results:
                if result.failure is not None and (cause := result.failure.fatal_cause) is not None:
                    self._write(Log(logging.ERROR, result.failure.traceback.rstrip() or cause, (result.id,)))
                    self._exit(FatalExit(cause, "suspect"))
        if kind in _RESULTS and (overwritten := self._mapped_files.changed_after_call()):
            self._exit_for_overwritten(overwritten, "innocent")
        self._write(message)

    def _exit_for_overwritten(self, path: str, running: Literal["innocent", "unstarted"]) -> NoReturn:
        name = Path(path).name.encode(errors="backslashreplace").decode()
        self._exit(FatalExit(f"was stopped because its memory-mapped file {name} was overwritten", running))

    def _exit(self, message: FatalExit) -> NoReturn:
        with self._send_lock:  # No other thread may send a result after this message.
            with contextlib.suppress(OSError):
                self._write(message)
            os._exit(1)

    def _write(self, message: channel.ToFront) -> None:
        parts = channel.frames(message)
        with self._send_lock:
            is_nested = bool(self._unsent)  # If so, the garbage collector has called this from within the loop below.
            self._unsent += parts
            while self._unsent and not is_nested:
                try:
                    self._connection.sendall(self._unsent[0])
                except BaseException:
                    self._unsent.clear()
                    raise
                self._unsent.popleft()
