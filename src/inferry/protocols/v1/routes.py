"""`/v1/models`: rows as plain JSON, as in KServe's V1 protocol and TensorFlow Serving."""

from inferry.core.errors import BadRow, Error, InvalidInput
from inferry.core.request import Request
from inferry.core.signature import Description
from inferry.core.tensors import Buffer
from inferry.engine.requests.offload import Offload
from inferry.net.exchange import JSON, Exchange
from inferry.protocols import costs
from inferry.protocols.plugin import Plugin
from inferry.protocols.v1 import bodies
from inferry.routing.routes import Routes, respond_json
from inferry.wire import instances


class V1Plugin(Plugin):
    """Serves `:predict`, the list of models, and a model's status."""

    def add_routes(self, routes: Routes) -> None:
        engine = self.server.engine

        async def predict(exchange: Exchange, name: str, version: str = "") -> None:
            body = routes.small_body(exchange) or await routes.read_body(exchange)
            try:
                request = await read_request(exchange, body, engine.describe(name, version).description, engine.offload)
            except Error as error:
                engine.record_rejection(name, version, error, exchange.context)
                raise
            request.size, request.context = len(body), exchange.context
            del body
            try:
                response = await engine.infer(name, version, request)
            except BadRow as error:
                row = f"instance {error.row}" if request.lines is None else f"line {request.lines[error.row]}"
                raise InvalidInput(f"{row}: {error.cause}") from None
            if costs.is_costly_as_json(response):
                text = await engine.offload.encode(costs.size_of(response), instances.encode_response, response)
            else:
                text = instances.encode_response(response)
            exchange.respond(200, JSON, [text])

        async def list_models(exchange: Exchange) -> None:
            respond_json(exchange, {"models": engine.names})

        async def status(exchange: Exchange, name: str) -> None:
            engine.require_model(name, "")
            ready = engine.is_ready(name)
            respond_json(exchange, {"name": name, "ready": ready}, 200 if ready else 503)

        routes.add("POST", "/v1/models/{name}:predict", predict)
        routes.add("POST", "/v1/models/{name}/versions/{version}:predict", predict)
        routes.add("GET", "/v1/models", list_models)
        routes.add("GET", "/v1/models/{name}", status)


async def read_request(exchange: Exchange, body: Buffer, description: Description, offload: Offload) -> Request:
    """A table is always read in a helper process: a workbook may unpack to a large size, and pyarrow imports slowly."""
    envelope = envelope_of(exchange)
    if costs.is_costly_text(body) or (body[:1] != b"{" and bodies.table_in(envelope, body, description.main)):
        return await offload.decode(len(body), bodies.for_predict, body, envelope, description)
    return bodies.for_predict(body, envelope, description)


def envelope_of(exchange: Exchange) -> bodies.Envelope:
    return bodies.Envelope(exchange.headers.get(b"content-type", b""), exchange.target)
