"""Exchanges over ASGI, for a server that is hosted by another program, which owns the sockets."""

import asyncio
import contextlib
import time
from collections.abc import Awaitable, Callable, MutableMapping, Sequence
from typing import Any, TypeAlias
from urllib.parse import quote

import msgspec

from inferry.core.errors import Error, Unavailable
from inferry.net.body import Body
from inferry.net.exchange import JSON, Exchange, Headers, Part
from inferry.net.limits import MAX_HEADER_BYTES, MAX_HEADER_COUNT
from inferry.net.session import ListenerContext
from inferry.net.status import headers_too_large

Scope: TypeAlias = MutableMapping[str, Any]
Message: TypeAlias = MutableMapping[str, Any]
Receive: TypeAlias = Callable[[], Awaitable[Message]]
Send: TypeAlias = Callable[[Message], Awaitable[None]]
App: TypeAlias = Callable[[Scope, Receive, Send], Awaitable[None]]

_READ_AHEAD = 64 * 1024


async def serve(
    context: ListenerContext, scope: Scope, receive: Receive, send: Send, is_closed: Callable[[], bool]
) -> None:
    """Serve one HTTP request. If the response is aborted, return early, so that the host drops the connection."""
    exchange = _Exchange(context, scope, is_closed)
    if len(exchange.headers) > MAX_HEADER_COUNT or sum(map(len, exchange.headers.values())) > MAX_HEADER_BYTES:
        exchange.refuse(headers_too_large())
    else:
        exchange.run(context.handler)  # This precedes any read of the body, so that a rejection reads none.
    reading = None if exchange.finished else asyncio.create_task(exchange.read(receive))
    try:
        with contextlib.suppress(OSError):  # The client has disconnected, or has stopped reading and timed out.
            while (message := await exchange.outbox.get()) is not None:
                async with asyncio.timeout(context.limits.client_timeout_s):
                    await send(message)
                exchange.outbox.task_done()
    finally:
        exchange.abandon()
        if reading is not None:
            reading.cancel()


def with_lifespan(http: App, start: Callable[[], Awaitable[object]], close: Callable[[], Awaitable[object]]) -> App:
    """Return an ASGI app. `http` may raise an `Error` only before it responds, and the client then gets a 503."""

    async def lifespan(receive: Receive, send: Send) -> None:
        for stage, action in (("startup", start), ("shutdown", close)):
            await receive()
            try:
                await action()
            except Error as error:
                await send({"type": f"lifespan.{stage}.failed", "message": str(error)})
                return
            await send({"type": f"lifespan.{stage}.complete"})

    async def app(scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] == "lifespan":
            await lifespan(receive, send)
        elif scope["type"] == "websocket":
            await send({"type": "websocket.close"})
        else:
            try:
                await http(scope, receive, send)
            except Error as error:
                await send({"type": "http.response.start", "status": 503, "headers": list(JSON)})
                await send({"type": "http.response.body", "body": msgspec.json.encode({"error": str(error)})})

    return app


def for_loop(loop: asyncio.AbstractEventLoop, receive: Receive, send: Send) -> tuple[Receive, Send]:
    """Wrap `receive` and `send` for a coroutine on another thread. They still run on `loop`."""

    async def run(step: Callable[..., Awaitable[Any]], *arguments: Any) -> Any:
        async def on_loop() -> Any:
            return await step(*arguments)

        return await asyncio.wrap_future(asyncio.run_coroutine_threadsafe(on_loop(), loop))

    return lambda: run(receive), lambda message: run(send, message)


class _Exchange(Exchange):
    """One ASGI request and its response."""

    _timer: asyncio.TimerHandle | None = None

    def __init__(self, context: ListenerContext, scope: Scope, is_closed: Callable[[], bool]) -> None:
        #: `None` follows the last message.
        self.outbox: asyncio.Queue[Message | None] = asyncio.Queue()
        self._timeout, self._is_closed = context.limits.client_timeout_s, is_closed
        self._demand = asyncio.Event()
        self.method = scope["method"].encode()
        self.prefix, self.target = quote(scope.get("root_path", "").rstrip("/")), _target(scope)
        headers: dict[bytes, bytes] = {}
        for name, value in scope["headers"]:
            key = name.lower()
            headers[key] = headers[key] + b"," + value if key in headers else value
        self.headers = headers
        length = headers.get(b"content-length", b"")
        self.body = Body(context.memory, int(length) if length.isdigit() and len(length) < 20 else None)
        self.body.on_demand = self._demand.set

    async def read(self, receive: Receive) -> None:
        """Feed the body as fast as the handler reads it, and then wait for the client to disconnect."""
        body = self.body
        self._check_pace()
        try:
            while (message := await receive())["type"] == "http.request":
                body.feed([message.get("body", b"")])
                if not message.get("more_body"):
                    body.end()
                while body.buffered > _READ_AHEAD and not (body.has_waiting_reader or body.ended):
                    self._demand.clear()
                    await self._demand.wait()
        finally:
            if self._timer is not None:
                self._timer.cancel()
            self.abandon()
            self.outbox.put_nowait(None)

    def respond(self, status: int, headers: Headers, parts: Sequence[Part] = (), trailers: Headers = ()) -> None:
        self.start(status, (*headers, (b"content-length", b"%d" % sum(map(len, parts)))))
        self._end(parts)

    def start(self, status: int, headers: Headers) -> None:
        if not self.finished:
            self.started = True
            all_headers = [*headers, *self.extra_headers]
            self.outbox.put_nowait({"type": "http.response.start", "status": status, "headers": all_headers})

    async def write(self, parts: Sequence[Part]) -> None:
        if not self.finished:
            self._put(parts, more=True)
            await self.outbox.join()

    def finish(self, trailers: Headers = (), last: Part = b"") -> None:
        self._end([last])

    def abort(self) -> None:
        self._close()
        self.outbox.put_nowait(None)

    def _end(self, parts: Sequence[Part]) -> None:
        if not self.finished:
            self._put(parts, more=False)
            self.abort()

    def _put(self, parts: Sequence[Part], *, more: bool) -> None:
        body = b"" if self.method == b"HEAD" else b"".join(parts)
        self.outbox.put_nowait({"type": "http.response.body", "body": body, "more_body": more})

    def _check_pace(self) -> None:
        if self.body.ended:
            return
        if self._is_closed() and not self.body.blocks_drain:
            self.body.fail(Unavailable("the server is closed"))
        else:
            self.body.check_stalls(time.monotonic(), self._timeout)
            self._timer = asyncio.get_running_loop().call_later(min(self._timeout / 4, 1), self._check_pace)


def _target(scope: Scope) -> bytes:
    """Build the target from the raw path, in which an encoded slash still differs from a separator."""
    path, root = scope["path"], scope.get("root_path", "").rstrip("/")
    raw: bytes = (scope.get("raw_path") or quote(path).encode()).partition(b"?")[0]
    if root and (path == root or path.startswith(f"{root}/")):  # Only some hosts strip the root path.
        raw = b"/" + b"/".join(raw.split(b"/")[root.count("/") + 1 :])
    return (raw or b"/") + (b"?" + query if (query := scope.get("query_string")) else b"")
