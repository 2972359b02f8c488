"""Builds an environment from requirements with uv."""

import contextlib
import hashlib
import os
import platform
import select
import signal
import subprocess
import sys
import sysconfig
from collections import deque
from collections.abc import Iterator
from pathlib import Path

from inferry.core.errors import LoadError
from inferry.core.requirements import Requirements, mask_credentials
from inferry.core.settings import inheritable_environment
from inferry.engine.environments import cache
from inferry.engine.environments.cache import Progress
from inferry.repository.files import files_under

#: The most lines of uv's output that an error repeats.
_MAX_REASON_LINES = 30
#: These variables would show the server's libraries to a package's build, or send the packages elsewhere.
_SERVER_VARIABLES = ("PYTHONPATH", "PYTHONHOME", "VIRTUAL_ENV", "CONDA_PREFIX", "UV_SYSTEM_PYTHON")


def built(requirements: Requirements, progress: Progress) -> Path:
    """Return the folder of an environment that has these requirements, and build it unless it is in the cache."""
    return cache.find_or_create(_digest(requirements), lambda target: _build(requirements, target, progress), progress)


def _digest(requirements: Requirements) -> str:
    """The interpreter's path is part of the key because an environment links to it."""
    interpreter = os.path.realpath(sys.executable), platform.python_version(), sysconfig.get_platform()
    local_files = [stamp for path in requirements.local_paths for stamp in _stamps(path)]
    content = interpreter, requirements.lines, requirements.constraints, local_files
    return hashlib.sha256(repr(content).encode()).hexdigest()


def _stamps(path: Path) -> Iterator[tuple[str, int, int]]:
    """Yield the name, size and time of each file, except those that building a project leaves in its folder."""
    for name, file in files_under(path) if path.is_dir() else [("", path)]:
        if not name.startswith("build/") and ".egg-info/" not in name:
            with contextlib.suppress(OSError):  # uv reports a file that is missing.
                yield name, file.stat().st_size, file.stat().st_mtime_ns


def _build(requirements: Requirements, target: Path, progress: Progress) -> None:
    uv, scratch = _find_uv(), target.parent
    progress.report("building its environment from requirements.txt")
    (scratch / "requirements.txt").write_text("\n".join(requirements.lines), "utf-8", "surrogateescape")
    install = [uv, "pip", "install", "--python", target.name, "--requirement", "requirements.txt"]
    if requirements.constraints:
        (scratch / "constraints.txt").write_text("\n".join(requirements.constraints), "utf-8", "surrogateescape")
        install += ["--constraint", "constraints.txt"]
    create = [uv, "venv", "--quiet", "--no-project", "--relocatable", "--python", sys.executable, target.name]
    _run(create, scratch, progress)
    _run(install, scratch, progress)


def _find_uv() -> str:
    try:
        from uv import find_uv_bin

        return find_uv_bin()
    except (ImportError, FileNotFoundError):
        raise LoadError("--install-requirements needs uv; run: pip install 'inferry[uv]'") from None


def _run(command: list[str], folder: Path, progress: Progress) -> None:
    """Run uv and log its output. If it fails, raise `LoadError` with the end of that output."""
    variables = {name: value for name, value in inheritable_environment().items() if name not in _SERVER_VARIABLES}
    variables |= {"UV_PYTHON_DOWNLOADS": "never", "UV_NO_WRAP": "1"}
    output: deque[str] = deque(maxlen=_MAX_REASON_LINES)
    with subprocess.Popen(
        [*command, "--color=never"],
        cwd=folder,
        env=variables,
        stdin=subprocess.DEVNULL,
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        start_new_session=True,  # A cancellation then also reaches the compilers that uv has started.
    ) as process:
        assert process.stdout is not None
        try:
            for raw in _lines(process.stdout.fileno(), progress):
                line = mask_credentials(raw.decode(errors="replace").strip())
                if line and not line.startswith("Using Python"):  # That line names the temporary folder.
                    output.append(line)
                    progress.report(f"uv: {line}")
        except BaseException:
            with contextlib.suppress(ProcessLookupError, PermissionError):
                os.killpg(process.pid, signal.SIGKILL)
            raise
    if process.returncode != 0:
        reason = "\n    ".join(output) or f"it ended with status {process.returncode}"
        raise LoadError(f"uv could not install its requirements.txt: {reason}")


def _lines(pipe: int, progress: Progress) -> Iterator[bytes]:
    """Yield a pipe's lines until it closes, and check for a cancellation while it is silent."""
    poll, unfinished = select.poll(), b""
    poll.register(pipe, select.POLLIN)
    while True:
        progress.checkpoint()
        if poll.poll(1000 * cache.POLL_INTERVAL_S):
            if not (data := os.read(pipe, 1 << 16)):
                break
            *lines, unfinished = (unfinished + data).split(b"\n")
            yield from lines
    yield unfinished
