"""A private copy of a version's files, from which a worker can still be started when the originals no longer load.

The files are copied in the background into one unnamed temporary file, which disappears with the process. They
are unpacked into a folder only when they are needed.
"""

import contextlib
import mmap
import os
import resource
import secrets
import shutil
import stat
import tempfile
import threading
import weakref
from pathlib import Path
from typing import NamedTuple

from msgspec.structs import replace

from inferry.core.errors import LoadError
from inferry.core.settings import ModelSpec
from inferry.repository.files import Fingerprint, files_of, is_code_or_weights, is_ignored, names_in, stamp_of
from inferry.storage.cache import is_leased

#: Unlike /tmp, this folder is on a disk on most hosts, and not in memory.
_LARGE_TEMPORARY_FILES = "/var/tmp"
_CHUNK_BYTES = 16 << 20
#: Each copy holds a file descriptor, and thousands of models must leave enough of those for connections.
_MAX_DESCRIPTOR_SHARE = 0.25
_copies: "weakref.WeakSet[LastGoodCopy]" = weakref.WeakSet()
_FOLDER_PREFIX = f"inferry-last-good-{secrets.token_hex(4)}-"


class _Entry(NamedTuple):
    """The position and status of one file in the archive."""

    #: The path is relative to the folder that contains the model's file or folder.
    path: Path
    offset: int
    status: os.stat_result


class LastGoodCopy:
    """A copy of one version's files. Its disk space is freed when the object is garbage-collected."""

    def __init__(self, spec: ModelSpec, files: Fingerprint) -> None:
        self._spec = spec
        self._archive = _Archive(spec, files)
        self._unpack_lock = threading.Lock()
        self._unpacked: ModelSpec | None = None
        weakref.finalize(self, self._archive.discard).atexit = False

    def unpack(self) -> ModelSpec:
        """Return a spec that points to the unpacked copy. This blocks, and raises `LoadError` if the copy failed."""
        with self._unpack_lock:
            if self._unpacked is None:
                try:
                    self._unpacked = self._unpack()
                except OSError as error:
                    raise LoadError(f"its last good copy cannot be unpacked: {error.strerror}") from None
            return self._unpacked

    def _unpack(self) -> ModelSpec:
        spec, root = self._spec, _root_of(self._spec)
        target = Path(tempfile.mkdtemp(prefix=_FOLDER_PREFIX, dir=_temporary_folder()))
        remove = weakref.finalize(self, shutil.rmtree, target, ignore_errors=True)
        try:
            self._archive.unpack_into(target)
        except BaseException:
            remove()
            raise
        # A model may also read files that were not copied, such as its neighbours and dotfiles, so link to them.
        for folder in {root, Path(spec.folder or root), spec.directory}:
            for original in map(folder.joinpath, names_in(folder)):
                link = target / original.relative_to(root)
                is_excluded = folder == root or (is_ignored(original.name) and original.name != "__pycache__")
                if is_excluded and not os.path.lexists(link):
                    link.symlink_to(original)
        file = target / Path(spec.file).relative_to(root)
        return replace(spec, file=str(file), folder=spec.folder and str(target / Path(spec.folder).name))


def keep_copy(spec: ModelSpec, files: Fingerprint) -> LastGoodCopy | None:
    """Start a copy, or return `None` if the version's files cannot change, as on a read-only mount.

    A download needs no copy either, since changed objects are downloaded to another folder.
    """
    limit, _ = resource.getrlimit(resource.RLIMIT_NOFILE)
    if is_leased(Path(spec.file)) or 0 <= limit <= len(_copies) / _MAX_DESCRIPTOR_SHARE:
        return None
    with contextlib.suppress(OSError):
        if files and spec.runtime != "remote" and not os.statvfs(spec.file).f_flag & os.ST_RDONLY:
            _copies.add(copy := LastGoodCopy(spec, files))
            return copy
    return None


def unpacked_folders() -> str:
    """Return the path prefix of this process's unpacked copies, so that they can be removed after a SIGKILL."""
    return str(Path(_temporary_folder(), _FOLDER_PREFIX))


class _Archive:
    """An unnamed temporary file into which a background thread copies a version's files."""

    def __init__(self, spec: ModelSpec, files: Fingerprint) -> None:
        self._size = sum(size for size, _, _ in files.values())
        self._descriptor: int | None = None
        self._entries: list[_Entry] = []
        self._failure_reason = "it was not finished"
        self._is_discarded = False
        self._copy_thread = threading.Thread(target=self._fill, args=(spec, files), name="inferry-copy", daemon=True)
        self._copy_thread.start()

    def unpack_into(self, target: Path) -> None:
        self._copy_thread.join()
        if self._descriptor is None:
            raise LoadError(f"it has no last good copy, since {self._failure_reason}")
        for path, offset, status in self._entries:
            (target / path).parent.mkdir(parents=True, exist_ok=True)
            with (target / path).open("wb") as file:
                self._copy(self._descriptor, offset, file.fileno(), 0, status.st_size)
            (target / path).chmod(stat.S_IMODE(status.st_mode))
            os.utime(target / path, ns=(status.st_atime_ns, status.st_mtime_ns))

    def discard(self) -> None:
        """Free the archive from any thread. Freeing gigabytes is slow, so a large archive closes in the background."""
        self._is_discarded = True
        if self._size < _CHUNK_BYTES and not self._copy_thread.is_alive():
            self._close()
        else:
            threading.Thread(target=self._close, name="inferry-copy", daemon=True).start()

    def _close(self) -> None:
        self._copy_thread.join()
        if self._descriptor is not None:
            os.close(self._descriptor)

    def _fill(self, spec: ModelSpec, files: Fingerprint) -> None:
        try:
            if 2 * self._size > shutil.disk_usage(folder := _temporary_folder()).free:
                raise LoadError(f"{folder} has too little room; set TMPDIR to a larger folder")
            with tempfile.TemporaryFile(dir=folder) as archive:
                self._append_files(spec, files, archive.fileno())
                self._descriptor = os.dup(archive.fileno())
        except (OSError, ValueError, LoadError) as error:
            self._failure_reason = str(error)

    def _append_files(self, spec: ModelSpec, files: Fingerprint, archive: int) -> None:
        root, offset, uncopied = _root_of(spec), 0, set(files)
        for name, path in files_of(spec):
            if name not in uncopied:
                continue
            with path.open("rb") as file:
                status = os.fstat(file.fileno())
                self._copy(file.fileno(), 0, archive, offset, status.st_size)
                if stamp_of(os.fstat(file.fileno())) == files[name]:
                    uncopied.remove(name)
            self._entries.append(_Entry(path.relative_to(root), offset, status))
            # A file system can share the blocks of a range only if the range starts at a block boundary.
            offset += -(-status.st_size // mmap.PAGESIZE) * mmap.PAGESIZE
        # As during a load, only code and weights must be unchanged. The model itself may write to any other file.
        for name in uncopied:
            if is_code_or_weights(name, spec):
                raise LoadError(f"{name.partition('/')[2]} changed before it was copied")

    def _copy(self, source: int, source_at: int, target: int, target_at: int, size: int) -> None:
        done = 0
        while done < size:
            if self._is_discarded:
                raise LoadError("it was discarded")
            count = min(_CHUNK_BYTES, size - done)
            try:  # This makes a reflink where it can. It needs Linux, and usually a single file system.
                copied = os.copy_file_range(source, target, count, source_at + done, target_at + done)
            except (AttributeError, OSError):
                copied = os.pwrite(target, os.pread(source, min(count, 1 << 20), source_at + done), target_at + done)
            if not copied:
                break
            done += copied


def _root_of(spec: ModelSpec) -> Path:
    return Path(spec.folder or spec.file).parent


def _temporary_folder() -> str:
    is_usable = "TMPDIR" not in os.environ and os.access(_LARGE_TEMPORARY_FILES, os.W_OK)
    return _LARGE_TEMPORARY_FILES if is_usable else os.environ.get("TMPDIR") or "/tmp"
