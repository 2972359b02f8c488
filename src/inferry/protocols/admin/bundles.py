"""The two management operations that stream: exporting and importing a bundle."""

import asyncio
from collections.abc import AsyncIterator, Awaitable, Callable
from typing import Any

from inferry.core.errors import InvalidInput
from inferry.core.tensors import Buffer
from inferry.management.models import ModelManager
from inferry.management.reports import ModelReport
from inferry.net.exchange import Exchange
from inferry.net.grpc import GrpcCall
from inferry.protocols.admin import codec, operations
from inferry.protocols.admin.operations import ROOT, SERVICE, NewVersion, change_of, query_fields, read_arguments
from inferry.repository import bundle
from inferry.routing.access import Level
from inferry.routing.routes import Routes, respond_json
from inferry.wire.protobuf import message_class, parse

_ExportRequest, _Chunk, _ImportRequest, _Model = (
    message_class(f"inferry.admin.v1.{name}") for name in ("ModelVersion", "BundlePiece", "ImportModelRequest", "Model")
)


def register(routes: Routes, models: ModelManager) -> None:
    async def export_http(exchange: Exchange, name: str) -> None:
        args = read_arguments(query_fields(exchange) | {"name": name}, operations.VersionName)
        manifest, paths = await models.export(args.name, args.version)
        headers = ((b"inferry-version", manifest.version.encode()), (b"inferry-size", b"%d" % manifest.size))
        exchange.start(200, ((b"content-type", b"application/gzip"), *headers))
        chunks = bundle.write(manifest, paths)
        while chunk := await asyncio.to_thread(next, chunks, b""):
            await exchange.write([chunk])
        exchange.finish()

    async def export_grpc(data: Buffer, call: GrpcCall) -> AsyncIterator[list[bytes]]:
        args = parse(_ExportRequest, data)
        chunks = bundle.write(*await models.export(args.name, args.version))
        while chunk := await asyncio.to_thread(next, chunks, b""):
            yield [_Chunk(data=chunk).SerializeToString()]

    async def import_http(exchange: Exchange) -> None:
        args = read_arguments(query_fields(exchange), NewVersion)
        respond_json(exchange, await _import(models, args, b"", lambda: exchange.body.read(bundle.CHUNK_BYTES)))

    async def import_grpc(messages: AsyncIterator[Buffer], call: GrpcCall) -> list[bytes]:
        async def read_more() -> bytes:
            async for message in messages:
                if data := parse(_ImportRequest, message).data:
                    return bytes(data)
            return b""

        if (first := await anext(messages, None)) is None:
            raise InvalidInput("expected a bundle, got no message")
        fields = codec.from_message(parse(_ImportRequest, first))
        first_chunk = fields.pop("data", b"")
        report = await _import(models, read_arguments(fields, NewVersion), first_chunk, read_more)
        return [codec.to_message(_Model, report)]

    routes.add("GET", f"{ROOT}/models/{{name}}/bundle", export_http, Level.ADMIN)
    routes.add("POST", f"{ROOT}/bundles", import_http, Level.ADMIN)
    routes.add_grpc(f"{SERVICE}.ExportModel", export_grpc, Level.ADMIN)
    routes.add_grpc(f"{SERVICE}.ImportModel", import_grpc, Level.ADMIN)


async def _import(
    models: ModelManager, args: NewVersion, first_chunk: bytes, read_more: Callable[[], Awaitable[Buffer]]
) -> ModelReport:
    loop, unread = asyncio.get_running_loop(), memoryview(first_chunk)

    def read(size: int) -> bytes:
        """This runs on the thread that unpacks the bundle, so that thread sets the pace of the upload."""
        nonlocal unread
        if not unread:
            next_chunk: Any = read_more()
            unread = memoryview(asyncio.run_coroutine_threadsafe(next_chunk, loop).result())
        chunk, unread = unread[:size], unread[size:]
        return bytes(chunk)

    manifest, contents = await asyncio.to_thread(bundle.read, read)
    return await models.add(manifest.renamed(args.name, args.version), contents, change_of(args), args.load)
