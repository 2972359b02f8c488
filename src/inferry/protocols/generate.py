"""`/generate` and `/generate_stream`: flat JSON in, and one JSON object or server-sent events out."""

import contextlib
from collections.abc import Callable
from typing import cast

import msgspec
from msgspec.structs import replace

from inferry.core.errors import DeadlineExceeded, Error, InvalidInput, TooLarge, Unavailable
from inferry.core.request import Response
from inferry.core.signature import Description, Signature
from inferry.core.worker import cost
from inferry.engine.engine import Engine
from inferry.engine.stream import Single, Stream
from inferry.net.exchange import JSON, Exchange, Headers
from inferry.protocols import bodies
from inferry.protocols.instances import envelope_of
from inferry.protocols.routes import Routes
from inferry.wire import costs, generate

_EVENTS: Headers = (
    (b"content-type", b"text/event-stream; charset=utf-8"),
    (b"cache-control", b"no-cache"),
    (b"x-accel-buffering", b"no"),  # Or nginx would hold the events back.
)


def register(routes: Routes, engine: Engine) -> None:
    async def begin(
        exchange: Exchange, name: str, version: str, usual: Callable[[Description], Signature]
    ) -> tuple[Stream | Single, bool]:
        """The call, and whether its model has a Triton configuration."""
        body = routes.small_body(exchange) or await routes.read_body(exchange)
        model = engine.model(name, version)
        try:
            arguments = envelope_of(exchange), body, model.description, usual(model.description)
            if costs.is_costly_text(body):
                request = await engine.offload.decode(len(body), bodies.for_generate, *arguments)
                model = engine.model(name, version)  # It may have been swapped meanwhile.
            else:
                request = bodies.for_generate(*arguments)
        except Error as error:
            model.turned_away(error, exchange.caller)
            raise
        request.size, request.caller, request.version = len(body), exchange.caller, version
        routes.extensions.forward(request, model, exchange.headers, exchange.header_names, grpc=False)
        flow = await model.open(request)
        await flow.send(None)
        return flow, model.spec.config is not None

    async def whole(exchange: Exchange, name: str, version: str = "") -> None:
        chunks, size = [], 0
        flow, is_tritons = await begin(exchange, name, version, lambda model: model.main)
        with contextlib.closing(flow):
            while (chunk := await _receive(flow, is_tritons)) is not None:
                chunks.append(chunk)
                size += cost(chunk.outputs)
                if size > routes.limits.max_request_bytes and len(chunks) > 1:
                    raise TooLarge(f"the answer is too long to join, at {len(chunks)} chunks; use /generate_stream")
        head = chunks[0] if chunks else cast(Stream, flow).ending
        response = replace(head, outputs=generate.join(chunks))
        text = await encode_elsewhere(response) if costs.is_costly_as_json(response) else generate.encode(response)
        exchange.respond(200, JSON, [text])

    async def encode_elsewhere(response: Response) -> bytes:
        return await engine.offload.encode(costs.size_of(response), generate.encode, response)

    async def streamed(exchange: Exchange, name: str, version: str = "") -> None:
        flow, is_tritons = await begin(exchange, name, version, lambda model: model.choose(None, streamed=True))
        with contextlib.closing(flow):
            try:
                chunk = await _receive(flow, is_tritons)  # An error before the first chunk still gets its own status.
            except InvalidInput as error:
                if not is_tritons:
                    raise
                exchange.failure = InvalidInput
                exchange.respond(400, _EVENTS, [_error_event(error)])
                return
            exchange.start(200, _EVENTS)
            events: list[bytes] = []
            try:
                while chunk is not None:
                    if costs.is_costly_as_json(chunk):
                        events += (generate.EVENT_START, await encode_elsewhere(chunk), generate.EVENT_END)
                    else:
                        events.append(generate.event(generate.encode(chunk)))
                    if not flow.has_chunk:  # Those that came together leave together.
                        await exchange.write(events)
                        events = []
                    chunk = await flow.receive()
            except Error as error:
                await exchange.write([_error_event(error)])
            exchange.finish()

    for model in ("/v2/models/{name}", "/v2/models/{name}/versions/{version}"):
        routes.add("POST", f"{model}/generate", whole)
        routes.add("POST", f"{model}/generate_stream", streamed)


async def _receive(flow: Stream | Single, is_tritons: bool) -> Response | None:
    """On these routes Triton gives every error of a model the status 400. The engine has counted it by its cause."""
    try:
        return await flow.receive()
    except Error as error:
        # A model's own UNAVAILABLE has the subclass Interrupted.
        if not is_tritons or type(error) in (DeadlineExceeded, Unavailable):
            raise
        raise InvalidInput(str(error)) from None


def _error_event(error: Error) -> bytes:
    return generate.event(msgspec.json.encode({"error": str(error)}))
