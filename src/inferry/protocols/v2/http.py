"""The Open Inference Protocol over HTTP: `/v2`."""

from collections.abc import Coroutine, Sequence
from typing import Any

from msgspec.structs import replace

from inferry.core.errors import Error, InvalidInput, show
from inferry.core.request import EXACT, Request, Response
from inferry.core.tensors import Buffer
from inferry.engine.engine import Engine
from inferry.engine.models.on_demand import NotLoaded
from inferry.engine.requests.pending import PendingResponse, encode_with_batch
from inferry.net import compression
from inferry.net.exchange import JSON, Deferred, Exchange, Handling, Headers
from inferry.protocols import costs
from inferry.protocols.v2 import http_codec
from inferry.protocols.v2.http_codec import Binary
from inferry.routing.access import Level
from inferry.routing.middleware import RequestHeaders, ResponseFilter
from inferry.routing.routes import Routes, respond_json
from inferry.wire import metadata

JSON_SIZE = b"inference-header-content-length"
_BINARY = (b"content-type", b"application/octet-stream")


def register(routes: Routes, engine: Engine, server_name: str) -> None:
    async def live(exchange: Exchange) -> None:
        respond_json(exchange, {"live": True})

    async def ready(exchange: Exchange) -> None:
        # This protocol reports "not ready" with a 4xx status.
        respond_json(exchange, {"ready": engine.ready}, 200 if engine.ready else 400)

    async def model_ready(exchange: Exchange, name: str, version: str = "") -> None:
        is_ready = engine.is_ready(name, version)
        respond_json(exchange, {"name": name, "ready": is_ready}, 200 if is_ready else 400)

    async def server_metadata(exchange: Exchange) -> None:
        respond_json(exchange, metadata.of_server(server_name))

    async def get_model(exchange: Exchange, name: str, version: str = "") -> None:
        whole = metadata.DESCRIBE_HEADER in exchange.headers
        respond_json(exchange, await model_metadata(routes, engine, name, version, whole=whole))

    infer = _InferRoute(routes, engine).handle
    routes.add("GET", "/v2", server_metadata, Level.TEAM)
    routes.add("GET", "/v2/health/live", live, Level.PROBE)
    routes.add("GET", "/v2/health/ready", ready, Level.PROBE)
    for model in ("/v2/models/{name}", "/v2/models/{name}/versions/{version}"):
        routes.add("GET", model, get_model, Level.TEAM)
        routes.add("GET", f"{model}/ready", model_ready, Level.MODEL_PROBE)
        routes.add("POST", f"{model}/infer", infer, Level.TEAM)


class _InferRoute:
    """`POST .../infer`. A request needs a coroutine only for a step that has to wait, such as reading a large body."""

    def __init__(self, routes: Routes, engine: Engine) -> None:
        self._routes, self._engine = routes, engine

    def handle(self, exchange: Exchange, name: str, version: str = "") -> Handling:
        if (body := self._routes.small_body(exchange)) is None or JSON_SIZE in exchange.headers:
            return self._read_and_submit(exchange, name, version, body)
        try:
            request, binary = http_codec.decode_request(body, None)
        except Error as error:
            self._record_rejection(exchange, name, version, error)
            raise
        return self._submit(exchange, name, version, request, binary)

    async def _read_and_submit(self, exchange: Exchange, name: str, version: str, body: Buffer | None) -> None:
        body = await self._routes.read_body(exchange) if body is None else body
        await self._engine.ensure_loaded(name)
        self._engine.require_model(name, version)
        try:
            request, binary = await read_request(exchange, body, self._engine, name, version)
        except Error as error:
            self._record_rejection(exchange, name, version, error)
            raise
        del body
        await self._submit(exchange, name, version, request, binary)

    async def _load_and_submit(
        self, exchange: Exchange, name: str, version: str, request: Request, binary: Binary
    ) -> None:
        await self._engine.ensure_loaded(name)
        await self._submit(exchange, name, version, request, binary)

    def _record_rejection(self, exchange: Exchange, name: str, version: str, error: Error) -> None:
        """If the model does not exist, raise that error, which matters more than the fault in the request."""
        self._engine.require_model(name, version)
        self._engine.record_rejection(name, version, error, exchange.context)

    def _submit(self, exchange: Exchange, name: str, version: str, request: Request, binary: Binary) -> Handling:
        filters: Sequence[ResponseFilter] = ()
        request.context = exchange.context
        if self._routes.must_prepare(request) or self._engine.may_have_metadata(name):
            headers = RequestHeaders("http", exchange.headers, exchange.header_names)
            try:
                filters = self._routes.prepare(request, self._engine.describe(name, version).description, headers)
            except NotLoaded:
                return self._load_and_submit(exchange, name, version, request, binary)
            except Error as error:
                self._record_rejection(exchange, name, version, error)
                raise
        pending = self._engine.infer(name, version, request)
        if binary or filters:
            exact = request.parameters is not None and EXACT in request.parameters
            return self._respond_alone(exchange, pending, binary, filters, exact)
        return Deferred(exchange, pending, self._respond_with_batch)

    def _respond_with_batch(self, exchange: Exchange, pending: PendingResponse) -> Coroutine[Any, Any, None] | None:
        if (text := encode_with_batch(pending, http_codec.encode_batch)) is None:
            return self._respond_alone(exchange, pending, False, (), False)
        if b"accept-encoding" in exchange.headers:
            return _respond_compressed(exchange, JSON, [text])
        exchange.respond(200, JSON, (text,))
        return None

    async def _respond_alone(
        self,
        exchange: Exchange,
        pending: PendingResponse,
        binary: Binary,
        filters: Sequence[ResponseFilter],
        exact: bool,
    ) -> None:
        response = await pending
        for response_filter in filters:
            response = await response_filter(response)
        if _is_costly(response, binary):
            size = costs.size_of(response)
            parts = await self._engine.offload.encode(size, http_codec.encode_response, response, binary, exact)
        else:
            parts = http_codec.encode_response(response, binary, exact)
        headers = JSON if len(parts) == 1 else (_BINARY, (JSON_SIZE, b"%d" % len(parts[0])))
        await _respond_compressed(exchange, headers, parts)


async def _respond_compressed(exchange: Exchange, headers: Headers, parts: list[Buffer]) -> None:
    """Compress the response if the client accepts that, and if it helps."""
    accepted = exchange.headers.get(b"accept-encoding")
    encoding = compression.negotiate(accepted) if accepted else None
    if encoding and (compressed := await compression.compress(parts, encoding)):
        headers, parts = (*headers, (b"content-encoding", encoding)), [compressed]
    exchange.respond(200, headers, parts)


async def model_metadata(routes: Routes, engine: Engine, name: str, version: str, *, whole: bool) -> dict[str, Any]:
    await engine.ensure_loaded(name)
    info, model = engine.describe(name, version), engine.snapshot_model(name)
    versions = [info.version] if version or model is None else [each.spec.version for each in model.serving]
    fields = metadata.of_model(name, info, versions, whole=whole)
    routes.edit_metadata(fields, info.description)
    return fields


async def read_request(
    exchange: Exchange, body: Buffer, engine: Engine, name: str, version: str
) -> tuple[Request, Binary]:
    """Decode a request of any size. A JSON size of 0 means that the body is the bytes of the model's only input."""
    json_size = _json_size(exchange)
    if json_size != 0:
        is_costly = costs.is_costly_tensors(body, json_size)
        return await engine.offload.decode_if(is_costly, http_codec.decode_request, body, json_size)
    await engine.ensure_loaded(name)
    signature = engine.describe(name, version).description.main
    is_costly = costs.is_costly_text(body) and any(field.datatype == "BYTES" for field in signature.inputs)
    return await engine.offload.decode_if(is_costly, http_codec.decode_bare_request, body, signature), True


def _is_costly(response: Response, binary: Binary) -> bool:
    if not binary:
        return costs.is_costly_as_json(response)
    if binary is not True:
        as_json = {name: tensor for name, tensor in response.outputs.items() if name not in binary}
        if costs.is_costly_as_json(replace(response, outputs=as_json)):
            return True
    return costs.is_costly_as_raw(response)


def _json_size(exchange: Exchange) -> int | None:
    if (header := exchange.headers.get(JSON_SIZE)) is None:
        return None
    if not header.strip().isdigit() or len(header) > 20:
        raise InvalidInput(f"Inference-Header-Content-Length: expected a number, got {show(header.decode('latin-1'))}")
    return int(header)
