"""One request's life in the engine, and the way its caller waits for it."""

import asyncio
import contextvars
import hashlib
import secrets
from collections.abc import Callable, Generator
from typing import TYPE_CHECKING, Any, Protocol

import msgspec

from inferry.core.caller import Caller
from inferry.core.errors import Error
from inferry.core.request import Request, Response
from inferry.core.tensors import RawTensor
from inferry.core.worker import Batch, Work
from inferry.engine.checks import Form

if TYPE_CHECKING:
    from inferry.engine.seat import Seat
    from inferry.engine.stream import Stream

_SALT = secrets.token_bytes(16)


class Owner(Protocol):
    def withdraw(self, call: "Call") -> None:
        """Drop a call whose caller has left."""

    def is_waiting(self, call: "Call") -> bool:
        """Whether it has yet to be given to a worker."""

    def wake_soon(self, call: "Call") -> None:
        """Run `call.wake` on a later turn of the loop."""


class Call(msgspec.Struct, eq=False):
    """Ends exactly once: with a response, with an error, or because its caller left.

    Await it for the response; cancelling that wait withdraws the request. It is a future of its own kind,
    for one waiter, so that a single callback of the loop wakes all the callers of a batch.
    """

    owner: Owner
    id: int
    #: The caller's own id for the request.
    label: str
    inputs: dict[str, RawTensor]
    form: Form
    arrived: float
    deadline: float | None = None
    caller: Caller | None = None
    rank: int = 0
    #: As in its request.
    version: str = ""
    #: The one worker that may run it. It then ends with that worker.
    seat: "Seat | None" = None
    outcome: Response | Error | asyncio.CancelledError | None = None
    #: When it was given to a worker.
    started: float = 0.0
    #: For a model that gets requests separately: its options, and the controls that it may read.
    parameters: dict[str, Any] | None = None
    #: Told the moment that it ends, before its caller is. It may still change the outcome.
    on_end: Callable[["Call"], None] | None = None
    #: Whether it is a caller's, and not a warm-up.
    counted: bool = True
    #: Set once the request is suspected of having killed or hung a worker.
    alone: bool = False
    #: Workers that died while running only this request.
    deaths: int = 0
    #: Limits its time in the queue.
    timer: asyncio.TimerHandle | None = None
    #: Takes the chunks of a streamed call, whose own response is empty.
    stream: "Stream | None" = None
    _waiter: Callable[["Call"], None] | None = None
    _context: contextvars.Context | None = None
    _asyncio_future_blocking: bool = False

    @property
    def ended(self) -> bool:
        return self.outcome is not None

    @property
    def name(self) -> str:
        """Its id in logs, errors and traces: the caller's, or else one that costs nothing until it is asked for."""
        given = self.label or (self.caller and self.caller.request_id)
        return given[:200] if given else hashlib.blake2s(b"%d" % self.id, key=_SALT, digest_size=6).hexdigest()

    def as_request(self) -> Request:
        """For another version to check. Options and outputs that were left to their defaults take that one's."""
        return Request(self.inputs, self.form.options, self.form.outputs if self.form.chose_outputs else (), self.label)

    def end(self, outcome: Response | Error | asyncio.CancelledError) -> None:
        """A late outcome, for a call that has ended, is discarded."""
        if self.outcome is None:
            self.outcome = outcome
            if self.timer is not None:
                self.timer.cancel()
            if self.on_end is not None:
                on_end, self.on_end = self.on_end, None
                on_end(self)
            if self.stream is not None:
                self.stream.wake_reader()
            self.owner.wake_soon(self)

    def abort(self, error: Error | asyncio.CancelledError) -> bool:
        """End it before its worker has. Says whether it had not ended yet."""
        if self.outcome is not None:
            return False
        self.end(error)
        self.owner.withdraw(self)
        return True

    def wake(self) -> None:
        waiter, self._waiter = self._waiter, None
        if waiter is None:
            return
        if self._context is None:
            waiter(self)
        else:
            self._context.run(waiter, self)

    def __await__(self) -> Generator[Any, None, Response]:
        if self.outcome is None:
            self._asyncio_future_blocking = True
            yield self
        return self.outcome if type(self.outcome) is Response else self.result()

    # The rest is what asyncio asks of a future.

    def result(self) -> Response:
        if isinstance(self.outcome, BaseException):
            # A fresh one: raising the stored error would tie its traceback, this call and the request's
            # shared memory into a cycle that only the garbage collector frees.
            raise type(self.outcome)(*self.outcome.args)
        assert self.outcome is not None
        return self.outcome

    def cancel(self, msg: object = None) -> bool:
        return self.abort(asyncio.CancelledError())

    def add_done_callback(
        self, waiter: Callable[["Call"], None], *, context: contextvars.Context | None = None
    ) -> None:
        self._waiter, self._context = waiter, context

    def get_loop(self) -> asyncio.AbstractEventLoop:
        return asyncio.get_running_loop()


def as_batch(calls: list[Call]) -> Batch:
    form = calls[0].form
    if form.separate:
        work = [
            Work(call.id, call.inputs, call.form.outputs, call.form.rows, call.label, call.parameters) for call in calls
        ]
        return Batch(form.name, {}, work)
    return Batch(
        form.name, form.options, [Work(call.id, call.inputs, call.form.outputs, call.form.rows) for call in calls]
    )
