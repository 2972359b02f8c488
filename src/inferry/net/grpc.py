"""gRPC over an exchange: message framing, the four call shapes, deadlines and compression.

gRPC-Web is the same with its trailers in a last frame of the body, and so works over HTTP/1.1 too.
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

from inferry.core.errors import DeadlineExceeded, Error, InvalidInput, Unavailable, show
from inferry.core.request_context import RequestContext
from inferry.net import compression
from inferry.net.body import too_large
from inferry.net.exchange import Exchange, Headers, Part
from inferry.net.status import for_caller, grpc_code

_PREFIX = struct.Struct(">BI")
_HEADERS: Headers = ((b"content-type", b"application/grpc"), (b"grpc-accept-encoding", b"gzip,deflate"))
_WEB_HEADERS: Headers = ((b"content-type", b"application/grpc-web+proto"), (b"x-accel-buffering", b"no"))
_WEB_TYPES = (b"application/grpc-web", b"application/grpc-web+proto")
_CONTENT_TYPES = (b"application/grpc", b"application/grpc+", b"application/grpc;")
_OK: Headers = ((b"grpc-status", b"0"),)
_SECONDS = {b"H": 3600.0, b"M": 60.0, b"S": 1.0, b"m": 1e-3, b"u": 1e-6, b"n": 1e-9}
_UNESCAPED = "".join(chr(code) for code in range(0x20, 0x7F) if chr(code) != "%")
#: Clients drop a call whose trailers pass 8 KiB, and its real status with it.
_MAX_MESSAGE = 4096


@dataclasses.dataclass(frozen=True)
class Method:
    """`handler(request, call)` gets one message, or an async iterator of them if the client streams.

    It returns one message. If the server streams, it is an async generator of them, or else uses `call.send`.
    A message is a sequence of parts, so that a large tensor need not be copied to be framed.
    """

    handler: Callable[[Any, "GrpcCall"], Any]
    client_streams: bool = False
    server_streams: bool = False
    #: For a protocol whose errors are messages: makes that of an error. If it raises, the error gets a status.
    as_message: Callable[[Error], Part] | None = None


class GrpcCall(msgspec.Struct, eq=False):
    _exchange: Exchange
    #: The most bytes of one message.
    _limit: int
    #: On the clock of `time.monotonic`.
    deadline: float | None = None
    _encoding: bytes | None = None
    _sending: asyncio.Lock | None = None

    @property
    def headers(self) -> Mapping[bytes, bytes]:
        return self._exchange.headers

    @property
    def caller(self) -> RequestContext | None:
        return self._exchange.context

    @property
    def was_cut_off(self) -> bool:
        return self._exchange.was_cut_off

    def hold(self, held: bool) -> None:
        """Say whether accepted work needs the client's next messages. If not, a drain does not wait for them."""
        self._exchange.body.held = held

    def outlast_cancel(self) -> None:
        """From now on, the client's cancelling is the end of its messages, and no longer cancels the handler."""
        self._exchange.outlasts_cancel = True

    async def send(self, parts: Sequence[Part]) -> None:
        """Send one message of a stream, and wait while the client is behind. Several tasks may."""
        assert self._sending is not None
        async with self._sending:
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
                seconds = _seconds(timeout)
                self.deadline = time.monotonic() + seconds
                timer = asyncio.get_running_loop().call_later(seconds, self._expire, seconds)
            request = self._messages() if method.client_streams else self._whole() or await self._only_message()
            if not method.server_streams:
                parts = await method.handler(request, self)
                parts = await self._compress(parts) if self._encoding else _frame(parts)
                if web:
                    exchange.respond(200, headers, [*parts, _trailer_frame(_OK)])
                else:
                    exchange.respond(200, headers, parts, _OK)
                return
            exchange.start(200, headers)
            self._sending = asyncio.Lock()
            responses = method.handler(request, self)
            if inspect.iscoroutine(responses):
                await responses
            else:
                async with contextlib.aclosing(responses):
                    async for parts in responses:
                        await self.send(parts)
            _finish(exchange, _OK)
        except Exception as error:
            refuse(exchange, for_caller(error), method)
        finally:
            if timer is not None:
                timer.cancel()

    def _expire(self, seconds: float) -> None:
        if (fiber := self._exchange.fiber) is not None:
            fiber.cancel()
        refuse(self._exchange, DeadlineExceeded(f"the call's deadline of {seconds:.3g} s has passed"))

    def _whole(self) -> Part | None:
        """The call's one message, if it has come already, plain and in one piece."""
        body = self._exchange.body
        if (data := body.read_whole(self._limit)) is not None:
            if len(data) > _PREFIX.size and _PREFIX.unpack_from(data) == (0, len(data) - _PREFIX.size):
                return data[_PREFIX.size :]
            body.feed_whole(data)
        return None

    async def _only_message(self) -> Part:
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
        if size > self._limit:
            raise too_large(f"the message of {size} bytes", self._limit)
        message = await body.read(size)
        if len(message) < size:
            raise InvalidInput(f"expected a message of {size} bytes, got {len(message)}")
        if not compressed:
            return message
        if compressed != 1 or self._encoding is None:
            raise InvalidInput("a message is marked as compressed, but the call names no grpc-encoding")
        return await compression.decompress(message, self._encoding, self._limit)

    async def _compress(self, parts: Sequence[Part]) -> list[Part]:
        """A client that compresses its requests gets its answers compressed the same way."""
        assert self._encoding is not None
        packed = await compression.compress(parts, self._encoding)
        return _frame(parts) if packed is None else [_PREFIX.pack(1, len(packed)), packed]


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
    """Report an error in the form that the caller reads: a message, a gRPC status, or an HTTP one."""
    exchange.failure = type(error)
    if not is_grpc(exchange):
        exchange.refuse(error)
        return
    if method is not None and method.as_message is not None and not is_web(exchange):
        with contextlib.suppress(Error):
            message = b"".join(_frame([method.as_message(error)]))
            if not exchange.started:
                exchange.start(200, _HEADERS)
            exchange.finish(_OK, message)
            return
    text = str(error)
    while len(quoted := quote(text, _UNESCAPED, errors="replace")) > _MAX_MESSAGE:
        text = text[: len(text) // 2] + "..."
    trailers: Headers = ((b"grpc-status", b"%d" % grpc_code(error)), (b"grpc-message", quoted.strip().encode()))
    if type(error) is Unavailable:  # As over HTTP, it tells a client that the request was not run.
        trailers += ((b"retry-after", b"1"),)
    if exchange.started:
        _finish(exchange, trailers)
    elif is_web(exchange):
        exchange.respond(200, _WEB_HEADERS, [_trailer_frame(trailers)])
    else:
        exchange.respond(200, _HEADERS, (), trailers)


def _seconds(timeout: bytes) -> float:
    digits, unit = timeout[:-1], timeout[-1:]
    if not digits.isdigit() or len(digits) > 8 or unit not in _SECONDS:
        raise InvalidInput(f"malformed grpc-timeout {show(timeout.decode('latin-1'))}")
    return min(int(digits) * _SECONDS[unit], 1e9)
