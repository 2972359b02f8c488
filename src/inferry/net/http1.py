"""HTTP/1.1 on one connection. llhttp reads the wire; this module orders, paces and answers the requests.

Invariants:
- Only the first exchange has a running handler, so pipelined requests are answered in order.
- Reading pauses when more than a little has come that no handler has asked for.
- A response sent before its request has ended closes the connection, but only after the client has
  stopped sending: closing sooner would reset the connection and could destroy that response.
"""

import asyncio
import functools
import http
from collections import deque
from collections.abc import Sequence

import httptools

from inferry.core.errors import Error, InvalidInput, Unsupported, show
from inferry.net.body import Body
from inferry.net.exchange import Exchange, Handler, Headers, Part
from inferry.net.limits import MAX_HEADER_BYTES, MAX_HEADER_COUNT
from inferry.net.session import Session, Site
from inferry.net.status import HeadersTooLarge, TooSlow

#: Small, so that most of a large body bypasses the parser.
_READ_AHEAD = 16 * 1024
_MAX_PIPELINED = 16
_LINGER_S = 5.0
_SLASH = ord("/")


class Http1Session(Session):
    def __init__(self, site: Site, transport: asyncio.Transport) -> None:
        super().__init__(site, transport)
        self.draining = False
        self.caught_up = asyncio.Event()
        self._scratch = site.scratch[:_READ_AHEAD]
        self._parser = httptools.HttpRequestParser(self)
        self._exchanges: deque[_Exchange] = deque()
        self._target = b""
        self._headers: dict[bytes, bytes] = {}
        self._header_count = 0
        #: The exchange whose body is arriving, and how much of a body of known length is still to come.
        self._incoming: _Exchange | None = None
        self._remaining = 0
        self._window: memoryview | None = None
        #: Bytes read since the last that belonged to a body or ended a head.
        self._unaccounted = 0
        self._head_since: float | None = None
        self._paused = False
        #: Set once no more requests will be read.
        self._discarding = False
        self._closing_since: float | None = None

    @property
    def busy(self) -> bool:
        return bool(self._exchanges or self._target)

    def buffer(self) -> memoryview:
        if self._incoming is not None and self._remaining and not self._discarding:
            window = self._incoming.body.window
            # llhttp cannot be told of bytes it did not see, so only the whole rest of a body bypasses it.
            if window is not None and len(window) == self._remaining:
                self._window = window
                return window
        self._window = None
        return self._scratch

    def received(self, size: int) -> None:
        self.active = True
        if self._window is None or self._incoming is None:
            self.feed(self._scratch[:size])
            return
        self._window = None
        self._remaining -= size
        self._incoming.body.advance(size)
        if not self._remaining:
            self._parser = httptools.HttpRequestParser(self)
            self.on_message_complete()

    def feed(self, data: bytes | memoryview) -> None:
        while not self._discarding:
            self._unaccounted += len(data)
            try:
                self._parser.feed_data(data)
            except httptools.HttpParserUpgrade as upgrade:
                data = self._without_upgrade() + bytes(data[upgrade.args[0] :])
                continue
            except httptools.HttpParserCallbackError as error:
                if not isinstance(error.__context__, Error):
                    raise
                self._reject(error.__context__)
            except httptools.HttpParserError as error:
                self._reject(InvalidInput(f"malformed HTTP request: {error}"))
            if self._unaccounted > MAX_HEADER_BYTES:
                self._reject(_headers_too_large())
            # Only now, so that the handler finds as much of its body as has come.
            self._run_next()
            if self._incoming is not None or len(self._exchanges) > 1:
                self._pace_reading()
            return

    def writable(self) -> None:
        self.caught_up.set()
        self._run_next()

    def check_pace(self, now: float) -> None:
        timeout = self.site.limits.client_timeout_s
        if self._closing_since is not None:
            self._closing_since = self._closing_since or now
            if now - self._closing_since > min(timeout, _LINGER_S):
                self.close()
        elif self._incoming is not None:
            self._incoming.body.check_pace(now, timeout)
        elif self._unaccounted and not self._exchanges:
            self._head_since = self._head_since or now
            if now - self._head_since > timeout:
                self._reject(TooSlow(f"the request's headers did not arrive within {timeout:g} s"))

    def drain(self) -> None:
        self.draining = True

    def lost(self) -> None:
        self._discarding = True
        while self._exchanges:
            self._exchanges.popleft().abandon()
        self._incoming = self._window = None
        del self._parser  # It refers back to this session.

    # Called by the parser.

    def on_url(self, part: bytes) -> None:
        self._target += part

    def on_header(self, name: bytes, value: bytes) -> None:
        self._header_count += 1
        if self._header_count > MAX_HEADER_COUNT:
            raise _headers_too_large()
        name = name.lower()
        headers = self._headers
        headers[name] = headers[name] + b"," + value if name in headers else value

    def on_headers_complete(self) -> None:
        parser, headers, target = self._parser, self._headers, self._target
        if parser.should_upgrade():
            return
        # A head that ends within its first read is under the limit already.
        if self._unaccounted > MAX_HEADER_BYTES and _size(target, headers) > MAX_HEADER_BYTES:
            raise _headers_too_large()
        self._target, self._headers, self._unaccounted, self._head_since = b"", {}, 0, None
        length: int | None = int(headers.get(b"content-length", 0))
        if (coding := headers.get(b"transfer-encoding")) is not None:
            if coding.strip().lower() != b"chunked":
                raise Unsupported(f"Transfer-Encoding {show(coding.decode('latin-1'))} is not supported")
            length = None
        if target[0] != _SLASH and target.startswith((b"http://", b"https://")):  # As a client writes it for a proxy.
            target = b"/" + target.partition(b"//")[2].partition(b"/")[2]
        exchange = _Exchange(parser.get_method(), target, headers, Body(self.site.memory, length, self._demand))
        exchange.session = self
        if not parser.should_keep_alive() or b"connection" in headers:  # As every HTTP/1.0 request does or has.
            exchange.keep_alive, exchange.legacy = parser.should_keep_alive(), parser.get_http_version() != "1.1"
        self._incoming, self._remaining = exchange, length or 0
        self._exchanges.append(exchange)

    def on_body(self, data: bytes) -> None:
        self._unaccounted = 0
        if self._remaining:
            self._remaining -= len(data)
        if self._incoming is not None:
            self._incoming.body.feed(data)

    def on_message_complete(self) -> None:
        if self._incoming is not None:
            self._incoming.body.end()
            self._incoming = None
            self._header_count = self._unaccounted = 0
            if self._headers:  # A chunked body's trailers, which no route reads.
                self._headers = {}

    # Called by exchanges.

    def send(self, parts: Sequence[Part], size: int) -> None:
        if not self.transport.is_closing():
            self.written += size
            self.active = True
            if size <= _READ_AHEAD:
                self.transport.write(b"".join(parts))
            else:
                self.transport.writelines(parts)

    def answered(self, exchange: "_Exchange") -> None:
        self._exchanges.popleft()
        if exchange.keep_alive:
            if self._exchanges:
                self.loop.call_soon(self._run_next)
            if self._paused:
                self._pace_reading()
            return
        still_sending = self._discarding or self._incoming is not None or bool(self._exchanges)
        self._discarding, self._target = True, b""
        while self._exchanges:
            self._exchanges.popleft().abandon()
        if not still_sending or self.transport.is_closing():
            self.close()
            return
        self._closing_since = 0.0
        self._pace_reading()
        if self.transport.can_write_eof():
            self.transport.write_eof()

    def _run_next(self) -> None:
        if self._exchanges and not self.congested:
            exchange = self._exchanges[0]
            if exchange.fiber is None and not exchange.started:
                exchange.run(exchange.handler or self.site.handler)

    def _demand(self) -> None:
        exchange = self._exchanges[0]
        if exchange.headers.pop(b"expect", b"").lower() == b"100-continue" and not exchange.started:
            self.send([b"HTTP/1.1 100 Continue\r\n\r\n"], 25)
        self._pace_reading()

    def _pace_reading(self) -> None:
        body = self._incoming.body if self._incoming is not None else None
        pause = self._closing_since is None and (
            len(self._exchanges) > _MAX_PIPELINED
            or (body is not None and body.buffered > 2 * _READ_AHEAD and not body.wanted)
        )
        if pause != self._paused and not self.transport.is_closing():
            self._paused = pause
            if pause:
                self.transport.pause_reading()
            else:
                self.transport.resume_reading()

    def _reject(self, error: Error) -> None:
        """Answer bytes that cannot be read as a request, after the requests before them, and close."""
        if self._discarding:
            return
        self._discarding = True
        if self._incoming is not None:
            self._incoming.body.fail(error)
            self._incoming.keep_alive = False
            return

        async def refuse(exchange: Exchange) -> None:
            exchange.refuse(error)

        exchange = _Exchange(b"", b"", {}, Body(self.site.memory, 0, None))
        exchange.session, exchange.keep_alive, exchange.handler = self, False, refuse
        self._exchanges.append(exchange)
        self._run_next()

    def _without_upgrade(self) -> bytes:
        """The last head again, less its offer to switch protocols, on which llhttp skips the body."""
        method, version = self._parser.get_method(), self._parser.get_http_version().encode()
        lines = [b"%b: %b\r\n" % item for item in self._headers.items() if item[0] != b"upgrade"]
        head = b"%b %b HTTP/%b\r\n%b\r\n" % (method, self._target, version, b"".join(lines))
        if method == b"CONNECT":
            self._reject(Unsupported("CONNECT is not supported"))
        self._parser = httptools.HttpRequestParser(self)
        self._target, self._headers, self._header_count, self._unaccounted = b"", {}, 0, 0
        return head


class _Exchange(Exchange):
    session: Http1Session
    keep_alive = True
    #: HTTP/1.0, which has no chunks.
    legacy = False
    handler: Handler | None = None

    def respond(self, status: int, headers: Headers, parts: Sequence[Part] = (), trailers: Headers = ()) -> None:
        if not self.finished:
            size = sum(map(len, parts))
            head = b"%bcontent-length: %d\r\n\r\n" % (self._head(status, headers), size)
            if self.method == b"HEAD":
                parts, size = (), 0
            self.session.send([head, *parts], len(head) + size)
            self._done()

    def start(self, status: int, headers: Headers) -> None:
        self.keep_alive &= not self.legacy
        head = self._head(status, headers) + (b"\r\n" if self.legacy else b"transfer-encoding: chunked\r\n\r\n")
        self.session.send([head], len(head))

    async def write(self, parts: Sequence[Part]) -> None:
        size = sum(map(len, parts))
        if size and self.method != b"HEAD":
            self.session.send(parts if self.legacy else [b"%x\r\n" % size, *parts, b"\r\n"], size)
        while self.session.congested:
            self.session.caught_up.clear()
            await self.session.caught_up.wait()

    def finish(self, trailers: Headers = ()) -> None:
        if not self.finished:
            if not self.legacy and self.method != b"HEAD":
                self.session.send([b"0\r\n\r\n"], 5)
            self._done()

    def abort(self) -> None:
        self.keep_alive = False
        self._done()

    def _head(self, status: int, headers: Headers) -> bytes:
        self.started = True
        if self.session.draining or not self.body.ended:
            self.keep_alive = False
        connection = b"close" if not self.keep_alive else b"keep-alive" if self.legacy else None
        return _head(status, headers, connection)

    def _done(self) -> None:
        self._close()
        self.session.answered(self)


@functools.lru_cache(maxsize=256)
def _head(status: int, headers: Headers, connection: bytes | None) -> bytes:
    lines = [b"HTTP/1.1 %d %b" % (status, http.HTTPStatus(status).phrase.encode())]
    lines += [b"%b: %b" % header for header in headers]
    if connection:
        lines.append(b"connection: " + connection)
    if any(b"\r" in line or b"\n" in line for line in lines):
        raise ValueError("a line break in a response header")
    return b"\r\n".join(lines) + b"\r\n"


def _size(target: bytes, headers: dict[bytes, bytes]) -> int:
    return len(target) + sum(len(name) + len(value) + 4 for name, value in headers.items())


def _headers_too_large() -> Error:
    return HeadersTooLarge(f"the request's headers are over {MAX_HEADER_BYTES} bytes or {MAX_HEADER_COUNT} fields")
