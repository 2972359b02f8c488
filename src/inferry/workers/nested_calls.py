"""The worker's side of a model's calls to other models. `engine.pool.nested_calls` is the front's side."""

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

from inferry.core.backend import ModelInfo
from inferry.core.errors import InvalidInput, ModelError, Unsupported
from inferry.core.request import Request, Response
from inferry.ipc.messages import Event, Log, Message, NestedCall, NestedCallReply
from inferry.workers.executors.execution_lock import ExecutionLock

if TYPE_CHECKING:
    from concurrent.futures import Future

_M = TypeVar("_M", bound=Message)

#: The ids of the work items that the running code serves. Their deadlines and cancellation apply to its calls.
CURRENT_WORK: contextvars.ContextVar[Sequence[int]] = contextvars.ContextVar("inferry.work", default=())


def current_work_ids() -> tuple[int, ...]:
    return tuple(CURRENT_WORK.get())


def sendable(message: _M) -> _M:
    """Return the message as the front would decode it. One that it could not decode raises here, in the model."""
    try:
        return msgspec.msgpack.decode(msgspec.msgpack.encode(message, enc_hook=_to_built_in), type=type(message))
    except (TypeError, ValueError, OverflowError, RecursionError, msgspec.MsgspecError) as error:
        raise TypeError(f"the server cannot take a value from the model: {error}") from None


def _to_built_in(value: object) -> object:
    if isinstance(value, np.generic) and not isinstance(item := value.item(), np.generic):
        return item
    raise TypeError(f"got a {type(value).__name__}")


def _sendable_step(step: NestedCall) -> NestedCall:
    """Tensor data is left out of the check, since Inferry's own code made it and it may be large."""
    if step.request is None:
        return sendable(step)
    inputs = step.request.inputs
    without_data = {name: replace(tensor, data=None, missing=()) for name, tensor in inputs.items()}
    checked = sendable(replace(step, request=replace(step.request, inputs=without_data)))
    assert checked.request is not None
    checked.request.inputs = dict(zip(checked.request.inputs, inputs.values(), strict=True))
    return checked


class NestedCallClient:
    """Sends a model's calls and events to the front, and waits for the replies. Any thread may use it."""

    #: The client of this worker process. It is `None` in any other process.
    current: "NestedCallClient | None" = None

    def __init__(self, send: Callable[[Event], None], start_reader: Callable[[], None], lock: ExecutionLock) -> None:
        """`start_reader` must ensure that the channel is read while the model waits."""
        self.cached_infos: dict[tuple[str, str], ModelInfo] = {}
        #: Whether to warn of a call that blocks the model's event loop. Some model APIs offer no alternative.
        self.warns_of_blocking = True
        self._send, self._start_reader, self._execution_lock = send, start_reader, lock
        self._ids = itertools.count()
        self._pending: dict[int, Future[NestedCallReply]] = {}

    def notify(self, event: Event) -> None:
        self._send(sendable(replace(event, during=current_work_ids()) if isinstance(event, Log) else event))

    async def request(self, verb: Any, *, blocking: bool, **fields: Any) -> NestedCallReply:
        from concurrent.futures import Future

        step = _sendable_step(NestedCall(next(self._ids), verb, parents=current_work_ids(), **fields))
        future = self._pending[step.id] = Future()
        future.set_running_or_notify_cancel()
        try:
            self._start_reader()
            self._send(step)
            if blocking:
                if self.warns_of_blocking and threading.current_thread().name == "inferry-loop":
                    warnings.warn("inferry.model() blocks every async call; use inferry.async_model()", stacklevel=1)
                with self._execution_lock.released():
                    reply = future.result()
            else:
                import asyncio

                reply = await asyncio.wrap_future(future)
        except BaseException:
            self._pending.pop(step.id, None)
            self.close(step.id if step.stream_id < 0 else step.stream_id)
            raise
        if reply.failure is not None:
            raise reply.failure.exception()
        return reply

    def on_reply(self, reply: NestedCallReply) -> None:
        if (future := self._pending.pop(reply.id, None)) is not None:
            future.set_result(reply)

    def close(self, stream_id: int) -> None:
        with contextlib.suppress(OSError):  # The garbage collector may call this while the worker exits.
            self._send(NestedCall(-1, "close", stream_id=stream_id))


class NestedCallBackend:
    """The `ModelBackend` inside a worker. It can be created in any process, so that unit tests can import a model."""

    def __init__(self, name: str, version: str, *, blocking: bool) -> None:
        self._key = (name, version)
        self._blocking = blocking

    @property
    def cached_info(self) -> ModelInfo | None:
        return _client().cached_infos.get(self._key)

    async def describe(self) -> ModelInfo:
        info = (await self._request("describe", None)).info
        assert info is not None
        _client().cached_infos[self._key] = info
        return info

    async def call(self, request: Request) -> Response:
        response = (await self._request("call", request)).response
        assert response is not None
        return response

    async def open(self, request: Request) -> "_NestedStream":
        return _NestedStream((await self._request("open", request)).id, blocking=self._blocking)

    async def _request(self, verb: str, request: Request | None) -> NestedCallReply:
        name, version = self._key
        try:
            return await _client().request(verb, blocking=self._blocking, model=name, version=version, request=request)
        except (InvalidInput, ModelError):
            _client().cached_infos.pop(self._key, None)  # The called model's signature may have changed.
            raise


class _NestedStream:
    """The `CallStream` of a nested call."""

    ended = False

    def __init__(self, id: int, *, blocking: bool) -> None:
        self._id = id
        self._blocking = blocking

    async def send(self, request: Request | None) -> None:
        await _client().request("send", blocking=self._blocking, stream_id=self._id, request=request)

    async def receive(self) -> Response | None:
        return (await _client().request("receive", blocking=self._blocking, stream_id=self._id)).response

    def close(self) -> None:
        _client().close(self._id)


def _client() -> NestedCallClient:
    if NestedCallClient.current is None:
        raise Unsupported("inferry.model() calls only from inside a served model; elsewhere use Server or Client")
    return NestedCallClient.current
