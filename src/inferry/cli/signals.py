"""Handles SIGTERM and Ctrl-C for the commands that run until they are stopped."""

import asyncio
import contextlib
import signal
from collections.abc import Coroutine
from typing import Any


class Signals:
    """A queue of SIGINT and SIGTERM signals. Each signal ends one wait."""

    def __init__(self) -> None:
        self._signals: asyncio.Queue[None] = asyncio.Queue()
        for number in (signal.SIGINT, signal.SIGTERM):
            asyncio.get_running_loop().add_signal_handler(number, self._signals.put_nowait, None)

    async def wait(self) -> None:
        await self._signals.get()

    async def unless_signalled(self, work: Coroutine[Any, Any, None], timeout_s: float | None = None) -> bool:
        """Run `work`, cancelling it if a signal or the timeout comes first. Return whether it finished."""
        task, signalled = asyncio.create_task(work), asyncio.create_task(self.wait())
        await asyncio.wait((task, signalled), timeout=timeout_s, return_when=asyncio.FIRST_COMPLETED)
        if signalled.done() and task.done():
            self._signals.put_nowait(None)  # The work finished anyway, so keep the signal for the next wait.
        signalled.cancel()
        task.cancel()
        with contextlib.suppress(asyncio.CancelledError):
            await task
        return not task.cancelled()
