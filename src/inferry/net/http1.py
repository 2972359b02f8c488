"""HTTP/1.1 on one connection: reads requests one at a time, applies backpressure to bodies, and sends responses.

Invariants:
- There is at most one exchange. Later requests stay unparsed, so pipelined requests get their responses in order.
- Reading pauses when more than `_READ_AHEAD` bytes have arrived that no handler has asked for.
- A response sent before its request has ended closes the connection, but only after the client has stopped sending.
  Closing sooner would reset the connection and could destroy that response.
"""

import asyncio
import functools
import http
import time
from collections.abc import Sequence

from inferry.core.errors import Error
from inferry.net.body import Body
from inferry.net.dates import date_header_at
from inferry.net.exchange import Exchange, Headers, Part
from inferry.net.http1_parsing import ChunkedParser, ParsedHeaders
from inferry.net.limits import MAX_HEADER_BYTES
from inferry.net.session import ListenerContext, Session
from inferry.net.status import TooSlow, headers_too_large

#: Reads are small, so that most of a large body is read straight into its own buffer.
_READ_SIZE = 16 * 1024
_READ_AHEAD = 64 * 1024
_LINGER_S = 5.0
_UNREADABLE = ParsedHeaders(b"", b"", {}, length=None, keep_alive=False, is_http10=False)


class Http1Session(Session):
    """The state of one HTTP/1.1 connection."""

    def __init__(self, context: ListenerContext, transport: asyncio.Transport) -> None:
        super().__init__(context, transport)
        self.draining = False
        self.caught_up = asyncio.Event()
        self._scratch = context.scratch[:_READ_SIZE]
        self._exchange: _Exchange | None = None
        self._unparsed = b""
        #: The body that is arriving. Its end is found with `_remaining`, or with `_chunked` if it has no length.
        self._body: Body | None = None
        self._remaining = 0
        self._chunked: ChunkedParser | None = None
        self._reads_into_body = False
        self._headers_since: float | None = None
        self._paused = False
        #: Whether the session has stopped reading requests.
        self._discarding = False
        self._closing_since: float | None = None

    @property
    def busy(self) -> bool:
        return self._exchange is not None or bool(self._unparsed)

    def buffer(self, size_hint: int = -1) -> memoryview:
        if self._remaining and self._body is not None and (window := self._body.window) is not None:
            self._reads_into_body = True
            return window[: self._remaining]
        self._reads_into_body = False
        return self._scratch

    def received(self, size: int) -> None:
        self.active = True
        if self._body is None or not self._reads_into_body:
            self.feed(self._scratch[:size].tobytes())
            return
        self._body.advance(size)
        self._remaining -= size
        if not self._remaining:
            self._body.end()
            self._body = None

    def feed(self, data: bytes) -> None:
        if self._discarding:
            return
        try:
            if self._body is not None:
                data = self._feed_body(self._body, data)
            if self._unparsed:
                data = self._unparsed + data
            if self._exchange is None and data and not self.congested:
                self._begin(data)
            else:
                self._unparsed = data
        except Error as error:
            self._reject(error.with_traceback(None))
        if self._body is not None or self._unparsed or self._paused:
            self._apply_backpressure()

    def writable(self) -> None:
        self.caught_up.set()
        self.loop.call_soon(self.feed, b"")

    def check_stalls(self, now: float) -> None:
        timeout = self.context.limits.client_timeout_s
        if self._closing_since is not None:
            if now - self._closing_since > min(timeout, _LINGER_S):
                self.close()
        elif self._body is not None:
            self._body.check_stalls(now, timeout, stopping=self.draining)
        elif self._unparsed and self._exchange is None and not self.congested:
            self._headers_since = self._headers_since or now
            if now - self._headers_since > timeout:
                self._reject(TooSlow(f"the request's headers did not arrive within {timeout:g} s"))

    def drain(self) -> None:
        self.draining = True

    def lost(self) -> None:
        self._stop_reading()
        if self._exchange is not None:
            self._exchange.abandon()
            self._exchange = None

    def send(self, parts: Sequence[Part], size: int) -> None:
        if not self.transport.is_closing():
            self.written += size
            self.active = True
            if size <= _READ_SIZE:
                self.transport.write(b"".join(parts))
            else:
                self.transport.writelines(parts)

    def end_exchange(self, keep_alive: bool) -> None:
        self._exchange = None
        if keep_alive:
            if self._unparsed or self._paused:
                self.loop.call_soon(self.feed, b"")
            return
        still_sending = self._discarding or self._body is not None or bool(self._unparsed)
        self._stop_reading()
        if not still_sending or self.transport.is_closing():
            self.close()
            return
        self._closing_since = time.monotonic()
        self._apply_backpressure()
        if self.transport.can_write_eof():
            self.transport.write_eof()

    def _begin(self, data: bytes) -> None:
        """Start an exchange, if `data` holds a request's complete headers."""
        data = data.lstrip(b"\r\n")
        end = data.find(b"\r\n\r\n") + 4
        if end < 4:
            if len(data) > MAX_HEADER_BYTES:
                raise headers_too_large()
            # Checking incomplete headers at every read would take quadratic time. They are checked when they begin,
            # after they have waited behind another request, and when they end in a blank line that has no CR.
            if len(self._unparsed) in (0, len(data)) or data.endswith(b"\n\n"):
                self.context.header_parser.check(data)
            self._unparsed = data
            return
        parsed = self.context.header_parser.parse(data[:end])
        self._headers_since = None
        if len(data) - end == parsed.length:
            self._unparsed = b""
            body = Body(self.context.memory, parsed.length, True, parsed.length, data[end:])
            exchange = self._exchange = _Exchange(self, parsed, body)
        else:
            body = Body(self.context.memory, parsed.length)
            exchange = self._exchange = _Exchange(self, parsed, body)
            self._body, self._remaining = body, parsed.length or 0
            self._chunked = ChunkedParser() if parsed.length is None else None
            body.on_demand = self._request_more
            self._unparsed = self._feed_body(body, data[end:])
        exchange.run(self.context.handler)

    def _feed_body(self, body: Body, data: bytes) -> bytes:
        """Feed the body the bytes of `data` that belong to it, and return the rest."""
        if self._chunked is not None:
            chunk, rest = self._chunked.feed(data)
        else:
            chunk, rest = data[: self._remaining], data[self._remaining :]
            self._remaining -= len(chunk)
        body.feed([chunk])
        if self._chunked.ended if self._chunked else not self._remaining:
            self._body = self._chunked = None
            body.end()
        return rest

    def _request_more(self) -> None:
        if self._exchange is not None and self._exchange.awaits_continue():
            self.send([b"HTTP/1.1 100 Continue\r\n\r\n"], 25)
        self._apply_backpressure()

    def _apply_backpressure(self) -> None:
        body = self._body
        unread = body.buffered if body is not None and not body.has_waiting_reader else len(self._unparsed)
        pause = unread > _READ_AHEAD
        if pause != self._paused and not self.transport.is_closing():
            self._paused = pause
            if pause:
                self.transport.pause_reading()
            else:
                self.transport.resume_reading()

    def _stop_reading(self) -> None:
        self._discarding = True
        self._unparsed, self._body, self._chunked = b"", None, None

    def _reject(self, error: Error) -> None:
        """Send an error for bytes that cannot be read as a request, and close the connection."""
        exchange = self._exchange or _Exchange(self, _UNREADABLE, Body(self.context.memory, None))
        self._stop_reading()
        exchange.keep_alive = False
        if exchange.handling is not None:
            exchange.handling.cancel()
        exchange.refuse(error)


class _Exchange(Exchange):
    """One HTTP/1.1 request and its response."""

    def __init__(self, session: Http1Session, parsed: ParsedHeaders, body: Body) -> None:
        self.method = parsed.method
        self.target = parsed.target
        self.headers = parsed.headers
        self.header_names = parsed.header_names
        self.keep_alive = parsed.keep_alive
        self._is_http10 = parsed.is_http10
        self.body = body
        self._session = session

    def awaits_continue(self) -> bool:
        return not self._is_http10 and super().awaits_continue()

    def respond(self, status: int, headers: Headers, parts: Sequence[Part] = (), trailers: Headers = ()) -> None:
        if not self.finished:
            size = len(parts[0]) if len(parts) == 1 else sum(map(len, parts))
            encoded = b"%bcontent-length: %d\r\n\r\n" % (self._begin_response(status, headers), size)
            if self.method == b"HEAD":
                parts, size = (), 0
            self._session.send([encoded, *parts], len(encoded) + size)
            self._close()
            self._session.end_exchange(self.keep_alive)

    def start(self, status: int, headers: Headers) -> None:
        if not self.finished:
            self.keep_alive &= not self._is_http10
            framing = b"" if self._is_http10 else b"transfer-encoding: chunked\r\n"
            encoded = b"%b%b\r\n" % (self._begin_response(status, headers), framing)
            self._session.send([encoded], len(encoded))

    async def write(self, parts: Sequence[Part]) -> None:
        session = self._session
        self._send_chunk(parts)
        while session.congested:
            session.caught_up.clear()
            await session.caught_up.wait()

    def finish(self, trailers: Headers = (), last: Part = b"") -> None:
        if not self.finished:
            self._send_chunk([last])
            if not self._is_http10 and self.method != b"HEAD":
                self._session.send([b"0\r\n\r\n"], 5)
            self._close()
            self._session.end_exchange(self.keep_alive)

    def abort(self) -> None:
        if not self.finished:
            self._close()
            self._session.end_exchange(keep_alive=False)

    def _send_chunk(self, parts: Sequence[Part]) -> None:
        if (size := sum(map(len, parts))) and self.method != b"HEAD" and not self.finished:
            self._session.send(parts if self._is_http10 else [b"%x\r\n" % size, *parts, b"\r\n"], size)

    def _begin_response(self, status: int, headers: Headers) -> bytes:
        """Return the status line and the headers, except for the one that says where the body ends."""
        self.started = True
        if self._session.draining or not self.body.ended:
            self.keep_alive = False
        return _encode_headers(status, headers + self.extra_headers, self.keep_alive, self._is_http10, int(time.time()))


@functools.lru_cache(maxsize=1024)
def _encode_headers(status: int, headers: Headers, keep_alive: bool, http10: bool, now: int) -> bytes:
    lines = [b"HTTP/1.1 %d %b" % (status, http.HTTPStatus(status).phrase.encode())]
    lines += [b"%b: %b" % header for header in (*headers, date_header_at(now))]
    if http10 or not keep_alive:
        lines.append(b"connection: keep-alive" if keep_alive else b"connection: close")
    if any(b"\r" in line or b"\n" in line for line in lines):
        raise ValueError("a line break in a response header")
    return b"\r\n".join(lines) + b"\r\n"
