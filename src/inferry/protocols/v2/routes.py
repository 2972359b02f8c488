"""Registers the Open Inference Protocol."""

from inferry.protocols.plugin import Plugin
from inferry.protocols.v2 import generate, grpc, http
from inferry.routing.routes import Routes


class V2Plugin(Plugin):
    """Serves `/v2` and `inference.GRPCInferenceService`."""

    def add_routes(self, routes: Routes) -> None:
        http.register(routes, self.server.engine, self.server.options.name)
        grpc.register(routes, self.server.engine, self.server.options.name)
        generate.register(routes, self.server.engine)
