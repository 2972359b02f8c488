"""A closed loop of callers, for `inferry bench`: each sends its next request when it has the answer to its last."""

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
from inferry.client.handle import AsyncModelHandle, described
from inferry.client.http import HttpTransport
from inferry.client.transport import Target, http_refusal
from inferry.core.backend import ModelBackend
from inferry.core.errors import Error, Unavailable
from inferry.core.request import Request

#: How long a step may outlast its seconds.
_PATIENCE_S = 120.0


@dataclasses.dataclass
class Tally:
    """Of the calls that were answered while the clock ran."""

    seconds: float = 0.0
    #: The share of that time in which this process ran, or waited for a core.
    busy: float = 0.0
    latencies: list[float] = dataclasses.field(default_factory=list)
    #: Of streams: the time to each one's first chunk, and the chunks in all.
    firsts: list[float] = dataclasses.field(default_factory=list)
    chunks: int = 0
    errors: int = 0
    first_error: str = ""


#: One caller, who makes a call each time it is called. It is closed with the stack.
Call = Callable[[Tally], Awaitable[None]]
MakeCaller = Callable[[contextlib.ExitStack], Call]


async def measure(make_caller: MakeCaller, callers: int, seconds: float) -> Tally:
    """The clock starts once each has had one answer, and runs for `seconds` and until the last call ends."""

    async def attempt(call: Call, tally: Tally) -> None:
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
        tally, calls = Tally(), [make_caller(stack) for _ in range(callers)]
        try:
            async with asyncio.timeout(seconds + _PATIENCE_S):
                await asyncio.gather(*(attempt(call, Tally()) for call in calls))
                started, processor = time.perf_counter(), _busy_seconds()
                await asyncio.gather(*map(keep_calling, calls))
        except TimeoutError:
            raise Error(
                f"with {callers} callers, some calls had not ended {_PATIENCE_S:g} s after their time"
            ) from None
    tally.seconds = time.perf_counter() - started
    tally.busy = (_busy_seconds() - processor) / tally.seconds
    return tally


def _busy_seconds() -> float:
    waited = 0.0
    with contextlib.suppress(OSError, IndexError):  # Only Linux tells.
        waited = int(Path("/proc/thread-self/schedstat").read_text().split()[1]) / 1e9
    return time.process_time() + waited


async def callers_of(
    client: AsyncClient,
    handle: AsyncModelHandle,
    version: str,
    samples: Sequence[Mapping[str, Any]],
    parameters: Mapping[str, Any],
) -> MakeCaller:
    """They send the samples in turn."""
    served, transport = await described(handle), client._transport
    signatures, requests = zip(*(handle._general(served, each, parameters, (), "") for each in samples), strict=True)
    if (streamed := signatures[0].method != "predict") or not isinstance(transport, HttpTransport):
        return _through_link(handle._link, requests, streamed=streamed)
    return _over_http(client._target, [transport.encode(handle.name, version, served, each) for each in requests])


def _through_link(link: ModelBackend, requests: Sequence[Request], *, streamed: bool) -> MakeCaller:
    turns = itertools.cycle(requests)

    async def plain(tally: Tally) -> None:
        await link.call(next(turns))

    async def stream(tally: Tally) -> None:
        began, chunks = time.perf_counter(), 0
        with contextlib.closing(await link.open(next(turns))) as flow:
            await flow.send(None)
            while await flow.receive() is not None:
                if not chunks:
                    tally.firsts.append(time.perf_counter() - began)
                chunks += 1
        tally.chunks += chunks

    return lambda _: stream if streamed else plain


def _over_http(target: Target, messages: Sequence[bytes]) -> MakeCaller:
    """Requests that are encoded already, and answers that are not decoded: a quarter of the client's cost."""
    turns, tls = itertools.cycle(messages), target.tls_context() if target.secure else None

    def make(stack: contextlib.ExitStack) -> Call:
        connection = _Connection(turns)
        stack.callback(connection.close)

        async def call(tally: Tally) -> None:
            if connection.transport is None:
                await asyncio.get_running_loop().create_connection(
                    lambda: connection, target.host, target.port, ssl=tls
                )
            await connection.ask()

        return call

    return make


class _Connection(asyncio.Protocol):
    transport: asyncio.Transport | None = None
    _answer: asyncio.Future[None] | None = None

    def __init__(self, turns: Iterator[bytes]) -> None:
        self._turns = turns
        self._loop = asyncio.get_running_loop()

    def ask(self) -> asyncio.Future[None]:
        if self.transport is None:
            raise Unavailable("the server closed the connection")
        self._answer, self._body = self._loop.create_future(), b""
        self.transport.write(next(self._turns))
        return self._answer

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
            self.close()  # `connection_lost` comes on the next turn of the loop, before the caller wakes.
        status = self._parser.get_status_code()
        self._end(None if status == 200 else http_refusal(status, self._body, may_retry=False))

    def connection_lost(self, exc: Exception | None) -> None:
        self.transport = None
        self._end(Unavailable("the server closed the connection"))

    def _end(self, error: Error | None) -> None:
        if self._answer is None or self._answer.done():
            return
        if error is None:
            self._answer.set_result(None)
        else:
            self._answer.set_exception(error)
