"""How much memory a worker holds."""

import contextlib
import mmap
import subprocess
import sys
from pathlib import Path


def resident_bytes(pid: int) -> int:
    """0 for a process that has ended."""
    with contextlib.suppress(OSError, ValueError, IndexError):
        if sys.platform == "linux":
            return int(Path(f"/proc/{pid}/statm").read_text().split()[1]) * mmap.PAGESIZE
        return int(subprocess.run(["ps", "-o", "rss=", "-p", str(pid)], capture_output=True, check=False).stdout) * 1024
    return 0
