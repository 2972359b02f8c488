"""Accepts connections, tells HTTP/2 from HTTP/1.1 by their first bytes, and closes them gracefully."""

import asyncio
import contextlib
import dataclasses
import heapq
import math
import os
import ssl
import time
from typing import cast

from inferry.core.descriptors import budget
from inferry.core.errors import Unavailable
from inferry.net import grpc
from inferry.net.exchange import Exchange
from inferry.net.fiber import Fiber
from inferry.net.http1 import Http1Session
from inferry.net.http2 import Http2Session
from inferry.net.http2_payloads import PREFACE
from inferry.net.limits import IDLE_TIMEOUT_S, StallDetector
from inferry.net.session import ListenerContext, Session
from inferry.net.status import for_client

#: In a drain, how long an idle connection stays open for a request that is already on its way.
_DRAIN_IDLE_S = 0.2
_DRAIN_TICK_S = 0.02
_LATE_TIMEOUT_S = 2.0
#: This disables the event loop's TLS timeouts, which cannot tell a slow client from a stalled one. `check` can.
_NEVER_S = 1e7
#: The most connections over the limit that stay open long enough to be told why they are refused.
_MAX_REFUSING = 128


class Listener:
    """Owns the ports of one server. Every port serves HTTP/1.1, HTTP/2 and gRPC."""

    loop: asyncio.AbstractEventLoop  # `listen` sets this.

    def __init__(self, context: ListenerContext) -> None:
        self.context = context
        self.connections: set[_Connection] = set()
        self.draining = False
        self._servers: list[asyncio.Server] = []
        self._timer: asyncio.TimerHandle | None = None

    async def listen(self, host: str, port: int, tls: ssl.SSLContext | None = None, *, reuse: bool = False) -> int:
        """Open a port and return its number, which the system picks if `port` is 0."""
        try:
            self.loop = asyncio.get_running_loop()
            server = await self.loop.create_server(
                lambda: _Connection(self, tls), host, port, backlog=4096, reuse_port=reuse
            )
        except OSError as error:
            cause = os.strerror(error.errno) if error.errno and error.errno > 0 else error.strerror
            raise Unavailable(f"cannot listen on {host}, port {port}: {cause}") from None
        self._servers.append(server)
        if self._timer is None:
            budget.owners.add(self)
            self._tick()
        number: int = server.sockets[0].getsockname()[1]
        return number

    async def drain(self, patience_s: float = math.inf) -> None:
        """Stop accepting connections, finish the requests already sent, and close. Cancel this to drop what is left.

        After `patience_s`, a stalled client is timed out within `_LATE_TIMEOUT_S`.
        """
        late_at = time.monotonic() + patience_s
        self.draining = True
        try:
            for server in self._servers:
                server.close()
            await asyncio.sleep(0)  # Let connections that were just accepted reach `connection_made`.
            for connection in list(self.connections):
                connection.drain()
            while self.connections:
                if time.monotonic() > late_at and self.context.limits.client_timeout_s > _LATE_TIMEOUT_S:
                    self.context.limits = dataclasses.replace(self.context.limits, client_timeout_s=_LATE_TIMEOUT_S)
                self._check(_DRAIN_IDLE_S)
                await asyncio.sleep(_DRAIN_TICK_S)
        finally:
            self.abort()

    def close_idle(self, count: int) -> int:
        """Close up to `count` idle connections, the longest idle first, and return how many are closing."""
        idle = [each for each in self.connections if each.is_idle]
        # Prefer connections that are already closing, so that workers that start together do not each close others.
        chosen = heapq.nsmallest(count, idle, lambda each: (not each.socket.is_closing(), each.active_at))
        for connection in chosen:
            connection.close()
        return len(chosen)

    def abort(self) -> None:
        budget.owners.discard(self)
        if self._timer is not None:
            self._timer.cancel()
        for server in self._servers:
            server.close()
        for connection in list(self.connections):
            connection.socket.abort()

    def _tick(self) -> None:
        """Check every connection from one timer, so that requests need no timers of their own."""
        interval = min(1.0, self.context.limits.client_timeout_s / 4)
        self._timer = asyncio.get_running_loop().call_later(interval, self._tick)
        self._check(IDLE_TIMEOUT_S)
        budget.measure()

    def _check(self, idle_timeout: float) -> None:
        now = time.monotonic()
        for connection in list(self.connections):
            connection.check(now, idle_timeout)


class _Connection(asyncio.BufferedProtocol):
    """One connection. It starts TLS itself to keep access to the raw transport, which buffers large responses."""

    socket: asyncio.Transport
    #: This is `socket`, or the TLS transport on top of it once the handshake is done.
    _transport: asyncio.Transport | None = None

    def __init__(self, listener: Listener, tls: ssl.SSLContext | None) -> None:
        self._tls = tls
        self._listener = listener
        self._context = listener.context
        self._session: Session | None = None
        self._first_bytes = b""
        self.active_at = time.monotonic()
        self._stall_detector: StallDetector | None = None
        self._over_limit = False

    def connection_made(self, transport: asyncio.BaseTransport) -> None:
        self.socket = cast(asyncio.Transport, transport)
        excess = len(self._listener.connections) + 1 - self._context.limits.max_connections
        shortage = budget.connections + 1 - budget.max_connections
        self._listener.connections.add(self)
        self._over_limit = excess > 0 or shortage > 0
        if excess > _MAX_REFUSING or shortage > min(_MAX_REFUSING, budget.reserve // 4):
            self.socket.abort()
        elif self._tls is None:
            self._transport = self.socket
        else:  # Start TLS immediately, before the first bytes can be read as plain text.
            Fiber(self._handshake(self._tls), self._on_handshake_end).step()

    def get_buffer(self, sizehint: int) -> memoryview:
        return self._context.scratch[:4096]

    def buffer_updated(self, nbytes: int) -> None:
        """Collect the first bytes. `_start_session` replaces this method and `get_buffer` with the session's own."""
        self._first_bytes += self._context.scratch[:nbytes]
        self._start_session()

    def eof_received(self) -> None:
        """Let the transport close. A client that stops sending cannot be told from one that has disconnected."""

    def connection_lost(self, exc: Exception | None) -> None:
        self._listener.connections.discard(self)
        if self._session is not None:
            self._session.lost()
            self._session = None

    def pause_writing(self) -> None:
        if self._session is not None:
            self._session.congested = True

    def resume_writing(self) -> None:
        if self._session is not None:
            self._session.congested = False
            self._session.writable()

    def drain(self) -> None:
        self.active_at = time.monotonic()
        if self._session is not None:
            self._session.drain()

    @property
    def is_idle(self) -> bool:
        if self.socket.get_write_buffer_size():
            return False
        if self._session is None or self.socket.is_closing():
            return True
        return not (self._session.busy or self._session.transport.get_write_buffer_size())

    def close(self) -> None:
        if not self.socket.is_closing():
            if self._session is not None:
                self._session.close()
            self.socket.close()

    def check(self, now: float, idle_timeout: float) -> None:
        session, timeout = self._session, self._context.limits.client_timeout_s
        if self._over_limit:
            idle_timeout = min(idle_timeout, 1.0)
        if session is None:
            if now - self.active_at > min(timeout, idle_timeout):
                self.socket.abort()
            return
        unsent = self.socket.get_write_buffer_size()
        if self._tls is not None and not self.socket.is_closing():
            unsent += session.transport.get_write_buffer_size()
        if unsent:
            self._stall_detector = self._stall_detector or StallDetector(session.written - unsent, now)
            if self._stall_detector.stalled(session.written - unsent, now, timeout):
                self.socket.abort()
                return
        else:
            self._stall_detector = None
        if session.transport.is_closing() or self.socket.is_closing():
            if not unsent:  # TLS would wait for the client's close_notify, which an idle client never sends.
                self.socket.close()
            return
        session.check_stalls(now)
        if session.active or session.busy:
            session.active, self.active_at = False, now
        elif now - self.active_at > idle_timeout:
            session.close()

    async def _handshake(self, tls: ssl.SSLContext) -> None:
        with contextlib.suppress(OSError):
            self._transport = await asyncio.get_running_loop().start_tls(
                self.socket, self, tls, server_side=True, ssl_handshake_timeout=_NEVER_S, ssl_shutdown_timeout=_NEVER_S
            )

    def _on_handshake_end(self, error: Exception | None) -> None:
        if error is not None:
            for_client(error)
        if self._transport is None or self.socket.is_closing():
            self.socket.abort()
            self.connection_lost(None)  # The loop does not report a connection that ends in its handshake.
        else:
            self.active_at = time.monotonic()
            self._start_session()

    def _start_session(self) -> None:
        """Start a session, once the first bytes show the version of HTTP."""
        first_bytes = self._first_bytes
        if self._transport is None or (len(first_bytes) < len(PREFACE) and PREFACE.startswith(first_bytes)):
            return
        context = self._context
        if self._over_limit:
            context = dataclasses.replace(context, handler=self._refuse)
        self._session = (Http2Session if first_bytes.startswith(PREFACE) else Http1Session)(context, self._transport)
        self.get_buffer, self.buffer_updated = self._session.buffer, self._session.received  # type: ignore[assignment, method-assign]
        self._transport.set_protocol(self)  # The transport looks these methods up only once.
        self._first_bytes = b""
        self._session.feed(first_bytes)
        if self._listener.draining:
            self.drain()

    async def _refuse(self, exchange: Exchange) -> None:
        self.drain()  # A gRPC client that got GOAWAY before its first call would reconnect forever.
        limit = self._context.limits.max_connections
        source = "--max-connections"
        if budget.max_connections < limit:
            limit, source = budget.max_connections, "--max-connections, lowered to fit ulimit -n"
        grpc.refuse(exchange, Unavailable(f"the server has its limit of {limit} connections ({source})"))
