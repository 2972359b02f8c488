"""What a worker process does: loads one model version, then runs what the front sends until it says stop.

The main thread loads the model and runs a sync `predict`. Where that is all there is, it also reads the channel,
which saves every batch a change of threads. Streams, async methods and calls to other models need messages while
the model's code runs, and for them a thread takes over the reading.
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
from typing import TYPE_CHECKING, Any, Literal, NoReturn

from inferry.core.link import run_now
from inferry.core.settings import ModelSpec
from inferry.core.tensors import Buffer
from inferry.core.worker import CANCELLED, Answer, Batch, Beat, Chunk, Credit, Input, Log, Quit, Reply, Turn
from inferry.runtimes import loading
from inferry.runtimes.base import Runtime
from inferry.workers import channel, forks, speech
from inferry.workers.batches import BatchRunner
from inferry.workers.errands import PARENTS, Errands
from inferry.workers.failures import describe_load
from inferry.workers.loans import Loans
from inferry.workers.mapped_files import MappedFiles
from inferry.workers.streams import Job, SyncStream
from inferry.workers.turns import Turns

if TYPE_CHECKING:
    from inferry.workers.desk import Desk
    from inferry.workers.overlap import Overlap

_LOAD_THRESHOLD = 50_000


@contextlib.contextmanager
def _settling() -> Iterator[None]:
    """What a load makes lives for good. Walking it again and again slows the load, each later call, and the exit."""
    usual = gc.get_threshold()
    gc.set_threshold(_LOAD_THRESHOLD)
    yield
    if gc.get_threshold()[0] == _LOAD_THRESHOLD:  # Or else the model has set its own.
        gc.set_threshold(*usual)
    gc.collect()
    gc.freeze()


class Worker:
    _spec: ModelSpec
    _runtime: Runtime
    _mapped: MappedFiles

    def __init__(self, connection: socket.socket, loans: Loans) -> None:
        self._loans = loans
        self._connection = connection
        self._reader: channel.Reader[channel.ToWorker] = channel.Reader(channel.ToWorker, loans.shared)
        self._scratch = memoryview(bytearray(256 * 1024))
        #: Reentrant, since the collector may close a call from within any code.
        self._sending = threading.RLock()
        self._unsent: deque[Buffer] = deque()
        #: Held by the main thread while it reads, and taken for good by the thread that relieves it.
        self._reading = threading.Lock()
        self._listener_started = threading.Lock()
        #: Guards the three below.
        self._changed = threading.Condition()
        self._batches: deque[Batch] = deque()
        self._jobs: dict[int, Job] = {}
        self._stopping = False
        self._turns = Turns(lambda stream: self._send(Turn(stream)))
        self._overlap: Overlap | None = None
        self._desk: Desk | None = None
        self._errands = Errands.current = Errands(self._send, self._listen, self._turns)

    def serve(self) -> None:
        while not hasattr(self, "_spec"):
            self._receive()
        try:
            with _settling():
                self._load()
        except BaseException as error:
            self._send(channel.LoadFailed(describe_load(error, self._spec)))
            return
        self._mapped = MappedFiles(self._spec)
        signatures = self._runtime.description.signatures.values()
        overlaps = any(signature.is_async or signature.method != "predict" for signature in signatures)
        if overlaps:
            self._listen()
        self._send(channel.Loaded(self._runtime.description))
        runner = BatchRunner(self._runtime, self._report, repeatable=self._spec.settings.repeatable, loans=self._loans)
        desk = self._desk
        while self._wait_for_batch():
            if overlaps:
                self._turns.take(None)
            if (overwritten := self._mapped.changed_before_call()) is not None:
                self._quit_for(overwritten, "unstarted")
            with self._changed:
                batch = self._batches.popleft()
                if desk is not None:
                    desk.admit(batch)
            if desk is not None:
                desk.run(batch)
            else:
                PARENTS.set(batch.work)
                run_now(runner.run(batch))
            if overlaps:
                self._turns.give()
        PARENTS.set(())
        with self._changed:
            self._changed.wait_for(lambda: not self._jobs)
        self._runtime.close()

    def _load(self) -> None:
        if self._spec.runtime != "triton":
            self._runtime = loading.load(self._spec)
            return
        from inferry.triton import _host
        from inferry.workers.desk import Desk

        _host.current, self._errands.warns = self._errands, False
        runtime: Any = loading.load(self._spec)
        desk = Desk(runtime, self._send, self._poll, repeatable=self._spec.settings.repeatable)
        desk.watch_health()
        self._runtime, self._desk = runtime, desk if runtime.description.main.separate else None

    def _poll(self) -> None:
        """Have what the front has sent be read, while the model's code runs."""
        if threading.current_thread() is not threading.main_thread():
            self._listen()
        elif self._reading.acquire(blocking=False):
            try:
                with contextlib.suppress(BlockingIOError):
                    self._receive(socket.MSG_DONTWAIT)
            finally:
                self._reading.release()

    def _wait_for_batch(self) -> bool:
        """False once the front has said stop. Cancellations are looked for before each batch."""
        while self._reading.acquire(blocking=False):
            try:
                if self._batches:
                    with contextlib.suppress(BlockingIOError):
                        self._receive(socket.MSG_DONTWAIT)
                elif not self._stopping:
                    self._receive()
            finally:
                self._reading.release()
            if self._batches or self._stopping:
                return bool(self._batches)
        with self._changed:
            self._changed.wait_for(lambda: self._batches or self._stopping)
        return bool(self._batches)

    def _listen(self) -> None:
        if self._listener_started.acquire(blocking=False):
            threading.Thread(target=self._read_for_good, name="inferry-channel", daemon=True).start()

    def _read_for_good(self) -> None:
        self._reading.acquire()
        try:
            while True:
                self._receive()
                with self._changed:
                    if self._batches or self._stopping:
                        self._changed.notify()
        except OSError:  # The front has gone, or the main thread has closed the channel and is about to exit.
            if not self._stopping:
                os._exit(1)
        except BaseException:
            traceback.print_exc()
            os._exit(1)

    def _receive(self, flags: int = 0) -> None:
        size = self._connection.recv_into(self._scratch, 0, flags)
        if not size:
            raise ConnectionResetError
        for message in self._reader.feed(self._scratch[:size]):
            match message:
                case channel.Run():
                    for batch in message.batches:
                        self._accept(batch)
                case Credit() if self._desk is not None:
                    self._desk.credit(message)
                case Credit() | Input():
                    if (job := self._jobs.get(message.id)) is not None:
                        job.receive(message)
                case Reply():
                    self._errands.replied(message)
                case channel.Cancel(work_id):
                    self._cancel(work_id)
                case channel.Load(spec, captures):
                    if captures:
                        speech.capture(self._send)
                    self._spec = spec
                case channel.Stop():
                    self._stopping = True

    def _accept(self, batch: Batch) -> None:
        job: Job
        if (signature := self._runtime.description.signatures[batch.method]).is_async:
            job = self._async_job(batch)
        elif signature.method != "predict" and self._desk is None:
            job = SyncStream(self._runtime, batch, self._send, lambda answer: self._end([answer]), self._turns)
        else:
            self._batches.append(batch)
            return
        if (overwritten := self._mapped.changed_before_call()) is not None:
            self._quit_for(overwritten, "innocent")
        self._jobs.update({work.id: job for work in batch.work})
        job.start()

    def _async_job(self, batch: Batch) -> Job:
        from inferry.workers import overlap  # Most workers never need asyncio.

        settings = self._spec.settings
        self._overlap = self._overlap or overlap.Overlap(settings.timeout_s, lambda: self._send(Beat()))
        if batch.method == "predict":
            return overlap.AsyncBatch(self._runtime, batch, self._end, self._overlap, repeatable=settings.repeatable)
        return overlap.AsyncStream(self._runtime, batch, self._send, lambda answer: self._end([answer]), self._overlap)

    def _cancel(self, work_id: int) -> None:
        if (job := self._jobs.get(work_id)) is not None:
            job.cancel(work_id)
            return
        with self._changed:
            for batch in self._batches:
                kept = [work for work in batch.work if work.id != work_id]
                if len(kept) < len(batch.work):
                    batch.work = kept
                    self._report([Answer(work_id, failure=CANCELLED)])
        if self._desk is not None:
            self._desk.cancel(work_id)

    def _end(self, answers: list[Answer]) -> None:
        self._report(answers)
        with self._changed:
            for answer in answers:
                del self._jobs[answer.id]
            if self._stopping:
                self._changed.notify()

    def _report(self, answers: list[Answer]) -> None:
        self._send(channel.Answers(answers))

    def _send(self, message: channel.ToFront) -> None:
        """Every result of every executor leaves through here, and so this is where an unsound one is held back."""
        kind = type(message)
        if forks.in_child:
            if kind in (channel.Answers, channel.Loaded, Chunk):
                forks.exit_child()
            raise ChildProcessError("a process that the model has forked cannot call the server")
        if type(message) is channel.Answers:
            for answer in message.answers:
                if answer.failure is not None and (cause := answer.failure.fatal_cause) is not None:
                    self._write(Log(logging.ERROR, answer.failure.traceback.rstrip() or cause, (answer.id,)))
                    self._quit(Quit(cause, "suspect"))
        if (kind is channel.Answers or kind is Chunk) and (overwritten := self._mapped.changed_after_call()):
            self._quit_for(overwritten, "innocent")
        self._write(message)

    def _quit_for(self, overwritten: str, running: Literal["innocent", "unstarted"]) -> NoReturn:
        name = Path(overwritten).name.encode(errors="backslashreplace").decode()
        self._quit(Quit(f"was stopped because its memory-mapped file {name} was overwritten", running))

    def _quit(self, message: Quit) -> NoReturn:
        with self._sending:  # No other thread may send a result after this.
            with contextlib.suppress(OSError):
                self._write(message)
            os._exit(1)

    def _write(self, message: channel.ToFront) -> None:
        parts = channel.frames(message)
        with self._sending:
            interrupting = bool(self._unsent)  # Then the collector has called this from within the loop below.
            self._unsent += parts
            while self._unsent and not interrupting:
                try:
                    self._connection.sendall(self._unsent[0])
                except BaseException:
                    self._unsent.clear()
                    raise
                self._unsent.popleft()
