"""Passes what a model prints and logs to the front, which logs it under the model's name and the running requests.

What bypasses Python's streams, as native code and a crash's stack dump do, reaches the front through a pipe.
"""

import atexit
import contextlib
import io
import logging
import os
import sys
from collections.abc import Callable
from typing import Any, TextIO

from inferry.core.worker import MAX_LOG_LINE, Log
from inferry.workers.errands import running


def capture(send: Callable[[Log], None]) -> None:
    pid = os.getpid()

    def say(level: int, text: str) -> None:
        text = text.encode(errors="backslashreplace").decode()
        if os.getpid() == pid:  # A process that the model has forked must keep off the channel.
            with contextlib.suppress(OSError):
                send(Log(level, text, running()))
                return
        with contextlib.suppress(OSError):
            os.write(2, f"{text}\n".encode())

    sys.stdout, sys.stderr = _Lines(sys.stdout, say), _Lines(sys.stderr, say)
    logging.basicConfig(handlers=[_Handler(say)], format="%(message)s", level=logging.INFO)


class _Handler(logging.Handler):
    def __init__(self, say: Callable[[int, str], None]) -> None:
        super().__init__()
        self._say = say

    def emit(self, record: logging.LogRecord) -> None:
        try:
            self._say(record.levelno, self.format(record))
        except Exception:
            self.handleError(record)


class _Lines(io.TextIOWrapper):
    """A real text stream, since libraries ask theirs for its descriptor, its buffer and its encoding."""

    def __init__(self, original: TextIO | Any, say: Callable[[int, str], None]) -> None:
        super().__init__(original.buffer, "utf-8", "backslashreplace", write_through=True)
        self._say = say
        self._begun = ""
        atexit.register(self.write, "\n")

    def write(self, text: str) -> int:
        *lines, begun = (self._begun + text).split("\n")
        if len(begun) > MAX_LOG_LINE:
            lines.append(begun)
        self._begun = "" if len(begun) > MAX_LOG_LINE else begun
        for line in lines:
            if shown := line.rstrip().rpartition("\r")[2]:  # Of a progress bar, its last state.
                self._say(logging.INFO, shown)
        return len(text)
