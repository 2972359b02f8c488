"""The folder of downloaded files, which any number of processes may share.

Invariants:
- An entry is a folder that is named after the listing of its files. Changed objects therefore make a new entry.
- An entry is downloaded under a partial name, and renamed when every file has been checked and synced.
- Its downloader holds an exclusive `flock` on it, and each user a shared one. The system releases a dead process's.
- Entries are created, locked, renamed and removed only under the lock of the whole cache. A locked one is not removed.
"""

import concurrent.futures
import contextlib
import fcntl
import hashlib
import os
import re
import shutil
import stat
import threading
import time
import weakref
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import IO, Protocol

import msgspec

from inferry.core.errors import LoadError, show
from inferry.core.logs import logger
from inferry.storage.objects import CacheFull, Files, ObjectInfo, RequestCancelled, StorageError, UnsafeKey
from inferry.storage.urls import is_safe_path

MAX_BYTES = 50 << 30
_PARTIAL = ".partial"
#: An entry's name ends in its size, so that the size of the cache can be summed without reading the entries.
_ENTRY = re.compile(rf"[0-9a-f]{{32}}-(?P<size>\d+)(?P<partial>\{_PARTIAL})?")
_BLOCK_BYTES = 4096
_PARALLEL_DOWNLOADS = 8
_LOGGED_BYTES = 10 << 20
_LISTING_TTL_S = 90 * 86_400


class Store(Protocol):
    """A place that objects are downloaded from, such as a bucket."""

    @property
    def identity(self) -> str:
        """A text that tells this store from all others."""

    def download(self, info: ObjectInfo, file: IO[bytes], is_cancelled: Callable[[], bool]) -> None: ...


class Source(Protocol):
    """The address of a model's files in a store. Messages show its `str`."""

    @property
    def key(self) -> str: ...


class Lease:
    """Keeps an entry in the cache until this object is garbage-collected."""

    def __init__(self, folder: Path, descriptor: int, source: str, files: Files) -> None:
        self.folder, self.source, self.files = folder, source, files
        self._descriptor = descriptor
        weakref.finalize(self, _release, descriptor).atexit = False

    def __repr__(self) -> str:
        return f"Lease({self.folder.name})"

    def exists(self) -> bool:
        """Return whether the entry is still there, which it is unless a user has deleted it."""
        try:
            return os.path.samestat(os.fstat(self._descriptor), self.folder.stat())
        except OSError:
            return False


#: This process's leases, by folder. All users of an entry share one, and so one file descriptor.
_leases: weakref.WeakValueDictionary[Path, Lease] = weakref.WeakValueDictionary()
_leases_lock = threading.Lock()


def is_leased(path: Path) -> bool:
    """Return whether a path is inside an entry that this process uses."""
    return any(folder in _leases for folder in path.parents)


class Cache:
    """Downloads sets of objects under a size limit. Its methods block, and may be called from any thread."""

    def __init__(self, folder: Path | None = None, max_bytes: int | None = None) -> None:
        """The defaults come from the environment. Raises `LoadError` if the folder cannot be made private."""
        home = Path(os.environ.get("XDG_CACHE_HOME") or "~/.cache", "inferry")
        folder = folder or Path(os.environ.get("INFERRY_CACHE_DIR") or home)
        self._max_bytes = max_bytes or _limit_from_environment()
        self._closed = threading.Event()
        # The given folder may be a shared volume, so the private one is inside it.
        self._folder = Path(os.path.expanduser(folder)).absolute() / "downloads"  # noqa: PTH111
        with self._disk_errors():
            self._prepare()
            for listing in (self._folder / "listings").iterdir():
                with contextlib.suppress(FileNotFoundError):
                    if time.time() - listing.stat().st_mtime > _LISTING_TTL_S:
                        listing.unlink()

    def fetch(self, store: Store, source: Source, files: Files) -> Lease:
        """Return an entry that has these objects at these paths, and download it if need be. Raises `LoadError`."""
        for path in files:
            if not is_safe_path(path):
                raise UnsafeKey(f"cannot download {source}: the key {show(files[path].key)} is not a safe path")
        digest = hashlib.sha256(msgspec.json.encode([store.identity, sorted(files.items())])).hexdigest()
        size = sum((info.size // _BLOCK_BYTES + 1) * _BLOCK_BYTES for info in files.values())
        entry, origin = self._folder / f"{digest[:32]}-{size}", f"{store.identity}/{source.key}"
        if (lease := _leases.get(entry)) is not None and lease.exists():
            return lease
        with self._disk_errors():
            while (claim := self._claim(entry, files, size, source)) is None:  # Another download of it is under way.
                if self._closed.wait(0.05):
                    raise RequestCancelled(f"the download of {source} was cancelled")
            descriptor, is_complete = claim
            lease = Lease(entry, descriptor, origin, files)
            if not is_complete:
                if size >= _LOGGED_BYTES:
                    logger.info("downloading %s (%d MB)", source, size >> 20)
                self._complete(store, lease, descriptor)
        with _leases_lock:
            _leases[entry] = lease
        return lease

    def listing_file(self, identity: str) -> Path:
        """Return where a listing is kept, for a start while its store is down."""
        return self._folder / "listings" / hashlib.sha256(identity.encode()).hexdigest()

    def close(self) -> None:
        """Cancel the downloads, so that a server that stops does not wait for them."""
        self._closed.set()

    def is_closed(self) -> bool:
        return self._closed.is_set()

    def _prepare(self) -> None:
        for folder in (self._folder.parent, self._folder):
            folder.mkdir(mode=0o700, parents=True, exist_ok=True)
        status = self._folder.lstat()
        if status.st_uid != os.geteuid() or not stat.S_ISDIR(status.st_mode):  # Its owner could replace a model's code.
            raise LoadError(f"the cache {self._folder} is a link or belongs to another user; set INFERRY_CACHE_DIR")
        if stat.S_IMODE(status.st_mode) != 0o700:
            self._folder.chmod(0o700)
        (self._folder / "listings").mkdir(exist_ok=True)

    def _claim(self, entry: Path, files: Files, size: int, source: Source) -> tuple[int, bool] | None:
        """Lock the entry, or else a new partial one. Return the descriptor, and whether the entry is complete."""
        self._prepare()  # A user may have deleted the cache.
        with _locked(self._folder):
            # An entry that has been altered is downloaded again, unless the model that altered it is still running.
            if entry.exists() and (all(_is_intact(entry / path, files[path]) for path in files) or not _remove(entry)):
                os.utime(entry)
                return _lock(entry, fcntl.LOCK_SH), True
            if (partial := entry.with_suffix(_PARTIAL)).exists() and not _remove(partial):
                return None
            self._make_room(size, source)
            partial.mkdir(mode=0o700)
            return _lock(partial, fcntl.LOCK_EX), False

    def _make_room(self, size: int, source: Source) -> None:
        """Remove abandoned downloads, and then the least recently used entries until `size` more bytes fit."""
        names = [match for name in os.listdir(self._folder) if (match := _ENTRY.fullmatch(name))]  # noqa: PTH208
        names = [name for name in names if not (name["partial"] and _remove(self._folder / name[0]))]
        sizes = {self._folder / name[0]: int(name["size"]) for name in names}
        used, free = sum(sizes.values()), shutil.disk_usage(self._folder).free
        room = min(self._max_bytes - used, free)
        if room >= size:
            return
        unused = []
        for entry in sorted(sizes, key=lambda entry: entry.stat().st_mtime_ns):
            if room < size and not _is_locked(entry):
                unused.append(entry)
                room, used, free = room + sizes[entry], used - sizes[entry], free + sizes[entry]
        if room < size:  # Nothing is removed for a download that cannot fit.
            limit = f"the cache's limit is {_megabytes(self._max_bytes)}, of which {_megabytes(used)} are in use"
            cause = f"the disk of {self._folder} has room for {_megabytes(free)}; set INFERRY_CACHE_DIR"
            cause = f"{limit}; raise --max-cache-mb or INFERRY_MAX_CACHE_MB" if used + size > self._max_bytes else cause
            kind = CacheFull if size <= min(self._max_bytes, used + free) else StorageError
            raise kind(f"cannot download {source}: it has {_megabytes(size)}, and {cause}")
        for entry in unused:
            _remove(entry)

    def _complete(self, store: Store, lease: Lease, descriptor: int) -> None:
        partial = lease.folder.with_suffix(_PARTIAL)
        try:
            self._fill(store, lease, partial)
            for folder, _, _ in os.walk(partial):
                with _opened(Path(folder)) as opened:
                    os.fsync(opened)
            with _locked(self._folder):
                partial.rename(lease.folder)
                fcntl.flock(descriptor, fcntl.LOCK_SH)
        except BaseException:
            with contextlib.suppress(OSError), _locked(self._folder):
                shutil.rmtree(partial)
            raise

    def _fill(self, store: Store, lease: Lease, partial: Path) -> None:
        """Objects that an entry of the same source has are copied, so that a small edit is a small download."""
        with _leases_lock:
            related = [each for each in _leases.values() if each.source == lease.source]
        copies = {info: each.folder / path for each in related for path, info in each.files.items()}
        failed = threading.Event()

        def is_cancelled() -> bool:
            return failed.is_set() or self._closed.is_set()

        def write(path: str) -> None:
            info, target = lease.files[path], partial / path
            try:
                target.parent.mkdir(parents=True, exist_ok=True)
                file = target.open("xb")
            except (FileExistsError, NotADirectoryError):
                raise UnsafeKey(f"the key {show(info.key)} and another cannot both be files; rename one") from None
            with file:
                if info in copies and _is_intact(copies[info], info):
                    with copies[info].open("rb") as original:
                        shutil.copyfileobj(original, file)
                else:
                    store.download(info, file, is_cancelled)
                file.flush()
                os.utime(file.fileno(), (info.modified_at, info.modified_at))
                os.fsync(file.fileno())

        with concurrent.futures.ThreadPoolExecutor(_PARALLEL_DOWNLOADS, "inferry-download") as pool:
            try:
                for done in concurrent.futures.as_completed([pool.submit(write, path) for path in lease.files]):
                    done.result()
            except BaseException:
                failed.set()
                pool.shutdown(cancel_futures=True)
                raise

    @contextlib.contextmanager
    def _disk_errors(self) -> Iterator[None]:
        try:
            yield
        except OSError as error:
            cause = f"{error.strerror or error}; INFERRY_CACHE_DIR chooses its folder"
            raise StorageError(f"cannot write to the cache {self._folder}: {cause}") from None


def _limit_from_environment() -> int:
    if not (text := os.environ.get("INFERRY_MAX_CACHE_MB")):
        return MAX_BYTES
    if not (text.isdecimal() and int(text)):
        raise LoadError(f"INFERRY_MAX_CACHE_MB: expected a whole number above 0, got {show(text)}")
    return int(text) << 20


def _megabytes(size: int) -> str:
    return f"{size / (1 << 20):,.1f} MB"


def _is_intact(file: Path, info: ObjectInfo) -> bool:
    """A downloaded file has its object's date, which any write to the file replaces."""
    try:
        status = file.stat()
    except OSError:
        return False
    return (status.st_size, int(status.st_mtime)) == (info.size, info.modified_at)


def _remove(entry: Path) -> bool:
    """Remove an entry unless it is locked. It is renamed first, so that a crash leaves no incomplete entry."""
    if _is_locked(entry):
        return False
    shutil.rmtree(entry.rename(entry.with_suffix(_PARTIAL)))
    return True


def _is_locked(entry: Path) -> bool:
    try:
        os.close(_lock(entry, fcntl.LOCK_EX | fcntl.LOCK_NB))
    except BlockingIOError:
        return True
    return False


def _lock(folder: Path, operation: int) -> int:
    """Return a descriptor that holds the lock until it is closed."""
    with _opened(folder) as descriptor:
        fcntl.flock(descriptor, operation)
        return os.dup(descriptor)


def _release(descriptor: int) -> None:
    with contextlib.suppress(OSError):
        os.utime(descriptor)  # An entry counts as used until its last user lets go of it.
    os.close(descriptor)


@contextlib.contextmanager
def _locked(folder: Path) -> Iterator[None]:
    with _opened(folder) as descriptor:
        fcntl.flock(descriptor, fcntl.LOCK_EX)
        yield


@contextlib.contextmanager
def _opened(folder: Path) -> Iterator[int]:
    descriptor = os.open(folder, os.O_RDONLY | os.O_DIRECTORY)
    try:
        yield descriptor
    finally:
        os.close(descriptor)
