"""The main loop of a shared worker: a process that loads, runs and closes any number of models without user code.

Invariants:
- One thread does all the work, in the order in which it arrived.
- While a model's library code runs, the progress record names that model, so the front knows the cause of a crash.
"""

import contextlib
import contextvars
import ctypes
import dataclasses
import socket
import threading
import time
from collections.abc import Iterator

from inferry.core.backend import run_sync
from inferry.core.garbage import PacedCollector
from inferry.core.tensors import Buffer
from inferry.ipc import channel
from inferry.ipc.messages import AnyBatch
from inferry.ipc.progress import IDLE, Progress
from inferry.runtimes import loading, user_code
from inferry.runtimes.base import Runtime
from inferry.workers import log_capture
from inferry.workers.copy_on_write import CopyOnWriteInputs
from inferry.workers.executors.batched import BatchExecutor
from inferry.workers.failures import describe_load
from inferry.workers.nested_calls import CURRENT_WORK

#: Results are held back for about this long at most, so that the results of many small batches share one write.
_MAX_HELD_S = 0.001
#: Larger buffers are written one by one, since joining them would cost more than it saves.
_MAX_JOINED_BYTES = 256 * 1024
#: The share of the time that collecting small models may take, and the length of a load that suggests a large model.
_COLLECTION_SHARE, _LARGE_LOAD_S = 0.05, 0.2
#: The slot that a message is about. A thread that a model starts with a copy of its context inherits the slot.
_SLOT = contextvars.ContextVar("slot", default=IDLE)


@dataclasses.dataclass
class _LoadedModel:
    """The model in one slot."""

    runtime: Runtime
    executor: BatchExecutor
    may_be_large: bool
    #: How long the model's last batch took.
    seconds: float = _MAX_HELD_S


class SharedWorkerLoop:
    """Serves the models of a shared worker until the front closes the channel."""

    def __init__(self, connection: socket.socket, shared_inputs: CopyOnWriteInputs, progress: Progress) -> None:
        self._connection, self._shared_inputs, self._progress = connection, shared_inputs, progress
        self._models: dict[int, _LoadedModel] = {}
        self._captures_output = False
        #: This lock guards the next two attributes. Only a log line is ever sent from another thread.
        self._send_lock = threading.RLock()
        self._unsent: list[Buffer] = []
        self._sent_slot = IDLE
        self._held_seconds = 0.0
        self._collector = PacedCollector(_COLLECTION_SHARE)

    def serve(self) -> None:
        user_code.refuse_from_now_on()
        reader: channel.Reader[channel.ToWorker] = channel.Reader(channel.ToWorker, self._shared_inputs.shared)
        buffer, slot = memoryview(bytearray(256 * 1024)), IDLE
        while size := self._connection.recv_into(buffer):
            for message in reader.feed(buffer[:size]):
                if type(message) is channel.Run:
                    for batch in message.batches:
                        self._run(slot, batch)
                elif type(message) is channel.Select:
                    _SLOT.set(slot := message.slot)
                elif type(message) is channel.Load:
                    self._load(slot, message)
                elif type(message) is channel.Stop:
                    self._unload(slot)
            self._flush()

    def _run(self, slot: int, batch: AnyBatch) -> None:
        model = self._models[slot]
        if self._unsent and self._held_seconds + model.seconds > _MAX_HELD_S:
            self._flush()
        began_at = self._progress.begin(slot)
        CURRENT_WORK.set(batch.ids)
        run_sync(model.executor.run(batch))
        model.seconds = self._progress.begin(IDLE) - began_at
        self._held_seconds += model.seconds

    def _load(self, slot: int, message: channel.Load) -> None:
        if message.captures and not self._captures_output:
            self._captures_output = True
            log_capture.capture(self._send_now)
        began_at = time.monotonic()
        with self._slow_step(slot):
            try:
                runtime = loading.load(message.spec)
            except user_code.HasUserCode:
                self._send(channel.Unloaded(has_user_code=True))
            except BaseException as error:
                self._send(channel.LoadFailed(describe_load(error, message.spec)))
            else:
                executor = BatchExecutor(
                    runtime,
                    lambda results: self._send(channel.WorkResults(results)),
                    repeatable=True,
                    report_joined=self._send,
                    shared_inputs=self._shared_inputs,
                )
                self._models[slot] = _LoadedModel(runtime, executor, time.monotonic() - began_at > _LARGE_LOAD_S)
                self._send(channel.Loaded(runtime.description))

    def _unload(self, slot: int) -> None:
        with self._slow_step(slot):
            if slot in self._models:
                may_be_large = self._models[slot].may_be_large
                self._models.pop(slot).runtime.close()
                self._free_memory(is_urgent=may_be_large)
            self._send(channel.Unloaded())

    def _free_memory(self, *, is_urgent: bool) -> None:
        """A collection is slow, so small models share one."""
        self._collector.collect_if_due(is_urgent=is_urgent)
        # The GNU C library keeps freed memory for reuse unless it is told otherwise.
        if (trim := getattr(ctypes.pythonapi, "malloc_trim", None)) is not None:
            trim(0)

    @contextlib.contextmanager
    def _slow_step(self, slot: int) -> Iterator[None]:
        self._flush()
        CURRENT_WORK.set(())
        self._progress.begin(slot)
        yield
        self._progress.begin(IDLE)
        self._flush()

    def _send(self, message: channel.FromSharedWorker) -> None:
        parts, slot = channel.frames(message), _SLOT.get()
        with self._send_lock:
            if slot != self._sent_slot:
                self._sent_slot = slot
                self._unsent.append(channel.select_frame(slot))
            self._unsent += parts
            if len(parts) > 1:  # An attachment refers to the model's own memory, which its next call may change.
                self._flush()

    def _send_now(self, message: channel.FromSharedWorker) -> None:
        self._send(message)
        self._flush()

    def _flush(self) -> None:
        with self._send_lock:
            parts, self._unsent, self._held_seconds = self._unsent, [], 0.0
            if len(parts) > 1 and sum(map(len, parts)) <= _MAX_JOINED_BYTES:
                parts = [b"".join(parts)]
            for part in parts:
                self._connection.sendall(part)
