"""HTTP/1.1 on one connection: takes its requests one at a time, paces their bodies, and answers them.

Invariants:
- There is at most one exchange. What a client sends ahead waits unparsed, so pipelined requests are
  answered in order.
- Reading pauses when more than a little has come that no handler has asked for.
- A response sent before its request has ended closes the connection, but only after the client has
  stopped sending: closing sooner would reset the connection and could destroy that response.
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
from inferry.net.http1_parsing import ChunkedParser, Head, check_unfinished_head, parse_head
from inferry.net.limits import MAX_HEADER_BYTES
from inferry.net.session import ListenerContext, Session
from inferry.net.status import TooSlow, headers_too_large

#: Small, so that most of a large body is read straight into its own buffer.
_READ_SIZE = 16 * 1024
_READ_AHEAD = 64 * 1024
_LINGER_S = 5.0
_UNREADABLE = Head(b"", b"", {}, length=None, keep_alive=False, legacy=False)


class Http1Session(Session):
    def __init__(self, site: ListenerContext, transport: asyncio.Transport) -> None:
        super().__init__(site, transport)
        self.draining = False
        self.caught_up = asyncio.Event()
        self._scratch = site.scratch[:_READ_SIZE]
        self._exchange: _Exchange | None = None
        self._unparsed = b""
        #: The body that is arriving: its bytes still to come, or else its parser.
        self._body: Body | None = None
        self._remaining = 0
        self._chunked: ChunkedParser | None = None
        self._direct = False
        self._head_since: float | None = None
        self._paused = False
        #: Set once no more requests will be read.
        self._discarding = False
        self._closing_since: float | None = None

    @property
    def busy(self) -> bool:
        return self._exchange is not None or bool(self._unparsed)

    def buffer(self) -> memoryview:
        if self._remaining and self._body is not None and (window := self._body.window) is not None:
            self._direct = True
            return window[: self._remaining]
        self._direct = False
        return self._scratch

    def received(self, size: int) -> None:
        self.active = True
        if not self._direct or self._body is None:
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
            self._pace_reading()

    def writable(self) -> None:
        self.caught_up.set()
        self.loop.call_soon(self.feed, b"")

    def check_pace(self, now: float) -> None:
        timeout = self.site.limits.client_timeout_s
        if self._closing_since is not None:
            if now - self._closing_since > min(timeout, _LINGER_S):
                self.close()
        elif self._body is not None:
            self._body.check_pace(now, timeout, stopping=self.draining)
        elif self._unparsed and self._exchange is None and not self.congested:
            self._head_since = self._head_since or now
            if now - self._head_since > timeout:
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

    def answered(self, keep_alive: bool) -> None:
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
        self._pace_reading()
        if self.transport.can_write_eof():
            self.transport.write_eof()

    def _begin(self, data: bytes) -> None:
        """Start an exchange, if `data` holds a whole head."""
        data = data.lstrip(b"\r\n")
        end = data.find(b"\r\n\r\n") + 4
        if end < 4:
            if len(data) > MAX_HEADER_BYTES:
                raise headers_too_large()
            # When it is first seen, or has waited its turn. To check at every read would take quadratic time.
            if len(self._unparsed) in (0, len(data)) or data.endswith(b"\n\n"):
                check_unfinished_head(data)
            self._unparsed = data
            return
        head = parse_head(data[:end])
        body = Body(self.site.memory, head.length)
        exchange = self._exchange = _Exchange(self, head, body)
        self._head_since = None
        if len(data) - end == head.length:
            self._unparsed = b""
            body.feed_whole(data[end:])
        else:
            self._body, self._remaining = body, head.length or 0
            self._chunked = ChunkedParser() if head.length is None else None
            body.demand = self._demand
            self._unparsed = self._feed_body(body, data[end:])
        exchange.run(self.site.handler)

    def _feed_body(self, body: Body, data: bytes) -> bytes:
        """Give the body its share of `data`, and return the rest."""
        if self._chunked is not None:
            share, rest = self._chunked.feed(data)
        else:
            share, rest = data[: self._remaining], data[self._remaining :]
            self._remaining -= len(share)
        body.feed([share])
        if self._chunked.ended if self._chunked else not self._remaining:
            self._body = self._chunked = None
            body.end()
        return rest

    def _demand(self) -> None:
        if self._exchange is not None and self._exchange.awaits_continue():
            self.send([b"HTTP/1.1 100 Continue\r\n\r\n"], 25)
        self._pace_reading()

    def _pace_reading(self) -> None:
        body = self._body
        unwanted = body.buffered if body is not None and not body.wanted else len(self._unparsed)
        pause = unwanted > _READ_AHEAD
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
        """Answer bytes that cannot be read as a request, and close."""
        exchange = self._exchange or _Exchange(self, _UNREADABLE, Body(self.site.memory, None))
        self._stop_reading()
        exchange.keep_alive = False
        if exchange.fiber is not None:
            exchange.fiber.cancel()
        exchange.refuse(error)


class _Exchange(Exchange):
    def __init__(self, session: Http1Session, head: Head, body: Body) -> None:
        self.method, self.target, self.headers, _, self.keep_alive, self._legacy, self.head_key, self.header_names = (
            head
        )
        self.body = body
        self._session = session

    def awaits_continue(self) -> bool:
        return not self._legacy and super().awaits_continue()

    def respond(self, status: int, headers: Headers, parts: Sequence[Part] = (), trailers: Headers = ()) -> None:
        if not self.finished:
            size = sum(map(len, parts))
            head = self._head(status, headers, size)
            if self.method == b"HEAD":
                parts, size = (), 0
            self._session.send([head, *parts], len(head) + size)
            self._close()
            self._session.answered(self.keep_alive)

    def start(self, status: int, headers: Headers) -> None:
        if not self.finished:
            self.keep_alive &= not self._legacy
            head = self._head(status, headers, None)
            self._session.send([head], len(head))

    async def write(self, parts: Sequence[Part]) -> None:
        session = self._session
        self._send_chunk(parts)
        while session.congested:
            session.caught_up.clear()
            await session.caught_up.wait()

    def finish(self, trailers: Headers = (), last: Part = b"") -> None:
        if not self.finished:
            self._send_chunk([last])
            if not self._legacy and self.method != b"HEAD":
                self._session.send([b"0\r\n\r\n"], 5)
            self._close()
            self._session.answered(self.keep_alive)

    def abort(self) -> None:
        if not self.finished:
            self._close()
            self._session.answered(keep_alive=False)

    def _send_chunk(self, parts: Sequence[Part]) -> None:
        if (size := sum(map(len, parts))) and self.method != b"HEAD" and not self.finished:
            self._session.send(parts if self._legacy else [b"%x\r\n" % size, *parts, b"\r\n"], size)

    def _head(self, status: int, headers: Headers, size: int | None) -> bytes:
        self.started = True
        if self._session.draining or not self.body.ended:
            self.keep_alive = False
        return _head(status, headers, size, self.keep_alive, self._legacy, int(time.time()))


@functools.lru_cache(maxsize=1024)
def _head(status: int, headers: Headers, size: int | None, keep_alive: bool, legacy: bool, second: int) -> bytes:
    lines = [b"HTTP/1.1 %d %b" % (status, http.HTTPStatus(status).phrase.encode())]
    lines += [b"%b: %b" % header for header in (*headers, date_header_at(second))]
    if legacy or not keep_alive:
        lines.append(b"connection: keep-alive" if keep_alive else b"connection: close")
    if size is not None:
        lines.append(b"content-length: %d" % size)
    elif not legacy:
        lines.append(b"transfer-encoding: chunked")
    if any(b"\r" in line or b"\n" in line for line in lines):
        raise ValueError("a line break in a response header")
    return b"\r\n".join(lines) + b"\r\n\r\n"
