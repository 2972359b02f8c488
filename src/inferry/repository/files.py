"""Lists the files that make up a version of a model, and detects changes to them."""

import contextlib
import functools
import os
import re
import stat
from collections import deque
from collections.abc import Collection, Iterator
from itertools import islice
from pathlib import Path
from typing import TypeAlias

from inferry.core.settings import ModelSpec
from inferry.repository.discovery import VERSION, settings_beside
from inferry.repository.formats import RUNTIME_BY_SUFFIX
from inferry.repository.imports import sources_of, with_imports
from inferry.repository.path_uses import files_read_by
from inferry.repository.site import SITE_FILE

#: The prefix of a file's name says whether the file belongs to one version or is shared by all versions.
OWN, SHARED = "version/", "shared/"
#: A fingerprint maps each file's name to its size, `mtime` and `ctime`.
Fingerprint: TypeAlias = dict[str, tuple[int, int, int]]

#: `inferry serve .` may be run in a folder that contains a data set. Beyond this limit, the deepest files are skipped.
_MAX_FINGERPRINTED = 10_000
_IGNORED = re.compile(
    r"\..*|__pycache__|lost\+found|node_modules|nohup\.out|.*(~|\.log|\.swp|\.tmp|\.inferry\.tar\.gz)"
)
#: An ONNX file names a tensor's external file in two protobuf strings. This captures the length of the second.
_LOCATION = re.compile(rb"\n\x08location\x12([\x01-\x7f]|[\x80-\xff][\x01-\x1f])")
_WEIGHTS = (".onnx.data", ".onnx_data", ".safetensors", ".bin", ".npy", ".npz")
#: A folder with one of these entries is a Python environment.
_ENVIRONMENT_MARKS = frozenset({"pyvenv.cfg", "conda-meta"})
_CODE = (".py", ".so")
_CODE_AND_WEIGHTS = (*RUNTIME_BY_SUFFIX, *_WEIGHTS, *_CODE, ".toml", ".pbtxt")
#: A larger model needs more memory than a worker does, and loading it would hold up the others in a shared worker.
_MAX_PLAIN_DATA_BYTES = 100 << 20


def files_of(spec: ModelSpec) -> Iterator[tuple[str, Path]]:
    """Yield a version's files, following links. A single-file model has settings, imports, data and weights too."""
    if spec.folder is not None:
        folder = Path(spec.folder)
        yield from files_under(spec.directory, OWN)
        if spec.directory != folder:
            yield from _walk(folder, SHARED, {SITE_FILE, *filter(VERSION.fullmatch, names_in(folder))})
    elif spec.file:
        file = Path(spec.file)
        modules = with_imports([file], file.parent)
        data = [path for each in modules for source in sources_of(each) for path in files_read_by(source, file.parent)]
        for path in dict.fromkeys((*settings_beside(file), *modules, *data)):
            name = OWN + path.relative_to(file.parent).as_posix()
            yield from _walk(path, f"{name}/") if path.is_dir() else [(name, path)]
        yield from ((OWN + path.relative_to(file.parent).as_posix(), path) for path in external_weights(file))


def external_weights(file: Path) -> list[Path]:
    """Return the existing files, within its folder, in which an ONNX model keeps its tensors."""
    names = [name for name in weight_locations(file) if not name.is_absolute() and ".." not in name.parts]
    return [file.parent / name for name in names if os.path.isfile(file.parent / name)]  # noqa: PTH113


def weight_locations(file: Path) -> list[Path]:
    """Return the paths that an ONNX model gives for its external tensors, whether or not they exist."""
    if file.suffix.lower() != ".onnx" or (status := _status(file)) is None:
        return []
    return _search_locations(file, stamp_of(status))


def files_under(folder: Path, prefix: str = "") -> Iterator[tuple[str, Path]]:
    return _walk(folder, prefix, {SITE_FILE})


def fingerprint(spec: ModelSpec) -> Fingerprint:
    """Read only file status, so size does not affect speed. A copy that preserves `mtime` still changes `ctime`."""
    stamps = {}
    for name, path in islice(files_of(spec), _MAX_FINGERPRINTED):
        if (status := _status(path)) is not None:
            stamps[name] = stamp_of(status)
    return stamps


def stamp_of(status: os.stat_result) -> tuple[int, int, int]:
    return status.st_size, status.st_mtime_ns, status.st_ctime_ns


def differences(before: Fingerprint, after: Fingerprint) -> set[str]:
    return {name for name, _ in before.items() ^ after.items()}


def is_code_or_weights(name: str, spec: ModelSpec) -> bool:
    return name.lower().endswith(_CODE_AND_WEIGHTS) or name == OWN + Path(spec.file).name


def is_plain_data(spec: ModelSpec, files: Fingerprint) -> bool:
    """Return whether the model is one small file, and has no code and no weights beside it."""
    own = files.get(OWN + Path(spec.file).name)
    if own is None or own[0] > _MAX_PLAIN_DATA_BYTES or any(name.lower().endswith(_CODE) for name in files):
        return False
    return not weight_locations(Path(spec.file))


def is_ignored(name: str) -> bool:
    """Return whether a file or folder of this name is never part of a model."""
    return _IGNORED.fullmatch(name) is not None


def _walk(root: Path, prefix: str, excluded: Collection[str] = ()) -> Iterator[tuple[str, Path]]:
    """Yield the files under `root`, breadth first. Skip the entries of `root` itself that are in `excluded`."""
    folders: deque[tuple[Path, str, tuple[str, ...]]] = deque([(root, prefix, ())])
    while folders:
        folder, prefix, ancestors = folders.popleft()
        names, real = names_in(folder), os.path.realpath(folder)
        if real in ancestors or (ancestors and not _ENVIRONMENT_MARKS.isdisjoint(names)):
            continue
        for name in names:
            if is_ignored(name) or (not ancestors and name in excluded):
                continue
            status = _status(folder / name)
            if status is not None and stat.S_ISDIR(status.st_mode):
                folders.append((folder / name, f"{prefix}{name}/", (*ancestors, real)))
            elif status is None or stat.S_ISREG(status.st_mode):  # A broken link is reported when it is read.
                yield prefix + name, folder / name


@functools.lru_cache(maxsize=256)
def _search_locations(file: Path, stamp: object) -> list[Path]:
    """Search the file for the entries, because parsing it would take as much memory as its size."""
    names = set()
    with contextlib.suppress(OSError), file.open("rb") as stream:
        tail = b""
        while chunk := stream.read(1 << 20):
            for match in _LOCATION.finditer(text := tail + chunk):
                size = match[1][0] & 0x7F | int.from_bytes(match[1][1:]) << 7
                if len(name := text[match.end() : match.end() + size]) == size:
                    names.add(Path(os.fsdecode(name)))
            tail = text[-8192:]
    return sorted(names)


def names_in(folder: Path) -> list[str]:
    try:
        return sorted(os.listdir(folder))  # noqa: PTH208
    except OSError:
        return []


def _status(path: Path) -> os.stat_result | None:
    try:
        return path.stat()
    except OSError:
        return None
