"""The Open Inference Protocol over HTTP: `/v2`."""

from typing import Any

from msgspec.structs import replace

from inferry.core.errors import Error, InvalidInput, show
from inferry.core.request import EXACT, Request, Response
from inferry.core.tensors import Buffer
from inferry.engine.engine import Engine
from inferry.net import compression
from inferry.net.exchange import JSON, Exchange
from inferry.protocols import costs
from inferry.protocols.v2 import http_codec
from inferry.routing.access import Level
from inferry.routing.middleware import RequestHeaders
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
        respond_json(exchange, model_metadata(engine, name, version, whole=whole))

    async def infer(exchange: Exchange, name: str, version: str = "") -> None:
        body = routes.small_body(exchange) or await routes.read_body(exchange)
        engine.require_model(name, version)
        try:
            if len(body) <= costs.SMALL_BYTES and JSON_SIZE not in exchange.headers:
                request, binary = http_codec.decode_request(body, None)
            else:
                request, binary = await read_request(exchange, body, engine, name, version)
            filters = None
            if request.tensor_extensions is not None or routes.prepares_every_request:
                headers = RequestHeaders("http", exchange.headers, exchange.header_names)
                filters = routes.prepare(request, engine.describe(name, version).description, headers)
        except Error as error:
            engine.record_rejection(name, version, error, exchange.context)
            raise
        del body
        request.context = exchange.context
        exact = request.parameters is not None and EXACT in request.parameters
        response = await engine.infer(name, version, request)
        for response_filter in filters or ():
            response = await response_filter(response)
        if _is_costly(response, binary):
            size = costs.size_of(response)
            parts = await engine.offload.encode(size, http_codec.encode_response, response, binary, exact)
        else:
            parts = http_codec.encode_response(response, binary, exact)
        response_headers = JSON if len(parts) == 1 else (_BINARY, (JSON_SIZE, b"%d" % len(parts[0])))
        accepted = exchange.headers.get(b"accept-encoding")
        encoding = compression.negotiate(accepted) if accepted else None
        if encoding and (compressed := await compression.compress(parts, encoding)):
            response_headers, parts = (*response_headers, (b"content-encoding", encoding)), [compressed]
        exchange.respond(200, response_headers, parts)

    routes.add("GET", "/v2", server_metadata)
    routes.add("GET", "/v2/health/live", live, Level.PROBE)
    routes.add("GET", "/v2/health/ready", ready, Level.PROBE)
    for model in ("/v2/models/{name}", "/v2/models/{name}/versions/{version}"):
        routes.add("GET", model, get_model)
        routes.add("GET", f"{model}/ready", model_ready, Level.PROBE)
        routes.add("POST", f"{model}/infer", infer)


def model_metadata(engine: Engine, name: str, version: str, *, whole: bool) -> dict[str, Any]:
    info, model = engine.describe(name, version), engine.snapshot_model(name)
    versions = [version] if version or model is None else [each.spec.version for each in model.serving]
    return metadata.of_model(name, info, versions, whole=whole)


async def read_request(
    exchange: Exchange, body: Buffer, engine: Engine, name: str, version: str
) -> tuple[Request, http_codec.Binary]:
    """Decode a request of any size. A JSON size of 0 means that the body is the bytes of the model's only input."""
    json_size = _json_size(exchange)
    if json_size != 0:
        is_costly = costs.is_costly_tensors(body, json_size)
        return await engine.offload.decode_if(is_costly, http_codec.decode_request, body, json_size)
    signature = engine.describe(name, version).description.main
    is_costly = costs.is_costly_text(body) and any(field.datatype == "BYTES" for field in signature.inputs)
    return await engine.offload.decode_if(is_costly, http_codec.decode_bare_request, body, signature), True


def _is_costly(response: Response, binary: http_codec.Binary) -> bool:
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
