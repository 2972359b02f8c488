"""The front's end of the orphan reaper, which makes sure that no process that a model starts outlives its worker."""

import contextlib
import os
import secrets
import subprocess
import sys
from pathlib import Path

from inferry.core.settings import inheritable_environment

_SCRIPT = Path(__file__).with_name("orphan_reaper_process.py")
#: A process that starts a session of its own still inherits this variable, whose value differs for each worker.
_MARK_VARIABLE = "INFERRY_WORKER_MARK"


def new_mark() -> dict[str, str]:
    """Return a unique environment variable for one child process, by which its descendants can be found."""
    return {_MARK_VARIABLE: secrets.token_hex(8)}


class OrphanReaper:
    """Controls the reaper process, which starts with the first worker, and again with a later one if it has died."""

    def __init__(self, leftovers: str = "") -> None:
        """If the server is killed, the folders whose paths begin with `leftovers` are removed."""
        self._leftovers = leftovers
        self._process: subprocess.Popen[bytes] | None = None
        self._marks: dict[int, str] = {}

    @property
    def pids(self) -> list[int]:
        """The ids of all the server's child processes."""
        return [*self._marks, *([self._process.pid] if self._process is not None else [])]

    def watch(self, pid: int, mark: dict[str, str]) -> None:
        self._marks[pid] = f"{_MARK_VARIABLE}={mark[_MARK_VARIABLE]}"
        unreported = [pid]
        if self._process is None or self._process.poll() is not None:
            self.close()
            self._process, unreported = _start(self._leftovers), list(self._marks)
        for each in unreported:
            self._send(f"+ {each} {self._marks[each]}")

    def clean_up_after(self, pid: int) -> None:
        """Kill the descendants of a worker that has exited."""
        self._marks.pop(pid, None)
        self._send(f"- {pid}")

    def close(self) -> None:
        """Block until the reaper process has killed the remaining descendants and exited."""
        process, self._process = self._process, None
        if process is not None:
            with contextlib.suppress(OSError):
                process.communicate(b"end\n")

    def _send(self, line: str) -> None:
        if self._process is not None and self._process.stdin is not None:
            with contextlib.suppress(OSError):
                self._process.stdin.write(f"{line}\n".encode())


def _start(leftovers: str) -> "subprocess.Popen[bytes]":
    process = subprocess.Popen(
        [sys.executable, "-I", "-S", _SCRIPT, str(os.getpid()), leftovers],
        bufsize=0,
        stdin=subprocess.PIPE,
        stdout=subprocess.DEVNULL,
        stderr=subprocess.DEVNULL,
        env=inheritable_environment(),
        start_new_session=True,
    )
    assert process.stdin is not None
    os.set_blocking(process.stdin.fileno(), False)
    return process
