"""Atomic changes on disk. A crash or a full disk leaves the old state or the new one, and never a partial one."""

import contextlib
import errno
import fcntl
import os
import secrets
import shutil
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import BinaryIO

from inferry.core.errors import Error, Forbidden, InvalidInput, TooLarge

_STAGING_PREFIX = ".inferry-staging-"
_ERROR_BY_ERRNO: dict[int | None, type[Error]] = {
    **dict.fromkeys((errno.ENOSPC, errno.EDQUOT, errno.EFBIG), TooLarge),
    **dict.fromkeys((errno.EACCES, errno.EPERM, errno.EROFS), Forbidden),
    **dict.fromkeys((errno.ENAMETOOLONG, errno.EILSEQ, errno.EEXIST, errno.ENOTDIR, errno.EISDIR), InvalidInput),
}


@contextlib.contextmanager
def writing(path: Path) -> Iterator[None]:
    """Convert an `OSError` to the matching Inferry error."""
    try:
        yield
    except OSError as error:
        raise _ERROR_BY_ERRNO.get(error.errno, Error)(f"cannot write to {path}: {error.strerror or error}") from None


@contextlib.contextmanager
def replacing(path: Path) -> Iterator[BinaryIO]:
    """Yield a temporary file that replaces `path` once it is complete and synced to the disk."""
    temporary = path.with_name(f".{path.name}.{secrets.token_hex(4)}.tmp")
    try:
        with temporary.open("xb") as file:
            yield file
            file.flush()
            os.fsync(file.fileno())
        with contextlib.suppress(FileNotFoundError):
            shutil.copymode(path, temporary)
        move(temporary, path)
    finally:
        with contextlib.suppress(OSError):
            temporary.unlink()


@contextlib.contextmanager
def staging(parent: Path) -> Iterator[Path]:
    """Yield a hidden folder in `parent`. On exit, remove the folder and whatever is left in it."""
    sweep(parent)
    with contextlib.ExitStack() as stack:
        with locked(parent):  # Otherwise a concurrent `sweep` could remove the folder before it is locked.
            folder = Path(tempfile.mkdtemp(prefix=_STAGING_PREFIX, dir=parent))
            stack.enter_context(locked(folder))
        stack.callback(shutil.rmtree, folder, ignore_errors=True)
        yield folder


def hide(path: Path) -> None:
    """Remove a file or link, or rename a folder for `sweep` to delete. This is atomic and needs no disk space."""
    if path.is_dir() and not path.is_symlink():
        move(path, path.with_name(_STAGING_PREFIX + secrets.token_hex(4)))
    else:
        path.unlink()
        sync(path.parent)


def sweep(parent: Path) -> None:
    """Remove the unlocked staging folders, such as a killed process's, from `parent` and its model folders.

    This waits for the locks of `parent` and the model folders, so the caller must hold none of them.
    """
    for folder in [*parent.glob(f"{_STAGING_PREFIX}*"), *parent.glob(f"[!.]*/{_STAGING_PREFIX}*")]:
        with contextlib.suppress(OSError), locked(folder.parent), locked(folder, fcntl.LOCK_NB):
            shutil.rmtree(folder)


@contextlib.contextmanager
def locked(folder: Path, flags: int = 0) -> Iterator[None]:
    """Lock a folder against other threads and processes. The system releases the lock if its holder dies."""
    with _opened(folder) as descriptor:
        try:
            fcntl.flock(descriptor, fcntl.LOCK_EX | flags)
        except OSError:
            if flags:  # A blocking lock fails only on a network file system that cannot lock a folder.
                raise
        yield


def move(source: Path, target: Path) -> None:
    source.replace(target)
    sync(target.parent)


def sync(path: Path) -> None:
    with _opened(path) as descriptor:
        os.fsync(descriptor)


@contextlib.contextmanager
def _opened(path: Path) -> Iterator[int]:
    descriptor = os.open(path, os.O_RDONLY)
    try:
        yield descriptor
    finally:
        os.close(descriptor)
