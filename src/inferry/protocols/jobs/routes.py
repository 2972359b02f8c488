"""Jobs over HTTP and gRPC."""

import functools
import math
import uuid
from urllib.parse import quote

from inferry.core.errors import Conflict, Error, InvalidInput, show
from inferry.core.jobs import JobForm, JobStatus
from inferry.core.request import Request
from inferry.core.tensors import Buffer
from inferry.engine.engine import Engine
from inferry.jobs.manager import JobManager
from inferry.net.exchange import JSON, Exchange
from inferry.net.grpc import GrpcCall
from inferry.protocols import costs
from inferry.protocols.plugin import Plugin
from inferry.protocols.v1 import routes as v1
from inferry.protocols.v2 import http as v2
from inferry.routing.access import Level
from inferry.routing.routes import Routes
from inferry.wire import forms, metadata
from inferry.wire import jobs as wire
from inferry.wire.protobuf import parse


class JobsPlugin(Plugin):
    """Serves `/v1/models/NAME/jobs` and `inferry.jobs.v1.Jobs`."""

    single_server_routes = (("jobs are kept by one server", r"/jobs|Jobs/"),)

    def add_routes(self, routes: Routes) -> None:
        _register(routes, self.server.engine, self.server.jobs)


def _register(routes: Routes, engine: Engine, jobs: JobManager) -> None:
    offload = engine.offload

    async def read(exchange: Exchange, body: Buffer, name: str, version: str) -> tuple[JobForm, Request]:
        description = (await engine.acquire(name, version)).description
        if v2.JSON_SIZE in exchange.headers or (
            forms.is_json(body) and await offload.decode_if(costs.is_costly_text(body), wire.has_tensors, body)
        ):
            return "tensors", (await v2.read_request(exchange, body, engine, name, version))[0]
        return "rows", await v1.read_request(exchange, body, description, offload)

    async def to_json(name: str, status: JobStatus) -> list[bytes]:
        if status.result is not None and costs.is_costly_as_json(status.result):
            return [await offload.encode(costs.size_of(status.result), wire.to_json, name, status)]
        return [wire.to_json(name, status)]

    async def to_grpc(status: JobStatus, call: GrpcCall) -> list[Buffer]:
        encode = functools.partial(wire.encode_job, exact=metadata.DESCRIBE_HEADER in call.headers)
        if status.result is not None and costs.is_costly_as_json(status.result):
            return await offload.encode(costs.size_of(status.result), encode, status)
        return encode(status)

    async def put(exchange: Exchange, name: str, version: str, id: str = "") -> None:
        body, id = await routes.read_body(exchange), id or uuid.uuid4().hex
        try:
            form, request = await read(exchange, body, name, version)
        except Error as error:  # The client may have missed a 202, and must not conclude that its job was rejected.
            if await jobs.exists(name, id, exchange.team.name):
                raise Conflict(f"job {show(id)} exists, so GET it; this request cannot be read now: {error}") from None
            raise
        request.size = len(body)
        status = await jobs.put(name, version, id, form, request, exchange.team.name)
        location = f"{routes.prefix(exchange)}/v1/models/{quote(name, '')}/jobs/{quote(id, '')}".encode()
        exchange.respond(202, (*JSON, (b"location", location)), await to_json(name, status))

    async def put_latest(exchange: Exchange, name: str, id: str = "") -> None:
        await put(exchange, name, "", id)

    async def get(exchange: Exchange, name: str, id: str) -> None:
        wait = dict(forms.read_query(exchange.target.partition(b"?")[2])).get("wait", b"0")
        status = await jobs.get(name, id, _seconds(wait.decode("latin-1")), exchange.team.name)
        exchange.respond(200, JSON, await to_json(name, status))

    async def delete(exchange: Exchange, name: str, id: str) -> None:
        purge = dict(forms.read_query(exchange.target.partition(b"?")[2])).get("purge", b"false").decode("latin-1")
        if purge.lower() not in ("true", "false"):
            raise InvalidInput(f"purge: expected true or false, got {show(purge)}")
        status = await (jobs.purge if purge.lower() == "true" else jobs.cancel)(name, id, exchange.team.name)
        exchange.respond(200, JSON, await to_json(name, status))

    async def put_grpc(data: Buffer, call: GrpcCall) -> list[Buffer]:
        id, name, version, request = await offload.decode_if(len(data) > costs.SMALL_BYTES, wire.decode_put, data)
        call.team.admit(name)
        status = await jobs.put(name, version, id or uuid.uuid4().hex, "tensors", request, call.team.name)
        return await to_grpc(status, call)

    async def get_grpc(data: Buffer, call: GrpcCall) -> list[Buffer]:
        message = parse(wire.GetRequest, data)
        call.team.require(message.model_name)
        status = await jobs.get(message.model_name, message.id, _seconds(message.wait_seconds), call.team.name)
        return await to_grpc(status, call)

    async def cancel_grpc(data: Buffer, call: GrpcCall) -> list[Buffer]:
        message = parse(wire.CancelRequest, data)
        call.team.require(message.model_name)
        status = await jobs.cancel(message.model_name, message.id, call.team.name)
        return await to_grpc(status, call)

    async def purge_grpc(data: Buffer, call: GrpcCall) -> list[Buffer]:
        message = parse(wire.PurgeRequest, data)
        call.team.require(message.model_name)
        return wire.encode_job(await jobs.purge(message.model_name, message.id, call.team.name), exact=False)

    for model, handler in (("/v1/models/{name}", put_latest), ("/v1/models/{name}/versions/{version}", put)):
        routes.add("POST", f"{model}/jobs", handler, Level.TEAM)
        routes.add("PUT", f"{model}/jobs/{{id}}", handler, Level.TEAM)
    routes.add("GET", "/v1/models/{name}/jobs/{id}", get, Level.TEAM)
    routes.add("DELETE", "/v1/models/{name}/jobs/{id}", delete, Level.TEAM)
    routes.add_grpc(f"{wire.SERVICE}.PutJob", put_grpc, Level.TEAM)
    routes.add_grpc(f"{wire.SERVICE}.GetJob", get_grpc, Level.TEAM)
    routes.add_grpc(f"{wire.SERVICE}.CancelJob", cancel_grpc, Level.TEAM)
    routes.add_grpc(f"{wire.SERVICE}.PurgeJob", purge_grpc, Level.TEAM)


def _seconds(given: str | float) -> float:
    try:
        seconds = float(given)
    except ValueError:
        seconds = math.nan
    if not seconds >= 0:
        raise InvalidInput(f"wait: expected seconds, got {show(given)}")
    return seconds
