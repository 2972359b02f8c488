"""Lets a command read and write URLs through local files."""

import contextlib
import shutil
import tempfile
from collections.abc import Iterator
from pathlib import Path

from inferry.core.errors import Error, InvalidInput, Unsupported
from inferry.storage.bucket import Bucket
from inferry.storage.cache import Cache
from inferry.storage.objects import AccessDenied, NoSuchObject, StorageError
from inferry.storage.urls import StorageUrl


@contextlib.contextmanager
def downloaded(source: StorageUrl | Path) -> Iterator[Path]:
    """Yield the cached copy of an object or of a prefix. A local path is yielded as it is."""
    if isinstance(source, Path):
        yield source
        return
    bucket = Bucket(source)
    try:
        files = {source.name: bucket.describe(source.key)} if source.key else {}
    except NoSuchObject:
        if source.provider == "http":
            raise
        files = {}
    if not any(info.size for info in files.values()) and source.provider != "http":  # It may be a folder's marker.
        files = {f"{source.name}/{path}": info for path, info in bucket.list_all(source.key).items()} or files
    if not files:
        raise NoSuchObject(f"cannot read {source}: there is no such object, and none under that prefix")
    lease = Cache().fetch(bucket, source, files)
    try:
        yield lease.folder / source.name
    except InvalidInput as error:
        raise InvalidInput(str(error).replace(str(lease.folder), str(source.parent))) from None


@contextlib.contextmanager
def uploaded(*targets: StorageUrl | Path) -> Iterator[list[Path]]:
    """Yield a local path for each target. If the block succeeds, its files replace the objects, in this order.

    A local target is yielded as it is. An object whose file the block does not leave is deleted. If an upload fails,
    the files are kept, and the error says where.
    """
    remote = {target: _open_target(target) for target in targets if isinstance(target, StorageUrl)}
    with contextlib.ExitStack() as cleanup:
        files = {}
        for target in remote:
            files[target] = Path(tempfile.mkdtemp(prefix="inferry-upload-"), target.name)
            cleanup.callback(shutil.rmtree, files[target].parent, ignore_errors=True)
        yield [target if isinstance(target, Path) else files[target] for target in targets]
        try:
            for target, (bucket, exists) in remote.items():
                if files[target].exists():
                    bucket.upload(target.key, files[target])
                elif exists:
                    bucket.delete(target.key)
        except StorageError as error:
            cleanup.pop_all()
            kept = " and ".join(str(file) for file in files.values() if file.exists())
            raise Error(f"{error}; the results are kept in {kept}" if kept else str(error)) from None


def _open_target(target: StorageUrl) -> tuple[Bucket, bool]:
    """Return the bucket, and whether the object exists. This finds an unreachable store before any work is done."""
    if target.provider == "http" or not target.key:
        raise Unsupported(f"cannot write {target}: expected the URL of an object in S3, Cloud Storage or Azure")
    bucket = Bucket(target)
    try:
        bucket.describe(target.key, "write")
    except (NoSuchObject, AccessDenied):  # Credentials may allow a write but no read.
        return bucket, False
    return bucket, True
