"""The HTTP and gRPC routes for Triton's log settings, trace settings and shared memory regions."""

from collections.abc import Mapping
from typing import Any

import msgspec

from inferry.compat.triton.shared_memory import Regions
from inferry.compat.triton.tracer import Tracer
from inferry.core.errors import NotFound, Unsupported, show
from inferry.core.tensors import Buffer
from inferry.engine.engine import Engine
from inferry.net.exchange import Exchange
from inferry.net.grpc import GrpcCall
from inferry.protocols.v2.grpc import SERVICE
from inferry.routing.access import Level
from inferry.routing.routes import Routes, respond_json
from inferry.telemetry import log_settings
from inferry.wire import json
from inferry.wire.inference_grpc import parameter_values
from inferry.wire.protobuf import message_class, parse


class _Registration(msgspec.Struct):
    """The JSON body that registers a system shared memory region."""

    key: str
    byte_size: int
    offset: int = 0


_OBJECT = msgspec.json.Decoder(dict[str, Any])
_REGISTRATION = msgspec.json.Decoder(_Registration)
_LOG_FIELDS = {bool: "bool_param", int: "uint32_param", str: "string_param"}
_LogRequest, _LogResponse, _TraceRequest, _TraceResponse = (
    message_class(f"inference.{method}{side}")
    for method in ("LogSettings", "TraceSetting")
    for side in ("Request", "Response")
)


def register(routes: Routes, engine: Engine, tracer: Tracer, regions: Regions) -> None:
    _register_settings(routes, engine, tracer)
    _register_memory(routes, regions)


def _register_settings(routes: Routes, engine: Engine, tracer: Tracer) -> None:
    def log(changes: Mapping[str, Any], headers: Mapping[bytes, bytes]) -> dict[str, Any]:
        if changes:
            routes.access.check(headers, Level.TUNE)
            log_settings.change(changes)
        return log_settings.settings

    def trace(model: str, changes: Mapping[str, Any], headers: Mapping[bytes, bytes]) -> dict[str, Any]:
        if model:
            engine.require_model(model, "")
        if changes:
            routes.access.check(headers, Level.TUNE)
            tracer.change(model, changes)
        return tracer.settings(model)

    async def changes_of(exchange: Exchange) -> dict[str, Any]:
        body = await routes.read_settings(exchange) if exchange.method == b"POST" else b""
        return json.decode(_OBJECT, body) if len(body) else {}

    async def log_http(exchange: Exchange) -> None:
        respond_json(exchange, log(await changes_of(exchange), exchange.headers))

    async def trace_http(exchange: Exchange, name: str = "") -> None:
        respond_json(exchange, trace(name, await changes_of(exchange), exchange.headers))

    async def log_grpc(data: Buffer, call: GrpcCall) -> list[bytes]:
        values = parameter_values(parse(_LogRequest, data).settings)
        changes = {key: value for key, value in values.items() if value is not None}
        settings = {key: {_LOG_FIELDS[type(value)]: value} for key, value in log(changes, call.headers).items()}
        return [_LogResponse(settings=settings).SerializeToString()]

    async def trace_grpc(data: Buffer, call: GrpcCall) -> list[bytes]:
        request = parse(_TraceRequest, data)
        lists = {key: list(setting.value) for key, setting in request.settings.items()}
        changes = {
            key: (each[0] if len(each) == 1 and key != "trace_level" else each or None) for key, each in lists.items()
        }
        found = trace(request.model_name, changes, call.headers)
        settings = {key: {"value": value if isinstance(value, list) else [value]} for key, value in found.items()}
        return [_TraceResponse(settings=settings).SerializeToString()]

    for method in ("GET", "POST"):
        routes.add(method, "/v2/logging", log_http)
        routes.add(method, "/v2/trace/setting", trace_http)
        routes.add(method, "/v2/models/{name}/trace/setting", trace_http)
    routes.add_grpc(f"{SERVICE}.LogSettings", log_grpc)
    routes.add_grpc(f"{SERVICE}.TraceSetting", trace_grpc)


def _register_memory(routes: Routes, regions: Regions) -> None:
    """CUDA regions cannot be registered, but unregistering must work: clients clear both kinds when they start."""

    def no_cuda(*_: object) -> None:
        raise Unsupported("CUDA shared memory is not supported; use system shared memory")

    def cuda_status(name: str) -> list[dict[str, Any]]:
        if name:
            raise NotFound(f"Unable to find cuda shared memory region: {show(name)}")
        return []

    _register_kind(routes, "System", regions.status, regions.register, regions.unregister)
    _register_kind(routes, "Cuda", cuda_status, no_cuda, lambda _: None)


def _register_kind(routes: Routes, kind: str, status: Any, add: Any, remove: Any) -> None:
    async def status_http(exchange: Exchange, name: str = "") -> None:
        respond_json(exchange, status(name))

    async def add_http(exchange: Exchange, name: str) -> None:
        body = await routes.read_settings(exchange)
        given = json.decode(_REGISTRATION, body) if kind == "System" else _Registration("", 0)
        add(name, given.key, given.offset, given.byte_size)
        exchange.respond(200, ())

    async def remove_http(exchange: Exchange, name: str = "") -> None:
        remove(name)
        exchange.respond(200, ())

    root, method = f"/v2/{kind.lower()}sharedmemory", f"{SERVICE}.{kind}SharedMemory"
    for path in (root, f"{root}/region/{{name}}"):
        routes.add("GET", f"{path}/status", status_http)
        routes.add("POST", f"{path}/unregister", remove_http)
    routes.add("POST", f"{root}/region/{{name}}/register", add_http)
    routes.add_unary(f"{method}Status", lambda it: {"regions": {each["name"]: each for each in status(it.name)}})
    routes.add_unary(
        f"{method}Register",
        lambda it: add(it.name, getattr(it, "key", ""), getattr(it, "offset", 0), it.byte_size) or {},
    )
    routes.add_unary(f"{method}Unregister", lambda it: remove(it.name) or {})
