"""Management: one table of operations, each served as a route under `/admin/v1` and as a gRPC method."""

import functools
import re
from collections.abc import Awaitable, Callable
from typing import Annotated, Any, NamedTuple, TypeVar

import msgspec

from inferry.core.errors import InvalidInput, show, suggest
from inferry.core.tensors import Buffer
from inferry.engine.requests.offload import Offload
from inferry.management.models import ModelManager
from inferry.management.scaling import WorkerManager
from inferry.net.exchange import Exchange
from inferry.net.grpc import GrpcCall
from inferry.protocols import costs
from inferry.protocols.admin import codec
from inferry.repository.settings_file import explain
from inferry.repository.site import TABLES, Change
from inferry.routing.access import Level
from inferry.routing.routes import Routes, respond_json
from inferry.wire import forms, json
from inferry.wire.protobuf import POOL, message_class, parse

SERVICE = "inferry.admin.v1.Admin"
ROOT = "/admin/v1"
_A = TypeVar("_A", bound=msgspec.Struct)


class _NoArguments(msgspec.Struct, frozen=True, forbid_unknown_fields=True):
    """The arguments of an operation that takes none. This base class rejects unknown fields."""


class _ModelName(_NoArguments, frozen=True):
    """The arguments that identify a model."""

    name: str = ""


class VersionName(_ModelName, frozen=True):
    """The arguments that identify a version of a model."""

    version: str = ""


class _WorkerId(_NoArguments, frozen=True):
    """The arguments that identify a worker."""

    id: int = 0


class _Scale(_NoArguments, frozen=True):
    """The arguments of `ScaleWorkers`."""

    name: str
    count: Annotated[int, msgspec.Meta(ge=0)]


class _Configure(Change, frozen=True):
    """The arguments of `ConfigureModel`."""

    name: str


class _SetTraffic(_NoArguments, frozen=True):
    """The arguments of `SetTraffic`."""

    name: str
    shares: dict[str, float] = msgspec.field(default_factory=dict)
    shadow: str | None = None


class NewVersion(Change, frozen=True):
    """The arguments for adding a version, by import or by creation."""

    name: str = ""
    version: str = ""
    load: bool = False


class _Create(NewVersion, frozen=True):
    """The arguments of `CreateModel`."""

    files: dict[str, bytes] = msgspec.field(default_factory=dict)


class _Operation(NamedTuple):
    """One management operation. Over HTTP, its arguments may come from the path, the query or a JSON body."""

    rpc: str
    #: Each route has the form `METHOD PATH`.
    routes: tuple[str, ...]
    arguments: type[msgspec.Struct]
    run: Callable[[Any], Awaitable[Any]]
    #: The response's key for the results, if the operation returns a list.
    list_key: str = ""


def _operations(models: ModelManager, workers: WorkerManager) -> list[_Operation]:
    model, worker = "/models/{name}", "/workers/{id}"
    return [
        _Operation("ListModels", ("GET /models",), _NoArguments, lambda _: models.list_all(), "models"),
        _Operation("GetModel", (f"GET {model}",), _ModelName, lambda it: models.show(it.name)),
        _Operation(
            "CreateModel",
            ("POST /models",),
            _Create,
            lambda it: models.create(it.name, it.version, it.files, change_of(it), it.load),
        ),
        _Operation(
            "DeleteModel",
            (f"DELETE {model}", f"DELETE {model}/versions/{{version}}"),
            VersionName,
            lambda it: models.delete(it.name, it.version),
        ),
        _Operation("LoadModel", (f"POST {model}/load",), VersionName, lambda it: models.load(it.name, it.version)),
        _Operation("UnloadModel", (f"POST {model}/unload",), _ModelName, lambda it: models.unload(it.name)),
        _Operation("ReloadModel", (f"POST {model}/reload",), _ModelName, lambda it: models.reload(it.name)),
        _Operation("RollBackModel", (f"POST {model}/rollback",), _ModelName, lambda it: models.roll_back(it.name)),
        _Operation(
            "ConfigureModel",
            (f"POST {model}/configure",),
            _Configure,
            lambda it: models.configure(it.name, change_of(it)),
        ),
        _Operation(
            "SetTraffic",
            (f"POST {model}/traffic",),
            _SetTraffic,
            lambda it: models.set_traffic(it.name, it.shares, it.shadow),
        ),
        _Operation(
            "ListWorkers",
            ("GET /workers", f"GET {model}/workers"),
            _ModelName,
            lambda it: workers.list_all(it.name),
            "workers",
        ),
        _Operation("GetWorker", (f"GET {worker}",), _WorkerId, lambda it: workers.show(it.id)),
        _Operation("StartWorker", (f"POST {model}/workers",), _ModelName, lambda it: workers.start(it.name)),
        _Operation(
            "ScaleWorkers", (f"POST {model}/scale",), _Scale, lambda it: workers.scale(it.name, it.count), "workers"
        ),
        _Operation("ReloadWorker", (f"POST {worker}/reload",), _WorkerId, lambda it: workers.reload(it.id)),
        _Operation("StopWorker", (f"POST {worker}/stop",), _WorkerId, lambda it: workers.stop(it.id)),
    ]


def register(routes: Routes, models: ModelManager, workers: WorkerManager, offload: Offload) -> None:
    async def over_http(operation: _Operation, names: list[str], exchange: Exchange, *values: str) -> None:
        body = await routes.read_body(exchange)
        fields = await offload.decode_if(costs.is_costly_text(body), codec.from_json, body)
        for name, value in [*query_fields(exchange).items(), *zip(names, values, strict=True)]:
            if str(fields.setdefault(name, value)) != str(value):
                raise InvalidInput(f"{show(name)}: expected it once, got {show(value)} and {show(fields[name])}")
        respond_json(exchange, await _run(operation, fields))

    async def over_grpc(operation: _Operation, data: Buffer, call: GrpcCall) -> list[bytes]:
        method = POOL.FindMethodByName(f"{SERVICE}.{operation.rpc}")
        fields = codec.from_message(parse(message_class(method.input_type.full_name), data))
        return [codec.to_message(message_class(method.output_type.full_name), await _run(operation, fields))]

    for operation in _operations(models, workers):
        routes.add_grpc(f"{SERVICE}.{operation.rpc}", functools.partial(over_grpc, operation), Level.ADMIN)
        for method, path in map(str.split, operation.routes):
            handler = functools.partial(over_http, operation, re.findall(r"\{(\w+)\}", path))
            routes.add(method, ROOT + path, handler, Level.ADMIN)


def query_fields(exchange: Exchange) -> dict[str, Any]:
    """Return the query's fields. The value of a site table, such as `settings`, is JSON."""
    pairs = forms.read_query(exchange.target.partition(b"?")[2])
    return {name: json.decode_any(value) if name in TABLES else value.decode(errors="replace") for name, value in pairs}


def read_arguments(fields: dict[str, Any], kind: type[_A]) -> _A:
    """Validate the fields. Text from a path or query is converted to the field's type. A version may be a number."""
    for name in fields.keys() - kind.__struct_fields__:
        raise InvalidInput(f"unknown field {show(name)}; {suggest(name, kind.__struct_fields__)}")
    if type(fields.get("unset")) is str:
        fields["unset"] = [fields["unset"]]
    for name in ("version", "shadow"):
        if type(fields.get(name)) is int:
            fields[name] = str(fields[name])
    try:
        return msgspec.convert(fields, kind, strict=False, builtin_types=(bytes,))
    except msgspec.ValidationError as error:
        raise InvalidInput(f"malformed request: {explain(error)}") from None


def change_of(arguments: Change) -> Change:
    return Change(**{name: getattr(arguments, name) for name in Change.__struct_fields__})


async def _run(operation: _Operation, fields: dict[str, Any]) -> object:
    result = await operation.run(read_arguments(fields, operation.arguments))
    return {operation.list_key: result} if operation.list_key else {} if result is None else result
