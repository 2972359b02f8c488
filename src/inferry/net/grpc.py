"""gRPC over an exchange: message framing, the four kinds of call, deadlines and compression.

gRPC-Web differs only in that it sends the trailers in a last frame of the body, so it works over HTTP/1.1 too.
"""

import asyncio
import contextlib
import dataclasses
import inspect
import struct
import time
from collections.abc import AsyncIterator, Callable, Mapping, Sequence
from typing import Any
from urllib.parse import quote

import msgspec

from inferry.core.errors import DeadlineExceeded, Error, InvalidInput, retry_after_s, show
from inferry.core.request_context import RequestContext, team_of
from inferry.core.teams import Team
from inferry.net import compression
from inferry.net.body import too_large
from inferry.net.exchange import Exchange, Headers, Part
from inferry.net.status import for_client, grpc_code

_PREFIX = struct.Struct(">BI")
_HEADERS: Headers = ((b"content-type", b"application/grpc"), (b"grpc-accept-encoding", b"gzip,deflate"))
_WEB_HEADERS: Headers = ((b"content-type", b"application/grpc-web+proto"), (b"x-accel-buffering", b"no"))
_WEB_TYPES = (b"application/grpc-web", b"application/grpc-web+proto")
_CONTENT_TYPES = (b"application/grpc", b"application/grpc+", b"application/grpc;")
_OK: Headers = ((b"grpc-status", b"0"),)
_SECONDS_PER_UNIT = {b"H": 3600.0, b"M": 60.0, b"S": 1.0, b"m": 1e-3, b"u": 1e-6, b"n": 1e-9}
_UNESCAPED = "".join(chr(code) for code in range(0x20, 0x7F) if chr(code) != "%")
#: If the trailers exceed 8 KiB, clients drop the call and never see its real status.
_MAX_ERROR_TEXT_BYTES = 4096


@dataclasses.dataclass(frozen=True)
class Method:
    """One gRPC method. `handler(request, call)` receives one message, or an async iterator if the client streams.

    The handler returns one message. If the server streams, the handler is an async generator or uses `call.send`. A
    message is a sequence of parts, so that a large tensor need not be copied to be framed.
    """

    handler: Callable[[Any, "GrpcCall"], Any]
    client_streams: bool = False
    server_streams: bool = False
    #: Encodes an error, in a protocol that reports errors as messages. If this raises, a gRPC status is sent instead.
    encode_error: Callable[[Error], Part] | None = None


class GrpcCall(msgspec.Struct, eq=False):
    """One gRPC call, as its handler sees it."""

    _exchange: Exchange
    _max_message_bytes: int
    #: The deadline is a value of `time.monotonic`.
    deadline: float | None = None
    _encoding: bytes | None = None
    _send_lock: asyncio.Lock | None = None

    @property
    def headers(self) -> Mapping[bytes, bytes]:
        return self._exchange.headers

    @property
    def context(self) -> RequestContext | None:
        return self._exchange.context

    @property
    def team(self) -> Team:
        return team_of(self._exchange.context)

    @property
    def was_cut_off(self) -> bool:
        return self._exchange.was_cut_off

    def hold(self, held: bool) -> None:
        """Set whether accepted work needs the client's next messages. If not, a drain does not wait for them."""
        self._exchange.body.blocks_drain = held

    def continue_after_cancel(self) -> None:
        """From now on, treat a cancellation by the client as the end of its messages, and let the handler run on."""
        self._exchange.continues_after_cancel = True

    async def send(self, parts: Sequence[Part]) -> None:
        """Send one message of a stream, and wait while the client is behind. Several tasks may call this at once."""
        assert self._send_lock is not None
        async with self._send_lock:
            await self._exchange.write(await self._compress(parts) if self._encoding else _frame(parts))

    async def serve(self, method: Method) -> None:
        exchange = self._exchange
        timer = None
        try:
            web = is_web(exchange)
            headers = _WEB_HEADERS if web else _HEADERS
            if (encoding := exchange.headers.get(b"grpc-encoding", b"identity")) != b"identity":
                compression.require_known(encoding)
                self._encoding, headers = encoding, (*headers, (b"grpc-encoding", encoding))
            if (timeout := exchange.headers.get(b"grpc-timeout")) is not None:
                seconds = _parse_timeout(timeout)
                self.deadline = time.monotonic() + seconds
                timer = asyncio.get_running_loop().call_later(seconds, self._expire, seconds)
            request = self._messages() if method.client_streams else self._take_buffered() or await self._receive_one()
            if not method.server_streams:
                parts = await method.handler(request, self)
                parts = await self._compress(parts) if self._encoding else _frame(parts)
                if web:
                    exchange.respond(200, headers, [*parts, _trailer_frame(_OK)])
                else:
                    exchange.respond(200, headers, parts, _OK)
                return
            exchange.start(200, headers)
            self._send_lock = asyncio.Lock()
            responses = method.handler(request, self)
            if inspect.iscoroutine(responses):
                await responses
            else:
                async with contextlib.aclosing(responses):
                    async for parts in responses:
                        await self.send(parts)
            _finish(exchange, _OK)
        except Exception as error:
            refuse(exchange, for_client(error), method)
        finally:
            if timer is not None:
                timer.cancel()

    def _expire(self, seconds: float) -> None:
        if (handling := self._exchange.handling) is not None:
            handling.cancel()
        refuse(self._exchange, DeadlineExceeded(f"the call's deadline of {seconds:.3g} s has passed"))

    def _take_buffered(self) -> Part | None:
        """Return the call's only message, if it has already arrived uncompressed and in one chunk."""
        body = self._exchange.body
        if (data := body.read_whole(self._max_message_bytes)) is not None:
            if len(data) > _PREFIX.size and _PREFIX.unpack_from(data) == (0, len(data) - _PREFIX.size):
                return data[_PREFIX.size :]
            body.feed_whole(data)
        return None

    async def _receive_one(self) -> Part:
        message = await self._receive(patient=False)
        if message is None or await self._exchange.body.read(1):
            raise InvalidInput(f"expected one request message, got {'none' if message is None else 'more'}")
        return message

    async def _messages(self) -> AsyncIterator[Part]:
        while (message := await self._receive(patient=True)) is not None:
            yield message

    async def _receive(self, *, patient: bool) -> Part | None:
        body = self._exchange.body
        prefix = await body.read(_PREFIX.size, patient=patient)
        if not prefix:
            return None
        if len(prefix) < _PREFIX.size:
            raise InvalidInput("the call ended inside a message's prefix")
        compressed, size = _PREFIX.unpack(prefix)
        if size > self._max_message_bytes:
            raise too_large(f"the message of {size} bytes", self._max_message_bytes)
        message = await body.read(size)
        if len(message) < size:
            raise InvalidInput(f"expected a message of {size} bytes, got {len(message)}")
        if not compressed:
            return message
        if compressed != 1 or self._encoding is None:
            raise InvalidInput("a message is marked as compressed, but the call names no grpc-encoding")
        return await compression.decompress(message, self._encoding, self._max_message_bytes)

    async def _compress(self, parts: Sequence[Part]) -> list[Part]:
        """Compress a response message with the encoding that the client used for its requests."""
        assert self._encoding is not None
        compressed_data = await compression.compress(parts, self._encoding)
        return _frame(parts) if compressed_data is None else [_PREFIX.pack(1, len(compressed_data)), compressed_data]


def _frame(parts: Sequence[Part]) -> list[Part]:
    return [_PREFIX.pack(0, sum(map(len, parts))), *parts]


def _trailer_frame(trailers: Headers) -> bytes:
    lines = b"".join([b"%b:%b\r\n" % trailer for trailer in trailers])
    return _PREFIX.pack(0x80, len(lines)) + lines


def _finish(exchange: Exchange, trailers: Headers) -> None:
    if is_web(exchange):
        exchange.finish(last=_trailer_frame(trailers))
    else:
        exchange.finish(trailers)


def is_web(exchange: Exchange) -> bool:
    return exchange.headers.get(b"content-type") in _WEB_TYPES


def is_grpc(exchange: Exchange) -> bool:
    content_type = exchange.headers.get(b"content-type", b"")
    return (exchange.multiplexed and content_type[:17] in _CONTENT_TYPES) or content_type in _WEB_TYPES


def refuse(exchange: Exchange, error: Error, method: Method | None = None) -> None:
    """Report an error in the form that the client expects: a message, a gRPC status, or an HTTP status."""
    exchange.failure = type(error)
    if not is_grpc(exchange):
        exchange.refuse(error)
        return
    if method is not None and method.encode_error is not None and not is_web(exchange):
        with contextlib.suppress(Error):
            message = b"".join(_frame([method.encode_error(error)]))
            if not exchange.started:
                exchange.start(200, _HEADERS)
            exchange.finish(_OK, message)
            return
    text = str(error)
    while len(quoted := quote(text, _UNESCAPED, errors="replace")) > _MAX_ERROR_TEXT_BYTES:
        text = text[: len(text) // 2] + "..."
    trailers: Headers = ((b"grpc-status", b"%d" % grpc_code(error)), (b"grpc-message", quoted.strip().encode()))
    if (seconds := retry_after_s(error)) is not None:  # As in HTTP, this tells the client that the request was not run.
        trailers += ((b"retry-after", b"%d" % seconds),)
    if exchange.started:
        _finish(exchange, trailers)
    elif is_web(exchange):
        exchange.respond(200, _WEB_HEADERS, [_trailer_frame(trailers)])
    else:
        exchange.respond(200, _HEADERS, (), trailers)


def _parse_timeout(timeout: bytes) -> float:
    digits, unit = timeout[:-1], timeout[-1:]
    if not digits.isdigit() or len(digits) > 8 or unit not in _SECONDS_PER_UNIT:
        raise InvalidInput(f"malformed grpc-timeout {show(timeout.decode('latin-1'))}")
    return min(int(digits) * _SECONDS_PER_UNIT[unit], 1e9)
