"""The client over HTTP/1.1.

Plain calls use `/infer` with binary tensors. Streams use gRPC-Web with Inferry, which keeps every datatype and
runs both ways at once, and server-sent events with other servers.
"""

import contextlib
import json
import ssl
import struct
import time
from collections import deque
from collections.abc import Mapping, Sequence
from typing import Any
from urllib.parse import quote, unquote

from inferry.client.connection import Connection, connect, resolve
from inferry.client.transport import (
    DESCRIBE,
    SERVICE,
    STREAM_ERRORS,
    HeaderSource,
    Target,
    grpc_error,
    http_error,
    piece,
    takes_input,
)
from inferry.core.errors import Error, Interrupted, InvalidInput, NotFound, Unavailable, Unsupported, show
from inferry.core.link import Flow, Served
from inferry.core.request import Request, Response
from inferry.core.tensors import Buffer
from inferry.wire import client_grpc, client_http, metadata, raw
from inferry.wire.http_response import ResponseParser

_JSON_SIZE = "inference-header-content-length"
_PREFIX = struct.Struct(">BI")
_TRAILERS = 0x80
#: Less than the time for which common proxies keep an idle connection, so that it is never closed under a request.
_MAX_IDLE_S = 50.0
_MAX_IDLE = 256


class HttpTransport:
    def __init__(self, target: Target, headers: HeaderSource, *, blocking: bool) -> None:
        self._target = target
        self._headers = headers
        self._blocking = blocking
        self._tls = _tls_context(target) if target.secure else None
        self._idle: deque[tuple[Connection, float]] = deque()
        self._busy: set[Connection] = set()
        self._closed = False
        self._binary = True

    async def is_ready(self, name: str, version: str, deadline: float | None) -> bool:
        path = f"{_model_path(name, version)}/ready" if name else "/v2/health/ready"
        response = await self._exchange("GET", path, {}, (), deadline)
        if response.status in (401, 403):
            raise _refusal(response)
        return response.status == 200

    async def describe(self, name: str, version: str, deadline: float | None) -> Served:
        path = _model_path(name, version)
        described = await self._get_json(path, DESCRIBE, deadline)
        if served := metadata.read_own(described):
            return served
        config = {}
        with contextlib.suppress(NotFound, Unsupported, InvalidInput):  # Only Triton has one.
            config = await self._get_json(f"{path}/config", {}, deadline)
        self._binary = "binary_tensor_data" in ((await self._get_json("/v2", {}, deadline)).get("extensions") or ())
        return metadata.read_foreign(described, config, version)

    async def call(self, name: str, version: str, served: Served, request: Request) -> Response:
        binary = served.native or self._binary
        parts = client_http.encode_request(request, binary=binary, exact=served.native)
        headers = {"content-type": "application/json"}
        if binary:
            headers = {"content-type": "application/octet-stream", _JSON_SIZE: str(len(parts[0]))}
        response = await self._exchange("POST", f"{_model_path(name, version)}/infer", headers, parts, request.deadline)
        if response.status != 200:
            raise _refusal(response)
        return client_http.decode_response(b"".join(response.chunks), response.headers.get(_JSON_SIZE.encode()))

    async def open(self, name: str, version: str, served: Served, request: Request) -> Flow:
        flow: _Flow
        if (request.parameters or {}).get("method", "predict") == "predict":
            binary = served.native or self._binary
            parts = client_http.encode_request(request, binary=binary, exact=served.native)
            headers = {_JSON_SIZE: str(len(parts[0]))} if binary else {"content-type": "application/json"}
            head = self._head("POST", f"{_model_path(name, version)}/infer", headers, sum(map(len, parts)))
            flow = _PlainFlow(self, await self._connection(request.deadline), request)
        elif served.native:
            parts = _framed(client_grpc.encode_request(name, version, request, exact=True), takes_input(request))
            headers = {"content-type": "application/grpc-web+proto", **STREAM_ERRORS}
            if request.deadline is not None:  # For the calls that the model makes in turn.
                headers["grpc-timeout"] = (
                    f"{min(max(int((request.deadline - time.monotonic()) * 1000), 1), 10**8 - 1)}m"
                )
            size = None if takes_input(request) else sum(map(len, parts))
            head = self._head("POST", f"{SERVICE}ModelStreamInfer", headers, size)
            flow = _GrpcWebFlow(self, await self._connection(request.deadline), request, name, version)
        else:
            parts = [client_http.encode_generate(metadata.without_method(request))]
            path = f"{_model_path(name, version)}/generate_stream"
            head = self._head("POST", path, {"content-type": "application/json"}, len(parts[0]))
            flow = _EventFlow(self, await self._connection(request.deadline), request, served)
        await flow.write([head, *parts])
        return flow

    async def close(self) -> None:
        self._closed = True
        for connection in [*self._busy.copy(), *(connection for connection, _ in self._idle.copy())]:
            connection.close()

    def release(self, connection: Connection, *, reusable: bool) -> None:
        self._busy.discard(connection)
        if reusable and not self._closed and len(self._idle) < _MAX_IDLE:
            self._idle.append((connection, time.monotonic()))
        else:
            connection.close()

    def lost(self, error: OSError) -> Error:
        if isinstance(error, ssl.SSLError) and "CERTIFICATE" in (error.reason or ""):
            return Interrupted(f"{self._target} refused this client's certificate, or its lack of one: {error.reason}")
        return Interrupted(f"the connection to {self._target} was lost: {error.strerror or error}")

    async def _get_json(self, path: str, headers: Mapping[str, str], deadline: float | None) -> dict[str, Any]:
        response = await self._exchange("GET", path, headers, (), deadline)
        if response.status != 200:
            raise _refusal(response)
        with contextlib.suppress(ValueError):
            if isinstance(value := json.loads(b"".join(response.chunks)), dict):
                return value
        raise raw.unreadable(f"{path} gave no JSON object")

    async def _exchange(
        self, method: str, path: str, headers: Mapping[str, str], parts: Sequence[Buffer], deadline: float | None
    ) -> ResponseParser:
        head = self._head(method, path, headers, sum(map(len, parts)))
        connection, response, whole = await self._connection(deadline), ResponseParser(), False
        try:
            with contextlib.suppress(BrokenPipeError, ConnectionResetError):  # A refusal may have come early.
                await connection.send([head, *parts], deadline)
                whole = True
            while not response.complete:
                response.feed(await connection.receive(deadline))
            return response
        except OSError as error:
            raise self.lost(error) from None
        finally:
            self.release(connection, reusable=whole and response.complete and response.keep_alive)

    async def _connection(self, deadline: float | None) -> Connection:
        if self._closed:
            raise Interrupted("the client is closed")
        with contextlib.suppress(IndexError):  # None is left.
            while True:
                connection, since = self._idle.pop()
                if time.monotonic() - since < _MAX_IDLE_S and connection.is_quiet:
                    self._busy.add(connection)
                    return connection
                connection.close()
        target = self._target
        try:
            addresses = await resolve(target.host, target.port, blocking=self._blocking)
            connection = await connect(addresses, target.host, self._tls, deadline, blocking=self._blocking)
        except OSError as error:
            raise Unavailable(f"cannot connect to {target}: {error.strerror or error}") from None
        self._busy.add(connection)
        return connection

    def _head(self, method: str, path: str, headers: Mapping[str, str], size: int | None) -> bytes:
        fields = {"host": self._target.authority, **self._headers(), **headers}
        lines = "".join([f"{name}: {value}\r\n" for name, value in fields.items()])
        framing = "transfer-encoding: chunked" if size is None else f"content-length: {size}"
        return f"{method} {self._target.prefix}{path} HTTP/1.1\r\n{lines}{framing}\r\n\r\n".encode()


class _Flow:
    """One exchange, whose response is read as it comes."""

    def __init__(self, transport: HttpTransport, connection: Connection, request: Request) -> None:
        self._transport = transport
        self._connection = connection
        self._request = request
        self._response = ResponseParser()
        self._buffer = bytearray()
        self._sent_all = not takes_input(request)
        #: Holds one token, so that only one of two threads that close it releases the connection.
        self._open = [True]

    async def write(self, parts: Sequence[Buffer]) -> None:
        try:
            await self._connection.send(parts, self._request.deadline)
        except OSError:
            self._sent_all = False  # Whoever reads finds the cause.
        except BaseException:
            self._sent_all = False
            self.close()
            raise

    async def send(self, request: Request | None) -> None:
        """It takes no more input."""

    async def receive(self) -> Response | None:
        try:
            while self._open:
                if self._response.status == 200 and (response := self._next()) is not None:
                    return response
                if self._response.complete:
                    self._finish()
                    self.close()
                    break
                self._response.feed(await self._connection.receive(self._request.deadline))
        except BaseException as error:
            if not self._open and isinstance(error, Exception):
                return None
            self.close()
            if isinstance(error, OSError):
                raise self._transport.lost(error) from None
            raise
        return None

    def close(self) -> None:
        with contextlib.suppress(IndexError):
            self._open.pop()
            reusable = self._sent_all and self._response.complete and self._response.keep_alive
            self._transport.release(self._connection, reusable=reusable)

    def _next(self) -> Response | None:
        """The next response, if it has come whole."""
        raise NotImplementedError

    def _finish(self) -> None:
        if self._response.status != 200:
            raise _refusal(self._response)

    def _unread(self) -> bytearray:
        for chunk in self._response.chunks:
            self._buffer += chunk
        self._response.chunks.clear()
        return self._buffer


class _PlainFlow(_Flow):
    def _next(self) -> Response | None:
        if not self._response.complete:
            return None
        body, json_size = b"".join(self._response.chunks), self._response.headers.get(_JSON_SIZE.encode())
        response = client_http.decode_response(body, json_size)
        self.close()
        return response


class _GrpcWebFlow(_Flow):
    def __init__(
        self, transport: HttpTransport, connection: Connection, request: Request, name: str, version: str
    ) -> None:
        super().__init__(transport, connection, request)
        self._model = (name, version)
        self._trailers: dict[bytes, bytes] = {}

    async def send(self, request: Request | None) -> None:
        message = client_grpc.encode_request(*self._model, piece(self._request, request), exact=True)
        await self.write([*_framed(message, chunked=True), b"0\r\n\r\n" if request is None else b""])
        self._sent_all = request is None

    def _next(self) -> Response | None:
        buffer = self._unread()
        while len(buffer) >= _PREFIX.size:
            flags, size = _PREFIX.unpack_from(buffer)
            if len(buffer) < _PREFIX.size + size:
                break
            message = bytes(buffer[_PREFIX.size : _PREFIX.size + size])
            del buffer[: _PREFIX.size + size]
            if flags & _TRAILERS:
                self._trailers = {
                    name: value for name, _, value in (line.partition(b":") for line in message.splitlines())
                }
            elif (response := client_grpc.decode_stream_response(message)) is not None:
                return response
        return None

    def _finish(self) -> None:
        super()._finish()
        trailers = self._response.headers | self._trailers
        status = trailers.get(b"grpc-status", b"").strip()
        if not status.isdigit():
            raise Interrupted("the stream ended with no status")
        if int(status):
            message = unquote(trailers.get(b"grpc-message", b"").strip())
            raise grpc_error(int(status), message, may_retry=b"retry-after" in trailers)


class _EventFlow(_Flow):
    def __init__(self, transport: HttpTransport, connection: Connection, request: Request, served: Served) -> None:
        super().__init__(transport, connection, request)
        self._signature = served.description.main

    def _next(self) -> Response | None:
        buffer = self._unread()
        while (end := buffer.find(b"\n")) >= 0:
            line = bytes(buffer[:end])
            del buffer[: end + 1]
            if line.startswith(b"data:"):
                return client_http.decode_event(line[5:], self._request, self._signature)
        return None


def _framed(message: bytes, chunked: bool) -> list[Buffer]:
    parts: list[Buffer] = [_PREFIX.pack(0, len(message)), message]
    return [b"%x\r\n" % (_PREFIX.size + len(message)), *parts, b"\r\n"] if chunked else parts


def _model_path(name: str, version: str) -> str:
    return f"/v2/models/{quote(name, '')}" + (f"/versions/{quote(version, '')}" if version else "")


def _refusal(response: ResponseParser) -> Error:
    body = b"".join(response.chunks)
    try:
        message = str(json.loads(body)["error"])
    except (ValueError, TypeError, KeyError):
        message = f"status {response.status}: {show(body.decode(errors='replace'), 200)}"
    return http_error(response.status, message, may_retry=b"retry-after" in response.headers)


def _tls_context(target: Target) -> ssl.SSLContext:
    try:
        context = ssl.create_default_context(cafile=target.tls_ca)
        if target.tls_cert is not None:
            context.load_cert_chain(target.tls_cert, target.tls_key, password=b"")
    except OSError as error:
        files = ", ".join(filter(None, (target.tls_ca, target.tls_cert, target.tls_key)))
        raise InvalidInput(f"cannot use the TLS files {files}: {error.strerror}") from None
    return context
