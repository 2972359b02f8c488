"""Remembers listings in memory and in the cache, so that a store that fails looks like one that has not changed."""

import contextlib
import math
import os
import tempfile
import threading
import time
from collections.abc import Callable
from concurrent.futures import Future
from pathlib import Path

import msgspec

from inferry.core.logs import logger
from inferry.storage.cache import Cache
from inferry.storage.objects import Files, ObjectInfo, StorageError, StoreUnavailable

#: After a failure the store is left alone for this long, so that each of many look-ups does not wait for a timeout.
_PAUSE_S = 2.0
#: If there is an earlier listing, a new one is awaited for this long, plus a multiple of the slowest recent one.
_PATIENCE_S, _SLOWEST_FACTOR = 5.0, 2


class Listings:
    """The listings of one URL. Its methods may be called from any thread."""

    def __init__(self, cache: Cache, identity: str) -> None:
        self._cache, self._identity = cache, identity
        #: Each listing with the time at which it was taken.
        self._known: dict[str, tuple[Files, float]] = {}
        self._paused_until = 0.0
        self._last_error = ""
        self._slowest_s = 0.0
        #: A listing that nobody waits for any more. Until it has ended, the store is not asked again.
        self._overdue: Future[Files] = Future()
        self._overdue.set_result({})
        self._amending = threading.Lock()

    def get(self, name: str, read: Callable[[], Files], reuse_since: float = math.inf) -> Files:
        """Return `read()`, or if that fails the last listing of this name. With no such listing, raise the error.

        A listing that was taken after the monotonic time `reuse_since` is returned with no request.
        An earlier process's listing is used only if the store is unavailable, so that wrong credentials are reported.
        """
        known, read_at = self._known.get(name, (None, 0.0))
        if known is not None and read_at >= reuse_since:
            return known
        file = self._cache.listing_file(f"{self._identity} {name}")
        try:
            files = self._timed(read)() if known is None else self.read_or(read, known)
        except StoreUnavailable as error:
            if (saved := _load(file)) is None:
                raise
            self._report(error)
            files = known = saved
        if files != known:
            _save(file, files)
        self._known[name] = files, time.monotonic()
        return files

    def read_or(self, read: Callable[[], Files], known: Files) -> Files:
        """Return `read()`, or `known` if that fails or is slow. A failure is logged once, and so is the recovery."""
        if time.monotonic() < self._paused_until or not self._overdue.done():
            return known
        reading = _in_background(self._timed(read))
        try:
            files = reading.result(_PATIENCE_S + _SLOWEST_FACTOR * self._slowest_s)
        except TimeoutError:
            self._overdue = reading
            self._report(StoreUnavailable("the store does not respond"))
            return known
        except StorageError as error:
            self._report(error)
            return known
        if self._last_error:
            self._last_error = ""
            logger.info("the store responds again")
        return files

    def amend(self, name: str, old: Files, new: Files) -> Files:
        """Replace some entries of a listing with a newer reading of them, and return the listing."""
        with self._amending:
            files, read_at = self._known[name]
            if not (old.keys() <= new.keys() and all(files.get(path) == info for path, info in new.items())):
                files = {path: info for path, info in files.items() if path not in old} | dict(new)
                self._known[name] = files, read_at
                _save(self._cache.listing_file(f"{self._identity} {name}"), files)
            return files

    def _timed(self, read: Callable[[], Files]) -> Callable[[], Files]:
        def run() -> Files:
            began_at, files = time.monotonic(), read()
            self._slowest_s = max(0.9 * self._slowest_s, time.monotonic() - began_at)
            return files

        return run

    def _report(self, error: StorageError) -> None:
        if isinstance(error, StoreUnavailable):
            self._paused_until = time.monotonic() + _PAUSE_S
        if self._last_error != str(error):
            self._last_error = str(error)
            logger.error("%s; the last listing is used instead", error)


def _in_background(read: Callable[[], Files]) -> Future[Files]:
    """An executor's thread would hold up the process's exit for as long as the store hangs."""
    future: Future[Files] = Future()

    def run() -> None:
        try:
            future.set_result(read())
        except BaseException as error:
            future.set_exception(error)

    threading.Thread(target=run, name="inferry-listing", daemon=True).start()
    return future


def _load(file: Path) -> Files | None:
    try:
        return msgspec.json.decode(file.read_bytes(), type=dict[str, ObjectInfo])
    except (OSError, msgspec.DecodeError):
        return None


def _save(file: Path, files: Files) -> None:
    """A listing that cannot be saved costs only a start without the store, so an error is ignored."""
    with contextlib.suppress(OSError):
        descriptor, temporary = tempfile.mkstemp(dir=file.parent)
        with os.fdopen(descriptor, "wb") as stream:
            stream.write(msgspec.json.encode(files))
        Path(temporary).replace(file)
