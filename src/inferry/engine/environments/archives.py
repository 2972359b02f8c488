"""Unpacks an environment from a tar archive, such as conda-pack writes."""

import functools
import hashlib
import shutil
import tarfile
import zlib
from pathlib import Path

from inferry.core.errors import LoadError
from inferry.engine.environments import cache
from inferry.engine.environments.cache import Progress
from inferry.repository.files import stamp_of

_SUFFIXES = (".tar", ".gz", ".tgz", ".bz2", ".tbz2", ".xz", ".txz")


def is_archive(path: Path) -> bool:
    """The suffix counts too, so that a damaged archive is reported as an archive."""
    return path.is_file() and (path.suffix.lower() in _SUFFIXES or tarfile.is_tarfile(path))


def unpacked(archive: Path, progress: Progress) -> Path:
    """Return the folder of the archive's environment, and unpack it unless it is in the cache."""
    digest = _digest(archive, stamp_of(archive.stat()))
    return cache.find_or_create(digest, lambda target: _unpack(archive, target, progress), progress)


@functools.lru_cache(maxsize=256)
def _digest(archive: Path, stamp: object) -> str:
    with archive.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


def _unpack(archive: Path, target: Path, progress: Progress) -> None:
    if not hasattr(tarfile, "data_filter"):
        raise LoadError(f"unpacking {archive.name} safely needs Python 3.11.4 or later; name an unpacked folder")

    def check(member: tarfile.TarInfo, destination: str) -> tarfile.TarInfo | None:
        """The standard filter refuses devices, and any path or link that leads out of the folder."""
        progress.checkpoint()
        if member.size > shutil.disk_usage(target).free:
            raise LoadError(f"{archive.name} does not fit on the disk of {target.parents[1]}")
        return tarfile.data_filter(member, destination)

    progress.report(f"unpacking its environment from {archive}")
    target.mkdir()
    try:
        with tarfile.open(archive) as tar:
            tar.extractall(target, filter=check)
    except tarfile.FilterError as error:
        raise LoadError(f"{archive.name} is not unpacked, since {error}") from None
    except (tarfile.TarError, EOFError, KeyError, zlib.error) as error:
        cause = str(error).partition("\n")[0].rstrip(":")
        raise LoadError(f"{archive.name} is damaged, or is not a tar archive: {cause}") from None
    if not (target / "bin/python").exists():
        raise LoadError(f"{archive.name} has no bin/python at its top level; pack the environment with conda-pack")
