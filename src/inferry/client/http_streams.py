"""The HTTP/1.1 calls whose responses are read incrementally."""

import contextlib
import struct
from collections.abc import Iterator, Sequence
from typing import Protocol
from urllib.parse import unquote

from inferry.client import http_codec
from inferry.client.connection import Connection
from inferry.client.http_response import ResponseParser
from inferry.client.transport import error_from_body, grpc_error, piece, read_stream_message
from inferry.core.backend import ModelInfo
from inferry.core.errors import Error, Interrupted
from inferry.core.request import Request, Response
from inferry.core.tensors import Buffer
from inferry.wire import client_grpc, raw

JSON_SIZE = "inference-header-content-length"
_PREFIX = struct.Struct(">BI")
_TRAILERS = 0x80


class ConnectionPool(Protocol):
    """What a stream needs from the `HttpTransport` that opened its connection."""

    def release(self, connection: Connection, *, reusable: bool) -> None: ...

    def connection_error(self, error: OSError) -> Error: ...


class HttpStream:
    """A `CallStream` over one HTTP exchange. Subclasses decode the response body."""

    def __init__(self, pool: ConnectionPool, connection: Connection, request: Request) -> None:
        self._pool = pool
        self._connection = connection
        self._request = request
        self._response = ResponseParser()
        self._buffer = bytearray()
        self._sent_all = self.ended = False
        #: This list holds one token, so that if two threads close the stream, only one releases the connection.
        self._open = [True]

    async def write(self, parts: Sequence[Buffer], *, last: bool) -> None:
        """Send bytes. A failure leaves the stream open, since a closed stream would read as a successful one."""
        try:
            await self._connection.send(parts, self._request.deadline)
            self._sent_all = last
        except OSError:
            self.ended = True  # The reader gets the cause.

    async def send(self, request: Request | None) -> None:
        """Do nothing, since this kind of call takes no more input."""

    async def receive(self) -> Response | None:
        try:
            while self._open:
                if self._response.status == 200 and (response := self._next()) is not None:
                    return response
                if not self._open:
                    break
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
                raise self._pool.connection_error(error) from None
            raise
        return None

    def close(self) -> None:
        with contextlib.suppress(IndexError):
            self._open.pop()
            reusable = self._sent_all and self._response.complete and self._response.keep_alive
            self._pool.release(self._connection, reusable=reusable)

    def _next(self) -> Response | None:
        """Return the next response, if all of it has arrived."""
        raise NotImplementedError

    def _finish(self) -> None:
        if self._response.status != 200:
            raise error_from_response(self._response)

    def _unread(self) -> bytearray:
        for chunk in self._response.chunks:
            self._buffer += chunk
        self._response.chunks.clear()
        return self._buffer


class UnaryStream(HttpStream):
    """A call of `predict`, as a stream of one response."""

    def _next(self) -> Response | None:
        if not self._response.complete:
            return None
        response = decode_infer_response(self._response)
        self.close()
        return response


class GrpcWebStream(HttpStream):
    """A streaming call to Inferry over gRPC-Web."""

    def __init__(self, pool: ConnectionPool, connection: Connection, request: Request, model: tuple[str, str]) -> None:
        super().__init__(pool, connection, request)
        self._model = model
        self._trailers: dict[bytes, bytes] = {}

    async def send(self, request: Request | None) -> None:
        message = client_grpc.encode_request(*self._model, piece(self._request, request), exact=True)
        last = request is None
        await self.write([*framed(message, chunked=True), b"0\r\n\r\n" if last else b""], last=last)

    def _next(self) -> Response | None:
        for message in _frames(self._unread()):
            if isinstance(message, dict):
                self._trailers = message
            elif (response := read_stream_message(message)) is not None:
                return response
            elif not self._sent_all:  # The model has finished before the end of its input.
                self.close()
                break
        return None

    def _finish(self) -> None:
        super()._finish()
        _require_ok(self._response.headers | self._trailers)


class EventStream(HttpStream):
    """A streaming call to another server, which responds with server-sent events."""

    def __init__(self, pool: ConnectionPool, connection: Connection, request: Request, info: ModelInfo) -> None:
        super().__init__(pool, connection, request)
        self._signature = info.description.main

    def _next(self) -> Response | None:
        buffer = self._unread()
        while (end := buffer.find(b"\n")) >= 0:
            line = bytes(buffer[:end])
            del buffer[: end + 1]
            if line.startswith(b"data:"):
                return http_codec.decode_event(line[5:], self._request, self._signature)
        return None

    def _finish(self) -> None:
        if self._response.status != 200 and b"".join(self._response.chunks).startswith(b"data:"):
            self._next()  # If a model's first result is an error, Triton sends a 400 that holds an event.
        super()._finish()
        content_type = self._response.headers.get(b"content-type", b"")
        if self._buffer.strip() or not content_type.startswith(b"text/event-stream"):
            raise raw.malformed_response("it is not a series of whole events")


def framed(message: bytes, *, chunked: bool) -> list[Buffer]:
    parts: list[Buffer] = [_PREFIX.pack(0, len(message)), message]
    return [b"%x\r\n" % (_PREFIX.size + len(message)), *parts, b"\r\n"] if chunked else parts


def unframed(response: ResponseParser) -> bytes:
    """Return the only message of a gRPC-Web response."""
    if response.status != 200:
        raise error_from_response(response)
    frames = list(_frames(bytearray().join(response.chunks)))
    _require_ok(response.headers | next((frame for frame in frames if isinstance(frame, dict)), {}))
    if len(messages := [frame for frame in frames if isinstance(frame, bytes)]) != 1:
        raise raw.malformed_response(f"expected one message, got {len(messages)}")
    return messages[0]


def _frames(buffer: bytearray) -> Iterator[bytes | dict[bytes, bytes]]:
    """Remove the complete frames from the buffer, and yield each message and finally the trailers."""
    while len(buffer) >= _PREFIX.size:
        flags, size = _PREFIX.unpack_from(buffer)
        if len(buffer) < _PREFIX.size + size:
            return
        message = bytes(buffer[_PREFIX.size : _PREFIX.size + size])
        del buffer[: _PREFIX.size + size]
        yield dict(line.partition(b":")[::2] for line in message.splitlines()) if flags & _TRAILERS else message


def _require_ok(trailers: dict[bytes, bytes]) -> None:
    status = trailers.get(b"grpc-status", b"").strip()
    if not status.isdigit():
        raise Interrupted("the stream ended with no status")
    if int(status):
        message = unquote(trailers.get(b"grpc-message", b"").strip())
        raise grpc_error(int(status), message, may_retry=b"retry-after" in trailers)


def error_from_response(response: ResponseParser) -> Error:
    return error_from_body(response.status, b"".join(response.chunks), may_retry=b"retry-after" in response.headers)


def decode_infer_response(response: ResponseParser) -> Response:
    return http_codec.decode_response(b"".join(response.chunks), response.headers.get(JSON_SIZE.encode()))
