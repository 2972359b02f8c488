"""The front's end of a worker's standard output and error."""

import asyncio
import contextlib
import logging
import os
from collections.abc import Callable

from inferry.core.logs import logger
from inferry.core.worker import MAX_LOG_LINE, Log


def has_log() -> bool:
    """In a program that shows no log of ours, a model's prints would be lost in it, and so stay prints."""
    return bool(logger.handlers) or (logger.hasHandlers() and logger.isEnabledFor(logging.INFO))


class Output:
    """A pipe whose lines become `Log` events. Give `writer` to the child, and close it."""

    def __init__(self, report: Callable[[Log], None]) -> None:
        self._report = report
        self._reader, self.writer = os.pipe()
        self._begun = b""
        self._loop = asyncio.get_running_loop()
        os.set_blocking(self._reader, False)
        self._loop.add_reader(self._reader, self._read)

    def close(self) -> None:
        """Once the child has ended. Its last words are the ones that matter."""
        self._loop.remove_reader(self._reader)
        self._read()
        self._tell([self._begun])
        os.close(self._reader)

    def _read(self) -> None:
        with contextlib.suppress(BlockingIOError):
            if not (data := os.read(self._reader, 1 << 20)):
                self._loop.remove_reader(self._reader)
            *lines, self._begun = (self._begun + data).split(b"\n")
            if len(self._begun) > MAX_LOG_LINE:
                lines, self._begun = [*lines, self._begun], b""
            self._tell(lines)

    def _tell(self, lines: list[bytes]) -> None:
        for line in lines:
            if shown := line.rstrip().rpartition(b"\r")[2]:
                self._report(Log(logging.INFO, shown.decode(errors="replace")))
