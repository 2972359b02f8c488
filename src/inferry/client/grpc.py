"""The client's gRPC transport. grpcio is given messages that are already encoded, so no generated code is loaded."""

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
    read_stream_message,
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
    # With grpcio's defaults, a client could take up to two minutes to reconnect to a restarted server.
    ("grpc.use_local_subchannel_pool", 1),
    ("grpc.initial_reconnect_backoff_ms", 100),
    ("grpc.max_reconnect_backoff_ms", 500),
]
#: The messages with which grpcio reports that a call had no connection to be sent on.
_NOT_SENT = ("failed to connect to all addresses", "DNS resolution failed", "errors resolving")
#: The exceptions that grpcio raises for a failed call, or for a call on a closed channel.
_FAILURES = (grpc.RpcError, ValueError, grpc.aio.UsageError, asyncio.CancelledError)
#: `grpc.aio` invents this status when a write races with the end of its call, before or after it sets the real one.
_WRITE_FAILED = "Internal error from Core"
_STATUS_WAIT_S = 5.0


class GrpcTransport:
    """A `Transport` over one gRPC channel."""

    def __init__(self, target: Target, headers: HeaderSource, *, blocking: bool) -> None:
        self._target = target
        self._headers = headers
        self._blocking = blocking
        self._credentials = _credentials(target) if target.secure else None
        self._lock = threading.Lock()
        self._channel: Any = None
        self._methods: dict[str, Any] = {}
        #: `close` cancels these calls, since a closing asyncio channel cancels only those that a task is awaiting.
        self._async_calls: weakref.WeakSet[Any] = weakref.WeakSet()
        self._closed = False

    async def is_ready(self, name: str, version: str, deadline: float | None) -> bool:
        with contextlib.suppress(NotFound):
            fields = {"name": name, "version": version} if name else {}
            return bool((await self._query("ModelReady" if name else "ServerReady", fields, {}, deadline)).get("ready"))
        return False

    async def describe(self, name: str, version: str, deadline: float | None) -> ModelInfo:
        fields = {"name": name, "version": version}
        document = await self._query("ModelMetadata", fields, DESCRIBE, deadline)
        if info := metadata.read_native(document):
            return info
        config = {}
        with contextlib.suppress(NotFound, Unsupported, Forbidden):  # Only Triton has this method.
            config = (await self._query("ModelConfig", fields, {}, deadline)).get("config", {})
        return metadata.read_foreign(document, config, version)

    async def call(self, name: str, version: str, info: ModelInfo, request: Request) -> Response:
        data = client_grpc.encode_request(name, version, request, exact=info.native)
        return client_grpc.decode_response(await self.unary(_INFER, data, {}, request.deadline))

    async def open(self, name: str, version: str, info: ModelInfo, request: Request) -> CallStream:
        method = method_of(info, request)
        is_unary, streams_input = method == "predict", method == "stream"
        data = client_grpc.encode_request(name, version, request, exact=info.native)
        start = self._method(_INFER if is_unary else _STREAM, "stream_stream" if streams_input else "unary_stream")
        arguments = self._arguments(STREAM_ERRORS if info.native and not is_unary else {}, request.deadline)
        stream = (_BlockingStream if self._blocking else _AsyncStream)(self, (name, version), request, method)
        try:
            stream.call = stream.begin(start, data, arguments) if streams_input else start(data, **arguments)
        except _FAILURES as error:
            raise self.error(error) from None
        if not self._blocking:
            self._async_calls.add(stream.call)
        return stream

    async def close(self) -> None:
        with self._lock:
            channel, self._channel, self._closed = self._channel, None, True
            self._methods = {}
        for call in list(self._async_calls):
            call.cancel()
        if channel is not None and (closing := channel.close()) is not None:
            await closing

    def error(self, failure: Any) -> BaseException:
        """Translate one of `_FAILURES` to an Inferry error, if the call or the channel caused it."""
        if self._closed and not _is_task_cancellation(failure):
            return Interrupted("the client is closed")
        if not isinstance(failure, grpc.RpcError):
            return cast(BaseException, failure)
        code, message = failure.code().value[0], failure.details() or failure.code().name
        if failure.code() is grpc.StatusCode.UNAVAILABLE and message.startswith(_NOT_SENT):
            return Unavailable(f"cannot connect to {self._target}: {message.rpartition('last error: ')[2]}")
        trailers = [*(failure.trailing_metadata() or ())]
        return grpc_error(code, message, may_retry=any(name == "retry-after" for name, _ in trailers))

    async def _query(self, method: str, fields: Any, headers: dict[str, str], deadline: float | None) -> dict[str, Any]:
        request = message_class(f"inference.{method}Request")(**fields).SerializeToString()
        data = await self.unary(SERVICE + method, request, headers, deadline)
        try:
            response = parse(message_class(f"inference.{method}Response"), data)
        except InvalidInput as error:
            raise raw.malformed_response(error) from None
        return MessageToDict(response, preserving_proto_field_name=True)

    async def unary(self, path: str, data: bytes, headers: dict[str, str], deadline: float | None) -> bytes:
        call, arguments = self._method(path, "unary_unary"), self._arguments(headers, deadline)
        try:
            response = call(data, **arguments)
            result: bytes = response if self._blocking else await response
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
            if self._channel is None:  # This is lazy because an asyncio channel belongs to the loop that creates it.
                self._channel = open_channel(self._target, blocking=self._blocking, credentials=self._credentials)
            return self._methods.setdefault(path + shape, getattr(self._channel, shape)(path, _registered_method=True))


def open_channel(
    target: Target, *, blocking: bool, credentials: Any = None, options: Sequence[tuple[str, int]] = ()
) -> Any:
    module, authority = grpc if blocking else grpc.aio, f"dns:///{target.authority}"
    if not target.secure:
        return module.insecure_channel(authority, [*_OPTIONS, *options])
    return module.secure_channel(authority, credentials or _credentials(target), [*_OPTIONS, *options])


class _GrpcStream:
    """A `CallStream` over gRPC. On the wire a unary response is a stream of one, so every call is read as a stream."""

    call: Any

    def __init__(self, transport: GrpcTransport, model: tuple[str, str], request: Request, method: str) -> None:
        self._transport = transport
        self._model = model
        self._request = request
        self._decode = client_grpc.decode_response if method == "predict" else read_stream_message
        self._input_is_open = method == "stream"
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
        self._input_is_open = request is not None

    async def receive(self) -> Response | None:
        try:
            while (data := await self._read()) is not None:
                if (response := self._decode(data)) is not None:
                    return response
                if self._input_is_open:  # The model has finished before the end of its input.
                    self.close()
                    break
        except _FAILURES as error:
            if self._closed and not _is_task_cancellation(error):
                return None
            self.close()
            raise self._transport.error(error) from None
        return None

    def close(self) -> None:
        self._closed = True
        self.call.cancel()

    async def _write(self, data: bytes, *, last: bool) -> None:
        """Write one message. A call that has ended drops the message, and the reader gets the cause."""
        raise NotImplementedError

    async def _read(self) -> bytes | None:
        raise NotImplementedError


class _BlockingStream(_GrpcStream):
    """A gRPC stream for synchronous code."""

    def begin(self, start: Any, first: bytes, arguments: dict[str, Any]) -> Any:
        # grpcio consumes the messages on its own thread, as fast as the server accepts them.
        outbox = self._outbox = queue.SimpleQueue[bytes | None]()
        capacity = self._capacity = threading.Semaphore(1)
        outbox.put(first)

        def messages() -> Iterator[bytes]:
            while (data := outbox.get()) is not None:
                yield data
                capacity.release()

        def ended(_: object) -> None:
            outbox.put(None)
            capacity.release()

        call = start(messages(), **arguments)
        call.add_done_callback(ended)
        return call

    async def _write(self, data: bytes, *, last: bool) -> None:
        if not self.ended:
            self._capacity.acquire()
            self._outbox.put(data)
        if last:
            self._outbox.put(None)

    async def _read(self) -> bytes | None:
        data: bytes | None = next(self.call, None)
        return data


class _AsyncStream(_GrpcStream):
    """A gRPC stream for asyncio."""

    #: For a call that takes input, this holds the first status once the call has one.
    _statuses: Sequence[Any] = ()

    def begin(self, start: Any, first: bytes, arguments: dict[str, Any]) -> Any:
        outbox = self._outbox = asyncio.Queue[bytes | None]()
        capacity = self._capacity = asyncio.Semaphore(1)
        statuses = self._statuses = list[Any]()

        async def messages() -> AsyncIterator[bytes]:
            yield first
            while (data := await outbox.get()) is not None:
                capacity.release()
                yield data

        def ended(call: Any) -> None:
            outbox.put_nowait(None)
            capacity.release()
            statuses.append(_status(call))

        call = start(messages(), **arguments)
        call.add_done_callback(ended)
        return call

    async def _write(self, data: bytes, *, last: bool) -> None:
        if not self.ended:
            await self._capacity.acquire()
            self._outbox.put_nowait(data)
        if last:
            self._outbox.put_nowait(None)

    async def _read(self) -> bytes | None:
        try:  # `call.read` would drop the unread messages of a call that already has a status.
            data: bytes | None = await anext(aiter(self.call), None)
        except grpc.aio.AioRpcError as error:
            if error.details() != _WRITE_FAILED or not self._statuses:
                raise
            status, limit = self._statuses[0], time.monotonic() + _STATUS_WAIT_S
            while status.details() == _WRITE_FAILED and time.monotonic() < limit:
                await asyncio.sleep(0.001)  # grpcio does not signal a second status, so poll for it.
                status = _status(self.call)
            raise status from None
        return data


def _status(call: Any) -> Any:
    """Return the status of an asyncio call that has ended, as an exception."""
    trailers = run_sync(call.trailing_metadata())
    return grpc.aio.AioRpcError(run_sync(call.code()), trailers, trailers, run_sync(call.details()))


def _is_task_cancellation(error: BaseException) -> bool:
    """Return whether the current task was cancelled. grpcio also raises `CancelledError` for a cancelled call."""
    task = asyncio.current_task() if isinstance(error, asyncio.CancelledError) else None
    return task is not None and task.cancelling() > 0


def _credentials(target: Target) -> Any:
    target.tls_context()  # grpcio would accept unusable files, and then just fail to connect.
    files = (target.tls_ca, target.tls_key or target.tls_cert, target.tls_cert)
    return grpc.ssl_channel_credentials(*(None if file is None else Path(file).read_bytes() for file in files))
