"""Sets up a worker process: its signals, its shared memory, and its end with its parent.

Started as `python -m inferry.workers.child CHANNEL_FD ARENA_FD PARENT_PID`.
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
from inferry.workers import forks
from inferry.workers.copy_on_write import CopyOnWriteInputs
from inferry.workers.worker import WorkerLoop

_PR_SET_PDEATHSIG = 1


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
    faulthandler.enable()  # A crash in native code leaves the model's Python stack in the log.
    faulthandler.register(HUNG_SIGNAL, chain=True)  # So does a hang. The signal's default action then ends the process.
    if hasattr(os, "SCHED_BATCH"):
        # On a shared core, being woken then does not interrupt the front, which reads on and fills the next batch.
        with contextlib.suppress(OSError):
            os.sched_setscheduler(0, os.SCHED_BATCH, os.sched_param(0))
    # A service manager signals every process of a service; the front decides when a worker stops.
    for number in (signal.SIGINT, signal.SIGTERM):
        usual = signal.signal(number, lambda *_: None)
        # But a pool that the model forks ends its processes with a signal, and waits for them.
        os.register_at_fork(after_in_child=functools.partial(signal.signal, number, usual))
    os.set_inheritable(arena_fd, False)
    os.set_inheritable(channel_fd, False)
    with socket.socket(fileno=channel_fd) as connection, contextlib.suppress(ConnectionResetError, BrokenPipeError):
        forks.keep_children_off(connection)
        WorkerLoop(connection, CopyOnWriteInputs(arena_fd)).serve()


if __name__ == "__main__":
    main()
