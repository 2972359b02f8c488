"""Measures how much memory a worker uses."""

import contextlib
import mmap
import subprocess
import sys
from pathlib import Path


def resident_bytes(pid: int) -> int:
    """Return the resident set size of a process, or 0 if it has exited."""
    with contextlib.suppress(OSError, ValueError, IndexError):
        if sys.platform == "linux":
            return int(Path(f"/proc/{pid}/statm").read_text().split()[1]) * mmap.PAGESIZE
        return int(subprocess.run(["ps", "-o", "rss=", "-p", str(pid)], capture_output=True, check=False).stdout) * 1024
    return 0
