"""The client over HTTP/1.1.

Plain calls use `/infer` with binary tensors. Streams use gRPC-Web with Inferry, which keeps every datatype and
runs both ways at once, and server-sent events with other servers.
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

from inferry.client import http_codec
from inferry.client.connection import Connection, connect, resolve
from inferry.client.http_response import ResponseParser
from inferry.client.http_streams import (
    JSON_SIZE,
    EventFlow,
    GrpcWebFlow,
    HttpFlow,
    PlainFlow,
    answer,
    framed,
    refusal,
    unframed,
)
from inferry.client.transport import DESCRIBE, SERVICE, STREAM_ERRORS, HeaderSource, Target, method_of
from inferry.core.backend import CallStream, ModelInfo
from inferry.core.errors import Error, Forbidden, Interrupted, InvalidInput, NotFound, Unavailable, Unsupported
from inferry.core.request import Request, Response
from inferry.core.tensors import Buffer
from inferry.wire import client_grpc, metadata, raw

#: Less than the time for which common proxies keep an idle connection, so that it is never closed under a request.
_MAX_IDLE_S = 50.0
_MAX_IDLE = 256
_GRPC_WEB = {"content-type": "application/grpc-web+proto"}


class HttpTransport:
    def __init__(self, target: Target, headers: HeaderSource, *, blocking: bool) -> None:
        self._target = target
        self._headers = headers
        self._blocking = blocking
        self._tls = target.tls_context() if target.secure else None
        #: Each with the time of its last use, and its process: a forked child must not read its parent's answers.
        self._idle: deque[tuple[Connection, float, int]] = deque()
        self._busy: set[Connection] = set()
        self._closed = False
        self._binary = True

    async def is_ready(self, name: str, version: str, deadline: float | None) -> bool:
        path = f"{_model_path(name, version)}/ready" if name else "/v2/health/ready"
        response = await self.exchange("GET", path, {}, (), deadline)
        if response.status in (401, 403):
            raise refusal(response)
        return response.status == 200

    async def describe(self, name: str, version: str, deadline: float | None) -> ModelInfo:
        path = _model_path(name, version)
        described = await self._get_json(path, DESCRIBE, deadline)
        if served := metadata.read_own(described):
            return served
        config, server = {}, {}
        with contextlib.suppress(NotFound, Unsupported, InvalidInput, Forbidden):  # Only Triton has one.
            config = await self._get_json(f"{path}/config", {}, deadline)
        with contextlib.suppress(NotFound, Unsupported, InvalidInput, Forbidden):  # A proxy may pass only models.
            server = await self._get_json("/v2", {}, deadline)
        self._binary = isinstance(extensions := server.get("extensions"), list) and "binary_tensor_data" in extensions
        return metadata.read_foreign(described, config, version)

    async def call(self, name: str, version: str, served: ModelInfo, request: Request) -> Response:
        headers, parts = self._plain(served, request)
        response = await self.exchange("POST", f"{_model_path(name, version)}/infer", headers, parts, request.deadline)
        if response.status != 200:
            raise refusal(response)
        return answer(response)

    def encode(self, name: str, version: str, served: ModelInfo, request: Request) -> bytes:
        """All that `call` would send."""
        headers, parts = self._plain(served, request)
        head = self._head("POST", f"{_model_path(name, version)}/infer", headers, sum(map(len, parts)))
        return b"".join([head, *parts])

    async def open(self, name: str, version: str, served: ModelInfo, request: Request) -> CallStream:
        flow: HttpFlow
        if (method := method_of(served, request)) == "predict":
            headers, parts = self._plain(served, request)
            head = self._head("POST", f"{_model_path(name, version)}/infer", headers, sum(map(len, parts)))
            flow = PlainFlow(self, await self._connection(request.deadline), request)
        elif served.native:
            fed = method == "stream"
            parts = framed(client_grpc.encode_request(name, version, request, exact=True), chunked=fed)
            headers = _GRPC_WEB | STREAM_ERRORS
            if request.deadline is not None:  # For the calls that the model makes in turn.
                left_ms = max(int((request.deadline - time.monotonic()) * 1000), 0) + 1
                headers["grpc-timeout"] = f"{left_ms}m" if left_ms < 10**8 else f"{left_ms // 1000}S"
            head = self._head("POST", f"{SERVICE}ModelStreamInfer", headers, None if fed else sum(map(len, parts)))
            flow = GrpcWebFlow(self, await self._connection(request.deadline), request, (name, version))
        else:
            parts = [http_codec.encode_generate(request)]
            path = f"{_model_path(name, version)}/generate_stream"
            head = self._head("POST", path, {"content-type": "application/json"}, len(parts[0]))
            flow = EventFlow(self, await self._connection(request.deadline), request, served)
        try:
            await flow.write([head, *parts], last=method != "stream")
        except BaseException:
            flow.close()
            raise
        return flow

    async def unary(self, path: str, data: bytes, headers: dict[str, str], deadline: float | None) -> bytes:
        return unframed(await self.exchange("POST", path, _GRPC_WEB | headers, framed(data, chunked=False), deadline))

    async def close(self) -> None:
        self._closed = True
        for connection in [*self._busy.copy(), *(entry[0] for entry in self._idle.copy())]:
            connection.close()

    def release(self, connection: Connection, *, reusable: bool) -> None:
        self._busy.discard(connection)
        if reusable := reusable and len(self._idle) < _MAX_IDLE:
            self._idle.append((connection, time.monotonic(), os.getpid()))
        if not reusable or self._closed:  # Read last, so that either this or `close` sees what the other did.
            connection.close()

    def lost(self, error: OSError) -> Error:
        if self._closed:
            return Interrupted("the client is closed")
        if isinstance(error, ssl.SSLError) and "CERTIFICATE" in (error.reason or ""):
            return Interrupted(f"{self._target} refused this client's certificate, or its lack of one: {error.reason}")
        return Interrupted(f"the connection to {self._target} was lost: {error.strerror or error}")

    def _plain(self, served: ModelInfo, request: Request) -> tuple[dict[str, str], list[Buffer]]:
        binary = served.native or self._binary
        parts = http_codec.encode_request(request, binary=binary, exact=served.native)
        if binary:
            return {"content-type": "application/octet-stream", JSON_SIZE: str(len(parts[0]))}, parts
        return {"content-type": "application/json"}, parts

    async def _get_json(self, path: str, headers: Mapping[str, str], deadline: float | None) -> dict[str, Any]:
        response = await self.exchange("GET", path, headers, (), deadline)
        if response.status != 200:
            raise refusal(response)
        with contextlib.suppress(ValueError, RecursionError):
            if isinstance(value := json.loads(b"".join(response.chunks)), dict):
                return value
        raise raw.unreadable(f"{path} gave no JSON object")

    async def exchange(
        self, method: str, path: str, headers: Mapping[str, str], parts: Sequence[Buffer], deadline: float | None
    ) -> ResponseParser:
        head = self._head(method, path, headers, sum(map(len, parts)))
        connection, response, whole = await self._connection(deadline), ResponseParser(), False
        try:
            with contextlib.suppress(OSError):  # A refusal may have come early.
                await connection.send([head, *parts], deadline)
                whole = True
            while not response.complete:
                response.feed(await connection.receive(deadline))
            return response
        except OSError as error:
            raise self.lost(error) from None
        finally:
            self.release(connection, reusable=whole and response.complete and response.keep_alive)

    async def _connection(self, deadline: float | None) -> Connection:
        if not self._closed:
            connection = self._reused() or await self._connect(deadline)
            self._busy.add(connection)
            if not self._closed:
                return connection
            self.release(connection, reusable=False)
        raise Interrupted("the client is closed")

    def _reused(self) -> Connection | None:
        with contextlib.suppress(IndexError):  # None is left.
            while True:
                connection, since, process = self._idle.pop()
                if time.monotonic() - since < _MAX_IDLE_S and process == os.getpid() and connection.is_quiet:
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

    def _head(self, method: str, path: str, headers: Mapping[str, str], size: int | None) -> bytes:
        fields = {"host": self._target.authority, **self._headers(), **headers}
        lines = "".join([f"{name}: {value}\r\n" for name, value in fields.items()])
        framing = "transfer-encoding: chunked" if size is None else f"content-length: {size}"
        return f"{method} {self._target.prefix}{path} HTTP/1.1\r\n{lines}{framing}\r\n\r\n".encode()


def _model_path(name: str, version: str) -> str:
    return f"/v2/models/{quote(name, '')}" + (f"/versions/{quote(version, '')}" if version else "")
