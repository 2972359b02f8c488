"""The Open Inference Protocol over gRPC."""

import functools
from typing import Any

from inferry.core.errors import Error
from inferry.core.request import EXACT
from inferry.core.tensors import Buffer
from inferry.engine.engine import Engine
from inferry.net.grpc import GrpcCall
from inferry.protocols import inference_stream
from inferry.protocols.access import Level
from inferry.protocols.routes import Routes
from inferry.wire import costs, inference_grpc, metadata
from inferry.wire.protobuf import message_class, parse

SERVICE = "inference.GRPCInferenceService"
_MetadataRequest = message_class("inference.ModelMetadataRequest")
_MetadataResponse = message_class("inference.ModelMetadataResponse")


def register(routes: Routes, engine: Engine, server_name: str) -> None:
    extensions = routes.extensions

    def model_ready(request: Any) -> dict[str, Any]:
        return {"ready": engine.is_ready(request.name, request.version)}

    async def model_metadata(data: Buffer, call: GrpcCall) -> list[bytes]:
        request = parse(_MetadataRequest, data)
        served = engine.model(request.name, request.version).served
        versions = [request.version] if request.version else engine.models[request.name].versions
        fields = metadata.of_model(request.name, served, versions, whole=metadata.DESCRIBE_HEADER in call.headers)
        return [_MetadataResponse(**fields).SerializeToString()]

    async def infer(data: Buffer, call: GrpcCall) -> list[Buffer]:
        try:
            if costs.is_costly_grpc(data):
                name, version, request = await engine.offload.decode(len(data), inference_grpc.decode_request, data)
            else:
                name, version, request = inference_grpc.decode_request(data)
        except Error as error:
            engine.turned_away(*inference_grpc.identify(data), error, call.caller)
            raise
        request.deadline, request.caller, request.version = call.deadline, call.caller, version
        exact = request.parameters is not None and EXACT in request.parameters
        model, finish = engine.model(name, version), None
        if request.asides is not None or extensions.always:
            finish = extensions.prepare(request, model, call.headers, grpc=True)
        response = await model.submit(request)
        response = await finish(response) if finish else response
        if costs.is_costly_as_raw(response):
            return await engine.offload.encode(costs.size_of(response), inference_grpc.encode_response, response, exact)
        return inference_grpc.encode_response(response, exact)

    routes.add_unary(f"{SERVICE}.ServerLive", lambda _: {"live": True}, Level.PROBE)
    routes.add_unary(f"{SERVICE}.ServerReady", lambda _: {"ready": engine.ready}, Level.PROBE)
    routes.add_unary(f"{SERVICE}.ModelReady", model_ready, Level.PROBE)
    routes.add_unary(f"{SERVICE}.ServerMetadata", lambda _: metadata.of_server(server_name))
    routes.add_grpc(f"{SERVICE}.ModelMetadata", model_metadata)
    routes.add_grpc(f"{SERVICE}.ModelInfer", infer)
    routes.add_grpc(f"{SERVICE}.ModelStreamInfer", functools.partial(inference_stream.serve, engine, extensions))
