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
from inferry.protocols import costs, forms
from inferry.protocols.admin import codec
from inferry.repository.settings_file import explain
from inferry.repository.site import TABLES, Change
from inferry.routing.access import Level
from inferry.routing.routes import Routes, respond_json
from inferry.wire import json
from inferry.wire.protobuf import POOL, message_class, parse

SERVICE = "inferry.admin.v1.Admin"
ROOT = "/admin/v1"
_A = TypeVar("_A", bound=msgspec.Struct)


class _Nothing(msgspec.Struct, frozen=True, forbid_unknown_fields=True):
    pass


class _Named(_Nothing, frozen=True):
    name: str = ""


class Versioned(_Named, frozen=True):
    version: str = ""


class _Worker(_Nothing, frozen=True):
    id: int = 0


class _Scale(_Nothing, frozen=True):
    name: str
    count: Annotated[int, msgspec.Meta(ge=0)]


class _Configure(Change, frozen=True):
    name: str


class Arrival(Change, frozen=True):
    name: str = ""
    version: str = ""
    load: bool = False


class _Create(Arrival, frozen=True):
    files: dict[str, bytes] = msgspec.field(default_factory=dict)


class _Operation(NamedTuple):
    rpc: str
    #: Each a method and a path. Its fields come from the path, the query and a JSON body alike.
    routes: tuple[str, ...]
    arguments: type[msgspec.Struct]
    run: Callable[[Any], Awaitable[Any]]
    #: What a list of results is called.
    plural: str = ""


def _table(models: ModelManager, workers: WorkerManager) -> list[_Operation]:
    model, worker = "/models/{name}", "/workers/{id}"
    return [
        _Operation("ListModels", ("GET /models",), _Nothing, lambda _: models.list_all(), "models"),
        _Operation("GetModel", (f"GET {model}",), _Named, lambda it: models.show(it.name)),
        _Operation(
            "CreateModel",
            ("POST /models",),
            _Create,
            lambda it: models.create(it.name, it.version, it.files, change_of(it), it.load),
        ),
        _Operation(
            "DeleteModel",
            (f"DELETE {model}", f"DELETE {model}/versions/{{version}}"),
            Versioned,
            lambda it: models.delete(it.name, it.version),
        ),
        _Operation("LoadModel", (f"POST {model}/load",), Versioned, lambda it: models.load(it.name, it.version)),
        _Operation("UnloadModel", (f"POST {model}/unload",), _Named, lambda it: models.unload(it.name)),
        _Operation("ReloadModel", (f"POST {model}/reload",), _Named, lambda it: models.reload(it.name)),
        _Operation("RollBackModel", (f"POST {model}/rollback",), _Named, lambda it: models.roll_back(it.name)),
        _Operation(
            "ConfigureModel",
            (f"POST {model}/configure",),
            _Configure,
            lambda it: models.configure(it.name, change_of(it)),
        ),
        _Operation(
            "ListWorkers",
            ("GET /workers", f"GET {model}/workers"),
            _Named,
            lambda it: workers.list_all(it.name),
            "workers",
        ),
        _Operation("GetWorker", (f"GET {worker}",), _Worker, lambda it: workers.show(it.id)),
        _Operation("StartWorker", (f"POST {model}/workers",), _Named, lambda it: workers.start(it.name)),
        _Operation(
            "ScaleWorkers", (f"POST {model}/scale",), _Scale, lambda it: workers.scale(it.name, it.count), "workers"
        ),
        _Operation("ReloadWorker", (f"POST {worker}/reload",), _Worker, lambda it: workers.reload(it.id)),
        _Operation("StopWorker", (f"POST {worker}/stop",), _Worker, lambda it: workers.stop(it.id)),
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

    for operation in _table(models, workers):
        routes.add_grpc(f"{SERVICE}.{operation.rpc}", functools.partial(over_grpc, operation), Level.ADMIN)
        for method, path in map(str.split, operation.routes):
            handler = functools.partial(over_http, operation, re.findall(r"\{(\w+)\}", path))
            routes.add(method, ROOT + path, handler, Level.ADMIN)


def query_fields(exchange: Exchange) -> dict[str, Any]:
    """A table's value is JSON."""
    pairs = forms.read_query(exchange.target.partition(b"?")[2])
    return {name: json.decode_any(value) if name in TABLES else value.decode(errors="replace") for name, value in pairs}


def read_arguments(fields: dict[str, Any], kind: type[_A]) -> _A:
    """A path and a query hold only text, which is read as the field's type. A version may be a number."""
    for name in fields.keys() - kind.__struct_fields__:
        raise InvalidInput(f"unknown field {show(name)}; {suggest(name, kind.__struct_fields__)}")
    if type(fields.get("unset")) is str:
        fields["unset"] = [fields["unset"]]
    if type(fields.get("version")) is int:
        fields["version"] = str(fields["version"])
    try:
        return msgspec.convert(fields, kind, strict=False, builtin_types=(bytes,))
    except msgspec.ValidationError as error:
        raise InvalidInput(f"malformed request: {explain(error)}") from None


def change_of(arguments: Change) -> Change:
    return Change(**{name: getattr(arguments, name) for name in Change.__struct_fields__})


async def _run(operation: _Operation, fields: dict[str, Any]) -> object:
    result = await operation.run(read_arguments(fields, operation.arguments))
    return {operation.plural: result} if operation.plural else {} if result is None else result
