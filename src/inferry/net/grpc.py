"""gRPC over an exchange: message framing, the four call shapes, deadlines and compression."""

import asyncio
import contextlib
import dataclasses
import struct
import time
from collections.abc import AsyncIterator, Callable, Sequence
from typing import Any
from urllib.parse import quote

from inferry.core.errors import DeadlineExceeded, Error, InvalidInput, show
from inferry.net import compression
from inferry.net.body import too_large
from inferry.net.exchange import Exchange, Headers, Part
from inferry.net.status import for_caller, grpc_code

_PREFIX = struct.Struct(">BI")
_HEADERS: Headers = ((b"content-type", b"application/grpc"), (b"grpc-accept-encoding", b"gzip,deflate"))
_CONTENT_TYPES = (b"application/grpc", b"application/grpc+", b"application/grpc;")
_OK: Headers = ((b"grpc-status", b"0"),)
_SECONDS = {b"H": 3600.0, b"M": 60.0, b"S": 1.0, b"m": 1e-3, b"u": 1e-6, b"n": 1e-9}
_UNESCAPED = "".join(chr(code) for code in range(0x20, 0x7F) if chr(code) != "%")
#: Clients drop a call whose trailers pass 8 KiB, and its real status with it.
_MAX_MESSAGE = 4096


@dataclasses.dataclass(frozen=True)
class Method:
    """`handler(request, call)` gets one message, or an async iterator of them if the client streams.

    It returns one message, or is an async generator of them if the server streams. A message that it
    gives is a sequence of parts, so that a large tensor need not be copied to be framed.
    """

    handler: Callable[[Any, "GrpcCall"], Any]
    client_streams: bool = False
    server_streams: bool = False


class GrpcCall:
    __slots__ = ("_encoding", "_exchange", "_limit", "deadline")

    def __init__(self, exchange: Exchange, max_message_bytes: int) -> None:
        self._exchange = exchange
        self._limit = max_message_bytes
        encoding = exchange.headers.get(b"grpc-encoding")
        self._encoding = None if encoding == b"identity" else encoding
        #: On the clock of `time.monotonic`.
        self.deadline: float | None = None

    async def serve(self, method: Method) -> None:
        exchange = self._exchange
        timer = None
        try:
            headers = _HEADERS
            if self._encoding is not None:
                compression.require_known(self._encoding)
                headers = (*_HEADERS, (b"grpc-encoding", self._encoding))
            if (timeout := exchange.headers.get(b"grpc-timeout")) is not None:
                seconds = _seconds(timeout)
                self.deadline = time.monotonic() + seconds
                timer = asyncio.get_running_loop().call_later(seconds, self._expire, seconds)
            request = self._messages() if method.client_streams else self._whole() or await self._only_message()
            if not method.server_streams:
                parts = await method.handler(request, self)
                exchange.respond(200, headers, await self._compress(parts) if self._encoding else _frame(parts), _OK)
                return
            exchange.start(200, headers)
            async with contextlib.aclosing(method.handler(request, self)) as responses:
                async for parts in responses:
                    await exchange.write(await self._compress(parts) if self._encoding else _frame(parts))
            exchange.finish(_OK)
        except Exception as error:
            refuse(exchange, for_caller(error))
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


def is_grpc(exchange: Exchange) -> bool:
    if not exchange.multiplexed:
        return False
    return exchange.headers.get(b"content-type", b"")[:17] in _CONTENT_TYPES


def refuse(exchange: Exchange, error: Error) -> None:
    """Report an error in the form that the caller reads: a gRPC status, or an HTTP one."""
    if not is_grpc(exchange):
        exchange.refuse(error)
        return
    text = str(error)
    while len(message := quote(text, _UNESCAPED, errors="replace")) > _MAX_MESSAGE:
        text = text[: len(text) // 2] + "..."
    trailers = ((b"grpc-status", b"%d" % grpc_code(error)), (b"grpc-message", message.strip().encode()))
    if exchange.started:
        exchange.finish(trailers)
    else:
        exchange.respond(200, _HEADERS, (), trailers)


def _seconds(timeout: bytes) -> float:
    digits, unit = timeout[:-1], timeout[-1:]
    if not digits.isdigit() or len(digits) > 8 or unit not in _SECONDS:
        raise InvalidInput(f"malformed grpc-timeout {show(timeout.decode('latin-1'))}")
    return min(int(digits) * _SECONDS[unit], 1e9)
