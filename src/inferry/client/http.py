"""The client's HTTP/1.1 transport.

Unary calls use `/infer` with binary tensors. Streams to Inferry use gRPC-Web, which preserves every datatype and is
bidirectional. Streams to other servers use server-sent events.
"""

import contextlib
import json
import os
import ssl
import time
from collections import deque
from collections.abc import Mapping, Sequence
from typing import Any
from urllib.parse import quote

from inferry.client import http_codec, http_streams
from inferry.client.connection import Connection, connect, resolve
from inferry.client.http_response import ResponseParser
from inferry.client.http_streams import JSON_SIZE, decode_infer_response, error_from_response, framed, unframed
from inferry.client.transport import DESCRIBE, SERVICE, STREAM_ERRORS, HeaderSource, Target, method_of
from inferry.core.backend import CallStream, ModelInfo
from inferry.core.errors import Error, Forbidden, Interrupted, InvalidInput, NotFound, Unavailable, Unsupported
from inferry.core.request import Request, Response
from inferry.core.tensors import Buffer
from inferry.wire import client_grpc, metadata, raw

#: This is below the idle timeout of common proxies, so that a proxy never closes a connection during a request.
_MAX_IDLE_S = 50.0
_MAX_IDLE_CONNECTIONS = 256
_GRPC_WEB = {"content-type": "application/grpc-web+proto"}


class HttpTransport:
    """A `Transport` over a pool of HTTP/1.1 connections."""

    def __init__(self, target: Target, headers: HeaderSource, *, blocking: bool) -> None:
        self._target = target
        self._headers = headers
        self._blocking = blocking
        self._tls = target.tls_context() if target.secure else None
        #: Each entry has its time of last use and its process id. A forked child must not read its parent's responses.
        self._idle: deque[tuple[Connection, float, int]] = deque()
        self._busy: set[Connection] = set()
        self._closed = False
        self._binary = True

    async def is_ready(self, name: str, version: str, deadline: float | None) -> bool:
        path = f"{_model_path(name, version)}/ready" if name else "/v2/health/ready"
        response = await self.exchange("GET", path, {}, (), deadline)
        if response.status in (401, 403):
            raise error_from_response(response)
        return response.status == 200

    async def describe(self, name: str, version: str, deadline: float | None) -> ModelInfo:
        path = _model_path(name, version)
        document = await self._get_json(path, DESCRIBE, deadline)
        if info := metadata.read_native(document):
            return info
        config, server = {}, {}
        with contextlib.suppress(NotFound, Unsupported, InvalidInput, Forbidden):  # Only Triton has this route.
            config = await self._get_json(f"{path}/config", {}, deadline)
        with contextlib.suppress(NotFound, Unsupported, InvalidInput, Forbidden):  # A proxy may block this route.
            server = await self._get_json("/v2", {}, deadline)
        self._binary = isinstance(extensions := server.get("extensions"), list) and "binary_tensor_data" in extensions
        return metadata.read_foreign(document, config, version)

    async def call(self, name: str, version: str, info: ModelInfo, request: Request) -> Response:
        headers, parts = self._encode_infer(info, request)
        response = await self.exchange("POST", f"{_model_path(name, version)}/infer", headers, parts, request.deadline)
        if response.status != 200:
            raise error_from_response(response)
        return decode_infer_response(response)

    def encode(self, name: str, version: str, info: ModelInfo, request: Request) -> bytes:
        """Return the bytes that `call` would send."""
        headers, parts = self._encode_infer(info, request)
        path = f"{_model_path(name, version)}/infer"
        return b"".join([self._encode_headers("POST", path, headers, sum(map(len, parts))), *parts])

    async def open(self, name: str, version: str, info: ModelInfo, request: Request) -> CallStream:
        stream: http_streams.HttpStream
        if (method := method_of(info, request)) == "predict":
            headers, parts = self._encode_infer(info, request)
            path = f"{_model_path(name, version)}/infer"
            header_bytes = self._encode_headers("POST", path, headers, sum(map(len, parts)))
            stream = http_streams.UnaryStream(self, await self._connection(request.deadline), request)
        elif info.native:
            streams_input = method == "stream"
            parts = framed(client_grpc.encode_request(name, version, request, exact=True), chunked=streams_input)
            headers = _GRPC_WEB | STREAM_ERRORS
            if request.deadline is not None:  # The model's nested calls inherit this deadline.
                left_ms = max(int((request.deadline - time.monotonic()) * 1000), 0) + 1
                headers["grpc-timeout"] = f"{left_ms}m" if left_ms < 10**8 else f"{left_ms // 1000}S"
            size = None if streams_input else sum(map(len, parts))
            header_bytes = self._encode_headers("POST", f"{SERVICE}ModelStreamInfer", headers, size)
            connection = await self._connection(request.deadline)
            stream = http_streams.GrpcWebStream(self, connection, request, (name, version))
        else:
            parts = [http_codec.encode_generate(request)]
            path = f"{_model_path(name, version)}/generate_stream"
            header_bytes = self._encode_headers("POST", path, {"content-type": "application/json"}, len(parts[0]))
            stream = http_streams.EventStream(self, await self._connection(request.deadline), request, info)
        try:
            await stream.write([header_bytes, *parts], last=method != "stream")
        except BaseException:
            stream.close()
            raise
        return stream

    async def unary(self, path: str, data: bytes, headers: dict[str, str], deadline: float | None) -> bytes:
        return unframed(await self.exchange("POST", path, _GRPC_WEB | headers, framed(data, chunked=False), deadline))

    async def close(self) -> None:
        self._closed = True
        for connection in [*self._busy.copy(), *(entry[0] for entry in self._idle.copy())]:
            connection.close()

    def release(self, connection: Connection, *, reusable: bool) -> None:
        self._busy.discard(connection)
        if reusable := reusable and len(self._idle) < _MAX_IDLE_CONNECTIONS:
            self._idle.append((connection, time.monotonic(), os.getpid()))
        if not reusable or self._closed:  # `_closed` is read last, so that this or `close` closes the connection.
            connection.close()

    def connection_error(self, error: OSError) -> Error:
        if self._closed:
            return Interrupted("the client is closed")
        if isinstance(error, ssl.SSLError) and "CERTIFICATE" in (error.reason or ""):
            return Interrupted(f"{self._target} refused this client's certificate, or its lack of one: {error.reason}")
        return Interrupted(f"the connection to {self._target} was lost: {error.strerror or error}")

    def _encode_infer(self, info: ModelInfo, request: Request) -> tuple[dict[str, str], list[Buffer]]:
        binary = info.native or self._binary
        parts = http_codec.encode_request(request, binary=binary, exact=info.native)
        if binary:
            return {"content-type": "application/octet-stream", JSON_SIZE: str(len(parts[0]))}, parts
        return {"content-type": "application/json"}, parts

    async def _get_json(self, path: str, headers: Mapping[str, str], deadline: float | None) -> dict[str, Any]:
        response = await self.exchange("GET", path, headers, (), deadline)
        if response.status != 200:
            raise error_from_response(response)
        with contextlib.suppress(ValueError, RecursionError):
            if isinstance(value := json.loads(b"".join(response.chunks)), dict):
                return value
        raise raw.malformed_response(f"{path} gave no JSON object")

    async def exchange(
        self, method: str, path: str, headers: Mapping[str, str], parts: Sequence[Buffer], deadline: float | None
    ) -> ResponseParser:
        header_bytes = self._encode_headers(method, path, headers, sum(map(len, parts)))
        connection, response, sent_all = await self._connection(deadline), ResponseParser(), False
        try:
            with contextlib.suppress(OSError):  # The server may have sent an error response early.
                await connection.send([header_bytes, *parts], deadline)
                sent_all = True
            while not response.complete:
                response.feed(await connection.receive(deadline))
            return response
        except OSError as error:
            raise self.connection_error(error) from None
        finally:
            self.release(connection, reusable=sent_all and response.complete and response.keep_alive)

    async def _connection(self, deadline: float | None) -> Connection:
        if not self._closed:
            connection = self._take_idle() or await self._connect(deadline)
            self._busy.add(connection)
            if not self._closed:
                return connection
            self.release(connection, reusable=False)
        raise Interrupted("the client is closed")

    def _take_idle(self) -> Connection | None:
        with contextlib.suppress(IndexError):  # The pool is empty.
            while True:
                connection, used_at, pid = self._idle.pop()
                if time.monotonic() - used_at < _MAX_IDLE_S and pid == os.getpid() and connection.is_reusable:
                    return connection
                connection.close()
        return None

    async def _connect(self, deadline: float | None) -> Connection:
        target = self._target
        try:
            addresses = await resolve(target.host, target.port, blocking=self._blocking)
            return await connect(addresses, target.host, self._tls, deadline, blocking=self._blocking)
        except OSError as error:
            raise Unavailable(f"cannot connect to {target}: {error.strerror or error}") from None

    def _encode_headers(self, method: str, path: str, headers: Mapping[str, str], size: int | None) -> bytes:
        fields = {"host": self._target.authority, **self._headers(), **headers}
        lines = "".join([f"{name}: {value}\r\n" for name, value in fields.items()])
        framing = "transfer-encoding: chunked" if size is None else f"content-length: {size}"
        return f"{method} {self._target.prefix}{path} HTTP/1.1\r\n{lines}{framing}\r\n\r\n".encode()


def _model_path(name: str, version: str) -> str:
    return f"/v2/models/{quote(name, '')}" + (f"/versions/{quote(version, '')}" if version else "")
