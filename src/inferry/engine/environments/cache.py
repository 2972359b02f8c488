"""The folder in which built and unpacked environments are kept, each under a key that is derived from its content.

Invariants:
- An environment appears in one rename, so a folder that has a key for its name is complete.
- One thread at a time, among all servers, fills a key. The others wait, and then use its result.
"""

import contextlib
import fcntl
import os
import threading
import time
from collections.abc import Callable, Iterator
from pathlib import Path

from inferry.core.errors import LoadError
from inferry.core.logs import Named, logger
from inferry.repository import disk

_KEY_LENGTH = 24
_REPORT_INTERVAL_S = 30.0
POLL_INTERVAL_S = 0.1


class Cancelled(Exception):
    """The environment is no longer needed."""


class Progress:
    """Connects the thread that prepares an environment to the log, and to the task that waits for it."""

    def __init__(self, model: str) -> None:
        self._model = Named(model)
        self._started_at = self._reported_at = time.monotonic()
        self._is_cancelled = threading.Event()

    @property
    def elapsed_s(self) -> float:
        return time.monotonic() - self._started_at

    def report(self, message: str) -> None:
        self._reported_at = time.monotonic()
        logger.info("model %s: %s", self._model, message)

    def cancel(self) -> None:
        self._is_cancelled.set()

    def checkpoint(self) -> None:
        """Raise `Cancelled` if the work should stop. After a long silence, report that it continues."""
        if self._is_cancelled.is_set():
            raise Cancelled
        if time.monotonic() - self._reported_at > _REPORT_INTERVAL_S:
            self.report(f"still preparing its environment, after {self.elapsed_s:.0f} s")


def find_or_create(digest: str, create: Callable[[Path], None], progress: Progress) -> Path:
    """Return the cached environment. If there is none, `create` makes it at a path in a private, temporary folder."""
    home = os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache")  # noqa: PTH111
    cache = Path(home, "inferry", "environments").absolute()
    target = cache / digest[:_KEY_LENGTH]
    try:
        if not target.is_dir():
            cache.mkdir(mode=0o700, parents=True, exist_ok=True)
            with _locked(target.with_suffix(".lock"), progress):
                if not target.is_dir():
                    with disk.staging(cache) as scratch:
                        create(scratch / "environment")
                        disk.move(scratch / "environment", target)
                    progress.report(f"its environment is ready after {progress.elapsed_s:.1f} s: {target}")
                    return target
    except OSError as error:
        raise LoadError(
            f"its environment cannot be stored in {cache}: {error.strerror or error}. XDG_CACHE_HOME moves that folder"
        ) from None
    progress.report(f"using the cached environment {target}")
    return target


@contextlib.contextmanager
def _locked(path: Path, progress: Progress) -> Iterator[None]:
    """Hold a file's lock, which the system releases if the process dies. Polling lets the wait be cancelled."""
    with path.open("a") as file:
        has_waited = False
        while True:
            try:
                fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
                break
            except BlockingIOError:
                if not has_waited:
                    progress.report("waiting for the same environment, which another model or server is preparing")
                has_waited = True
                progress.checkpoint()
                time.sleep(POLL_INTERVAL_S)
        yield
