"""A worker's end of its model's calls to other models. `engine.relay` is the front's."""

import contextlib
import contextvars
import itertools
import threading
import warnings
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any, TypeVar

import msgspec
import numpy as np
from msgspec.structs import replace

from inferry.core.errors import InvalidInput, ModelError, Unsupported
from inferry.core.link import Served
from inferry.core.request import Request, Response
from inferry.core.worker import Ask, Event, Log, Message, Reply, Work
from inferry.workers.turns import Turns

if TYPE_CHECKING:
    from concurrent.futures import Future

_M = TypeVar("_M", bound=Message)

#: The work that the running code is doing. Its deadline and its cancellation pass to the calls made for it.
PARENTS: contextvars.ContextVar[Sequence[Work]] = contextvars.ContextVar("inferry.parents", default=())


def running() -> tuple[int, ...]:
    return tuple(work.id for work in PARENTS.get())


def sendable(message: _M) -> _M:
    """The message as the front would read it. One that the front could not read raises here, in the model."""
    try:
        return msgspec.msgpack.decode(msgspec.msgpack.encode(message, enc_hook=_built_in), type=type(message))
    except (TypeError, ValueError, OverflowError, RecursionError, msgspec.MsgspecError) as error:
        raise TypeError(f"the server cannot take a value from the model: {error}") from None


def _built_in(value: object) -> object:
    if isinstance(value, np.generic) and not isinstance(item := value.item(), np.generic):
        return item
    raise TypeError(f"got a {type(value).__name__}")


def _sendable_ask(ask: Ask) -> Ask:
    """The tensors' data is made by our own code and may be large, so it is left out of the check."""
    if ask.request is None:
        return sendable(ask)
    inputs = ask.request.inputs
    outlines = {name: replace(tensor, data=None, missing=()) for name, tensor in inputs.items()}
    checked = sendable(replace(ask, request=replace(ask.request, inputs=outlines)))
    assert checked.request is not None
    checked.request.inputs = dict(zip(checked.request.inputs, inputs.values(), strict=True))
    return checked


class Errands:
    """`listen` must see to it that the channel is read while the model waits."""

    #: Set in a worker, and nowhere else.
    current: "Errands | None" = None

    def __init__(self, send: Callable[[Event], None], listen: Callable[[], None], turns: Turns) -> None:
        self._send = send
        self._listen = listen
        self._turns = turns
        self._numbers = itertools.count()
        self._pending: dict[int, Future[Reply]] = {}
        self.known: dict[tuple[str, str], Served] = {}
        #: Whether a call that blocks the model's event loop is a mistake that its author can mend.
        self.warns = True

    def link(self, name: str, version: str, *, blocking: bool) -> "ErrandLink":
        return ErrandLink(name, version, blocking=blocking)

    def tell(self, event: Event) -> None:
        self._send(sendable(replace(event, during=running()) if isinstance(event, Log) else event))

    async def ask(self, verb: Any, *, blocking: bool, **fields: Any) -> Reply:
        from concurrent.futures import Future

        ask = _sendable_ask(Ask(next(self._numbers), verb, parents=running(), **fields))
        future = self._pending[ask.id] = Future()
        future.set_running_or_notify_cancel()
        try:
            self._listen()
            self._send(ask)
            if blocking:
                if self.warns and threading.current_thread().name == "inferry-loop":
                    warnings.warn("inferry.model() blocks every async call; use inferry.async_model()", stacklevel=1)
                with self._turns.given_up():
                    reply = future.result()
            else:
                import asyncio

                reply = await asyncio.wrap_future(future)
        except BaseException:
            self._pending.pop(ask.id, None)
            self.close(ask.id if ask.flow < 0 else ask.flow)
            raise
        if reply.failure is not None:
            raise reply.failure.exception()
        return reply

    def replied(self, reply: Reply) -> None:
        if (future := self._pending.pop(reply.id, None)) is not None:
            future.set_result(reply)

    def close(self, flow: int) -> None:
        with contextlib.suppress(OSError):  # The collector may call this as the worker ends.
            self._send(Ask(-1, "close", flow=flow))


class ErrandLink:
    """A `core.link.Link`. It can be made anywhere, so that a model's file can be imported by its unit tests."""

    def __init__(self, name: str, version: str, *, blocking: bool) -> None:
        self._key = (name, version)
        self._blocking = blocking

    @property
    def served(self) -> Served | None:
        return _errands().known.get(self._key)

    async def describe(self) -> Served:
        served = (await self._ask("describe", None)).served
        assert served is not None
        _errands().known[self._key] = served
        return served

    async def call(self, request: Request) -> Response:
        response = (await self._ask("call", request)).response
        assert response is not None
        return response

    async def open(self, request: Request) -> "_Flow":
        return _Flow((await self._ask("open", request)).id, blocking=self._blocking)

    async def _ask(self, verb: str, request: Request | None) -> Reply:
        name, version = self._key
        try:
            return await _errands().ask(verb, blocking=self._blocking, model=name, version=version, request=request)
        except (InvalidInput, ModelError):
            _errands().known.pop(self._key, None)  # Its signature may have changed.
            raise


class _Flow:
    ended = False

    def __init__(self, number: int, *, blocking: bool) -> None:
        self._number = number
        self._blocking = blocking

    async def send(self, request: Request | None) -> None:
        await _errands().ask("send", blocking=self._blocking, flow=self._number, request=request)

    async def receive(self) -> Response | None:
        return (await _errands().ask("receive", blocking=self._blocking, flow=self._number)).response

    def close(self) -> None:
        _errands().close(self._number)


def _errands() -> Errands:
    if Errands.current is None:
        raise Unsupported("inferry.model() calls only from inside a served model; elsewhere use Server or Client")
    return Errands.current
