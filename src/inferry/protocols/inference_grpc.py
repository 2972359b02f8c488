"""The Open Inference Protocol over gRPC."""

from typing import Any

from inferry.core.tensors import Buffer
from inferry.engine.engine import Engine
from inferry.net.grpc import GrpcCall
from inferry.protocols.access import Level
from inferry.protocols.routes import Routes
from inferry.wire import inference_grpc, metadata

SERVICE = "inference.GRPCInferenceService"


def register(routes: Routes, engine: Engine) -> None:
    def model_ready(request: Any) -> dict[str, Any]:
        return {"ready": engine.is_ready(request.name, request.version)}

    def model_metadata(request: Any) -> dict[str, Any]:
        model = engine.model(request.name, request.version)
        return metadata.of_model(request.name, model.spec.version, model.description)

    async def infer(data: Buffer, call: GrpcCall) -> list[Buffer]:
        name, version, request = inference_grpc.decode_request(data)
        request.deadline = call.deadline
        return inference_grpc.encode_response(await engine.model(name, version).submit(request))

    routes.add_unary(f"{SERVICE}.ServerLive", lambda _: {"live": True}, Level.PROBE)
    routes.add_unary(f"{SERVICE}.ServerReady", lambda _: {"ready": engine.ready}, Level.PROBE)
    routes.add_unary(f"{SERVICE}.ModelReady", model_ready, Level.PROBE)
    routes.add_unary(f"{SERVICE}.ServerMetadata", lambda _: metadata.SERVER)
    routes.add_unary(f"{SERVICE}.ModelMetadata", model_metadata)
    routes.add_grpc(f"{SERVICE}.ModelInfer", infer)
