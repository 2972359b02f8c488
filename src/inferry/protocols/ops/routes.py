"""Registers the routes for operators."""

from inferry.net.exchange import Exchange
from inferry.protocols.ops import console, grpc_health, grpc_reflection, openapi
from inferry.protocols.plugin import Plugin, ServerContext
from inferry.routing.routes import Routes, respond_json
from inferry.telemetry import metrics, prometheus

_PROMETHEUS_TEXT = ((b"content-type", b"text/plain; version=0.0.4; charset=utf-8"),)


class OpsPlugin(Plugin):
    """Serves the console, `/metrics`, `/openapi.json`, and gRPC's health and reflection services."""

    single_server_routes = (("counters belong to one server", r"/metrics$"),)

    def add_routes(self, routes: Routes) -> None:
        engine = self.server.engine

        async def openapi_document(exchange: Exchange) -> None:
            latest = {model.name: model.latest for model in engine.snapshot().served_models}
            models = {name: each.description for name, each in latest.items() if each and each.description}
            respond_json(exchange, openapi.document(models, routes.prefix(exchange), needs_key=routes.access.needs_key))

        routes.add("GET", "/openapi.json", openapi_document)
        add_metrics_route(routes, self.server)
        console.register(routes, engine)
        grpc_health.register(routes, engine)
        grpc_reflection.register(routes)


def add_metrics_route(routes: Routes, server: ServerContext) -> None:
    async def scrape(exchange: Exchange) -> None:
        families = metrics.collect(server.engine.snapshot(), server.version_metrics, server.engine.metrics)
        exchange.respond(200, _PROMETHEUS_TEXT, [prometheus.encode(families)])

    routes.add("GET", "/metrics", scrape)
