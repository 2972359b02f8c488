"""`/v1/models`: rows as plain JSON, as in KServe's V1 protocol and TensorFlow Serving."""

from collections.abc import Coroutine
from typing import Any

from inferry.core.errors import BadRow, Error, InvalidInput
from inferry.core.request import Request
from inferry.core.signature import Description
from inferry.core.tensors import Buffer
from inferry.engine.engine import Engine
from inferry.engine.models.on_demand import NotLoaded
from inferry.engine.requests.offload import Offload
from inferry.engine.requests.pending import PendingResponse, encode_with_batch
from inferry.net.exchange import JSON, Deferred, Exchange, Handling
from inferry.protocols import costs
from inferry.protocols.plugin import Plugin
from inferry.protocols.v1 import bodies, columns
from inferry.routing.access import Level
from inferry.routing.routes import Routes, respond_json, with_version
from inferry.wire import instances


class V1Plugin(Plugin):
    """Serves `:predict`, the list of models, and a model's status."""

    def add_routes(self, routes: Routes) -> None:
        engine = self.server.engine

        predict = _PredictRoute(routes, engine).handle

        async def list_models(exchange: Exchange) -> None:
            routes.edit_model_list(fields := {"models": exchange.team.visible(engine.names)})
            respond_json(exchange, fields)

        async def status(exchange: Exchange, name: str, version: str = "") -> None:
            engine.require_model(name, version)
            fields = {"name": name, "ready": engine.is_ready(name, version)}
            routes.edit_status(fields, name, version)
            respond_json(exchange, fields, 200 if fields["ready"] else 503)

        routes.add("POST", "/v1/models/{name}:predict", predict, Level.TEAM)
        routes.add("POST", "/v1/models/{name}/versions/{version}:predict", predict, Level.TEAM)
        routes.add("GET", "/v1/models", list_models, Level.TEAM)
        routes.add("GET", "/v1/models/{name}", status, Level.TEAM)
        routes.add("GET", "/v1/models/{name}/versions/{version}", status, Level.TEAM)


class _PredictRoute:
    """`POST ...:predict`. A request needs a coroutine only for a step that may have to wait."""

    def __init__(self, routes: Routes, engine: Engine) -> None:
        self._routes, self._engine = routes, engine

    def handle(self, exchange: Exchange, name: str, version: str = "") -> Handling:
        if (body := self._routes.small_body(exchange)) is not None:
            try:
                description = self._engine.describe(name, version).description
            except NotLoaded:
                return self._read_and_submit(exchange, name, version, body)
            except Error as error:
                self._engine.record_rejection(name, version, error, exchange.context)
                raise
            if (request := _read_columns(exchange, body, description)) is not None:
                return self._submit(exchange, name, version, request, len(body))
        return self._read_and_submit(exchange, name, version, body)

    async def _read_and_submit(self, exchange: Exchange, name: str, version: str, small_body: Buffer | None) -> None:
        body = await self._routes.read_body(exchange) if small_body is None else small_body
        await self._engine.ensure_loaded(name)
        try:
            description = self._engine.describe(name, version).description
            request = _read_columns(exchange, body, description) if small_body is None else None
            if request is None:
                request = await read_request(exchange, body, description, self._engine.offload)
        except Error as error:
            self._engine.record_rejection(name, version, error, exchange.context)
            raise
        handling = self._submit(exchange, name, version, request, len(body))
        del body
        await handling

    def _submit(self, exchange: Exchange, name: str, version: str, request: Request, size: int) -> Handling:
        request.size, request.context = size, exchange.context
        pending = self._engine.infer(name, version, request)
        if request.lines is not None or request.is_columnar:
            return self._respond_alone(exchange, pending, request.lines, is_columnar=request.is_columnar)
        return Deferred(exchange, pending, self._respond_with_batch)

    def _respond_with_batch(self, exchange: Exchange, pending: PendingResponse) -> Coroutine[Any, Any, None] | None:
        if (text := encode_with_batch(pending, instances.encode_batch)) is None:
            return self._respond_alone(exchange, pending, None)
        exchange.respond(200, with_version(JSON, pending.outcome.version), (text,))  # type: ignore[union-attr]
        return None

    async def _respond_alone(
        self, exchange: Exchange, pending: PendingResponse, lines: Any, *, is_columnar: bool = False
    ) -> None:
        try:
            response = await pending
        except BadRow as error:
            row = f"instance {error.row}" if lines is None else f"line {lines[error.row]}"
            raise InvalidInput(f"{row}: {error.cause}") from None
        encode = instances.encode_columnar if is_columnar else instances.encode_response
        if costs.is_costly_as_json(response):
            text = await self._engine.offload.encode(costs.size_of(response), encode, response)
        else:
            text = encode(response)
        exchange.respond(200, with_version(JSON, response.version), [text])


def _read_columns(exchange: Exchange, body: Buffer, description: Description) -> Request | None:
    may_have_options = b"?" in exchange.target and bodies.reads_query(description.main)
    return None if may_have_options else columns.decode(body, description)


async def read_request(exchange: Exchange, body: Buffer, description: Description, offload: Offload) -> Request:
    """A table is always read in a helper process: a workbook may unpack to a large size, and pyarrow imports slowly."""
    envelope = envelope_of(exchange)
    if costs.is_costly_text(body) or (body[:1] != b"{" and bodies.table_in(envelope, body, description.main)):
        return await offload.decode(len(body), bodies.for_predict, body, envelope, description)
    return bodies.for_predict(body, envelope, description)


def envelope_of(exchange: Exchange) -> bodies.Envelope:
    return bodies.Envelope(exchange.headers.get(b"content-type", b""), exchange.target)
