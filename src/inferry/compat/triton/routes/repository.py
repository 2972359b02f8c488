"""The HTTP and gRPC routes of Triton's repository extension: index, load and unload."""

import functools
from collections.abc import Iterator, Mapping
from typing import Any

import msgspec

from inferry.compat.triton.model_control import FILE, ModelControl
from inferry.core.errors import Unsupported
from inferry.core.teams import Team
from inferry.core.tensors import Buffer
from inferry.engine.engine import Engine
from inferry.engine.snapshot import ModelState
from inferry.management.models import ModelManager
from inferry.management.reports import ModelReport
from inferry.net.exchange import Exchange
from inferry.net.grpc import GrpcCall
from inferry.protocols import costs
from inferry.protocols.v2.grpc import SERVICE
from inferry.routing.access import Level
from inferry.routing.routes import Routes, respond_json
from inferry.wire import json
from inferry.wire.inference_grpc import parameter_values
from inferry.wire.instances import unwrap_bytes
from inferry.wire.protobuf import message_class, parse


class _Body(msgspec.Struct):
    """The JSON body of an index, load or unload request."""

    ready: bool = False
    parameters: dict[str, Any] = {}


_DECODER = msgspec.json.Decoder(_Body)
#: An unload request has the same fields, so this class parses both.
_ChangeRequest = message_class("inference.RepositoryModelLoadRequest")


def _parameters_of(body: Buffer) -> dict[str, Any]:
    given = json.decode(_DECODER, body).parameters if len(body) else {}
    return {key: unwrap_bytes(key, {"b64": value}) if key.startswith(FILE) else value for key, value in given.items()}


def register(routes: Routes, engine: Engine, models: ModelManager, control: ModelControl) -> None:
    async def index(only_ready: bool, team: Team) -> list[dict[str, str]]:
        visible = [report for report in await models.list_all() if team.may_see(report.name)]
        rows = [row for report in visible for row in _index_rows(engine, report)]
        return [row for row in rows if not only_ready or row.get("state") == "READY"]

    async def change(verb: str, name: str, parameters: Mapping[str, Any], headers: Mapping[bytes, bytes]) -> None:
        if any(key.startswith(FILE) for key in parameters):  # Files may be code.
            routes.access.check(headers, Level.ADMIN)
        await control(verb, name, parameters)

    async def index_http(exchange: Exchange) -> None:
        body = await routes.read_settings(exchange)
        respond_json(exchange, await index(bool(len(body)) and json.decode(_DECODER, body).ready, exchange.team))

    async def index_grpc(request: Any, team: Team) -> dict[str, Any]:
        _reject_repository_name(request.repository_name)
        return {"models": await index(request.ready, team)}

    async def change_http(verb: str, exchange: Exchange, name: str) -> None:
        body = await routes.read_body(exchange)
        parameters = await engine.offload.decode_if(costs.is_costly_text(body), _parameters_of, body)
        await change(verb, name, parameters, exchange.headers)
        exchange.respond(200, ())

    async def change_grpc(verb: str, data: Buffer, call: GrpcCall) -> list[bytes]:
        request = parse(_ChangeRequest, data)
        _reject_repository_name(request.repository_name)
        await change(verb, request.model_name, parameter_values(request.parameters), call.headers)
        return []

    routes.add("POST", "/v2/repository/index", index_http, Level.TEAM)
    routes.add_unary(f"{SERVICE}.RepositoryIndex", index_grpc, Level.TEAM)
    for verb in ("load", "unload"):
        routes.add("POST", f"/v2/repository/models/{{name}}/{verb}", functools.partial(change_http, verb), Level.LOAD)
        routes.add_grpc(f"{SERVICE}.RepositoryModel{verb.title()}", functools.partial(change_grpc, verb), Level.LOAD)


def _index_rows(engine: Engine, report: ModelReport) -> Iterator[dict[str, str]]:
    """Yield a row for each version that has been loaded or tried. A model with none gets a row with only its name."""
    model = engine.snapshot_model(report.name)
    states: dict[str, tuple[str, str]] = {}
    if model is not None:
        states = dict.fromkeys(filter(report.versions.__contains__, model.history), ("UNAVAILABLE", "unloaded"))
        if model.failure:
            states |= dict.fromkeys(model.attempted or report.versions[-1:], ("UNAVAILABLE", model.failure))
        states |= {version.spec.version: ("UNLOADING", "") for version in model.retiring}
        states |= {version.spec.version: ("LOADING", "") for version in model.loading}
        for version in model.serving:
            unready = ("LOADING", "") if model.state is ModelState.LOADING else ("UNAVAILABLE", version.unready_reason)
            states[version.spec.version] = ("READY", "") if version.description else unready
    if not states:
        yield {"name": report.name}
    for number, (state, reason) in sorted(states.items(), key=lambda item: int(item[0])):
        yield {"name": report.name, "version": number, "state": state, **({"reason": reason} if reason else {})}


def _reject_repository_name(repository: str) -> None:
    if repository:
        raise Unsupported("'repository_name' specification is not supported")
