"""Registers the routes for operators."""

import asyncio

from inferry.core.teams import EVERYONE
from inferry.net.exchange import Exchange
from inferry.protocols.ops import grpc_health, grpc_reflection, openapi
from inferry.protocols.plugin import Plugin, ServerContext
from inferry.routing.access import Level
from inferry.routing.routes import Routes, respond_json
from inferry.telemetry import metrics, prometheus

_PROMETHEUS_TEXT = ((b"content-type", b"text/plain; version=0.0.4; charset=utf-8"),)
_MAX_INLINE_READINGS = 500


class OpsPlugin(Plugin):
    """Serves `/metrics`, `/openapi.json`, and gRPC's health and reflection services."""

    single_server_routes = (("counters belong to one server", r"/metrics$"),)

    def add_routes(self, routes: Routes) -> None:
        engine = self.server.engine

        async def openapi_document(exchange: Exchange) -> None:
            latest = {model.name: model.latest for model in engine.snapshot(exchange.team.may_see).served_models}
            models = {name: each.description for name, each in latest.items() if each and each.description}
            respond_json(exchange, openapi.document(models, routes.prefix(exchange), needs_key=routes.access.needs_key))

        routes.add("GET", "/openapi.json", openapi_document, Level.TEAM)
        add_metrics_route(routes, self.server)
        grpc_health.register(routes, engine)
        grpc_reflection.register(routes)


def add_metrics_route(routes: Routes, server: ServerContext) -> None:
    async def scrape(exchange: Exchange) -> None:
        snapshot = server.engine.snapshot(exchange.team.may_see)
        families = metrics.of_models(snapshot, server.version_metrics)
        if exchange.team is EVERYONE:  # The series that models keep themselves do not say whose they are.
            families += metrics.of_server(snapshot, server.prediction_log)
            families += metrics.kept_by_models(server.engine.metrics, families)
        is_large = sum(map(len, families)) > _MAX_INLINE_READINGS
        text = await asyncio.to_thread(prometheus.encode, families) if is_large else prometheus.encode(families)
        exchange.respond(200, _PROMETHEUS_TEXT, [text])

    routes.add("GET", "/metrics", scrape, Level.TEAM)
