"""Reads the limits that a container or a service manager has put on this process."""

from collections.abc import Iterator, Sequence
from pathlib import Path, PurePosixPath


def limits(root: Path, controller: str, *, version_1: Sequence[str], version_2: str) -> Iterator[list[int]]:
    """Yield the numbers in these files, for the process's cgroup and each ancestor that has a limit."""
    for line in _read(root / "proc/self/cgroup").splitlines():
        _, controllers, group = line.split(":", 2)
        if controllers and controller not in controllers.split(","):
            continue
        mount = root / "sys/fs/cgroup" / (controller if controllers else "")
        path = PurePosixPath(group.lstrip("/"))
        for folder in (mount / level for level in (path, *path.parents)):
            words = " ".join(_read(folder / name) for name in (version_1 if controllers else [version_2])).split()
            if words and all(map(str.isdigit, words)):  # No limit is written as "max" or -1.
                yield list(map(int, words))


def _read(path: Path) -> str:
    try:
        return path.read_text()
    except OSError:
        return ""
