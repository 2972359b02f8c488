"""A worker process: loads one model version, then runs batches until the front says stop.

Started as `python -m inferry.workers.child CHANNEL_FD ARENA_FD PARENT_PID`.
"""

import contextlib
import ctypes
import functools
import mmap
import os
import signal
import socket
import sys
import threading
import time
import traceback
from collections import deque
from pathlib import Path

import msgspec

from inferry.core.settings import ModelSpec
from inferry.core.worker import Answer, Batch, Failure
from inferry.runtimes import loading
from inferry.workers import channel
from inferry.workers.batches import BatchRunner, describe

_PR_SET_PDEATHSIG = 1
_SKIPPED = Failure("Unavailable", "the request was cancelled")


class _Child:
    def __init__(self, connection: socket.socket, shared: memoryview) -> None:
        self._connection = connection
        decoder = msgspec.msgpack.Decoder(
            channel.ToWorker, ext_hook=lambda _, place: channel.dereference(shared, place)
        )
        self._reader: channel.Reader[channel.ToWorker] = channel.Reader(decoder)
        self._scratch = memoryview(bytearray(256 * 1024))
        self._spec: ModelSpec | None = None
        self._batches: deque[Batch] = deque()
        self._stopping = False

    def serve(self) -> None:
        while self._spec is None:
            self._receive()
        try:
            runtime = loading.load(self._spec)
        except BaseException as error:
            self._send(channel.LoadFailed(_load_failure(error, self._spec)))
            return
        self._send(channel.Loaded(runtime.description))
        runner = BatchRunner(runtime, self._report, repeatable=self._spec.settings.repeatable)
        while self._batches or not self._stopping:
            if not self._batches:
                self._receive()
                continue
            runner.run(self._batches.popleft())
            if self._batches:
                with contextlib.suppress(BlockingIOError):
                    self._receive(socket.MSG_DONTWAIT)
        runtime.close()

    def _receive(self, flags: int = 0) -> None:
        size = self._connection.recv_into(self._scratch, 0, flags)
        if not size:
            raise ConnectionResetError
        for message in self._reader.feed(self._scratch[:size]):
            match message:
                case channel.Run(batches):
                    self._batches += batches
                case channel.Cancel(work_id):
                    self._skip(work_id)
                case channel.Load(spec):
                    self._spec = spec
                case channel.Stop():
                    self._stopping = True

    def _skip(self, work_id: int) -> None:
        for batch in self._batches:
            kept = [work for work in batch.work if work.id != work_id]
            if len(kept) < len(batch.work):
                batch.work = kept
                self._report([Answer(work_id, failure=_SKIPPED)])

    def _report(self, answers: list[Answer]) -> None:
        self._send(channel.Answers(answers))

    def _send(self, message: channel.ToFront) -> None:
        self._connection.sendall(channel.encode(message))


def _load_failure(error: BaseException, spec: ModelSpec) -> Failure:
    """Name the cause, and the last line of the model's own code that ran."""
    failure = describe(error)
    root = Path(spec.folder or Path(spec.file).parent)
    places = [(frame.filename, frame.lineno, frame.line) for frame in traceback.extract_tb(error.__traceback__)]
    if isinstance(error, SyntaxError):
        failure.message = f"{type(error).__name__}: {error.msg}"
        places.append((error.filename or "", error.lineno, (error.text or "").strip()))
    for filename, number, line in reversed(places):
        if Path(filename).is_relative_to(root) and "site-packages" not in Path(filename).relative_to(root).parts:
            failure.message += f" ({Path(filename).relative_to(root)}, line {number}: {line})"
            break
    return failure


def _die_with(parent: int) -> None:
    if sys.platform == "linux":  # The kernel does it, even to a process stuck in native code.
        ctypes.CDLL(None).prctl(_PR_SET_PDEATHSIG, signal.SIGKILL)
    else:
        threading.Thread(target=_watch, args=(parent,), daemon=True).start()
    if os.getppid() != parent:
        os._exit(1)


def _watch(parent: int) -> None:
    while os.getppid() == parent:
        time.sleep(0.2)
    os._exit(1)


def main() -> None:
    channel_fd, arena_fd, parent = map(int, sys.argv[1:4])
    del sys.argv[1:]
    _die_with(parent)
    if hasattr(os, "SCHED_BATCH"):
        # On a shared core, being woken then does not interrupt the front, which reads on and fills the next batch.
        with contextlib.suppress(OSError):
            os.sched_setscheduler(0, os.SCHED_BATCH, os.sched_param(0))
    # A service manager signals every process of a service; the front decides when a worker stops.
    for number in (signal.SIGINT, signal.SIGTERM):
        usual = signal.signal(number, lambda *_: None)
        # But a pool that the model forks ends its processes with a signal, and waits for them.
        os.register_at_fork(after_in_child=functools.partial(signal.signal, number, usual))
    shared = memoryview(mmap.mmap(arena_fd, 0, access=mmap.ACCESS_READ))
    os.close(arena_fd)
    os.set_inheritable(channel_fd, False)
    with socket.socket(fileno=channel_fd) as connection, contextlib.suppress(ConnectionResetError, BrokenPipeError):
        _Child(connection, shared).serve()


if __name__ == "__main__":
    main()
