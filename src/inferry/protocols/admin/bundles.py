"""The two management operations that stream: a bundle's export and its import."""

import asyncio
from collections.abc import AsyncIterator, Awaitable, Callable
from typing import Any

from inferry.core.errors import InvalidInput
from inferry.core.tensors import Buffer
from inferry.management.models import ModelManager
from inferry.management.reports import ModelReport
from inferry.net.exchange import Exchange
from inferry.net.grpc import GrpcCall
from inferry.protocols.admin import codec
from inferry.protocols.admin.operations import (
    ROOT,
    SERVICE,
    Arrival,
    Versioned,
    change_of,
    query_fields,
    read_arguments,
)
from inferry.repository import bundle
from inferry.routing.access import Level
from inferry.routing.routes import Routes, respond_json
from inferry.wire.protobuf import message_class, parse

_ExportRequest, _Piece, _ImportRequest, _Model = (
    message_class(f"inferry.admin.v1.{name}") for name in ("ModelVersion", "BundlePiece", "ImportModelRequest", "Model")
)


def register(routes: Routes, models: ModelManager) -> None:
    async def export_http(exchange: Exchange, name: str) -> None:
        asked = read_arguments(query_fields(exchange) | {"name": name}, Versioned)
        manifest, paths = await models.export(asked.name, asked.version)
        about = ((b"inferry-version", manifest.version.encode()), (b"inferry-size", b"%d" % manifest.size))
        exchange.start(200, ((b"content-type", b"application/gzip"), *about))
        pieces = bundle.write(manifest, paths)
        while piece := await asyncio.to_thread(next, pieces, b""):
            await exchange.write([piece])
        exchange.finish()

    async def export_grpc(data: Buffer, call: GrpcCall) -> AsyncIterator[list[bytes]]:
        asked = parse(_ExportRequest, data)
        pieces = bundle.write(*await models.export(asked.name, asked.version))
        while piece := await asyncio.to_thread(next, pieces, b""):
            yield [_Piece(data=piece).SerializeToString()]

    async def import_http(exchange: Exchange) -> None:
        asked = read_arguments(query_fields(exchange), Arrival)
        respond_json(exchange, await _import(models, asked, b"", lambda: exchange.body.read(bundle.PIECE)))

    async def import_grpc(messages: AsyncIterator[Buffer], call: GrpcCall) -> list[bytes]:
        async def more() -> bytes:
            async for message in messages:
                if data := parse(_ImportRequest, message).data:
                    return bytes(data)
            return b""

        if (first := await anext(messages, None)) is None:
            raise InvalidInput("expected a bundle, got no message")
        fields = codec.from_message(parse(_ImportRequest, first))
        opening = fields.pop("data", b"")
        return [codec.to_message(_Model, await _import(models, read_arguments(fields, Arrival), opening, more))]

    routes.add("GET", f"{ROOT}/models/{{name}}/bundle", export_http, Level.ADMIN)
    routes.add("POST", f"{ROOT}/bundles", import_http, Level.ADMIN)
    routes.add_grpc(f"{SERVICE}.ExportModel", export_grpc, Level.ADMIN)
    routes.add_grpc(f"{SERVICE}.ImportModel", import_grpc, Level.ADMIN)


async def _import(
    models: ModelManager, asked: Arrival, opening: bytes, more: Callable[[], Awaitable[Buffer]]
) -> ModelReport:
    loop, held = asyncio.get_running_loop(), memoryview(opening)

    def read(size: int) -> bytes:
        """On the thread that unpacks, which so sets the pace of the upload."""
        nonlocal held
        if not held:
            coming: Any = more()
            held = memoryview(asyncio.run_coroutine_threadsafe(coming, loop).result())
        piece, held = held[:size], held[size:]
        return bytes(piece)

    manifest, contents = await asyncio.to_thread(bundle.read, read)
    return await models.add(manifest.renamed(asked.name, asked.version), contents, change_of(asked), asked.load)
