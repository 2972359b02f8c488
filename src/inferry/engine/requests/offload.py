"""Runs costly decoding and encoding in helper processes, so that the front's event loop never waits for it.

Threads would not help, because parsers hold the GIL for as long as they run. A thread here only moves pickles to and
from its process, and pickle releases the GIL after every 64 KB and for the whole of a large buffer.
"""

import asyncio
import concurrent.futures
import contextlib
import signal
import socket
import subprocess
import sys
from collections.abc import Callable
from typing import Any, TypeVar

from inferry.core.errors import Interrupted, Unavailable
from inferry.core.settings import inheritable_environment
from inferry.core.tensors import Buffer
from inferry.engine.pool.cpus import thread_variables
from inferry.engine.pool.orphan_reaper import OrphanReaper, new_mark
from inferry.engine.requests import offload_process

_T = TypeVar("_T")

#: Work of this size has separate processes, so that smaller work never waits behind it. Such a process exits after one
#: call, which frees its memory.
_HUGE_BYTES = 16 << 20
_PROCESSES_FOR_EACH_SIZE = 2
_IDLE_S = 300.0


class Offload:
    """A pool of helper processes that start on demand. `capacity` bounds the bytes of the requests being decoded."""

    def __init__(self, reaper: OrphanReaper, capacity: int) -> None:
        self._reaper = reaper
        self._capacity, self._decoding_bytes = capacity, 0
        self._slots = {is_huge: asyncio.Semaphore(_PROCESSES_FOR_EACH_SIZE) for is_huge in (False, True)}
        self._threads = concurrent.futures.ThreadPoolExecutor(4 * _PROCESSES_FOR_EACH_SIZE, "inferry-offload")
        self._helpers: set[_Helper] = set()
        self._idle: dict[_Helper, asyncio.TimerHandle] = {}

    async def decode(self, size: int, function: Callable[..., _T], *arguments: Any) -> _T:
        """Call an importable function in a helper. Its arguments and result must pickle. It may raise any `Error`."""
        if self._decoding_bytes and self._decoding_bytes + size > self._capacity:
            raise Unavailable("the server is reading too many large requests at once")
        self._decoding_bytes += size
        try:
            return await self.encode(size, function, *arguments)
        finally:
            self._decoding_bytes -= size

    async def decode_if(self, is_costly: bool, function: Callable[..., _T], body: Buffer, *arguments: Any) -> _T:
        """Call `function(body, *arguments)`, in a helper process if that is costly and otherwise directly."""
        return await self.decode(len(body), function, body, *arguments) if is_costly else function(body, *arguments)

    async def encode(self, size: int, function: Callable[..., _T], *arguments: Any) -> _T:
        """Like `decode`, but never reject the call for lack of capacity, since the model has already done its work."""
        is_huge = size >= _HUGE_BYTES
        async with self._slots[is_huge]:
            helper, is_reusable = self._take_helper(is_huge), False
            try:
                loop = asyncio.get_running_loop()
                result, error = await loop.run_in_executor(self._threads, helper.call, function, arguments)
                is_reusable = not is_huge
            finally:
                if is_reusable:
                    self._idle[helper] = loop.call_later(_IDLE_S, self._kill, helper)
                else:
                    self._kill(helper)
        if error is not None:
            raise error
        return result  # type: ignore[no-any-return]

    def close(self) -> None:
        for helper in list(self._helpers):
            self._kill(helper)
        self._threads.shutdown()

    def _take_helper(self, is_huge: bool) -> "_Helper":
        while self._idle and not is_huge:
            helper, timer = self._idle.popitem()
            timer.cancel()
            if helper.process.poll() is None:
                return helper
            self._kill(helper)
        mark = new_mark()
        try:
            helper = _Helper(mark)
        except OSError as error:
            raise Interrupted(f"the process that converts large requests cannot start: {error.strerror}") from None
        self._helpers.add(helper)
        self._reaper.watch(helper.process.pid, mark)
        return helper

    def _kill(self, helper: "_Helper") -> None:
        if (timer := self._idle.pop(helper, None)) is not None:
            timer.cancel()
        if helper in self._helpers:
            self._helpers.remove(helper)
            helper.process.send_signal(signal.SIGKILL)
            self._reaper.clean_up_after(helper.process.pid)
            self._threads.submit(helper.close)


class _Helper:
    """One helper process, and the socket to it."""

    def __init__(self, mark: dict[str, str]) -> None:
        parent_end, child_end = socket.socketpair()
        with parent_end, child_end:
            self.process = subprocess.Popen(
                [sys.executable, "-P", "-m", offload_process.__name__, str(child_end.fileno())],
                stdin=subprocess.DEVNULL,
                stdout=subprocess.DEVNULL,
                stderr=subprocess.DEVNULL,
                pass_fds=[child_end.fileno()],
                env=inheritable_environment() | mark | thread_variables(1),
                start_new_session=True,
            )
            self._stream = parent_end.makefile("rwb")

    def call(self, function: Callable[..., Any], arguments: tuple[Any, ...]) -> tuple[Any, Exception | None]:
        """Block until the helper returns the function's result or its error."""
        try:
            offload_process.send(self._stream, (function, arguments))
            return offload_process.receive(self._stream)  # type: ignore[no-any-return]
        except offload_process.DISCONNECT_ERRORS:
            message = "the process that converts large requests has ended, perhaps for lack of memory"
            raise Interrupted(message) from None

    def close(self) -> None:
        self.process.wait()
        with contextlib.suppress(OSError):
            self._stream.close()
