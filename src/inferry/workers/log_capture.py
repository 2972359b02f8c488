"""Passes what a model prints and logs to the front, which logs it under the model's name and the running requests.

What bypasses Python's streams, as native code and a crash's stack dump do, reaches the front through a pipe.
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

_write_record = logging.StreamHandler.emit


def capture(send: Callable[[Log], None]) -> None:
    pid = os.getpid()

    def say(level: int, text: str) -> None:
        text = text.encode(errors="backslashreplace").decode()
        if os.getpid() == pid:  # A process that the model has forked must keep off the channel.
            with contextlib.suppress(OSError):
                send(Log(level, text, current_work_ids()))
                return
        with contextlib.suppress(OSError):
            os.write(2, f"{text}\n".encode())

    def warn(message: Any, category: Any, filename: str, lineno: int, file: Any = None, line: Any = None) -> None:
        say(logging.WARNING, warnings.formatwarning(message, category, filename, lineno, line="").rstrip())

    sys.stdout, sys.stderr = _Lines(sys.stdout, say), _Lines(sys.stderr, say)
    warnings.showwarning = warn
    # A handler of ours on the root would make the model's own `basicConfig` do nothing, and repeat its own handlers.
    logging.StreamHandler.emit = _emit  # type: ignore[method-assign, assignment]
    logging.root.setLevel(logging.INFO)
    if logging.lastResort is not None:
        logging.lastResort.setLevel(logging.NOTSET)


def _emit(self: "logging.StreamHandler[Any]", record: logging.LogRecord) -> None:
    """A record that is bound for standard output or error stays whole, and keeps its level."""
    if not isinstance(self.stream, _Lines):
        _write_record(self, record)
        return
    try:
        self.stream.say(record.levelno, self.format(record))
    except Exception:
        self.handleError(record)


class _Lines(io.TextIOWrapper):
    """A real text stream, since libraries ask theirs for its descriptor, its buffer and its encoding."""

    mode = "w"

    def __init__(self, original: TextIO | Any, say: Callable[[int, str], None]) -> None:
        super().__init__(original.buffer, "utf-8", "backslashreplace", write_through=True)
        self.say = say
        #: `print` writes a line in parts, so each thread has its own `begun`.
        self._own = threading.local()
        atexit.register(self.write, "\n")

    def write(self, text: str) -> int:
        *lines, begun = (getattr(self._own, "begun", "") + text).split("\n")
        if len(begun) > MAX_LOG_LINE:
            lines, begun = [*lines, begun], ""
        self._own.begun = begun
        for line in lines:
            if shown := line.rstrip().rpartition("\r")[2]:  # Of a progress bar, its last state.
                self.say(logging.INFO, shown)
        return len(text)
