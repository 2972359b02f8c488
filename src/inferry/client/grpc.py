"""The client over gRPC, on grpcio. It is given our own bytes, so no generated code is loaded."""

import asyncio
import contextlib
import queue
import threading
import time
import weakref
from collections.abc import AsyncIterator, Iterator, Sequence
from pathlib import Path
from typing import Any, cast

import grpc
from google.protobuf.json_format import MessageToDict

from inferry.client.transport import (
    DESCRIBE,
    SERVICE,
    STREAM_ERRORS,
    HeaderSource,
    Target,
    grpc_error,
    method_of,
    piece,
)
from inferry.core.backend import CallStream, ModelInfo, run_sync
from inferry.core.errors import Forbidden, Interrupted, InvalidInput, NotFound, Unavailable, Unsupported
from inferry.core.request import Request, Response
from inferry.wire import client_grpc, metadata, raw
from inferry.wire.protobuf import message_class, parse

_INFER, _STREAM = f"{SERVICE}ModelInfer", f"{SERVICE}ModelStreamInfer"
_OPTIONS = [
    ("grpc.max_send_message_length", -1),
    ("grpc.max_receive_message_length", -1),
    ("grpc.enable_http_proxy", 0),
    # Its defaults would keep a client from a restarted server for up to two minutes.
    ("grpc.use_local_subchannel_pool", 1),
    ("grpc.initial_reconnect_backoff_ms", 100),
    ("grpc.max_reconnect_backoff_ms", 500),
]
#: How grpcio says that a call found no connection to be sent on.
_NOT_SENT = ("failed to connect to all addresses", "DNS resolution failed", "errors resolving")
#: What grpcio raises for a call, and besides, what it raises for one on a channel that has been closed.
_FAILURES = (grpc.RpcError, ValueError, grpc.aio.UsageError, asyncio.CancelledError)
#: The status that `grpc.aio` makes up when a write meets the end of its call, before or after it sets the real one.
_WRITE_FAILED = "Internal error from Core"
_STATUS_WAIT_S = 5.0


class GrpcTransport:
    def __init__(self, target: Target, headers: HeaderSource, *, blocking: bool) -> None:
        self._target = target
        self._headers = headers
        self._blocking = blocking
        self._credentials = _credentials(target) if target.secure else None
        self._lock = threading.Lock()
        self._channel: Any = None
        self._methods: dict[str, Any] = {}
        #: An asyncio channel that closes cancels only the calls that a task is waiting on.
        self._unwatched: weakref.WeakSet[Any] = weakref.WeakSet()
        self._closed = False

    async def is_ready(self, name: str, version: str, deadline: float | None) -> bool:
        with contextlib.suppress(NotFound):
            fields = {"name": name, "version": version} if name else {}
            return bool((await self._ask("ModelReady" if name else "ServerReady", fields, {}, deadline)).get("ready"))
        return False

    async def describe(self, name: str, version: str, deadline: float | None) -> ModelInfo:
        described = await self._ask("ModelMetadata", {"name": name, "version": version}, DESCRIBE, deadline)
        if served := metadata.read_own(described):
            return served
        config = {}
        with contextlib.suppress(NotFound, Unsupported, Forbidden):  # Only Triton has one.
            config = (await self._ask("ModelConfig", {"name": name, "version": version}, {}, deadline)).get(
                "config", {}
            )
        return metadata.read_foreign(described, config, version)

    async def call(self, name: str, version: str, served: ModelInfo, request: Request) -> Response:
        data = client_grpc.encode_request(name, version, request, exact=served.native)
        return client_grpc.decode_response(await self.unary(_INFER, data, {}, request.deadline))

    async def open(self, name: str, version: str, served: ModelInfo, request: Request) -> CallStream:
        method = method_of(served, request)
        plain, fed = method == "predict", method == "stream"
        data = client_grpc.encode_request(name, version, request, exact=served.native)
        start = self._method(_INFER if plain else _STREAM, "stream_stream" if fed else "unary_stream")
        arguments = self._arguments({} if plain else STREAM_ERRORS, request.deadline)
        flow = (_BlockingFlow if self._blocking else _AsyncFlow)(self, (name, version), request, method)
        try:
            flow.call = flow.begin(start, data, arguments) if fed else start(data, **arguments)
        except _FAILURES as error:
            raise self.error(error) from None
        if not self._blocking:
            self._unwatched.add(flow.call)
        return flow

    async def close(self) -> None:
        with self._lock:
            channel, self._channel, self._closed = self._channel, None, True
            self._methods = {}
        for call in list(self._unwatched):
            call.cancel()
        if channel is not None and (closing := channel.close()) is not None:
            await closing

    def error(self, failed: Any) -> BaseException:
        """Our own error for one of `_FAILURES`, if the call or the channel is its cause."""
        if self._closed and not _is_callers_own(failed):
            return Interrupted("the client is closed")
        if not isinstance(failed, grpc.RpcError):
            return cast(BaseException, failed)
        code, message = failed.code().value[0], failed.details() or failed.code().name
        if failed.code() is grpc.StatusCode.UNAVAILABLE and message.startswith(_NOT_SENT):
            return Unavailable(f"cannot connect to {self._target}: {message.rpartition('last error: ')[2]}")
        trailers = [*(failed.trailing_metadata() or ())]
        return grpc_error(code, message, may_retry=any(name == "retry-after" for name, _ in trailers))

    async def _ask(self, method: str, fields: Any, headers: dict[str, str], deadline: float | None) -> dict[str, Any]:
        request = message_class(f"inference.{method}Request")(**fields).SerializeToString()
        data = await self.unary(SERVICE + method, request, headers, deadline)
        try:
            answer = parse(message_class(f"inference.{method}Response"), data)
        except InvalidInput as error:
            raise raw.unreadable(error) from None
        return MessageToDict(answer, preserving_proto_field_name=True)

    async def unary(self, path: str, data: bytes, headers: dict[str, str], deadline: float | None) -> bytes:
        call, arguments = self._method(path, "unary_unary"), self._arguments(headers, deadline)
        try:
            answer = call(data, **arguments)
            result: bytes = answer if self._blocking else await answer
        except _FAILURES as error:
            raise self.error(error) from None
        return result

    def _arguments(self, headers: dict[str, str], deadline: float | None) -> dict[str, Any]:
        timeout = None if deadline is None else deadline - time.monotonic()
        return {"timeout": timeout, "metadata": (*self._headers().items(), *headers.items())}

    def _method(self, path: str, shape: str) -> Any:
        if (method := self._methods.get(path + shape)) is not None:
            return method
        with self._lock:
            if self._closed:
                raise Interrupted("the client is closed")
            if self._channel is None:  # Not sooner: an asyncio channel belongs to the loop that makes it.
                self._channel = open_channel(self._target, blocking=self._blocking, credentials=self._credentials)
            return self._methods.setdefault(path + shape, getattr(self._channel, shape)(path, _registered_method=True))


def open_channel(
    target: Target, *, blocking: bool, credentials: Any = None, options: Sequence[tuple[str, int]] = ()
) -> Any:
    module, authority = grpc if blocking else grpc.aio, f"dns:///{target.authority}"
    if not target.secure:
        return module.insecure_channel(authority, [*_OPTIONS, *options])
    return module.secure_channel(authority, credentials or _credentials(target), [*_OPTIONS, *options])


class _Flow:
    """On the wire a plain answer is a stream of one, so every call's answer is read as a stream."""

    call: Any

    def __init__(self, transport: GrpcTransport, model: tuple[str, str], request: Request, method: str) -> None:
        self._transport = transport
        self._model = model
        self._request = request
        self._decode = client_grpc.decode_response if method == "predict" else client_grpc.decode_stream_response
        self._feeding = method == "stream"
        self._closed = False

    @property
    def ended(self) -> bool:
        return bool(self.call.done())

    def begin(self, start: Any, first: bytes, arguments: dict[str, Any]) -> Any:
        """Start a call that takes more input."""
        raise NotImplementedError

    async def send(self, request: Request | None) -> None:
        data = client_grpc.encode_request(*self._model, piece(self._request, request), exact=True)
        await self._write(data, last=request is None)
        self._feeding = request is not None

    async def receive(self) -> Response | None:
        try:
            while (data := await self._read()) is not None:
                if (response := self._decode(data)) is not None:
                    return response
                if self._feeding:  # The model has ended before its input has.
                    self.close()
                    break
        except _FAILURES as error:
            if self._closed and not _is_callers_own(error):
                return None
            self.close()
            raise self._transport.error(error) from None
        return None

    def close(self) -> None:
        self._closed = True
        self.call.cancel()

    async def _write(self, data: bytes, *, last: bool) -> None:
        """A call that has ended drops what is written. Whoever reads finds the cause."""
        raise NotImplementedError

    async def _read(self) -> bytes | None:
        raise NotImplementedError


class _BlockingFlow(_Flow):
    def begin(self, start: Any, first: bytes, arguments: dict[str, Any]) -> Any:
        # grpcio takes the messages on a thread of its own, as fast as the server lets it.
        outbox = self._outbox = queue.SimpleQueue[bytes | None]()
        room = self._room = threading.Semaphore(1)
        outbox.put(first)

        def messages() -> Iterator[bytes]:
            while (data := outbox.get()) is not None:
                yield data
                room.release()

        def ended(_: object) -> None:
            outbox.put(None)
            room.release()

        call = start(messages(), **arguments)
        call.add_done_callback(ended)
        return call

    async def _write(self, data: bytes, *, last: bool) -> None:
        if not self.ended:
            self._room.acquire()
            self._outbox.put(data)
        if last:
            self._outbox.put(None)

    async def _read(self) -> bytes | None:
        data: bytes | None = next(self.call, None)
        return data


class _AsyncFlow(_Flow):
    #: The first status of a call that takes input, once it has one.
    _statuses: Sequence[Any] = ()

    def begin(self, start: Any, first: bytes, arguments: dict[str, Any]) -> Any:
        outbox = self._outbox = asyncio.Queue[bytes | None]()
        room = self._room = asyncio.Semaphore(1)
        statuses = self._statuses = list[Any]()

        async def messages() -> AsyncIterator[bytes]:
            yield first
            while (data := await outbox.get()) is not None:
                room.release()
                yield data

        def ended(call: Any) -> None:
            outbox.put_nowait(None)
            room.release()
            statuses.append(_status(call))

        call = start(messages(), **arguments)
        call.add_done_callback(ended)
        return call

    async def _write(self, data: bytes, *, last: bool) -> None:
        if not self.ended:
            await self._room.acquire()
            self._outbox.put_nowait(data)
        if last:
            self._outbox.put_nowait(None)

    async def _read(self) -> bytes | None:
        try:  # Not `read`, which drops the unread messages of a call that has a status.
            data: bytes | None = await anext(aiter(self.call), None)
        except grpc.aio.AioRpcError as error:
            if error.details() != _WRITE_FAILED or not self._statuses:
                raise
            status, limit = self._statuses[0], time.monotonic() + _STATUS_WAIT_S
            while status.details() == _WRITE_FAILED and time.monotonic() < limit:
                await asyncio.sleep(0.001)  # Nothing tells of a second status.
                status = _status(self.call)
            raise status from None
        return data


def _status(call: Any) -> Any:
    """Of an asyncio call that has ended, as an error."""
    trailers = run_sync(call.trailing_metadata())
    return grpc.aio.AioRpcError(run_sync(call.code()), trailers, trailers, run_sync(call.details()))


def _is_callers_own(error: BaseException) -> bool:
    """grpcio raises `CancelledError` for a call that was cancelled, as asyncio does for a task."""
    task = asyncio.current_task() if isinstance(error, asyncio.CancelledError) else None
    return task is not None and task.cancelling() > 0


def _credentials(target: Target) -> Any:
    target.tls_context()  # grpcio would take files that it cannot use, and then only fail to connect.
    files = (target.tls_ca, target.tls_key or target.tls_cert, target.tls_cert)
    return grpc.ssl_channel_credentials(*(None if file is None else Path(file).read_bytes() for file in files))
