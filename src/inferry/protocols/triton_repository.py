"""Triton's repository extension, on both protocols: the index, load and unload."""

import contextlib
from collections.abc import Iterator, Mapping
from typing import Any

import msgspec

from inferry.core.errors import Conflict, LoadError, ModelError, NotFound, Unsupported, show
from inferry.engine.engine import Engine
from inferry.engine.management import ModelManager
from inferry.engine.reports import ModelReport
from inferry.net.exchange import Exchange
from inferry.protocols.access import Level
from inferry.protocols.inference_grpc import SERVICE
from inferry.protocols.inference_http import respond_json
from inferry.protocols.routes import Routes
from inferry.wire import json
from inferry.wire.inference_grpc import parameter_values


class _Body(msgspec.Struct):
    ready: bool = False
    parameters: dict[str, Any] = {}


_DECODER = msgspec.json.Decoder(_Body)


def register(routes: Routes, engine: Engine, models: ModelManager) -> None:
    async def index(only_ready: bool) -> list[dict[str, str]]:
        rows = [row for report in await models.list_all() for row in _rows(engine, report)]
        return [row for row in rows if not only_ready or row.get("state") == "READY"]

    async def load(name: str, parameters: Mapping[str, Any]) -> None:
        if parameters:
            raise Unsupported(f"failed to load {show(name)}, the parameter {show(min(parameters))} is not supported")
        try:
            await models.reload(name, or_load=True)
        except NotFound as error:
            raise ModelError(f"failed to load {show(name)}, failed to poll from model repository: {error}") from None
        except (LoadError, Conflict) as error:
            raise ModelError(f"failed to load {show(name)}, {error}") from None

    async def unload(name: str, parameters: Mapping[str, Any]) -> None:
        with contextlib.suppress(NotFound):  # As in Triton, what is not there is unloaded already.
            await models.unload(name, wait=False)

    async def read(exchange: Exchange) -> _Body:
        body = await routes.read_body(exchange)
        return json.decode(_DECODER, body) if len(body) else _Body()

    async def index_http(exchange: Exchange) -> None:
        respond_json(exchange, await index((await read(exchange)).ready))

    async def index_grpc(request: Any) -> dict[str, Any]:
        _refuse_named(request.repository_name)
        return {"models": await index(request.ready)}

    routes.add("POST", "/v2/repository/index", index_http)
    routes.add_unary(f"{SERVICE}.RepositoryIndex", index_grpc)
    for change in (load, unload):

        async def over_http(exchange: Exchange, name: str, change: Any = change) -> None:
            await change(name, (await read(exchange)).parameters)
            exchange.respond(200, ())

        async def over_grpc(request: Any, change: Any = change) -> dict[str, Any]:
            _refuse_named(request.repository_name)
            await change(request.model_name, parameter_values(request.parameters))
            return {}

        routes.add("POST", f"/v2/repository/models/{{name}}/{change.__name__}", over_http, Level.LOAD)
        routes.add_unary(f"{SERVICE}.RepositoryModel{change.__name__.title()}", over_grpc, Level.LOAD)


def _rows(engine: Engine, report: ModelReport) -> Iterator[dict[str, str]]:
    """One a version that has been loaded or tried. A model that never has is only a name."""
    model = engine.models.get(report.name)
    states: dict[str, tuple[str, str]] = {}
    if model is not None:
        states = dict.fromkeys(filter(report.versions.__contains__, model.history), ("UNAVAILABLE", "unloaded"))
        if model.failure is not None:
            tried = [source.spec.version for source in model.attempted] if isinstance(model.attempted, tuple) else []
            states |= dict.fromkeys(tried or report.versions[-1:], ("UNAVAILABLE", model.failure))
        states |= {version.spec.version: ("UNLOADING", "") for version in model.retiring}
        states |= {version.spec.version: ("LOADING", "") for version in model.incoming}
        for number, version in model.versions.items():
            down = ("LOADING", "") if report.state == "loading" else ("UNAVAILABLE", version.not_ready or "")
            states[number] = down if version.not_ready else ("READY", "")
    if not states:
        yield {"name": report.name}
    for number, (state, reason) in sorted(states.items(), key=lambda item: int(item[0])):
        yield {"name": report.name, "version": number, "state": state, **({"reason": reason} if reason else {})}


def _refuse_named(repository: str) -> None:
    if repository:
        raise Unsupported("'repository_name' specification is not supported")
