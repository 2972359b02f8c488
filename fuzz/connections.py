"""Whole sessions of HTTP/1.1 and of HTTP/2 with gRPC, on a transport that is only a list.

An input is a script. `STEP` cuts it into reads, and the byte after each cut says what happens before
that read: the client falls behind or catches up, time passes, or the server drains.
"""

import asyncio
import atexit
import gzip
import logging.handlers
import struct
import time
from unittest import mock

import h2.connection

from fuzz.registry import target
from inferry.net import http2_payloads
from inferry.net.exchange import JSON
from inferry.net.grpc import Method
from inferry.net.http1 import Http1Session
from inferry.net.http2 import Http2Session
from inferry.net.http2_payloads import PREFACE
from inferry.net.limits import BodyMemory, Limits
from inferry.net.session import ListenerContext
from inferry.routing.access import Access, Level
from inferry.routing.routes import Routes

STEP = b"\xfe\xfe"
READ, FALL_BEHIND, CATCH_UP, WAIT, DRAIN = (STEP + bytes([action]) for action in range(5))
_LIMITS = Limits(max_request_bytes=2048)


class _Transport(asyncio.Transport):
    closed = False

    def write(self, data):
        pass

    def close(self):
        self.closed = True

    def is_closing(self):
        return self.closed

    def can_write_eof(self):
        return False

    abort = close
    pause_reading = resume_reading = can_write_eof


async def _echo(exchange):
    body = _routes.small_body(exchange) or await _routes.read_body(exchange)
    await asyncio.sleep(0)
    exchange.respond(200, JSON, [body])


async def _chunks(exchange):
    exchange.start(200, JSON)
    await exchange.write([bytes(70_000)])
    await exchange.write([await _routes.read_body(exchange)])
    exchange.finish()


async def _unary(message, call):
    await asyncio.sleep(0)
    return [message]


async def _both_ways(messages, call):
    async for message in messages:
        yield [message, bytes(40_000)]


_routes = Routes(_LIMITS, Access("127.0.0.1", environment={}))
_routes.add("GET", "/e", _echo)
_routes.add("POST", "/e", _echo)
_routes.add("POST", "/c", _chunks)
_routes.grpc = {b"/u": (Method(_unary), Level.API), b"/b": (Method(_both_ways, True, True), Level.API)}
_site = ListenerContext(_routes, _LIMITS, BodyMemory(lambda size: memoryview(bytearray(size)), 1 << 20))
_loop = asyncio.new_event_loop()
atexit.register(_loop.close)
_faults = logging.handlers.BufferingHandler(1000)
_faults.setLevel(logging.ERROR)


async def _play(kind, script):
    transport = _Transport()
    session, now, drained = kind(_site, transport), time.monotonic(), False
    for step in (b"\0" + script).split(STEP):
        action, data = STEP + step[:1], step[1:]
        if action in (FALL_BEHIND, CATCH_UP):
            session.congested = action == FALL_BEHIND
            if not session.congested:
                session.writable()
        elif action == WAIT:
            now += _LIMITS.client_timeout_s + 1
            session.check_stalls(now)
        elif action == DRAIN and not drained:
            drained = True
            session.drain()
        while data and not transport.closed:
            buffer = session.buffer()
            size = min(len(buffer), len(data))
            buffer[:size], data = data[:size], data[size:]
            session.received(size)
        await asyncio.sleep(0)
        if transport.closed:
            break
    for last in (session.close, session.lost, lambda: None):
        for _ in range(3):
            await asyncio.sleep(0)
        last()


def _run(kind, script):
    _faults.flush()
    logging.root.addHandler(_faults)
    try:
        _loop.run_until_complete(_play(kind, script))
    finally:
        logging.root.removeHandler(_faults)
    assert not _faults.buffer, _faults.format(_faults.buffer[0])
    assert _site.memory.used == 0, "a body's memory was not given back"


_PACKED = gzip.compress(b"hello", mtime=0)


@target(
    b"GET /e?q HTTP/1.1\r\nHost: localhost\r\n\r\nHEAD http://localhost/e HTTP/1.0\r\nConnection: keep-alive\r\n\r\n",
    b"POST /e HTTP/1.1\r\nExpect: 100-continue\r\nContent-Length: 5\r\n\r\n" + READ + b"he" + WAIT + b"llo" + DRAIN,
    b"POST /c HTTP/1.1\r\nTransfer-Encoding: chunked\r\n\r\n2;a=b\r\nhi\r\n" + READ + b"0\r\nA: b\r\n\r\nGET",
    FALL_BEHIND + b"POST /c HTTP/1.1\r\nContent-Length: 1\r\nUpgrade: h2c\r\nConnection: upgrade\r\n\r\nx" + CATCH_UP,
    b"POST /e HTTP/1.1\r\nContent-Encoding: gzip\r\nContent-Length: %d\r\n\r\n%b" % (len(_PACKED), _PACKED),
    refusals=(),
)
def http1(data):
    _run(Http1Session, data)


def _call(path, headers, chunks, between=READ, end="end"):
    client = h2.connection.H2Connection()
    client.initiate_connection()
    script = b""
    for stream in (1, 3):
        start = [(":method", "POST"), (":scheme", "http"), (":path", path), (":authority", "localhost")]
        client.send_headers(stream, start + headers)
        for chunk in chunks:
            client.send_data(stream, chunk)
            script += client.data_to_send() + between
        client.increment_flow_control_window(200_000)
        client.increment_flow_control_window(200_000, stream)
        if end == "trailers":
            client.send_headers(stream, [("a", "b")], end_stream=True)
        else:
            (client.end_stream if end == "end" else client.reset_stream)(stream)
    client.ping(b"draining")
    return (script + client.data_to_send()).removeprefix(PREFACE)


_GRPC = [("content-type", "application/grpc"), ("te", "trailers")]
_MESSAGE = struct.pack(">BI", 0, 2) + b"hi"


@target(
    _call("/e", [("content-length", "4"), ("expect", "100-continue")], [b"he", b"ya"]),
    _call("/c", [("a", "1"), ("a", "2")], [b"he", b"ya"], WAIT, "trailers"),
    _call("/c", [], [b"he"], FALL_BEHIND, "reset") + CATCH_UP,
    _call("/c", [], [b"he"], FALL_BEHIND) + READ,  # It is closed while its GOAWAY cannot leave.
    _call("/u", [*_GRPC, ("grpc-timeout", "1n")], [_MESSAGE], b""),
    _call("/u", [*_GRPC, ("grpc-encoding", "gzip")], [struct.pack(">BI", 1, len(_PACKED)), _PACKED]),
    _call("/b", _GRPC, [_MESSAGE, _MESSAGE * 2], DRAIN) + WAIT + WAIT,
    _call("/u", _GRPC, [struct.pack(">BI", 0, 120) + bytes(20), bytes(20), bytes(80)]).replace(
        bytes(70), bytes(10) + READ + bytes(60)
    ),
    _call("/b", _GRPC, [_MESSAGE[:3], _MESSAGE[3:]], READ, "reset"),
    refusals=(),
)
def http2(data):
    with mock.patch.multiple(http2_payloads, _MIN_PAYLOAD=16, _MIN_DIRECT_READ=24):  # So that short inputs reach them.
        _run(Http2Session, PREFACE + data)
