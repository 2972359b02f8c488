"""Writing so that a crash or a full disk leaves the old or the new, and never a part."""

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

_STAGING = ".inferry-staging-"
_CAUSES: dict[int | None, type[Error]] = {
    **dict.fromkeys((errno.ENOSPC, errno.EDQUOT, errno.EFBIG), TooLarge),
    **dict.fromkeys((errno.EACCES, errno.EPERM, errno.EROFS), Forbidden),
    **dict.fromkeys((errno.ENAMETOOLONG, errno.EILSEQ, errno.EEXIST, errno.ENOTDIR, errno.EISDIR), InvalidInput),
}


@contextlib.contextmanager
def writing(place: Path) -> Iterator[None]:
    """Gives the disk's refusals as our own errors."""
    try:
        yield
    except OSError as error:
        raise _CAUSES.get(error.errno, Error)(f"cannot write to {place}: {error.strerror or error}") from None


@contextlib.contextmanager
def replacing(path: Path) -> Iterator[BinaryIO]:
    """A file that takes the place of `path` once it is whole and on the disk."""
    draft = path.with_name(f".{path.name}.{secrets.token_hex(4)}.tmp")
    try:
        with draft.open("xb") as file:
            yield file
            file.flush()
            os.fsync(file.fileno())
        with contextlib.suppress(FileNotFoundError):
            shutil.copymode(path, draft)
        move(draft, path)
    finally:
        with contextlib.suppress(OSError):
            draft.unlink()


@contextlib.contextmanager
def staging(parent: Path) -> Iterator[Path]:
    """A hidden folder on `parent`'s file system, which goes with what is left in it."""
    sweep(parent)
    with contextlib.ExitStack() as stack:
        with locked(parent):  # Or another's sweep could take it before it is held.
            folder = Path(tempfile.mkdtemp(prefix=_STAGING, dir=parent))
            stack.enter_context(locked(folder))
        stack.callback(shutil.rmtree, folder, ignore_errors=True)
        yield folder


def hide(path: Path) -> None:
    """Gone at once, needing no room on the disk: a folder then waits for `sweep`. Of a link, only the link goes."""
    if path.is_dir() and not path.is_symlink():
        move(path, path.with_name(_STAGING + secrets.token_hex(4)))
    else:
        path.unlink()
        sync(path.parent)


def sweep(parent: Path) -> None:
    """Remove the staging folders that nobody holds, such as a killed process's, from it and from its models.

    It waits for the locks of those, so its caller must hold none.
    """
    for folder in [*parent.glob(f"{_STAGING}*"), *parent.glob(f"[!.]*/{_STAGING}*")]:
        with contextlib.suppress(OSError), locked(folder.parent), locked(folder, fcntl.LOCK_NB):
            shutil.rmtree(folder)


@contextlib.contextmanager
def locked(folder: Path, flags: int = 0) -> Iterator[None]:
    """Among threads and among processes. The system lets go of it when its holder dies."""
    with _opened(folder) as descriptor:
        try:
            fcntl.flock(descriptor, fcntl.LOCK_EX | flags)
        except OSError:
            if flags:  # Otherwise it is a network file system that cannot lock a folder.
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
