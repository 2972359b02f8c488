"""The routes of OpenAI's API. Each names its model in the body, and finds a method whose signature fits."""

import contextlib
from collections.abc import Awaitable, Callable
from typing import Any, TypeVar

from inferry.core.errors import Error
from inferry.core.request import Request, Response
from inferry.core.signature import Description
from inferry.engine.engine import Engine
from inferry.net.exchange import JSON, Exchange
from inferry.protocols import costs
from inferry.protocols.openai import completions, embeddings, errors, parameters, rerank, transcriptions
from inferry.protocols.openai.choices import Choice, Writer
from inferry.protocols.openai.parameters import Parameters
from inferry.protocols.plugin import Plugin
from inferry.routing.access import Level
from inferry.routing.middleware import Middleware
from inferry.routing.routes import Routes, with_version

_T = TypeVar("_T")


class OpenAIPlugin(Plugin):
    """Serves embeddings, reranking, completions, chat and transcriptions, and extends `/v1/models`."""

    def add_routes(self, routes: Routes) -> None:
        api = _Api(routes, self.server.engine)
        handlers = {
            "/v1/embeddings": api.embed,
            "/v1/rerank": api.rerank,
            "/v2/rerank": api.rerank,
            "/v1/completions": api.complete_text,
            "/v1/chat/completions": api.complete_chat,
            "/v1/audio/transcriptions": api.transcribe,
        }
        for path, handler in handlers.items():
            routes.add("POST", path, _with_openai_errors(handler), Level.TEAM, errors.refuse)
        routes.add_middleware(_ModelObjects())


class _ModelObjects(Middleware):
    """Adds OpenAI's fields beside those that KServe's clients read."""

    def edit_model_list(self, fields: dict[str, Any]) -> None:
        fields |= {"object": "list", "data": list(map(_model_object, fields["models"]))}

    def edit_status(self, fields: dict[str, Any], name: str, version: str) -> None:
        fields |= _model_object(name)


class _Api:
    """The handlers."""

    def __init__(self, routes: Routes, engine: Engine) -> None:
        self._routes, self._engine = routes, engine

    async def embed(self, exchange: Exchange) -> None:
        await self._predict(exchange, embeddings.to_request, embeddings.encode)

    async def rerank(self, exchange: Exchange) -> None:
        await self._predict(exchange, rerank.to_request, rerank.encode)

    async def complete_text(self, exchange: Exchange) -> None:
        await self._complete(exchange, completions.for_text)

    async def complete_chat(self, exchange: Exchange) -> None:
        await self._complete(exchange, completions.for_chat)

    async def transcribe(self, exchange: Exchange) -> None:
        content_type = exchange.headers.get(b"content-type", b"")
        name, size, (request, wanted) = await self._read(
            exchange, transcriptions.to_request, transcriptions.decode, content_type
        )
        response = await self._engine.infer(name, "", _in_context(request, exchange, size))
        headers, body = transcriptions.encode(response, wanted)
        exchange.respond(200, with_version(headers, response.version), [body])

    async def _predict(
        self,
        exchange: Exchange,
        convert: Callable[[Parameters, Description], tuple[Request, _T]],
        encode: Callable[[Response, _T], bytes],
    ) -> None:
        name, size, (request, wanted) = await self._read(exchange, convert, parameters.decode)
        response = await self._engine.infer(name, "", _in_context(request, exchange, size))
        if costs.is_costly_as_json(response):
            body = await self._engine.offload.encode(costs.size_of(response), encode, response, wanted)
        else:
            body = encode(response, wanted)
        exchange.respond(200, with_version(JSON, response.version), [body])

    async def _complete(
        self, exchange: Exchange, convert: Callable[[Parameters, Description], completions.Completion]
    ) -> None:
        name, size, completion = await self._read(exchange, convert, parameters.decode)
        with contextlib.ExitStack() as streams:
            choices = []
            for request in completion.requests:
                stream = await self._engine.stream(
                    name, "", _in_context(request, exchange, size // len(completion.requests))
                )
                choices.append(Choice(streams.enter_context(contextlib.closing(stream)), completion.stops))
            writer = Writer(exchange, name, completion, choices)
            await (
                writer.write_events()
                if completion.is_streamed
                else writer.write_whole(self._routes.limits.max_request_bytes)
            )

    async def _read(
        self,
        exchange: Exchange,
        convert: Callable[[Parameters, Description], _T],
        decode: Callable[..., Parameters],
        *arguments: Any,
    ) -> tuple[str, int, _T]:
        """Return the model's name, the size of the body, and what `convert` makes of the body's other parameters."""
        engine = self._engine
        body = self._routes.small_body(exchange) or await self._routes.read_body(exchange)
        given = await engine.offload.decode_if(costs.is_costly_text(body), decode, body, *arguments)
        # A model's name never has a slash, so a hub's ORG/NAME can only mean the model NAME.
        name = given.take("model", str).rpartition("/")[2]
        exchange.team.admit(name)
        await engine.ensure_loaded(name)
        try:
            return name, len(body), convert(given, engine.describe(name, "").description)
        except Error as error:
            engine.record_rejection(name, "", error, exchange.context)
            raise


def _with_openai_errors(handler: Callable[[Exchange], Awaitable[None]]) -> Callable[[Exchange], Any]:
    async def handle(exchange: Exchange) -> None:
        try:
            await handler(exchange)
        except Error as error:
            errors.refuse(exchange, error)

    return handle


def _in_context(request: Request, exchange: Exchange, size: int) -> Request:
    request.size, request.context = size, exchange.context
    return request


def _model_object(name: str) -> dict[str, Any]:
    return {"id": name, "object": "model", "created": 0, "owned_by": "inferry"}
