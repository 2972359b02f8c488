"""Tells whether a file was written to or opened. Unlike its mtime, these events ignore writes through a mapping."""

import contextlib
import ctypes
import os
import struct

_MODIFY, _CLOSE_READ_ONLY, _OPEN = 0x02, 0x10, 0x20
_EVENT = struct.Struct("iIII")


class FileEvents:
    """Watches one file with Linux's inotify. If the system's limit on watches is reached, no event is seen."""

    def __init__(self, path: str) -> None:
        libc = ctypes.CDLL(None)
        self._descriptor: int = libc.inotify_init1(os.O_NONBLOCK | os.O_CLOEXEC)
        libc.inotify_add_watch(self._descriptor, os.fsencode(path), _MODIFY | _CLOSE_READ_ONLY | _OPEN)
        self.was_written = False
        #: Whether the file has been opened, other than by a reader that has closed it again.
        self.was_opened = False

    def update(self) -> None:
        with contextlib.suppress(OSError):
            while data := os.read(self._descriptor, 256 * _EVENT.size):
                for _, mask, _, _ in _EVENT.iter_unpack(data):
                    self.was_written |= bool(mask & _MODIFY)
                    self.was_opened = bool(mask & _OPEN) or (self.was_opened and not mask & _CLOSE_READ_ONLY)
