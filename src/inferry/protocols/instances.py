"""`/v1/models`: plain JSON rows, as in KServe's first protocol and TensorFlow Serving."""

from inferry.core.errors import BadRow, Error, InvalidInput
from inferry.core.request import Request
from inferry.core.signature import Description
from inferry.core.tensors import Buffer
from inferry.engine.engine import Engine
from inferry.net.exchange import JSON, Exchange
from inferry.protocols import bodies
from inferry.protocols.inference_http import respond_json
from inferry.protocols.routes import Routes
from inferry.wire import costs, instances
from inferry.workers.offload import Offload


def register(routes: Routes, engine: Engine) -> None:
    async def predict(exchange: Exchange, name: str, version: str = "") -> None:
        body = routes.small_body(exchange) or await routes.read_body(exchange)
        model = engine.model(name, version)
        try:
            request = await read_request(exchange, body, model.description, engine.offload)
        except Error as error:
            model.turned_away(error, exchange.caller)
            raise
        request.size, request.caller, request.version = len(body), exchange.caller, version
        del body
        try:
            response = await engine.model(name, version).submit(request)  # It may have been swapped meanwhile.
        except BadRow as error:
            place = f"instance {error.row}" if request.lines is None else f"line {request.lines[error.row]}"
            raise InvalidInput(f"{place}: {error.cause}") from None
        if costs.is_costly_as_json(response):
            text = await engine.offload.encode(costs.size_of(response), instances.encode_response, response)
        else:
            text = instances.encode_response(response)
        exchange.respond(200, JSON, [text])

    async def models(exchange: Exchange) -> None:
        respond_json(exchange, {"models": engine.names})

    async def status(exchange: Exchange, name: str) -> None:
        engine.model(name)
        ready = engine.is_ready(name)
        respond_json(exchange, {"name": name, "ready": ready}, 200 if ready else 503)

    routes.add("POST", "/v1/models/{name}:predict", predict)
    routes.add("POST", "/v1/models/{name}/versions/{version}:predict", predict)
    routes.add("GET", "/v1/models", models)
    routes.add("GET", "/v1/models/{name}", status)


async def read_request(exchange: Exchange, body: Buffer, description: Description, offload: Offload) -> Request:
    """A table is always read elsewhere: a small workbook may unpack to much, and importing pyarrow takes long."""
    envelope = envelope_of(exchange)
    if costs.is_costly_text(body) or (body[:1] != b"{" and bodies.table_in(envelope, body, description.main)):
        return await offload.decode(len(body), bodies.for_predict, envelope, body, description)
    return bodies.for_predict(envelope, body, description)


def envelope_of(exchange: Exchange) -> bodies.Envelope:
    return bodies.Envelope(exchange.headers.get(b"content-type", b""), exchange.target)
