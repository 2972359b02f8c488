"""`/generate` and `/generate_stream`: flat JSON in, and one JSON object or server-sent events out."""

import contextlib
from typing import cast

import msgspec
from msgspec.structs import replace

from inferry.core.errors import Error, TooLarge
from inferry.core.request import Response
from inferry.core.signature import Description
from inferry.engine.engine import Engine
from inferry.engine.requests.streams import ResponseStream, SingleResponse
from inferry.ipc.messages import window_cost
from inferry.net.exchange import JSON, Exchange, Headers
from inferry.protocols import costs
from inferry.protocols.v1 import bodies
from inferry.protocols.v1.routes import envelope_of
from inferry.protocols.v2 import generate_codec as codec
from inferry.routing.access import Level
from inferry.routing.middleware import RequestHeaders
from inferry.routing.routes import Routes

EVENT_HEADERS: Headers = (
    (b"content-type", b"text/event-stream; charset=utf-8"),
    (b"cache-control", b"no-cache"),
    (b"x-accel-buffering", b"no"),  # Without this header, nginx buffers the events.
)


def register(routes: Routes, engine: Engine) -> None:
    async def start(
        exchange: Exchange, name: str, version: str, *, streamed: bool
    ) -> tuple[ResponseStream | SingleResponse, Description]:
        body = routes.small_body(exchange) or await routes.read_body(exchange)
        await engine.ensure_loaded(name)
        try:
            description = engine.describe(name, version).description
            default = description.choose(None, streamed=True) if streamed else description.main
            arguments = envelope_of(exchange), description, default
            request = await engine.offload.decode_if(costs.is_costly_text(body), bodies.for_generate, body, *arguments)
            request.size, request.context = len(body), exchange.context
            routes.prepare(request, description, RequestHeaders("http", exchange.headers, exchange.header_names))
        except Error as error:
            engine.record_rejection(name, version, error, exchange.context)
            raise
        stream = await engine.stream(name, version, request)
        await stream.send(None)
        return stream, description

    async def encode(response: Response) -> bytes:
        if costs.is_costly_as_json(response):
            return await engine.offload.encode(costs.size_of(response), codec.encode, response)
        return codec.encode(response)

    async def generate(exchange: Exchange, name: str, version: str = "") -> None:
        chunks: list[Response] = []
        size = 0
        stream, description = await start(exchange, name, version, streamed=False)
        with contextlib.closing(stream):
            while size <= routes.limits.max_request_bytes or len(chunks) == 1:
                try:
                    if (chunk := await stream.receive()) is None:
                        break
                except Error as error:
                    raise routes.translate_generate_error(error, description) or error from None
                chunks.append(chunk)
                size += window_cost(chunk.outputs)
            else:
                raise TooLarge(f"the answer is too long to join, at {len(chunks)} chunks; use /generate_stream")
        first = chunks[0] if chunks else cast(ResponseStream, stream).final_response
        exchange.respond(200, JSON, [await encode(replace(first, outputs=codec.join(chunks)))])

    async def generate_stream(exchange: Exchange, name: str, version: str = "") -> None:
        stream, description = await start(exchange, name, version, streamed=True)
        with contextlib.closing(stream):
            try:
                chunk = await stream.receive()  # An error before the first chunk still gets its own status.
            except Error as error:
                if (translated := routes.translate_generate_error(error, description)) is None:
                    raise
                exchange.failure = type(translated)
                exchange.respond(400, EVENT_HEADERS, [_error_event(translated)])
                return
            exchange.start(200, EVENT_HEADERS)
            events: list[bytes] = []
            try:
                while chunk is not None:
                    if costs.is_costly_as_json(chunk):
                        events += (codec.EVENT_START, await encode(chunk), codec.EVENT_END)
                    else:
                        events.append(codec.event(codec.encode(chunk)))
                    if not stream.has_chunk:  # Chunks that arrived together are written together.
                        await exchange.write(events)
                        events = []
                    chunk = await stream.receive()
            except Error as error:
                await exchange.write([_error_event(error)])
            exchange.finish()

    for model in ("/v2/models/{name}", "/v2/models/{name}/versions/{version}"):
        routes.add("POST", f"{model}/generate", generate, Level.TEAM)
        routes.add("POST", f"{model}/generate_stream", generate_stream, Level.TEAM)


def _error_event(error: Error) -> bytes:
    return codec.event(msgspec.json.encode({"error": str(error)}))
