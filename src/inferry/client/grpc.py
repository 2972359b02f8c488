"""The client over gRPC, on grpcio. It is given our own bytes, so no generated code is loaded."""

import asyncio
import contextlib
import functools
import queue
import threading
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import grpc
from google.protobuf.json_format import MessageToDict

from inferry.client.transport import (
    DESCRIBE,
    SERVICE,
    STREAM_ERRORS,
    HeaderSource,
    Target,
    grpc_error,
    piece,
    takes_input,
)
from inferry.core.errors import Error, Interrupted, InvalidInput, NotFound, Unavailable, Unsupported
from inferry.core.link import Flow, Served
from inferry.core.request import Request, Response
from inferry.wire import client_grpc, metadata
from inferry.wire.protobuf import message_class, parse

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


class GrpcTransport:
    def __init__(self, target: Target, headers: HeaderSource, *, blocking: bool) -> None:
        self._target = target
        self._headers = headers
        self._blocking = blocking
        self._credentials = _credentials(target) if target.secure else None
        self._lock = threading.Lock()
        self._channel: Any = None
        self._methods: dict[str, Any] = {}
        self._closed = False

    async def is_ready(self, name: str, version: str, deadline: float | None) -> bool:
        with contextlib.suppress(NotFound):
            fields = {"name": name, "version": version} if name else {}
            return bool((await self._ask("ModelReady" if name else "ServerReady", fields, {}, deadline)).get("ready"))
        return False

    async def describe(self, name: str, version: str, deadline: float | None) -> Served:
        described = await self._ask("ModelMetadata", {"name": name, "version": version}, DESCRIBE, deadline)
        if served := metadata.read_own(described):
            return served
        config = {}
        with contextlib.suppress(NotFound, Unsupported):  # Only Triton has one.
            config = (await self._ask("ModelConfig", {"name": name, "version": version}, {}, deadline)).get(
                "config", {}
            )
        return metadata.read_foreign(described, config, version)

    async def call(self, name: str, version: str, served: Served, request: Request) -> Response:
        data = client_grpc.encode_request(name, version, request, exact=served.native)
        return client_grpc.decode_response(await self._unary("ModelInfer", data, {}, request.deadline))

    async def open(self, name: str, version: str, served: Served, request: Request) -> Flow:
        plain = (request.parameters or {}).get("method", "predict") == "predict"
        sent = request if served.native else metadata.without_method(request)
        data = client_grpc.encode_request(name, version, sent, exact=served.native)
        method = self._method("ModelInfer" if plain else "ModelStreamInfer", "stream_stream")
        start = functools.partial(method, **self._arguments({} if plain else STREAM_ERRORS, request.deadline))
        flow = (_BlockingFlow if self._blocking else _AsyncFlow)(self, (name, version), request, plain)
        await flow.start(start, data)
        return flow

    async def close(self) -> None:
        with self._lock:
            channel, self._channel, self._closed = self._channel, None, True
            self._methods = {}
        if channel is not None and (closing := channel.close()) is not None:
            await closing

    def error(self, failed: Any) -> Error:
        """Our own error for one of grpcio's."""
        code, message = failed.code().value[0], failed.details() or failed.code().name
        if self._closed:
            return Interrupted("the client is closed")
        if failed.code() is grpc.StatusCode.UNAVAILABLE and message.startswith(_NOT_SENT):
            return Unavailable(f"cannot connect to {self._target}: {message.rpartition('last error: ')[2]}")
        trailers = [*(failed.trailing_metadata() or ())]
        return grpc_error(code, message, may_retry=any(name == "retry-after" for name, _ in trailers))

    async def _ask(self, method: str, fields: Any, headers: dict[str, str], deadline: float | None) -> dict[str, Any]:
        request = message_class(f"inference.{method}Request")(**fields).SerializeToString()
        answer = parse(
            message_class(f"inference.{method}Response"), await self._unary(method, request, headers, deadline)
        )
        return MessageToDict(answer, preserving_proto_field_name=True)

    async def _unary(self, method: str, data: bytes, headers: dict[str, str], deadline: float | None) -> bytes:
        try:
            answer = self._method(method, "unary_unary")(data, **self._arguments(headers, deadline))
            result: bytes = answer if self._blocking else await answer
        except grpc.RpcError as error:
            raise self.error(error) from None
        return result

    def _arguments(self, headers: dict[str, str], deadline: float | None) -> dict[str, Any]:
        timeout = None if deadline is None else deadline - time.monotonic()
        return {"timeout": timeout, "metadata": (*self._headers().items(), *headers.items())}

    def _method(self, name: str, shape: str) -> Any:
        if (method := self._methods.get(name + shape)) is not None:
            return method
        with self._lock:
            if self._closed:
                raise Interrupted("the client is closed")
            if self._channel is None:  # Not sooner: an asyncio channel belongs to the loop that makes it.
                module, authority = grpc if self._blocking else grpc.aio, self._target.authority
                if self._credentials is None:
                    self._channel = module.insecure_channel(authority, _OPTIONS)
                else:
                    self._channel = module.secure_channel(authority, self._credentials, _OPTIONS)
            return self._methods.setdefault(name + shape, getattr(self._channel, shape)(SERVICE + name))


class _Flow:
    """On the wire a plain call is a stream of one each way, so every call is made as a two-way stream."""

    _call: Any

    def __init__(self, transport: GrpcTransport, model: tuple[str, str], request: Request, plain: bool) -> None:
        self._transport = transport
        self._model = model
        self._request = request
        self._decode = client_grpc.decode_response if plain else client_grpc.decode_stream_response
        self._closed = False

    async def start(self, call: Any, first: bytes) -> None:
        self._begin(call)
        try:
            await self._write(first, last=not takes_input(self._request))
        except BaseException:
            self.close()
            raise

    async def send(self, request: Request | None) -> None:
        data = client_grpc.encode_request(*self._model, piece(self._request, request), exact=True)
        await self._write(data, last=request is None)

    async def receive(self) -> Response | None:
        try:
            while (data := await self._read()) is not None:
                if (response := self._decode(data)) is not None:
                    return response
        except (grpc.RpcError, asyncio.CancelledError) as error:
            if self._closed:
                return None
            self.close()
            if isinstance(error, grpc.RpcError):
                raise self._transport.error(error) from None
            raise
        return None

    def close(self) -> None:
        self._closed = True
        self._call.cancel()

    def _begin(self, call: Any) -> None:
        raise NotImplementedError

    async def _write(self, data: bytes, *, last: bool) -> None:
        """A call that has ended drops what is written. Whoever reads finds the cause."""
        raise NotImplementedError

    async def _read(self) -> bytes | None:
        raise NotImplementedError


class _BlockingFlow(_Flow):
    def _begin(self, call: Any) -> None:
        # grpcio takes the messages on a thread of its own, as fast as the server lets it.
        outbox = self._outbox = queue.SimpleQueue[bytes | None]()
        room = self._room = threading.Semaphore(2)

        def messages() -> Iterator[bytes]:
            while (data := outbox.get()) is not None:
                yield data
                room.release()

        def ended(_: object) -> None:
            outbox.put(None)
            room.release()

        self._call = call(messages())
        self._call.add_done_callback(ended)

    async def _write(self, data: bytes, *, last: bool) -> None:
        if not self._call.done():
            self._room.acquire()
            self._outbox.put(data)
        if last:
            self._outbox.put(None)

    async def _read(self) -> bytes | None:
        data: bytes | None = next(self._call, None)
        return data


class _AsyncFlow(_Flow):
    def _begin(self, call: Any) -> None:
        self._call = call()

    async def _write(self, data: bytes, *, last: bool) -> None:
        with contextlib.suppress(grpc.RpcError, asyncio.InvalidStateError):
            await self._call.write(data)
            if last:
                await self._call.done_writing()

    async def _read(self) -> bytes | None:
        data = await self._call.read()
        return None if data is grpc.aio.EOF else bytes(data)


def _credentials(target: Target) -> Any:
    files = (target.tls_ca, target.tls_key or target.tls_cert, target.tls_cert)
    try:
        return grpc.ssl_channel_credentials(*(None if file is None else Path(file).read_bytes() for file in files))
    except OSError as error:
        raise InvalidInput(f"cannot use the TLS file {error.filename}: {error.strerror}") from None
