"""`/v1/models`: plain JSON rows, as in KServe's first protocol and TensorFlow Serving."""

from inferry.core.errors import BadRow, Error, InvalidInput
from inferry.core.request import Request
from inferry.core.signature import Description
from inferry.core.tensors import Buffer
from inferry.engine.engine import Engine
from inferry.net.exchange import JSON, Exchange
from inferry.protocols.inference_http import respond_json
from inferry.protocols.routes import Routes
from inferry.protocols.uploads import read_table, read_upload, table_in, with_query_options
from inferry.wire import instances, json_arrays


def register(routes: Routes, engine: Engine) -> None:
    async def predict(exchange: Exchange, name: str, version: str = "") -> None:
        body = routes.small_body(exchange) or await routes.read_body(exchange)
        model = engine.model(name, version)
        try:
            request = await read_request(exchange, body, model.description)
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
        exchange.respond(200, JSON, [instances.encode_response(response)])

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


async def read_request(exchange: Exchange, body: Buffer, description: Description) -> Request:
    signature = description.choose(None, streamed=False)
    if body[:1] != b"{":
        if (table := table_in(exchange, body, signature)) is not None:
            return with_query_options(exchange, await read_table(*table, signature), signature)
        if (request := read_upload(exchange, body, signature)) is not None:
            return request
    if len(body) > json_arrays.LARGE and (request := instances.decode_large(body, description)) is not None:
        return with_query_options(exchange, request, description.choose(request.parameters, streamed=False))
    message = instances.decode(body)
    signature = description.choose(message.parameters, streamed=False)
    return with_query_options(exchange, instances.to_request(message, signature), signature)
