"""One request's life in the engine, and the way its caller waits for it."""

import asyncio
from collections.abc import Callable

from inferry.core.errors import Error
from inferry.core.request import Response
from inferry.engine.checks import Checked


class Call:
    """Ends exactly once: with a response, with an error, or because its caller left.

    Read it as an async iterator of responses, or await `response()`. Cancelling the task that waits
    withdraws the request.
    """

    __slots__ = ("_outcome", "_read", "_withdraw", "alone", "arrived", "checked", "deaths", "id", "label", "timer")

    def __init__(
        self,
        number: int,
        label: str,
        checked: Checked,
        arrived: float,
        outcome: "asyncio.Future[Response | Error]",
        withdraw: Callable[["Call"], None],
    ) -> None:
        self.id = number
        #: The caller's own id for the request.
        self.label = label
        self.checked = checked
        self.arrived = arrived
        #: Set once the request is suspected of having killed or hung a worker.
        self.alone = False
        #: Workers that died while running only this request.
        self.deaths = 0
        #: Limits its time in the queue.
        self.timer: asyncio.TimerHandle | None = None
        self._outcome = outcome
        self._withdraw = withdraw
        self._read = False

    @property
    def ended(self) -> bool:
        return self._outcome.done()

    def end(self, outcome: Response | Error) -> None:
        """A late outcome, for a call that has ended, is discarded."""
        if not self._outcome.done():
            self._outcome.set_result(outcome)

    def cancel(self) -> None:
        self._outcome.cancel()
        self._withdraw(self)

    async def response(self) -> Response:
        try:
            outcome = await self._outcome
        except asyncio.CancelledError:
            self.cancel()
            raise
        if isinstance(outcome, Error):
            # A fresh one: raising the stored error would tie its traceback, this call and the request's
            # shared memory into a cycle that only the garbage collector frees.
            raise type(outcome)(*outcome.args)
        return outcome

    def __aiter__(self) -> "Call":
        return self

    async def __anext__(self) -> Response:
        if self._read:
            raise StopAsyncIteration
        self._read = True
        return await self.response()
