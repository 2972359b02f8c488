"""The orphan reaper: a small process that kills what a model has started, once its worker or the server has exited.

The server cannot do that after SIGKILL. This file is run as a script, with the standard library alone. Its standard
input has a line `+ PID MARK` for each worker that starts, `- PID` for each that ends, and a last line `end`.
"""

import contextlib
import os
import select
import signal
import sys

#: A process may fork between the search and the signal.
_MAX_SEARCHES = 20
_PARENT_POLL_S = 0.5


def main(server: int, leftovers: str) -> None:
    for number in (signal.SIGINT, signal.SIGTERM, signal.SIGHUP):
        signal.signal(number, signal.SIG_IGN)
    marks: dict[int, bytes] = {}
    unread = b""
    while True:
        if not select.select([0], [], [], _PARENT_POLL_S)[0]:
            if os.getppid() == server:
                continue
            break  # The server has ended, and a process that it forked holds the pipe open.
        if not (data := os.read(0, 65536)):
            break
        *lines, unread = (unread + data).split(b"\n")
        if b"end" in lines:
            leftovers = ""  # The server removes these folders itself.
            break
        ended = {}
        for verb, pid, *mark in map(bytes.split, lines):
            if verb == b"+":
                marks[int(pid)] = mark[0]
            elif int(pid) in marks:
                ended[int(pid)] = marks.pop(int(pid))
        _kill_descendants(ended)
    _kill_descendants(marks)
    if leftovers:
        import glob
        import shutil

        for folder in glob.glob(f"{glob.escape(leftovers)}*"):  # noqa: PTH207
            shutil.rmtree(folder, ignore_errors=True)


def _kill_descendants(marks: dict[int, bytes]) -> None:
    killed: set[int] = set()
    for _ in range(_MAX_SEARCHES if marks and sys.platform == "linux" else 0):
        if not (found := _descendants(marks) - killed):
            break
        killed |= found
        for pid in found:
            with contextlib.suppress(OSError):
                os.kill(pid, signal.SIGKILL)
    for worker in marks:
        with contextlib.suppress(OSError):
            os.killpg(worker, signal.SIGKILL)


def _descendants(marks: dict[int, bytes]) -> set[int]:
    """Return the processes that are in a worker's session or have its mark, and all their descendants."""
    found, parents = set(), {}
    for pid in (int(name) for name in os.listdir("/proc") if name.isdigit()):  # noqa: PTH208
        with contextlib.suppress(OSError, ValueError):
            _, parent, _, session = _read(pid, "stat").rpartition(b")")[2].split()[:4]
            parents[pid] = int(parent)
            if int(session) in marks or not set(marks.values()).isdisjoint(_read(pid, "environ").split(b"\0")):
                found.add(pid)
    while children := {pid for pid, parent in parents.items() if parent in found} - found:
        found |= children
    return found


def _read(pid: int, name: str) -> bytes:
    with open(f"/proc/{pid}/{name}", "rb") as file:  # noqa: PTH123
        return file.read()


if __name__ == "__main__":
    main(int(sys.argv[1]), sys.argv[2])
