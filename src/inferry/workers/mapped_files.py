"""Notices when a file that the model has mapped into memory is overwritten in place.

A mapping shows the file as it is now, so the model would run on a mixture of old and new weights. A file that is
replaced by a rename or deleted does not change its mapping. Mappings are found in /proc, and so only on Linux.
"""

import contextlib
import dataclasses
import os
import re
import time
from pathlib import Path

from inferry.core.settings import ModelSpec
from inferry.workers.file_events import FileEvents

_MAPPING = re.compile(rb"^\S+ (\S{4}) \S+ \S+ \d+ +(/.*)$", re.MULTILINE)
#: Files with these suffixes are watched in any folder. Any other file is watched only in the model's folder.
_WEIGHTS = re.compile(
    r".*\.(npy|npz|safetensors|bin|pt|pth|pt2|ckpt|gguf|ggml|joblib|pkl|onnx|data|onnx_data|arrow|feather|faiss|index"
    r"|ann|dat|raw|mmap|memmap)",
    re.IGNORECASE,
)
#: A model may map a file at its first call, or later. The search takes a millisecond, so its interval grows.
_FIRST_INTERVAL_S, _MAX_INTERVAL_S = 0.01, 10.0
_MAX_WATCHED = 256


@dataclasses.dataclass
class _Watched:
    """A mapped file, with its size, mtime and ctime from when the mapping was found."""

    descriptor: int
    stamp: tuple[int, int, int]
    #: This is set only if the model itself can change the file through its mapping.
    events: FileEvents | None = None
    #: Whether the model has changed the file through its mapping, which makes the file the model's own state.
    is_state: bool = False


class MappedFiles:
    """Finds the files that this process has mapped, and checks them before and after each call of the model."""

    def __init__(self, spec: ModelSpec) -> None:
        self._folder = Path(spec.folder or spec.directory).resolve()
        self._is_only_worker = spec.settings.workers == 1
        self._watched: dict[str, _Watched] = {}
        self._seen: set[bytes] = set()
        self._interval_s, self._search_at = _FIRST_INTERVAL_S, 0.0
        self._search()

    def changed_before_call(self) -> str | None:
        """Return the name of a file that has been overwritten, if there is one."""
        return self._first_overwritten(has_run=False) if self._watched else None

    def changed_after_call(self) -> str | None:
        if (now := time.monotonic()) >= self._search_at:
            self._search_at, self._interval_s = now + self._interval_s, min(2 * self._interval_s, _MAX_INTERVAL_S)
            self._search()
        return self._first_overwritten(has_run=True) if self._watched else None

    def _first_overwritten(self, *, has_run: bool) -> str | None:
        return next((name for name, file in list(self._watched.items()) if self._is_overwritten(file, has_run)), None)

    def _is_overwritten(self, file: _Watched, has_run: bool) -> bool:
        try:
            status = os.fstat(file.descriptor)
        except OSError:  # A network file system has lost the file.
            return True
        compared = 3 if status.st_nlink else 2  # Deleting a file, or renaming another over it, changes its ctime alone.
        if _stamp(status)[:compared] == file.stamp[:compared]:
            return False
        if file.events is None:
            return True
        file.events.update()
        # A write through a mapping may come from the model, unless this is its only worker and the model was idle.
        is_foreign = self._is_only_worker and not file.is_state and (file.events.was_opened or not has_run)
        file.is_state = not is_foreign
        return is_foreign or file.events.was_written

    def _search(self) -> None:
        with contextlib.suppress(OSError):
            for permissions, name in _MAPPING.findall(Path("/proc/self/maps").read_bytes()):
                if name not in self._seen and len(self._watched) < _MAX_WATCHED:
                    self._seen.add(name)
                    self._watch_if_model_file(os.fsdecode(name), is_writable=permissions == b"rw-s")

    def _watch_if_model_file(self, name: str, *, is_writable: bool) -> None:
        path, is_weights = Path(name), _WEIGHTS.fullmatch(name) is not None
        in_folder = path.is_relative_to(self._folder) and "site-packages" not in path.relative_to(self._folder).parts
        if is_weights or (in_folder and not is_writable):
            with contextlib.suppress(OSError):
                descriptor = os.open(path, os.O_RDONLY)
                events = FileEvents(name) if is_writable else None
                self._watched[name] = _Watched(descriptor, _stamp(os.fstat(descriptor)), events)


def _stamp(status: os.stat_result) -> tuple[int, int, int]:
    return status.st_size, status.st_mtime_ns, status.st_ctime_ns
