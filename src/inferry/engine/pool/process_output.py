"""The front's end of a worker's standard output and error. The front always reads them, so no print blocks a model."""

import asyncio
import contextlib
import logging
import os
from collections.abc import Callable

from inferry.core.background_writer import writer_for
from inferry.core.logs import logger
from inferry.ipc.messages import MAX_LOG_LINE, Log


class ProcessOutput:
    """The pipes for a child's output. Give `stdout` and `stderr` to the child, and then call `close_child_ends`.

    The child's lines become `Log` events. If the program does not show Inferry's log, those events would be lost, so
    the lines are passed on unchanged to the program's own standard output and error.
    """

    def __init__(self, report: Callable[[Log], None]) -> None:
        self.is_logged = bool(logger.handlers) or (logger.hasHandlers() and logger.isEnabledFor(logging.INFO))
        self._report = report
        self._pipes: list[_Pipe] = []
        self._unfinished_line = b""
        #: With `None`, the child inherits the program's own stream, which is then a regular file.
        self.stdout: int | None
        self.stderr: int | None
        if self.is_logged:
            self.stdout = self.stderr = self._open_pipe(self._log)
        else:
            out, error = writer_for(1), writer_for(2)
            self.stdout = self._open_pipe(out.write) if out else None
            self.stderr = self.stdout if error is out else self._open_pipe(error.write) if error else None

    def close_child_ends(self) -> None:
        for pipe in self._pipes:
            os.close(pipe.child_end)

    def close(self) -> None:
        """Call this once the child has ended. What it wrote last is still read."""
        for pipe in self._pipes:
            pipe.close()
        self._log(b"\n")

    def _open_pipe(self, receive: Callable[[bytes], None]) -> int:
        self._pipes.append(pipe := _Pipe(receive))
        return pipe.child_end

    def _log(self, data: bytes) -> None:
        *lines, self._unfinished_line = (self._unfinished_line + data).split(b"\n")
        if len(self._unfinished_line) > MAX_LOG_LINE:
            lines, self._unfinished_line = [*lines, self._unfinished_line], b""
        for line in lines:
            if shown := line.rstrip().rpartition(b"\r")[2]:
                self._report(Log(logging.INFO, shown.decode(errors="replace")))


class _Pipe:
    """A pipe that the event loop reads, passing the bytes to `receive`."""

    def __init__(self, receive: Callable[[bytes], None]) -> None:
        self._receive = receive
        self._reader, self.child_end = os.pipe()
        self._loop = asyncio.get_running_loop()
        os.set_blocking(self._reader, False)
        self._loop.add_reader(self._reader, self._read)

    def close(self) -> None:
        self._loop.remove_reader(self._reader)
        self._read()
        os.close(self._reader)

    def _read(self) -> None:
        with contextlib.suppress(BlockingIOError):
            if data := os.read(self._reader, 1 << 20):
                self._receive(data)
            else:
                self._loop.remove_reader(self._reader)
