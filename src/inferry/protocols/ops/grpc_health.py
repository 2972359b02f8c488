"""gRPC's standard health service. An empty service name means the server, and any other may name a model."""

import asyncio
from collections.abc import AsyncIterator

from inferry.core.errors import NotFound, show
from inferry.core.teams import EVERYONE
from inferry.core.tensors import Buffer
from inferry.engine.engine import Engine
from inferry.net.grpc import GrpcCall
from inferry.protocols.v2.grpc import SERVICE
from inferry.routing.access import Level
from inferry.routing.routes import Routes
from inferry.wire.protobuf import message_class, parse

_Request = message_class("grpc.health.v1.HealthCheckRequest")
_Response = message_class("grpc.health.v1.HealthCheckResponse")
_WATCH_INTERVAL_S = 0.1


def register(routes: Routes, engine: Engine) -> None:
    def status(service: str, call: GrpcCall) -> str:
        if service in ("", SERVICE):
            return "SERVING" if engine.ready else "NOT_SERVING"
        team = routes.access.check(call.headers, Level.MODEL_PROBE) or EVERYONE
        if not (team.may_see(service) and engine.serves(service)):
            return "SERVICE_UNKNOWN"
        return "SERVING" if engine.is_ready(service) else "NOT_SERVING"

    async def check(data: Buffer, call: GrpcCall) -> list[bytes]:
        if (found := status(service := parse(_Request, data).service, call)) == "SERVICE_UNKNOWN":
            raise NotFound(f"there is no service or model {show(service)}")
        return [_Response(status=found).SerializeToString()]

    async def watch(data: Buffer, call: GrpcCall) -> AsyncIterator[list[bytes]]:
        service, sent = parse(_Request, data).service, None
        while True:
            stopping = not engine.in_service
            if (found := status(service, call)) != sent:
                sent = found
                yield [_Response(status=found).SerializeToString()]
            if stopping:  # A watch never ends by itself, and would hold up the drain.
                return
            await asyncio.sleep(_WATCH_INTERVAL_S)

    routes.add_grpc("grpc.health.v1.Health.Check", check, Level.PROBE)
    routes.add_grpc("grpc.health.v1.Health.Watch", watch, Level.PROBE)
