"""The Open Inference Protocol over HTTP: `/v2`."""

import msgspec

from inferry.core.errors import Error, InvalidInput, show
from inferry.core.request import EXACT, Request
from inferry.core.tensors import Buffer
from inferry.engine.engine import Engine
from inferry.engine.version import ModelVersion
from inferry.net import compression
from inferry.net.exchange import JSON, Exchange
from inferry.protocols.access import Level
from inferry.protocols.routes import Routes
from inferry.wire import inference_http, metadata

JSON_SIZE = b"inference-header-content-length"
_BINARY = (b"content-type", b"application/octet-stream")


def register(routes: Routes, engine: Engine, server_name: str) -> None:
    extensions = routes.extensions

    async def live(exchange: Exchange) -> None:
        respond_json(exchange, {"live": True})

    async def ready(exchange: Exchange) -> None:
        # This protocol says no with a 4xx.
        respond_json(exchange, {"ready": engine.ready}, 200 if engine.ready else 400)

    async def model_ready(exchange: Exchange, name: str, version: str = "") -> None:
        is_ready = engine.is_ready(name, version)
        respond_json(exchange, {"name": name, "ready": is_ready}, 200 if is_ready else 400)

    async def server_metadata(exchange: Exchange) -> None:
        respond_json(exchange, metadata.of_server(server_name))

    async def model_metadata(exchange: Exchange, name: str, version: str = "") -> None:
        whole = metadata.DESCRIBE_HEADER in exchange.headers
        served = engine.model(name, version).served
        respond_json(
            exchange,
            metadata.of_model(name, served, [version] if version else engine.models[name].versions, whole=whole),
        )

    async def infer(exchange: Exchange, name: str, version: str = "") -> None:
        body = routes.small_body(exchange) or await routes.read_body(exchange)
        model = engine.model(name, version)
        try:
            request, binary = read_request(exchange, body, model)
        except Error as error:
            model.turned_away(error, exchange.caller)
            raise
        request.caller = exchange.caller
        del body
        exact = request.parameters is not None and EXACT in request.parameters
        finish = None
        if request.asides is not None or extensions.always:
            finish = extensions.prepare(request, model, exchange.headers, exchange.header_names, grpc=False)
        response = await model.submit(request)
        parts: list[Buffer] = inference_http.encode_response(finish(response) if finish else response, binary, exact)
        headers = JSON if len(parts) == 1 else (_BINARY, (JSON_SIZE, b"%d" % len(parts[0])))
        accepted = exchange.headers.get(b"accept-encoding")
        encoding = compression.negotiate(accepted) if accepted else None
        if encoding and (packed := await compression.compress(parts, encoding)):
            headers, parts = (*headers, (b"content-encoding", encoding)), [packed]
        exchange.respond(200, headers, parts)

    routes.add("GET", "/v2", server_metadata)
    routes.add("GET", "/v2/health/live", live, Level.PROBE)
    routes.add("GET", "/v2/health/ready", ready, Level.PROBE)
    for model in ("/v2/models/{name}", "/v2/models/{name}/versions/{version}"):
        routes.add("GET", model, model_metadata)
        routes.add("GET", f"{model}/ready", model_ready, Level.PROBE)
        routes.add("POST", f"{model}/infer", infer)


def read_request(exchange: Exchange, body: Buffer, model: ModelVersion) -> tuple[Request, inference_http.Binary]:
    json_size = _json_size(exchange.headers[JSON_SIZE]) if JSON_SIZE in exchange.headers else None
    if json_size == 0:
        return inference_http.decode_bare_request(body, model.description.main), True
    return inference_http.decode_request(body, json_size)


def respond_json(exchange: Exchange, value: object, status: int = 200) -> None:
    exchange.respond(status, JSON, [msgspec.json.encode(value)])


def _json_size(header: bytes) -> int:
    if not header.strip().isdigit() or len(header) > 20:
        raise InvalidInput(f"Inference-Header-Content-Length: expected a number, got {show(header.decode('latin-1'))}")
    return int(header)
