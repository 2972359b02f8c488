"""The Open Inference Protocol over gRPC."""

import functools
from typing import Any

from inferry.core.errors import Error
from inferry.core.request import EXACT
from inferry.core.teams import EVERYONE, Team
from inferry.core.tensors import Buffer
from inferry.engine.engine import Engine
from inferry.engine.requests.pending import encode_with_batch
from inferry.net.fiber import until_done
from inferry.net.grpc import GrpcCall
from inferry.protocols import costs
from inferry.protocols.v2 import grpc_stream
from inferry.protocols.v2.http import model_metadata
from inferry.routing.access import Level
from inferry.routing.middleware import RequestHeaders
from inferry.routing.routes import Routes
from inferry.wire import inference_grpc, metadata
from inferry.wire.protobuf import message_class, parse

SERVICE = "inference.GRPCInferenceService"
_MetadataRequest = message_class("inference.ModelMetadataRequest")
_MetadataResponse = message_class("inference.ModelMetadataResponse")


def register(routes: Routes, engine: Engine, server_name: str) -> None:
    async def get_model(data: Buffer, call: GrpcCall) -> list[bytes]:
        request = parse(_MetadataRequest, data)
        call.team.require(request.name)
        fields = await model_metadata(
            routes, engine, request.name, request.version, whole=metadata.DESCRIBE_HEADER in call.headers
        )
        return [_MetadataResponse(**fields).SerializeToString()]

    async def infer(data: Buffer, call: GrpcCall) -> list[Buffer]:
        try:
            if costs.is_costly_grpc(data):
                name, version, request = await engine.offload.decode(len(data), inference_grpc.decode_request, data)
            else:
                name, version, request = inference_grpc.decode_request(data)
            if (team := call.team) is not EVERYONE:
                team.admit(name)
            request.deadline, request.context = call.deadline, call.context
            filters = None
            if routes.must_prepare(request) or engine.may_have_metadata(name):
                await engine.ensure_loaded(name)
                description = engine.describe(name, version).description
                filters = routes.prepare(request, description, RequestHeaders("grpc", call.headers))
        except Error as error:
            name, version, request_id = inference_grpc.identify(data)
            engine.record_rejection(name, version, error, call.context, request_id)
            raise
        exact = request.parameters is not None and EXACT in request.parameters
        await until_done(pending := engine.infer(name, version, request))
        if not filters and (message := encode_with_batch(pending, inference_grpc.encode_batch)) is not None:
            return [message]
        response = pending.result()
        for response_filter in filters or ():
            response = await response_filter(response)
        if costs.is_costly_as_raw(response):
            return await engine.offload.encode(costs.size_of(response), inference_grpc.encode_response, response, exact)
        return inference_grpc.encode_response(response, exact)

    def model_ready(request: Any, team: Team) -> dict[str, bool]:
        return {"ready": team.may_see(request.name) and engine.is_ready(request.name, request.version)}

    routes.add_unary(f"{SERVICE}.ServerLive", lambda _: {"live": True}, Level.PROBE)
    routes.add_unary(f"{SERVICE}.ServerReady", lambda _: {"ready": engine.ready}, Level.PROBE)
    routes.add_unary(f"{SERVICE}.ModelReady", model_ready, Level.MODEL_PROBE)
    routes.add_unary(f"{SERVICE}.ServerMetadata", lambda *_: metadata.of_server(server_name), Level.TEAM)
    routes.add_grpc(f"{SERVICE}.ModelMetadata", get_model, Level.TEAM)
    routes.add_grpc(f"{SERVICE}.ModelInfer", infer, Level.TEAM)
    routes.add_grpc(f"{SERVICE}.ModelStreamInfer", functools.partial(grpc_stream.serve, engine, routes), Level.TEAM)
