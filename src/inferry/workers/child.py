"""The entry point of a worker process.

Its arguments are `CHANNEL_FD ARENA_FD PARENT_PID [PROGRESS_FD] TITLE`. Only a shared worker has a progress record.
"""

import contextlib
import ctypes
import faulthandler
import functools
import os
import signal
import socket
import sys
import threading
import time

from inferry.ipc.channel import HUNG_SIGNAL
from inferry.ipc.progress import Progress
from inferry.workers import forks
from inferry.workers.copy_on_write import CopyOnWriteInputs
from inferry.workers.worker import WorkerLoop

_PR_SET_PDEATHSIG = 1


def _exit_with_parent(parent: int) -> None:
    if sys.platform == "linux":  # The kernel sends the signal, which ends even a process that is stuck in native code.
        ctypes.CDLL(None).prctl(_PR_SET_PDEATHSIG, signal.SIGKILL)
    else:
        threading.Thread(target=_poll_parent, args=(parent,), daemon=True).start()
    if os.getppid() != parent:
        os._exit(1)


def _poll_parent(parent: int) -> None:
    while os.getppid() == parent:
        time.sleep(0.2)
    os._exit(1)


def main() -> None:
    channel_fd, arena_fd, parent, *progress_fd = map(int, sys.argv[1:-1])
    del sys.argv[1:]
    _exit_with_parent(parent)
    faulthandler.enable()  # A crash in native code or a hang leaves the model's Python stack in the log.
    faulthandler.register(HUNG_SIGNAL, chain=True)  # After the dump, the signal's default action ends the process.
    if hasattr(os, "SCHED_BATCH"):
        # On a shared core, waking the worker then does not preempt the front, which goes on to fill the next batch.
        with contextlib.suppress(OSError):
            os.sched_setscheduler(0, os.SCHED_BATCH, os.sched_param(0))
    # A service manager signals every process of a service; the front decides when a worker stops.
    for number in (signal.SIGINT, signal.SIGTERM):
        usual = signal.signal(number, lambda *_: None)
        # A forked child gets the usual handler back, since a process pool signals its processes and waits for them.
        os.register_at_fork(after_in_child=functools.partial(signal.signal, number, usual))
    os.set_inheritable(arena_fd, False)
    os.set_inheritable(channel_fd, False)
    with socket.socket(fileno=channel_fd) as connection, contextlib.suppress(ConnectionResetError, BrokenPipeError):
        forks.close_channel_after_fork(connection)
        if progress_fd:
            from inferry.workers.shared import SharedWorkerLoop

            SharedWorkerLoop(connection, CopyOnWriteInputs(arena_fd), Progress(*progress_fd)).serve()
        else:
            WorkerLoop(connection, CopyOnWriteInputs(arena_fd)).serve()


if __name__ == "__main__":
    main()
