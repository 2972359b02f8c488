"""Runs a handler's coroutine without an `asyncio.Task`.

A task costs a fifth of a small request, and starts a turn of the loop late, by when a large body has been
read ahead and must be copied again. A fiber starts at once and costs next to nothing.

A handler may await futures, tasks and whatever is built on them. What needs `asyncio.current_task`, as
`asyncio.timeout` and most client libraries do, goes in a task that the handler awaits; cancelling the
fiber cancels that task.
"""

import asyncio
from collections.abc import Callable, Coroutine
from typing import Any

import msgspec


class Fiber(msgspec.Struct, eq=False):
    _coroutine: Coroutine[Any, Any, None]
    #: Gets the exception that ended the coroutine, if one other than a cancellation did.
    _on_end: Callable[[Exception | None], None]
    _waiting_for: asyncio.Future[Any] | None = None
    _cancelled: bool = False

    def step(self, _: object = None) -> None:
        """Run until the coroutine next has to wait. Call it once to start; it then calls itself."""
        self._waiting_for = None
        try:
            if self._cancelled:
                self._cancelled = False
                future = self._coroutine.throw(asyncio.CancelledError())
            else:
                future = self._coroutine.send(None)
        except (StopIteration, asyncio.CancelledError):
            self._on_end(None)
            return
        except Exception as error:
            self._on_end(error)
            return
        if future is None:  # `asyncio.sleep(0)`
            asyncio.get_running_loop().call_soon(self.step)
            return
        future._asyncio_future_blocking = False  # asyncio's protocol between a future and whoever awaits it.
        future.add_done_callback(self.step)
        self._waiting_for = future
        if self._cancelled and future.cancel():
            self._cancelled = False

    def cancel(self) -> None:
        """Raise `CancelledError` where the coroutine waits, on a later turn of the loop."""
        self._cancelled = self._waiting_for is None or not self._waiting_for.cancel()
