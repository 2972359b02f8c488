"""Runs a handler's coroutine without an `asyncio.Task`.

A task costs a fifth of a small request. It also starts one iteration of the event loop late, by which time a large body
has been read ahead and must be copied again. A fiber starts immediately and costs almost nothing.

A handler may await futures, tasks and whatever is built on them. Code that needs `asyncio.current_task`, as
`asyncio.timeout` and most client libraries do, must run in a task that the handler awaits. Cancelling the fiber cancels
that task.
"""

import asyncio
import types
from collections.abc import Callable, Coroutine, Generator
from typing import Any

import msgspec


@types.coroutine
def until_done(future: Any) -> Generator[Any, None, None]:
    """Wait for a future without reading its result, which may be costly to build."""
    if not future.done():
        future._asyncio_future_blocking = True
        yield future


class Fiber(msgspec.Struct, eq=False):
    """Drives one coroutine on the event loop."""

    _coroutine: Coroutine[Any, Any, None]
    #: This receives the exception that ended the coroutine, or `None` after a return or a cancellation.
    _on_end: Callable[[Exception | None], None]
    _waiting_for: asyncio.Future[Any] | None = None
    _cancelled: bool = False

    def step(self, _: object = None) -> None:
        """Run the coroutine until it has to wait. Call this once to start; the fiber schedules the later steps."""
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
        if future is None:  # The coroutine has awaited `asyncio.sleep(0)`.
            asyncio.get_running_loop().call_soon(self.step)
            return
        future._asyncio_future_blocking = False  # asyncio requires this of whatever drives a coroutine.
        future.add_done_callback(self.step)
        self._waiting_for = future
        if self._cancelled and future.cancel():
            self._cancelled = False

    def cancel(self) -> None:
        """Raise `CancelledError` where the coroutine is waiting, in a later iteration of the event loop."""
        self._cancelled = self._waiting_for is None or not self._waiting_for.cancel()
