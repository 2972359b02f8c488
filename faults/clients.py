"""HTTP/1.1 and gRPC clients that cost little and hide nothing: no retries, and any number of requests at once."""

import asyncio
import functools
import re
import struct
from collections import deque
from typing import NamedTuple

import msgspec
import ngh2

from inferry.wire.protobuf import field_header, message_class

#: The status of a request whose connection ended before its answer.
DROPPED = 0

_HTTP_STATUS = {b"0": 200, b"3": 400, b"4": 504, b"5": 404, b"8": 413, b"13": 500, b"14": 503}
_LENGTH = re.compile(rb"\r\ncontent-length: (\d+)")
_InferRequest = message_class("inference.ModelInferRequest")


class Reply(NamedTuple):
    """`status` is HTTP's for gRPC too. `body` is the error's message, or else ends with the output's bytes."""

    status: int
    body: bytes = b""


class _Client(asyncio.Protocol):
    #: Cleared when the connection ends, or the server says to send no more on it.
    usable = True

    @classmethod
    async def connect(cls, server):
        host, _, port = getattr(server, cls.address).rpartition(":")
        return (await asyncio.get_running_loop().create_connection(cls, host, int(port)))[1]

    def connection_made(self, transport):
        self.transport = transport
        self.loop = asyncio.get_running_loop()

    def close(self):
        self.usable = False
        self.transport.abort()


class Http(_Client):
    address = "http"

    def __init__(self):
        self._waiting = deque()
        self._buffer = bytearray()

    def infer(self, model, row, timeout=None):
        """Send one row of bytes as a binary tensor. `timeout` is in seconds, and limits the time in the queue."""
        outline = _http_outline(len(row), timeout)
        return self.send(f"/v2/models/{model}/infer", [outline, row], {"inference-header-content-length": len(outline)})

    def send(self, path, parts=(), headers=None, length=None):
        """A POST, or a GET if there is no body. `length` is announced in place of the true one."""
        lines = "".join(f"{name}: {value}\r\n" for name, value in (headers or {}).items())
        length = length or sum(map(len, parts))
        head = f"{'POST' if parts else 'GET'} {path} HTTP/1.1\r\nhost: localhost\r\n{lines}content-length: {length}"
        future = self.loop.create_future()
        if self.transport.is_closing():
            future.set_result(Reply(DROPPED))
        else:
            self._waiting.append(future)
            self.transport.writelines([head.encode(), b"\r\n\r\n", *parts])
        return future

    def data_received(self, data):
        buffer = self._buffer
        buffer += data
        while (start := buffer.find(b"\r\n\r\n") + 4) >= 4:
            head = bytes(buffer[:start])
            end = start + int(_LENGTH.search(head)[1])
            if len(buffer) < end:
                return
            reply = Reply(int(head[9:12]), buffer[start:end])
            del buffer[:end]
            self.usable &= b"connection: close" not in head
            _settle(self._waiting.popleft(), reply)

    def connection_lost(self, exc):
        self.usable = False
        while self._waiting:
            _settle(self._waiting.popleft(), Reply(DROPPED))


class JsonHttp(Http):
    def infer(self, model, row, timeout=None):
        reply = self.send(f"/v1/models/{model}:predict", [msgspec.json.encode({"instances": [list(row)]})])
        return asyncio.ensure_future(self._as_bytes(reply))

    async def _as_bytes(self, pending):
        reply = await pending
        return Reply(200, bytes(msgspec.json.decode(reply.body)["predictions"][0])) if reply.status == 200 else reply


class Grpc(_Client):
    address = "grpc"

    def connection_made(self, transport):
        super().connection_made(transport)
        self._frames = ngh2.Connection(ngh2.Role.CLIENT)
        self._frames.initiate_connection({ngh2.Setting.INITIAL_WINDOW_SIZE: 16 << 20})
        self._frames.set_local_window_size(1 << 30)
        self._calls = {}
        self._flush()

    def infer(self, model, row, timeout=None):
        """`timeout` is the call's deadline, in seconds."""
        headers = {"grpc-timeout": f"{round(timeout * 1000)}m"} if timeout else None
        return self.send("ModelInfer", [_grpc_outline(model, len(row)), row], headers)

    def send(self, method, parts=(), headers=None, length=None):
        future = self.loop.create_future()
        if not self.usable:
            future.set_result(Reply(DROPPED))
            return future
        extra = [(name.encode(), value.encode()) for name, value in (headers or {}).items()]
        stream = self._frames.send_request([*_grpc_headers(method), *extra])
        prefix = struct.pack(">BI", "grpc-encoding" in (headers or ()), length or sum(map(len, parts)))
        self._frames.send_data(stream, b"".join([prefix, *parts]), end_stream=not length)
        self._calls[stream] = future, []
        if not self._flush_is_due:
            self._flush_is_due = True
            self.loop.call_soon(self._flush)
        return future

    def cancel(self):
        """Give up on every call, and keep the connection."""
        self._flush()
        for stream in list(self._calls):
            self._frames.reset_stream(stream)
            self._end(stream, Reply(DROPPED))
        self._flush()

    def data_received(self, data):
        self._frames.receive_data(data)
        self._flush()

    def connection_lost(self, exc):
        self.usable = False
        for stream in list(self._calls):
            self._end(stream, Reply(DROPPED))

    def _flush(self):
        self._flush_is_due = False
        if self.transport.is_closing():
            return
        self.transport.write(self._frames.data_to_send())
        for event in self._frames.events():
            kind = type(event)
            if kind is ngh2.GoAwayReceived:
                self.usable = False
            elif kind is ngh2.ConnectionClosed:
                self.close()
            elif getattr(event, "stream_id", None) not in self._calls:
                continue
            elif kind is ngh2.DataReceived:
                self._calls[event.stream_id][1].append(event.data)
            elif kind is ngh2.StreamClosed:
                self._end(event.stream_id, Reply(DROPPED))
            elif code := (headers := dict(getattr(event, "headers", ()))).get(b"grpc-status"):
                body = headers.get(b"grpc-message") or b"".join(self._calls[event.stream_id][1])
                self._end(event.stream_id, Reply(_HTTP_STATUS[code], body))

    def _end(self, stream, reply):
        _settle(self._calls.pop(stream)[0], reply)


def _settle(future, reply):
    if not future.done():
        future.set_result(reply)


@functools.cache
def _http_outline(size, timeout):
    tensor = {"name": "x", "datatype": "UINT8", "shape": [1, size], "parameters": {"binary_data_size": size}}
    parameters = {"binary_data_output": True} | ({"timeout": round(timeout * 1e6)} if timeout else {})
    return msgspec.json.encode({"inputs": [tensor], "parameters": parameters})


@functools.cache
def _grpc_outline(model, size):
    message = _InferRequest(model_name=model, inputs=[{"name": "x", "datatype": "UINT8", "shape": [1, size]}])
    return message.SerializeToString() + field_header(7, size)


@functools.cache
def _grpc_headers(method):
    path = f"/inference.GRPCInferenceService/{method}".encode()
    start = [(b":method", b"POST"), (b":scheme", b"http"), (b":authority", b"localhost"), (b":path", path)]
    return [*start, (b"content-type", b"application/grpc"), (b"te", b"trailers")]
