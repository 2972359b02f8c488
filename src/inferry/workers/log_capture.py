"""Passes what a model prints and logs to the front, which logs it under the model's name and the running requests.

Output that bypasses Python's streams, such as native output or a crash's stack dump, reaches the front through a pipe.
"""

import atexit
import contextlib
import io
import logging
import os
import sys
import threading
import warnings
from collections.abc import Callable
from typing import Any, TextIO

from inferry.ipc.messages import MAX_LOG_LINE, Log
from inferry.workers.nested_calls import current_work_ids

_original_emit = logging.StreamHandler.emit


def capture(send: Callable[[Log], None]) -> None:
    pid = os.getpid()

    def log(level: int, text: str) -> None:
        text = text.encode(errors="backslashreplace").decode()
        if os.getpid() == pid:  # A process that the model has forked must not use the channel.
            with contextlib.suppress(OSError):
                send(Log(level, text, current_work_ids()))
                return
        with contextlib.suppress(OSError):
            os.write(2, f"{text}\n".encode())

    def warn(message: Any, category: Any, filename: str, lineno: int, file: Any = None, line: Any = None) -> None:
        log(logging.WARNING, warnings.formatwarning(message, category, filename, lineno, line="").rstrip())

    sys.stdout, sys.stderr = _LoggingStream(sys.stdout, log), _LoggingStream(sys.stderr, log)
    warnings.showwarning = warn
    # A new root handler would make the model's `basicConfig` do nothing, and would duplicate the model's own handlers.
    logging.StreamHandler.emit = _emit  # type: ignore[method-assign, assignment]
    logging.root.setLevel(logging.INFO)
    if logging.lastResort is not None:
        logging.lastResort.setLevel(logging.NOTSET)


def _emit(self: "logging.StreamHandler[Any]", record: logging.LogRecord) -> None:
    """Send a record for standard output or error to the front as one message, with its level."""
    if not isinstance(self.stream, _LoggingStream):
        _original_emit(self, record)
        return
    try:
        self.stream.log(record.levelno, self.format(record))
    except Exception:
        self.handleError(record)


class _LoggingStream(io.TextIOWrapper):
    """Logs each line. It is a real text stream, since libraries use its descriptor, buffer and encoding."""

    mode = "w"

    def __init__(self, original: TextIO | Any, log: Callable[[int, str], None]) -> None:
        super().__init__(original.buffer, "utf-8", "backslashreplace", write_through=True)
        self.log = log
        #: `print` writes a line in parts, so each thread has its own unfinished line.
        self._per_thread = threading.local()
        atexit.register(self.write, "\n")

    def write(self, text: str) -> int:
        *lines, unfinished = (getattr(self._per_thread, "unfinished", "") + text).split("\n")
        if len(unfinished) > MAX_LOG_LINE:
            lines, unfinished = [*lines, unfinished], ""
        self._per_thread.unfinished = unfinished
        for line in lines:
            if shown := line.rstrip().rpartition("\r")[2]:  # Only the last state of a progress bar is logged.
                self.log(logging.INFO, shown)
        return len(text)
