"""gRPC's standard reflection service, which lets grpcurl work with no `.proto` files."""

import contextlib
from collections.abc import AsyncIterator
from typing import Any

from inferry.core.errors import show
from inferry.core.tensors import Buffer
from inferry.net.grpc import GrpcCall
from inferry.routing.access import Level
from inferry.routing.routes import Routes
from inferry.wire.protobuf import POOL, message_class, parse

_Request = message_class("grpc.reflection.v1.ServerReflectionRequest")
_Response = message_class("grpc.reflection.v1.ServerReflectionResponse")
_METHOD = "grpc.reflection.v1.ServerReflection.ServerReflectionInfo"
_NOT_FOUND = 5


def register(routes: Routes) -> None:
    def lookup(request: Any) -> dict[str, Any]:
        request_kind = request.WhichOneof("message_request")
        subject = getattr(request, request_kind) if request_kind else ""
        try:
            if request_kind == "list_services":
                names = filter(_is_described, {path.split(b"/")[1].decode() for path in routes.grpc})
                return {"list_services_response": {"service": [{"name": name} for name in sorted(names)]}}
            if request_kind == "all_extension_numbers_of_type":
                type_name = POOL.FindMessageTypeByName(subject).full_name
                return {"all_extension_numbers_response": {"base_type_name": type_name}}
            if request_kind in ("file_by_filename", "file_containing_symbol"):
                file = POOL.FindFileByName(subject) if request_kind == "file_by_filename" else _file_of(subject)
                files = [file.serialized_pb, *(dependency.serialized_pb for dependency in file.dependencies)]
                return {"file_descriptor_response": {"file_descriptor_proto": files}}
        except KeyError:
            pass
        return {"error_response": {"error_code": _NOT_FOUND, "error_message": f"{show(str(subject))} is not found"}}

    async def reflect(messages: AsyncIterator[Buffer], call: GrpcCall) -> AsyncIterator[list[bytes]]:
        async for data in messages:
            request = parse(_Request, data)
            yield [_Response(valid_host=request.host, original_request=request, **lookup(request)).SerializeToString()]

    routes.add_grpc(_METHOD, reflect, Level.TEAM)
    routes.add_grpc(_METHOD, reflect, Level.TEAM, served_as=_METHOD.replace(".v1.", ".v1alpha."))


def _is_described(service: str) -> bool:
    with contextlib.suppress(KeyError):
        return bool(POOL.FindServiceByName(service))
    return False


def _file_of(symbol: str) -> Any:
    try:
        return POOL.FindFileContainingSymbol(symbol)
    except KeyError:
        return POOL.FindMethodByName(symbol).containing_service.file
