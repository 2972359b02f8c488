"""The closed-loop load generator of `inferry bench`. Each client sends its next request when its last one ends."""

import asyncio
import contextlib
import dataclasses
import itertools
import time
from collections.abc import Awaitable, Callable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import httptools

from inferry.client.client import AsyncClient
from inferry.client.handle import AsyncModelHandle, async_model_info
from inferry.client.http import HttpTransport
from inferry.client.transport import Target, error_from_body
from inferry.core.backend import ModelBackend
from inferry.core.errors import Error, Unavailable
from inferry.core.request import Request

#: How long a measurement may overrun its duration.
_MAX_OVERRUN_S = 120.0


@dataclasses.dataclass
class Measurements:
    """The measurements of the calls that ended during the timed period."""

    seconds: float = 0.0
    #: The fraction of `seconds` in which this process ran or waited for a core.
    busy: float = 0.0
    latencies: list[float] = dataclasses.field(default_factory=list)
    #: For streaming calls, each call's time to its first chunk, and the total number of chunks.
    first_chunk_latencies: list[float] = dataclasses.field(default_factory=list)
    chunks: int = 0
    errors: int = 0
    first_error: str = ""


#: A simulated client, which makes one request each time it is called. The `ExitStack` closes its connection.
Call = Callable[[Measurements], Awaitable[None]]
ClientFactory = Callable[[contextlib.ExitStack], Call]


async def measure(make_client: ClientFactory, callers: int, seconds: float) -> Measurements:
    """Start the clock once every client has had one response, and stop it after `seconds`, when the last call ends."""

    async def attempt(call: Call, tally: Measurements) -> None:
        began = time.perf_counter()
        try:
            await call(tally)
            tally.latencies.append(time.perf_counter() - began)
        except (Error, OSError) as error:
            tally.errors += 1
            tally.first_error = tally.first_error or str(error)
            await asyncio.sleep(0.001)  # A server that is down must not make this a busy loop.

    async def keep_calling(call: Call) -> None:
        while time.perf_counter() < started + seconds:
            await attempt(call, tally)

    with contextlib.ExitStack() as stack:
        tally, calls = Measurements(), [make_client(stack) for _ in range(callers)]
        try:
            async with asyncio.timeout(seconds + _MAX_OVERRUN_S):
                await asyncio.gather(*(attempt(call, Measurements()) for call in calls))
                started, busy_before = time.perf_counter(), _busy_seconds()
                await asyncio.gather(*map(keep_calling, calls))
        except TimeoutError:
            message = f"with {callers} callers, some calls had not ended {_MAX_OVERRUN_S:g} s after their time"
            raise Error(message) from None
    tally.seconds = time.perf_counter() - started
    tally.busy = (_busy_seconds() - busy_before) / tally.seconds
    return tally


def _busy_seconds() -> float:
    waited = 0.0
    with contextlib.suppress(OSError, IndexError):  # Only Linux reports the time spent waiting for a core.
        waited = int(Path("/proc/thread-self/schedstat").read_text().split()[1]) / 1e9
    return time.process_time() + waited


async def client_factory(
    client: AsyncClient,
    handle: AsyncModelHandle,
    version: str,
    samples: Sequence[Mapping[str, Any]],
    parameters: Mapping[str, Any],
) -> ClientFactory:
    """Return a factory of simulated clients, which send the samples in rotation."""
    info, transport = await async_model_info(handle), client._transport
    signatures, requests = zip(*(handle._build_infer(info, row, parameters, (), "") for row in samples), strict=True)
    if (streamed := signatures[0].method != "predict") or not isinstance(transport, HttpTransport):
        return _through_backend(handle._backend, requests, streamed=streamed)
    return _over_http(client._target, [transport.encode(handle.name, version, info, each) for each in requests])


def _through_backend(backend: ModelBackend, requests: Sequence[Request], *, streamed: bool) -> ClientFactory:
    rotation = itertools.cycle(requests)

    async def unary(tally: Measurements) -> None:
        await backend.call(next(rotation))

    async def stream(tally: Measurements) -> None:
        began, chunks = time.perf_counter(), 0
        with contextlib.closing(await backend.open(next(rotation))) as responses:
            await responses.send(None)
            while await responses.receive() is not None:
                if not chunks:
                    tally.first_chunk_latencies.append(time.perf_counter() - began)
                chunks += 1
        tally.chunks += chunks

    return lambda _: stream if streamed else unary


def _over_http(target: Target, messages: Sequence[bytes]) -> ClientFactory:
    """Send pre-encoded requests and leave the responses undecoded, which costs a quarter of the full client's time."""
    rotation, tls = itertools.cycle(messages), target.tls_context() if target.secure else None

    def make(stack: contextlib.ExitStack) -> Call:
        connection = _Connection(rotation)
        stack.callback(connection.close)

        async def call(tally: Measurements) -> None:
            if connection.transport is None:
                loop = asyncio.get_running_loop()
                await loop.create_connection(lambda: connection, target.host, target.port, ssl=tls)
            await connection.send_next()

        return call

    return make


class _Connection(asyncio.Protocol):
    """One simulated client's HTTP connection, which has one request in progress at a time."""

    transport: asyncio.Transport | None = None
    _response: asyncio.Future[None] | None = None

    def __init__(self, rotation: Iterator[bytes]) -> None:
        self._rotation = rotation
        self._loop = asyncio.get_running_loop()

    def send_next(self) -> asyncio.Future[None]:
        if self.transport is None:
            raise Unavailable("the server closed the connection")
        self._response, self._body = self._loop.create_future(), b""
        self.transport.write(next(self._rotation))
        return self._response

    def close(self) -> None:
        if self.transport is not None:
            self.transport.abort()

    def connection_made(self, transport: asyncio.BaseTransport) -> None:
        self.transport, self._parser = transport, httptools.HttpResponseParser(self)  # type: ignore[assignment]

    def data_received(self, data: bytes) -> None:
        try:
            self._parser.feed_data(data)
        except httptools.HttpParserError:
            self.close()

    def on_body(self, body: bytes) -> None:
        self._body = self._body or body

    def on_message_complete(self) -> None:
        if not self._parser.should_keep_alive():
            self.close()  # `connection_lost` runs in the loop's next iteration, before the client resumes.
        status = self._parser.get_status_code()
        self._end(None if status == 200 else error_from_body(status, self._body, may_retry=False))

    def connection_lost(self, exc: Exception | None) -> None:
        self.transport = None
        self._end(Unavailable("the server closed the connection"))

    def _end(self, error: Error | None) -> None:
        if self._response is None or self._response.done():
            return
        if error is None:
            self._response.set_result(None)
        else:
            self._response.set_exception(error)
