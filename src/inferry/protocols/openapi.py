"""`/openapi.json`."""

from inferry.engine.engine import Engine
from inferry.net.exchange import Exchange
from inferry.protocols.inference_http import respond_json
from inferry.protocols.routes import Routes
from inferry.wire import openapi


def register(routes: Routes, engine: Engine) -> None:
    async def document(exchange: Exchange) -> None:
        serving = {name: engine.models[name].latest for name in engine.names}
        models = {name: each.description for name, each in serving.items() if each and each.not_ready is None}
        respond_json(exchange, openapi.document(models, routes.prefix(exchange), needs_key=routes.access.needs_key))

    routes.add("GET", "/openapi.json", document)
