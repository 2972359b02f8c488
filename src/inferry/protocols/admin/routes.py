"""Registers the management API."""

from inferry.management.scaling import WorkerManager
from inferry.protocols.admin import bundles, operations
from inferry.protocols.plugin import Plugin
from inferry.routing.routes import Routes


class AdminPlugin(Plugin):
    """Serves `/admin/v1` and `inferry.admin.v1.Admin`."""

    single_server_routes = (("management changes one server", r"/admin/|inferry\.admin"),)

    def add_routes(self, routes: Routes) -> None:
        engine, models = self.server.engine, self.server.models
        operations.register(routes, models, WorkerManager(engine), engine.offload)
        bundles.register(routes, models)
