"""Which files make up a version of a model, and whether they have changed."""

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
from inferry.repository.site import SITE_FILE

#: What a file's name starts with: it is the version's own, or in the model's folder, for all versions.
OWN, SHARED = "version/", "shared/"
#: A file's size and the times of its last changes, by its name.
Fingerprint: TypeAlias = dict[str, tuple[int, int, int]]

#: `inferry serve .` may well be run above a data set. What lies deepest is left out.
_MAX_FINGERPRINTED = 10_000
_LITTER = re.compile(r"\..*|__pycache__|lost\+found|node_modules|nohup\.out|.*(~|\.log|\.swp|\.tmp|\.inferry\.tar\.gz)")
_IMPORTS = re.compile(rb"^[ \t]*(?:from[ \t]+(\w+)|import[ \t]+([\w \t,.]+))", re.MULTILINE)
_CODE_AND_WEIGHTS = (*RUNTIME_BY_SUFFIX, ".toml", ".pbtxt", ".safetensors", ".bin", ".npy", ".npz", ".so")


def files_of(spec: ModelSpec) -> Iterator[tuple[str, Path]]:
    """Links are followed. A lone file's are itself, its settings, and the modules beside it that it imports."""
    if spec.folder is not None:
        folder = Path(spec.folder)
        yield from files_under(spec.directory, OWN)
        if spec.directory != folder:
            yield from _walk(folder, SHARED, {SITE_FILE, *filter(VERSION.fullmatch, _listing(folder))})
    elif spec.file:
        file = Path(spec.file)
        for path in (*settings_beside(file), *_with_imports(file, set())):
            yield from _walk(path, f"{OWN}{path.name}/") if path.is_dir() else [(OWN + path.name, path)]


def files_under(folder: Path, prefix: str = "") -> Iterator[tuple[str, Path]]:
    return _walk(folder, prefix, {SITE_FILE})


def fingerprint(spec: ModelSpec) -> Fingerprint:
    """It reads no file, so it is as quick for gigabytes. A copy that keeps a file's time still changes its `ctime`."""
    stamps = {}
    for name, path in islice(files_of(spec), _MAX_FINGERPRINTED):
        if (status := _status(path)) is not None:
            stamps[name] = (status.st_size, status.st_mtime_ns, status.st_ctime_ns)
    return stamps


def differences(before: Fingerprint, after: Fingerprint) -> set[str]:
    return {name for name, _ in before.items() ^ after.items()}


def is_code_or_weights(name: str, spec: ModelSpec) -> bool:
    return name.lower().endswith(_CODE_AND_WEIGHTS) or name == OWN + Path(spec.file).name


def is_litter(name: str) -> bool:
    """Whether a file or folder of this name is never part of a model."""
    return _LITTER.fullmatch(name) is not None


def _walk(root: Path, prefix: str, without: Collection[str] = ()) -> Iterator[tuple[str, Path]]:
    """Breadth first. `without` are names in `root` itself."""
    folders: deque[tuple[Path, str, tuple[str, ...]]] = deque([(root, prefix, ())])
    while folders:
        folder, prefix, above = folders.popleft()
        names, real = _listing(folder), os.path.realpath(folder)
        if real in above or (above and "pyvenv.cfg" in names):
            continue
        for name in names:
            if is_litter(name) or (not above and name in without):
                continue
            status = _status(folder / name)
            if status is not None and stat.S_ISDIR(status.st_mode):
                folders.append((folder / name, f"{prefix}{name}/", (*above, real)))
            elif status is None or stat.S_ISREG(status.st_mode):  # A broken link is named by whoever reads it.
                yield prefix + name, folder / name


def _with_imports(module: Path, seen: set[Path]) -> Iterator[Path]:
    if module in seen:
        return
    seen.add(module)
    yield module
    for file in sorted(module.rglob("*.py")) if module.is_dir() else [module] * (module.suffix == ".py"):
        try:
            lines = _IMPORTS.findall(file.read_bytes())
        except OSError:
            continue
        for name in {each.decode() for line in lines for each in re.findall(rb"(?:^|,)\s*(\w+)", b"".join(line))}:
            if (module.parent / name / "__init__.py").is_file():
                yield from _with_imports(module.parent / name, seen)
            elif (module.parent / f"{name}.py").is_file():
                yield from _with_imports(module.parent / f"{name}.py", seen)


def _listing(folder: Path) -> list[str]:
    try:
        return sorted(os.listdir(folder))  # noqa: PTH208
    except OSError:
        return []


def _status(path: Path) -> os.stat_result | None:
    try:
        return path.stat()
    except OSError:
        return None
