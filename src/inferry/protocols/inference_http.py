"""The Open Inference Protocol over HTTP: `/v2`."""

import msgspec
from msgspec.structs import replace

from inferry.core.errors import Error, InvalidInput, show
from inferry.core.request import EXACT, Request, Response
from inferry.core.tensors import Buffer
from inferry.engine.engine import Engine
from inferry.engine.version import ModelVersion
from inferry.net import compression
from inferry.net.exchange import JSON, Exchange
from inferry.protocols.access import Level
from inferry.protocols.routes import Routes
from inferry.wire import costs, inference_http, metadata
from inferry.workers.offload import Offload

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
            if len(body) <= costs.SMALL_BYTES:
                request, binary = _decode(body, _json_size(exchange), model)
            else:
                request, binary = await read_request(exchange, body, model, engine.offload)
                model = engine.model(name, version)  # It may have been swapped meanwhile.
        except Error as error:
            model.turned_away(error, exchange.caller)
            raise
        request.caller, request.version = exchange.caller, version
        del body
        exact = request.parameters is not None and EXACT in request.parameters
        finish = None
        if request.asides is not None or extensions.always:
            finish = extensions.prepare(request, model, exchange.headers, exchange.header_names, grpc=False)
        response = await model.submit(request)
        response = await finish(response) if finish else response
        if _is_costly(response, binary):
            size = costs.size_of(response)
            parts = await engine.offload.encode(size, inference_http.encode_response, response, binary, exact)
        else:
            parts = inference_http.encode_response(response, binary, exact)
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


async def read_request(
    exchange: Exchange, body: Buffer, model: ModelVersion, offload: Offload
) -> tuple[Request, inference_http.Binary]:
    json_size = _json_size(exchange)
    if json_size == 0:
        signature = model.description.main
        if costs.is_costly_text(body) and any(field.datatype == "BYTES" for field in signature.inputs):
            return await offload.decode(len(body), inference_http.decode_bare_request, body, signature), True
    elif costs.is_costly_tensors(body, json_size):
        return await offload.decode(len(body), inference_http.decode_request, body, json_size)
    return _decode(body, json_size, model)


def _decode(body: Buffer, json_size: int | None, model: ModelVersion) -> tuple[Request, inference_http.Binary]:
    if json_size == 0:
        return inference_http.decode_bare_request(body, model.description.main), True
    return inference_http.decode_request(body, json_size)


def _is_costly(response: Response, binary: inference_http.Binary) -> bool:
    if not binary:
        return costs.is_costly_as_json(response)
    if binary is not True:
        as_json = {name: tensor for name, tensor in response.outputs.items() if name not in binary}
        if costs.is_costly_as_json(replace(response, outputs=as_json)):
            return True
    return costs.is_costly_as_raw(response)


def respond_json(exchange: Exchange, value: object, status: int = 200) -> None:
    exchange.respond(status, JSON, [msgspec.json.encode(value)])


def _json_size(exchange: Exchange) -> int | None:
    if (header := exchange.headers.get(JSON_SIZE)) is None:
        return None
    if not header.strip().isdigit() or len(header) > 20:
        raise InvalidInput(f"Inference-Header-Content-Length: expected a number, got {show(header.decode('latin-1'))}")
    return int(header)
