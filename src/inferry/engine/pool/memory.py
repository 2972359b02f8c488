"""Measures how much memory a process uses, and how much the server may use."""

import contextlib
import mmap
import os
import subprocess
import sys
from pathlib import Path

from inferry.engine.pool import cgroups


def resident_bytes(pid: int) -> int:
    """Return the resident set size of a process, or 0 if it has exited."""
    with contextlib.suppress(OSError, ValueError, IndexError):
        if sys.platform == "linux":
            return int(Path(f"/proc/{pid}/statm").read_text().split()[1]) * mmap.PAGESIZE
        return int(subprocess.run(["ps", "-o", "rss=", "-p", str(pid)], capture_output=True, check=False).stdout) * 1024
    return 0


def usable_bytes(root: Path = Path("/")) -> int:
    """Return the tightest memory limit on this process's cgroups, or else the machine's memory."""
    limits = cgroups.limits(root, "memory", version_1=["memory.limit_in_bytes"], version_2="memory.max")
    return min(os.sysconf("SC_PHYS_PAGES") * mmap.PAGESIZE, sys.maxsize, *(numbers[0] for numbers in limits))
