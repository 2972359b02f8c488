"""One request's life in the engine, and the way its caller waits for it."""

import asyncio
from collections.abc import Callable, Generator
from typing import Any

import msgspec

from inferry.core.errors import Error
from inferry.core.request import Response
from inferry.core.tensors import RawTensor
from inferry.engine.checks import Form


class Call(msgspec.Struct, eq=False):
    """Ends exactly once: with a response, with an error, or because its caller left.

    Await it for the response. Cancelling that wait withdraws the request.
    """

    id: int
    #: The caller's own id for the request.
    label: str
    inputs: dict[str, RawTensor]
    form: Form
    arrived: float
    outcome: "asyncio.Future[Response | Error]"
    withdraw: Callable[["Call"], None]
    #: Set once the request is suspected of having killed or hung a worker.
    alone: bool = False
    #: Workers that died while running only this request.
    deaths: int = 0
    #: Limits its time in the queue.
    timer: asyncio.TimerHandle | None = None

    @property
    def ended(self) -> bool:
        return self.outcome.done()

    def end(self, outcome: Response | Error) -> None:
        """A late outcome, for a call that has ended, is discarded."""
        if not self.outcome.done():
            self.outcome.set_result(outcome)

    def __await__(self) -> Generator[Any, None, Response]:
        try:
            outcome = yield from self.outcome.__await__()
        except asyncio.CancelledError:
            self.withdraw(self)
            raise
        if type(outcome) is Response:
            return outcome
        assert isinstance(outcome, Error)
        # A fresh one: raising the stored error would tie its traceback, this call and the request's
        # shared memory into a cycle that only the garbage collector frees.
        raise type(outcome)(*outcome.args)
