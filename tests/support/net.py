"""A listener inside the tests' process, with handlers made for them, and clients that show every byte and frame."""

import asyncio
import collections
import contextlib
import dataclasses
import http.client
import logging.handlers
import socket
import struct
import textwrap
import threading

import grpc
import h2.config
import h2.connection
import h2.events
import pytest
import uvloop

from inferry.core.errors import InvalidInput
from inferry.net.exchange import JSON
from inferry.net.grpc import Method
from inferry.net.limits import BodyMemory, Limits
from inferry.net.listener import Listener
from inferry.net.session import ListenerContext
from inferry.routing.access import Access, Level
from inferry.routing.routes import Routes
from inferry.wire.protobuf import message_class
from support.server import Reply, wait_for

GRPC = (("content-type", "application/grpc"), ("te", "trailers"))
#: What `/flood` and `Flood` write each time.
BLOCK = bytes(1 << 16)
PATIENCE_S = 30


class Stage:
    """`seen` counts what its handlers have done. `/hold` and `Hold` answer once `release` is called."""

    def __init__(self, limits, environment, capacity):
        self.seen = collections.Counter()
        self.routes = Routes(limits, Access("127.0.0.1", environment=environment))
        self.memory = BodyMemory(lambda size: memoryview(bytearray(size)), capacity)
        self.listener = Listener(ListenerContext(self.routes, limits, self.memory))
        self._released = asyncio.Event()
        for method in ("GET", "POST"):
            for handler in (self.echo, self.hold, self.flood, self.large, self.broken):
                self.routes.add(method, f"/{handler.__name__}", handler)
        for handler, *shape in (
            (self.Echo, False, False),
            (self.Hold, False, False),
            (self.Fail, False, False),
            (self.Flood, False, True),
            (self.Join, True, False),
            (self.Chat, True, True),
        ):
            self.routes.grpc[f"/test/{handler.__name__}".encode()] = (Method(handler, *shape), Level.API)

    @property
    def address(self):
        return f"127.0.0.1:{self.port}"

    def submit(self, coroutine):
        return asyncio.run_coroutine_threadsafe(coroutine, self.loop)

    def release(self):
        self.loop.call_soon_threadsafe(self._released.set)

    def wait_for(self, what, count=1):
        wait_for(lambda: self.seen[what] >= count, what, PATIENCE_S)

    def drain(self):
        future = self.submit(self.listener.drain())
        wait_for(lambda: self.listener.draining)
        return future

    def settle(self):
        """Return once the loop has had many turns, each with a look at its sockets."""
        with Http1(self.port) as client:
            for _ in range(50):
                assert client.request("GET", "/echo").status == 200

    async def echo(self, exchange):
        exchange.respond(200, JSON, [self.routes.small_body(exchange) or await self.routes.read_body(exchange)])

    async def hold(self, exchange):
        await self.Hold(b"", None)
        await self.echo(exchange)

    async def flood(self, exchange):
        exchange.start(200, JSON)
        async with contextlib.aclosing(self.Flood(exchange.target.partition(b"?")[2], None)) as blocks:
            async for parts in blocks:
                await exchange.write(parts)
        exchange.finish()

    async def large(self, exchange):
        exchange.respond(200, JSON, [BLOCK * int(exchange.target.partition(b"?")[2])])
        self.seen["large"] += 1

    async def broken(self, exchange):
        exchange.start(200, JSON)
        await exchange.write([b"half"])
        raise InvalidInput("too late to say")

    async def Echo(self, message, call):
        return [message]

    async def Hold(self, message, call):
        self.seen["held"] += 1
        with self._noting_cancellation():
            await self._released.wait()
        return [message]

    async def Fail(self, message, call):
        raise InvalidInput(bytes(message).decode())

    async def Flood(self, count, call):
        with self._noting_cancellation():
            for _ in range(int(bytes(count))):
                self.seen["blocks"] += 1
                yield [BLOCK]

    async def Join(self, messages, call):
        parts = []
        async for message in messages:
            parts += await self.Hold(message, call) if message == b"hold" else [message]
        return parts

    async def Chat(self, messages, call):
        with self._noting_cancellation():
            async for message in messages:
                yield await (self.Fail if message == b"fail" else self.Echo)(message, call)

    @contextlib.contextmanager
    def _noting_cancellation(self):
        try:
            yield
        except (asyncio.CancelledError, GeneratorExit):
            self.seen["cancelled"] += 1
            raise


@contextlib.contextmanager
def listening(*, tls=None, environment=None, capacity=1 << 30, new_loop=uvloop.new_event_loop, **limits):
    """A running `Stage`. Leaving fails if it logged a fault, or kept a connection or a body's memory."""
    site = Stage(Limits(**limits), environment or {}, capacity)
    site.loop = new_loop()
    site.faults = faults = logging.handlers.BufferingHandler(1000)
    faults.setLevel(logging.ERROR)
    logging.root.addHandler(faults)
    thread = threading.Thread(target=site.loop.run_forever, daemon=True)
    thread.start()
    try:
        site.port = site.submit(site.listener.listen("127.0.0.1", 0, tls)).result()
        yield site
    finally:
        site.loop.call_soon_threadsafe(site.listener.abort)
        try:
            wait_for(lambda: not site.listener.connections, "the connections to close", PATIENCE_S)
            site.submit(asyncio.sleep(0)).result()
        finally:
            site.loop.call_soon_threadsafe(site.loop.stop)
            thread.join()
            site.loop.close()
            logging.root.removeHandler(faults)
    assert [faults.format(record) for record in faults.buffer] == []
    assert site.memory.used == 0


def connect(port, tls=None):
    connection = socket.socket()
    connection.settimeout(PATIENCE_S)
    connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    connection.setsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF, 1 << 18)  # So that not reading is soon felt.
    connection.connect(("127.0.0.1", port))
    return tls.wrap_socket(connection, server_hostname="localhost") if tls else connection


def head(method, path, *lines):
    return "\r\n".join([f"{method} {path} HTTP/1.1", "Host: localhost", *lines, "", ""]).encode()


class Http1(contextlib.AbstractContextManager):
    def __init__(self, port, tls=None):
        self.socket = connect(port, tls)
        self.file = self.socket.makefile("rb")
        self.send = self.socket.sendall

    def __exit__(self, *exception):
        self.file.close()
        self.socket.close()

    def request(self, method, path, body=b"", *lines):
        self.send(head(method, path, f"Content-Length: {len(body)}", *lines) + body)
        return self.reply(has_body=method != "HEAD")

    def reply(self, has_body=True):
        status = int(self.file.readline().split()[1])
        headers = http.client.parse_headers(self.file)
        if not has_body or status == 100:
            return Reply(status, headers, b"")
        if headers["transfer-encoding"] != "chunked":
            return Reply(status, headers, self.file.read(int(headers["content-length"] or -1)))
        chunks = []
        while size := int(self.file.readline(), 16):
            chunks.append(self.file.read(size + 2)[:-2])
        assert self.file.readline() == b"\r\n"
        return Reply(status, headers, b"".join(chunks))

    def rest(self):
        """All that comes until the server closes."""
        return self.file.read()


@dataclasses.dataclass
class Stream:
    id: int
    #: With the trailers.
    headers: dict = dataclasses.field(default_factory=dict)
    body: bytearray = dataclasses.field(default_factory=bytearray)
    continued: bool = False
    ended: bool = False
    reset: int | None = None

    @property
    def status(self):
        return int(self.headers[":status"])


class _Frames(h2.connection.H2Connection):
    def _receive_goaway_frame(self, frame):
        """h2 takes any GOAWAY for the end, though the streams before it go on."""
        event = h2.events.ConnectionTerminated()
        event.error_code, event.last_stream_id = frame.error_code, frame.last_stream_id
        return [], [event]


class Http2(contextlib.AbstractContextManager):
    """Reads only when asked to. While `reading` is false, it opens no window for what it has read."""

    def __init__(self, port, tls=None):
        self.socket = connect(port, tls)
        config = h2.config.H2Configuration(header_encoding="latin-1", validate_outbound_headers=False)
        self.frames = _Frames(config)
        self.frames.initiate_connection()
        self.frames.increment_flow_control_window(1 << 30)
        self.streams, self.goaways = {}, []
        self.reading, self.closed, self._pongs = True, False, 0

    def __exit__(self, *exception):
        self.socket.close()

    def open(self, path, headers=(), *, method="POST", end=False):
        stream = Stream(self.frames.get_next_available_stream_id())
        self.streams[stream.id] = stream
        start = {":method": method, ":scheme": "http", ":path": path, ":authority": "localhost"}
        start |= {name: value for name, value in headers if name in start}
        self.frames.send_headers(stream.id, [*start.items(), *(h for h in headers if h[0] not in start)], end)
        return stream

    def send(self, stream, data, *, end=False):
        for start in range(0, len(data), 16384):
            piece = data[start : start + 16384]
            self.until(lambda piece=piece: self.window(stream) >= len(piece))
            self.frames.send_data(stream.id, piece)
        if end:
            self.frames.end_stream(stream.id)
        self.flush()

    def window(self, stream):
        return self.frames.local_flow_control_window(stream.id)

    def request(self, path, body=b"", headers=(), method="POST"):
        stream = self.open(path, headers, method=method, end=not body)
        self.send(stream, body, end=bool(body))
        return self.answer(stream)

    def answer(self, stream):
        self.until(lambda: stream.ended or stream.reset is not None)
        return stream

    def sync(self):
        """Return once the server has dealt with all that was sent."""
        for _ in range(2):
            self.frames.ping(bytes(8))
            self.until(lambda before=self._pongs: self._pongs > before)

    def flush(self):
        self.socket.sendall(self.frames.data_to_send())

    def until(self, condition):
        while not condition():
            assert not self.closed, "the server closed the connection"
            with contextlib.suppress(ConnectionError):  # What the server said before it closed is still to read.
                self.flush()
            try:
                data = self.socket.recv(1 << 20)
            except ConnectionResetError:
                data = b""
            self.closed = not data
            for event in self.frames.receive_data(data):
                self._note(event, self.streams.get(getattr(event, "stream_id", None)))

    def _note(self, event, stream):
        match event:
            case h2.events.ResponseReceived() | h2.events.TrailersReceived():
                stream.headers.update(event.headers)
            case h2.events.InformationalResponseReceived():
                stream.continued = True
            case h2.events.DataReceived():
                stream.body += event.data
                if self.reading:
                    self.frames.acknowledge_received_data(event.flow_controlled_length, stream.id)
            case h2.events.StreamEnded():
                stream.ended = True
            case h2.events.StreamReset():
                stream.reset = event.error_code
            case h2.events.PingAckReceived():
                self._pongs += 1
            case h2.events.ConnectionTerminated():
                self.goaways.append((event.error_code, event.last_stream_id))


def framed(message, compressed=0):
    return struct.pack(">BI", compressed, len(message)) + message


def channel(address, credentials=None):
    """grpcio's client, on a connection of its own and with no limit on messages."""
    options = [("grpc.max_receive_message_length", -1), ("grpc.use_local_subchannel_pool", 1)]
    if credentials is None:
        return grpc.insecure_channel(address, options)
    return grpc.secure_channel(address, credentials, options)


def failure(call, *arguments, **keywords):
    """The name of the status that a gRPC call fails with, and its message."""
    with pytest.raises(grpc.RpcError) as caught:
        call(*arguments, **keywords)
    return caught.value.code().name, caught.value.details()


MODELS = {
    "echo.py": """
        import numpy as np

        def predict(x: np.ndarray) -> np.ndarray:
            return x
    """,
    "scale.py": """
        from typing import Annotated
        import numpy as np
        import inferry

        Rows = Annotated[np.ndarray, inferry.Tensor("float32", (-1, 2))]

        @inferry.batched
        def predict(x: Rows, factor: float = 2.0) -> Rows:
            return x * np.float32(factor)
    """,
    "words.py": """
        from typing import TypedDict

        class Result(TypedDict):
            loud: str
            size: int

        def predict(text: str, count: int) -> Result:
            return {"loud": text.upper() * count, "size": len(text)}
    """,
}
Request = message_class("inference.ModelInferRequest")
INFER = "/inference.GRPCInferenceService/ModelInfer"


def model(name):
    """The `predict` of one of `MODELS`, to call directly."""
    exec(textwrap.dedent(MODELS[f"{name}.py"]), namespace := {})
    return namespace["predict"]


def tensor(name="x", datatype="FP32", shape=(1, 2), **fields):
    return {"name": name, "datatype": datatype, "shape": list(shape), **fields}


def infer_message(model_name, *inputs, raws=(), **fields):
    return Request(model_name=model_name, inputs=inputs, raw_input_contents=raws, **fields).SerializeToString()
