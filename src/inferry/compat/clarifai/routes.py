"""Clarifai's gRPC methods and REST routes. Clarifai's classes take 0.1 s to import, so the first call imports them."""

import functools
from collections.abc import AsyncIterator, Callable
from typing import TYPE_CHECKING, Any

from inferry.core.errors import Error, retry_after_s
from inferry.core.tensors import Buffer
from inferry.engine.models.version import ModelVersion
from inferry.engine.pool.worker import Worker
from inferry.net.exchange import JSON, Exchange
from inferry.net.grpc import GrpcCall, Method
from inferry.net.status import http_status
from inferry.protocols import costs
from inferry.protocols.plugin import Plugin, ServerContext
from inferry.routing.access import Level
from inferry.routing.routes import Routes

if TYPE_CHECKING:
    from inferry.compat.clarifai.api import ClarifaiApi
    from inferry.compat.clarifai.hub import Hub

SERVICE = "/clarifai.api.V2/"
_LOOKUPS = ("GetModel", "GetModelType", "GetModelVersion", "ListModels", "GetUser", "GetDeployment", "GetNodepool")


class ClarifaiPlugin(Plugin):
    """Serves Clarifai's API, and accepts runners. `api` and `hub` raise `Unsupported` if the extra is missing."""

    single_server_routes = (("a runner attaches to one server", r"Runner"),)

    def __init__(self, server: ServerContext) -> None:
        super().__init__(server)
        self._engine = server.engine
        server.engine.extensions.find_remote_workers = self._find_runners

    def _find_runners(self, version: ModelVersion) -> list[Worker]:
        return self.hub.workers_for(version)

    @functools.cached_property
    def api(self) -> "ClarifaiApi":
        from inferry.compat.clarifai.api import ClarifaiApi

        return ClarifaiApi(self._engine)

    @functools.cached_property
    def hub(self) -> "Hub":
        from inferry.compat.clarifai.hub import Hub

        return Hub(self._engine)

    def add_routes(self, routes: Routes) -> None:
        routes.access.key_headers.append(b"x-clarifai-session-token")
        _register_grpc(routes, self)
        _register_rest(routes, self)

    async def drain(self) -> None:
        """Runners fetch each work item on a new call, so they must finish before the ports close."""
        if "hub" in vars(self):
            await self.hub.close()


def _register_grpc(routes: Routes, plugin: ClarifaiPlugin) -> None:
    def add(name: str, handler: Callable[..., Any], level: Level = Level.TEAM, **shape: bool) -> None:
        """Add a method whose errors are sent as messages, since the SDK keeps retrying after a gRPC error."""
        method = Method(handler, **shape, encode_error=lambda error: plugin.api.refusal(error).SerializeToString())
        routes.grpc[f"{SERVICE}{name}".encode()] = (method, level)

    async def predict(data: Buffer, call: GrpcCall) -> list[bytes]:
        api = plugin.api
        request = api.parse("PostModelOutputs", data)
        call.team.admit(api.resolve_model(request, call.team))
        response = await api.predict(request, (call.deadline, call.context), len(data))
        return [response.SerializeToString()]

    async def generate(data: Buffer, call: GrpcCall) -> None:
        request = plugin.api.parse("PostModelOutputs", data)
        await plugin.api.generate(request, _sender(call), (call.deadline, call.context))

    async def stream(messages: AsyncIterator[Buffer], call: GrpcCall) -> None:
        call.hold(True)
        requests = (plugin.api.parse("PostModelOutputs", data) async for data in messages)
        await plugin.api.stream(requests, _sender(call), (call.deadline, call.context))

    async def look_up(name: str, data: Buffer, call: GrpcCall) -> list[bytes]:
        return [(await plugin.api.look_up(name, plugin.api.parse(name, data), call.team)).SerializeToString()]

    async def get_runner(data: Buffer, call: GrpcCall) -> list[bytes]:
        return [plugin.hub.look_up(plugin.api.parse("GetRunner", data)).SerializeToString()]

    async def poll(messages: AsyncIterator[Buffer], call: GrpcCall) -> None:
        await plugin.hub.serve(messages, call)

    add("PostModelOutputs", predict)
    add("GenerateModelOutputs", generate, server_streams=True)
    add("StreamModelOutputs", stream, client_streams=True, server_streams=True)
    for name in _LOOKUPS:
        add(name, functools.partial(look_up, name))
    add("GetRunner", get_runner, Level.RUNNER)
    add("ProcessRunnerItems", poll, Level.RUNNER, client_streams=True, server_streams=True)


def _register_rest(routes: Routes, plugin: ClarifaiPlugin) -> None:
    """Add REST routes. `GET /v2/models/NAME` belongs to the Open Inference Protocol, so lookups use the long path."""

    def refuse(exchange: Exchange, error: Error) -> None:
        seconds = retry_after_s(error)
        headers = JSON if seconds is None else (*JSON, (b"retry-after", b"%d" % seconds))
        try:
            exchange.respond(http_status(error), headers, [plugin.api.to_json(plugin.api.refusal(error))])
        except Error:
            exchange.refuse(error)

    async def handle(name: str, skipped: int, exchange: Exchange, *fields: str) -> None:
        try:
            api = plugin.api
            body = await routes.read_body(exchange)
            query, offload = exchange.target.partition(b"?")[2], plugin.server.engine.offload
            if costs.is_costly_text(body):
                request = api.parse(name, await offload.decode(len(body), api.json_to_binary, name, body))
            else:
                request = api.from_json(name, body, query)
            for key, value in zip(("model_id", "version_id"), fields[skipped:], strict=False):
                setattr(request, key, value)
            predicts = name == "PostModelOutputs"
            origin = None, exchange.context
            response = await (
                api.predict(request, origin, len(body)) if predicts else api.look_up(name, request, exchange.team)
            )
            if predicts and len(binary := response.SerializeToString()) > costs.SMALL_BYTES:
                text = await offload.encode(len(binary), api.binary_to_json, binary)
            else:
                text = api.to_json(response)
            exchange.respond(api.http_status(response), JSON, [text])
        except Error as error:
            refuse(exchange, error)

    long = "/v2/users/{user}/apps/{app}/models"
    table = [
        ("GET", long, "ListModels"),
        ("GET", f"{long}/{{name}}", "GetModel"),
        ("GET", f"{long}/{{name}}/versions/{{version}}", "GetModelVersion"),
    ]
    for root in (long, "/v2/models"):
        for version in ("", "/versions/{version}"):
            table.append(("POST", f"{root}/{{name}}{version}/outputs", "PostModelOutputs"))
    for method, path, name in table:
        routes.add(method, path, functools.partial(handle, name, 2 * path.startswith(long)), Level.TEAM, refuse)


def _sender(call: GrpcCall) -> Callable[[Any], Any]:
    return lambda response: call.send([response.SerializeToString()])
