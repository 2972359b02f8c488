"""The routes of MLflow's scoring server, under `/mlflow/NAME`, and at the root of a server that has one model."""

from collections.abc import Coroutine
from typing import Any

import msgspec

from inferry.compat.mlflow import columns, metadata, requests, responses
from inferry.compat.mlflow.requests import CSV, JSON, PARQUET, Invocation
from inferry.compat.mlflow.responses import Form
from inferry.compat.mlflow.warmup import ExampleWarmup
from inferry.core.about import __version__
from inferry.core.errors import BadRow, Error, InvalidInput, ModelError, NotFound, show
from inferry.core.request import Request
from inferry.core.signature import Description
from inferry.core.tensors import Buffer
from inferry.engine.engine import Engine
from inferry.engine.requests.pending import PendingResponse, encode_with_batch
from inferry.net.exchange import JSON as JSON_HEADERS
from inferry.net.exchange import PLAIN_TEXT, Deferred, Exchange, Handling
from inferry.protocols import costs
from inferry.protocols.plugin import Plugin, ServerContext
from inferry.routing.access import Level
from inferry.routing.routes import Routes, with_version


class _UnsupportedMediaType(InvalidInput):
    """The request's `Content-Type` is not one that the model takes."""


class MLflowPlugin(Plugin):
    """Serves `/invocations`, `/ping`, `/health` and `/version`."""

    def __init__(self, server: ServerContext) -> None:
        super().__init__(server)
        server.engine.extensions.admission_policies[metadata.KEY] = ExampleWarmup

    def add_routes(self, routes: Routes) -> None:
        engine = self.server.engine

        async def ping(exchange: Exchange, name: str = "") -> None:
            is_ready = engine.is_ready(name) if name else engine.ready
            exchange.respond(200 if is_ready else 503, JSON_HEADERS, [b"\n"])

        async def version(exchange: Exchange, name: str = "") -> None:
            """Give the release of MLflow that saved the model, or else Inferry's own."""
            names, saved_by = [name] if name else exchange.team.visible(engine.names), ""
            if len(names) == 1:
                await engine.ensure_loaded(names[0])
                saved_by = requests.metadata_of(engine.describe(names[0], "").description).mlflow_version
            exchange.respond(200, PLAIN_TEXT, [(saved_by or __version__).encode(errors="replace")])

        invocations = _InvocationsRoute(routes, engine).handle
        for base, probe in (("", Level.PROBE), ("/mlflow/{name}", Level.MODEL_PROBE)):
            routes.add("POST", f"{base}/invocations", invocations, Level.TEAM, _refuse)
            routes.add("GET", f"{base}/ping", ping, probe)
            routes.add("GET", f"{base}/health", ping, probe)
            routes.add("GET", f"{base}/version", version, Level.TEAM, _refuse)


class _InvocationsRoute:
    """`POST .../invocations`. A small request for a tabular model needs no coroutine."""

    def __init__(self, routes: Routes, engine: Engine) -> None:
        self._routes, self._engine = routes, engine

    def handle(self, exchange: Exchange, name: str = "") -> Handling:
        try:
            name = name or self._only_model(exchange)
            body = self._routes.small_body(exchange)
            is_json = exchange.headers.get(b"content-type") == b"application/json"
            if body is not None and is_json and self._engine.is_loaded(name):
                request = columns.decode(body, self._describe(exchange, name))
                if request is not None:
                    return Deferred(exchange, self._submit(exchange, name, request, body), self._respond_with_batch)
        except Error as error:
            return _refuse_later(exchange, error)
        return self._read_and_respond(exchange, name, body)

    def _only_model(self, exchange: Exchange) -> str:
        if len(names := exchange.team.visible(self._engine.names)) != 1:
            raise NotFound(f"this server has {len(names)} models, so name one: /mlflow/NAME/invocations")
        exchange.team.admit(names[0])
        return names[0]

    def _describe(self, exchange: Exchange, name: str) -> Description:
        try:
            return self._engine.describe(name, "").description
        except Error as error:
            self._engine.record_rejection(name, "", error, exchange.context)
            raise

    def _submit(self, exchange: Exchange, name: str, request: Request, body: Buffer) -> PendingResponse:
        request.size, request.context = len(body), exchange.context
        return self._engine.infer(name, "", request)

    async def _read_and_respond(self, exchange: Exchange, name: str, body: Buffer | None) -> None:
        try:
            body = await self._routes.read_body(exchange) if body is None else body
            await self._engine.ensure_loaded(name)
            description = self._describe(exchange, name)
            request, form = await self._decode(exchange, name, body, description)
            pending = self._submit(exchange, name, request, body)
        except Error as error:
            _refuse(exchange, error)
            return
        del body
        await self._respond_alone(exchange, pending, form, request.lines)

    async def _decode(self, exchange: Exchange, name: str, body: Buffer, description: Description) -> Invocation:
        is_pyfunc = requests.is_pyfunc(description)
        try:
            media_type = _media_type(exchange, (JSON, CSV, PARQUET) if is_pyfunc else (JSON, CSV))
            if media_type == JSON and (request := columns.decode(body, description)) is not None:
                return Invocation(request, Form.TABULAR)
            is_costly = not is_pyfunc and (media_type == CSV or costs.is_costly_text(body))
            return await self._engine.offload.decode_if(is_costly, requests.decode, body, media_type, description)
        except Error as error:
            self._engine.record_rejection(name, "", error, exchange.context)
            raise

    def _respond_with_batch(self, exchange: Exchange, pending: PendingResponse) -> Coroutine[Any, Any, None] | None:
        if (text := encode_with_batch(pending, responses.encode_batch)) is None:
            return self._respond_alone(exchange, pending, Form.TABULAR, None)
        exchange.respond(200, with_version(JSON_HEADERS, pending.outcome.version), (text,))  # type: ignore[union-attr]
        return None

    async def _respond_alone(self, exchange: Exchange, pending: PendingResponse, form: Form, lines: Any) -> None:
        try:
            response = await pending
            if form is Form.ENCODED:
                text = response.outputs["response"].data[0]
            elif costs.is_costly_as_json(response):
                size = costs.size_of(response)
                text = await self._engine.offload.encode(size, responses.encode, response.outputs, form)
            else:
                text = responses.encode(response.outputs, form)
        except Error as error:
            if isinstance(error, BadRow) and lines is not None:
                _refuse(exchange, InvalidInput(f"line {lines[error.row]}: {error.cause}"))
            else:
                _refuse(exchange, error)
        else:
            exchange.respond(200, with_version(JSON_HEADERS, response.version), [text])


def _media_type(exchange: Exchange, supported: tuple[str, ...]) -> str:
    header = exchange.headers.get(b"content-type", b"").decode("latin-1")
    media_type, *parameters = (part.strip() for part in header.lower().split(";"))
    if media_type not in supported or any(each != "charset=utf-8" for each in parameters):
        raise _UnsupportedMediaType(f"expected the Content-Type {' or '.join(supported)}, in UTF-8; got {show(header)}")
    return media_type


def _refuse(exchange: Exchange, error: Error) -> None:
    exchange.failure = type(error)
    if isinstance(error, _UnsupportedMediaType):
        exchange.respond(415, PLAIN_TEXT, [str(error).encode()])
    elif isinstance(error, ModelError):  # MLflow blames the data for any exception that a model raises.
        exchange.respond(400, JSON_HEADERS, [msgspec.json.encode(responses.error_body(error))])
    else:
        exchange.refuse(error, responses.error_body(error))


async def _refuse_later(exchange: Exchange, error: Error) -> None:
    _refuse(exchange, error)
