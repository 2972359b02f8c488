"""The shared memory regions that clients register.

Regions are read and written as files, and are never mapped. A client that shrinks a region then gets an error, whereas
with a mapping the server would be killed by SIGBUS.
"""

import dataclasses
import os
import re
import stat
import weakref
from pathlib import Path
from typing import Any

from inferry.core.errors import Conflict, InvalidInput, NotFound, TooLarge, Unsupported, show
from inferry.core.request import SharedMemoryRange
from inferry.core.tensors import Buffer

#: Linux keeps POSIX shared memory here.
_FOLDER = Path("/dev/shm")
_MAX_REGIONS = 4096


@dataclasses.dataclass(eq=False)
class Region:
    """A registered region. Its file stays open while a request holds it, even after it is unregistered."""

    name: str
    key: str
    offset: int
    size: int
    descriptor: int

    def read(self, window: SharedMemoryRange, target: memoryview) -> None:
        position = self.locate(window)
        while target:
            if not (count := os.preadv(self.descriptor, [target], position)):
                raise self._shrunk_error()
            target, position = target[count:], position + count

    def write(self, window: SharedMemoryRange, data: Buffer) -> None:
        position, remaining = self.locate(window), memoryview(data)
        try:
            while remaining:
                count = os.pwrite(self.descriptor, remaining, position)
                remaining, position = remaining[count:], position + count
        except OSError as error:
            message = f"cannot write to the shared memory region {show(self.name)}: {error.strerror}"
            raise InvalidInput(message) from None

    def locate(self, window: SharedMemoryRange) -> int:
        if window.offset + window.size > self.size:
            raise InvalidInput(
                f"Invalid offset + byte size for shared memory region: {show(self.name)} has {self.size} bytes, "
                f"and {show(window.size)} from {show(window.offset)} are asked for"
            )
        if os.fstat(self.descriptor).st_size < self.offset + window.offset + window.size:
            raise self._shrunk_error()
        return self.offset + window.offset

    def _shrunk_error(self) -> InvalidInput:
        return InvalidInput(f"the shared memory region {show(self.name)} has shrunk since it was registered")


class Regions:
    """The registered regions, by name."""

    def __init__(self, *, allowed: bool) -> None:
        self._allowed = allowed
        self._regions: dict[str, Region] = {}

    def register(self, name: str, key: str, offset: int, size: int) -> None:
        if not self._allowed:
            raise Unsupported(
                "Client shared memory is disabled. Start the server with '--allow-client-shm=true' to enable."
            )
        if name in self._regions:
            raise Conflict(f"shared memory region {show(name)} already in manager")
        if len(self._regions) >= _MAX_REGIONS:
            raise TooLarge(f"the server has its limit of {_MAX_REGIONS} shared memory regions")
        if not name or not re.fullmatch(r"/*[^/\0]{1,200}", key) or min(offset, size) < 0:
            raise InvalidInput("expected a region's name, a key such as /input_data, and sizes that are not negative")
        try:
            descriptor = os.open(_FOLDER / key.lstrip("/"), os.O_RDWR | os.O_NOFOLLOW | os.O_NONBLOCK)
        except OSError as error:
            raise InvalidInput(f"Unable to open shared memory region: {show(key)}: {error.strerror}") from None
        region, status = Region(name, key, offset, size, descriptor), os.fstat(descriptor)
        weakref.finalize(region, os.close, descriptor)
        if not stat.S_ISREG(status.st_mode) or offset + size > status.st_size:
            raise InvalidInput(
                f"failed to register shared memory region {show(name)}: {show(key)} has {status.st_size} bytes"
            )
        self._regions[name] = region

    def unregister(self, name: str) -> None:
        """Unregister a region, or every region if `name` is empty."""
        for each in [name] if name else list(self._regions):
            self._regions.pop(each, None)

    def status(self, name: str) -> list[dict[str, Any]]:
        regions = [self.find(name)] if name else self._regions.values()
        return [{"name": each.name, "key": each.key, "offset": each.offset, "byte_size": each.size} for each in regions]

    def find(self, name: str) -> Region:
        if name not in self._regions:
            raise NotFound(f"Unable to find shared memory region: {show(name)}")
        return self._regions[name]
