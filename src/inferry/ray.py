"""Inferry as a Ray Serve application: `serve run inferry.ray:application repository=models`.

Each replica embeds a whole server. Ray's proxies hold the sockets, and pass on HTTP as ASGI and gRPC as bare messages.
"""

import asyncio
import contextlib
import math
import os
import struct
from collections.abc import AsyncIterable, AsyncIterator, Callable, Mapping
from typing import Annotated, Any, NamedTuple
from urllib.parse import unquote

import msgspec

from inferry.core.errors import Error, InvalidInput, Unavailable, suggest
from inferry.core.settings import API_KEY_VARIABLE, Settings
from inferry.net.asgi import App, Message
from inferry.routing.access import is_loopback
from inferry.server import AsyncServer, engine_of, with_options
from inferry.wire import jobs
from inferry.wire.protobuf import POOL

try:
    import grpc
    from ray import serve
except ModuleNotFoundError as error:
    raise ModuleNotFoundError("inferry.ray needs Ray Serve; run: pip install 'inferry[ray]'") from error

__all__ = ["add_grpc_service", "application"]

_INFERENCE = "inference.GRPCInferenceService"
#: The job and admin services are registered only so that their calls get an error that explains the rejection.
_SERVICES = [POOL.FindServiceByName(name) for name in (_INFERENCE, jobs.SERVICE, "inferry.admin.v1.Admin")]
_PREFIX = struct.Struct(">BI")
#: With Ray's default of 5, no batch would form.
_MAX_ONGOING = 256
#: Ray's default of 20 s would cut off a request within the default `timeout_s`. This covers two attempts and `close()`.
_GRACEFUL_SHUTDOWN_S = 2 * Settings().timeout_s + 30


class _Arguments(msgspec.Struct, frozen=True, forbid_unknown_fields=True):
    """The validated arguments of `application`."""

    repository: Annotated[str, msgspec.Meta(min_length=1)] | Annotated[list[str], msgspec.Meta(min_length=1)]
    num_replicas: Annotated[int, msgspec.Meta(ge=1)] | None = None
    min_replicas: Annotated[int, msgspec.Meta(ge=0)] | None = None
    max_replicas: Annotated[int, msgspec.Meta(ge=1)] | None = None
    target_ongoing_requests: Annotated[float, msgspec.Meta(gt=0)] = 32
    num_cpus: Annotated[float, msgspec.Meta(ge=0)] = 1
    num_gpus: Annotated[float, msgspec.Meta(ge=0)] = 0
    device: str | None = None
    allow_hosts: str | list[str] = ""
    allow_url_hosts: str | list[str] = ""
    allow_anonymous: bool = False


def application(args: Mapping[str, Any]) -> Any:
    """Build the application for `serve.run`. `args` come from KEY=VALUE arguments, or from `args` in a config file.

    `repository` is a path that every node has, a URL in object storage, or a list of those.
    Replicas number `num_replicas`, or scale between `min_replicas` and `max_replicas` to hold
    `target_ongoing_requests` each. Each takes `num_cpus` and `num_gpus`.
    `device`, `allow_hosts`, `allow_url_hosts` and `allow_anonymous` are as for `inferry.Server` and its `listen`.
    The deployment is named `Inferry`.
    """
    known = _Arguments.__struct_fields__
    for name in args.keys() - {*known}:
        raise InvalidInput(f"unknown argument {name!r}; {suggest(name, known)}")
    try:
        plain = msgspec.to_builtins(dict(args), enc_hook=os.fspath)
        given = msgspec.convert(plain, _Arguments, strict=False)
    except (msgspec.ValidationError, TypeError) as error:
        raise InvalidInput(f"the application's arguments: {error}") from None
    options: dict[str, Any] = {"num_replicas": given.num_replicas or 1}
    if given.min_replicas is not None or given.max_replicas is not None:
        if given.num_replicas is not None or given.max_replicas is None:
            raise InvalidInput("give num_replicas; or max_replicas, with min_replicas if that is not 1")
        least = 1 if given.min_replicas is None else given.min_replicas
        if least > given.max_replicas:
            raise InvalidInput(f"min_replicas is {least}, which is over max_replicas")
        scaling = {"min_replicas": least, "max_replicas": given.max_replicas}
        options = {"autoscaling_config": scaling | {"target_ongoing_requests": given.target_ongoing_requests}}
    deployment = serve.deployment(
        serve.ingress()(_Replica),
        name="Inferry",
        max_ongoing_requests=_MAX_ONGOING,
        graceful_shutdown_timeout_s=_GRACEFUL_SHUTDOWN_S,
        ray_actor_options={"num_cpus": given.num_cpus, "num_gpus": given.num_gpus},
        **options,
    )
    return deployment.bind(given)


def add_grpc_service(servicer: object, server: Any) -> None:
    """Add the Open Inference service, for `grpc_servicer_functions`. Its messages pass through Ray as bytes."""
    for service in _SERVICES:
        handlers = {name: grpc.unary_unary_rpc_method_handler(None) for name in _unary_methods(service)}
        if service.full_name == _INFERENCE:
            handlers["ModelStreamInfer"] = grpc.stream_stream_rpc_method_handler(None)
        server.add_generic_rpc_handlers((grpc.method_handlers_generic_handler(service.full_name, handlers),))


def _unary_methods(service: Any) -> list[str]:
    return [method.name for method in service.methods if not (method.client_streaming or method.server_streaming)]


def _require_key_beyond_loopback() -> None:
    """Require an API key unless Ray's proxies listen only on loopback. Ray's controller knows where they listen."""
    if API_KEY_VARIABLE in os.environ:
        return
    details = serve.context._get_global_client().get_serve_details()
    has_grpc = bool((details.get("grpc_options") or {}).get("grpc_servicer_functions"))  # gRPC is on every address.
    if has_grpc or not is_loopback((details.get("http_options") or {}).get("host") or "localhost"):
        raise InvalidInput(
            "Ray's proxies listen beyond loopback, so the models would be open to anyone who can reach them. "
            f"Start each node with {API_KEY_VARIABLE} set, or give the argument allow_anonymous=true"
        )


class _Serialized(NamedTuple):
    """An encoded response, with the only method that Ray calls on one."""

    data: bytes

    def SerializeToString(self) -> bytes:
        return self.data


class _Replica:
    """A Ray Serve replica, which embeds one server."""

    async def __init__(self, given: _Arguments) -> None:  # type: ignore[misc]
        if not given.allow_anonymous:
            await asyncio.to_thread(_require_key_beyond_loopback)
        paths = [given.repository] if isinstance(given.repository, str) else given.repository
        device = given.device or ("cuda" if given.num_gpus else None)
        server = AsyncServer(*paths, device=device, allow_url_hosts=_host_list(given.allow_url_hosts))
        self._server = await with_options(server, is_replica=True, cpus=max(1, math.floor(given.num_cpus))).start()
        self._app = server.asgi(allow_hosts=_host_list(given.allow_hosts))

    def __serve_build_asgi_app__(self) -> App:
        """Return the ASGI app. Ray ends the app's lifespan with the replica, which closes the server."""
        return self._app

    async def check_health(self) -> None:
        """Fail only if no model can serve, so that Ray replaces the replica. The server replaces its own workers."""
        snapshot = engine_of(self._server).snapshot()
        if not snapshot.is_ready and len(snapshot.unready_reasons) == len(snapshot.served_models):
            raise Unavailable(f"no model is ready: {snapshot.unready_reasons}")

    async def ModelStreamInfer(self, requests: AsyncIterable[bytes], grpc_context: Any) -> AsyncIterator[_Serialized]:
        call = _call(self._app, f"/{_INFERENCE}/ModelStreamInfer", requests, grpc_context)
        async with contextlib.aclosing(call) as responses:
            async for response in responses:
                yield response


def _unary(path: str) -> Callable[..., Any]:
    async def method(self: _Replica, request: bytes, grpc_context: Any) -> _Serialized:
        async def once() -> AsyncIterator[bytes]:
            yield request

        try:
            [response] = [response async for response in _call(self._app, path, once(), grpc_context)]
        except Error:  # The status is set on the context. Ray would log an exception as the replica's fault.
            return _Serialized(b"")
        return _Serialized(response.data)

    return method


for _service in _SERVICES:
    for _name in _unary_methods(_service):
        setattr(_Replica, _name, _unary(f"/{_service.full_name}/{_name}"))


async def _call(app: App, path: str, requests: AsyncIterable[bytes], context: Any) -> Any:
    """Pass a gRPC call to the ASGI app as gRPC-Web, so that it takes the same path as every other call."""
    incoming, ended = aiter(requests), False
    outgoing: asyncio.Queue[bytes | None] = asyncio.Queue()

    async def receive() -> Message:
        nonlocal ended
        if ended:
            await asyncio.Future()  # A client's disconnection arrives as a cancellation.
        if ended := (data := await anext(incoming, None)) is None:
            is_cut_off = getattr(requests, "is_cancelled", bool)()
            return {"type": "http.disconnect" if is_cut_off else "http.request"}
        return {"type": "http.request", "body": _PREFIX.pack(0, len(data)) + data, "more_body": True}

    async def send(message: Message) -> None:
        outgoing.put_nowait(message.get("body", b""))
        await outgoing.join()

    metadata = [(key, value) for key, value in context.invocation_metadata() if isinstance(value, str)]
    headers = [(key.encode(), value.encode()) for key, value in metadata if not key.startswith(("grpc-", "content-"))]
    headers.append((b"content-type", b"application/grpc-web"))
    scope = {"type": "http", "method": "POST", "path": path, "headers": headers}
    serving = asyncio.ensure_future(app(scope, receive, send))
    serving.add_done_callback(lambda _: outgoing.put_nowait(None))
    trailers = b"grpc-status:14\r\ngrpc-message:the replica did not finish its answer"
    try:
        while (body := await outgoing.get()) is not None:
            start = 0
            while start < len(body):  # Each piece of the body holds whole frames.
                flags, size = _PREFIX.unpack_from(body, start)
                frame, start = body[start + _PREFIX.size : start + _PREFIX.size + size], start + _PREFIX.size + size
                if flags:
                    trailers = frame
                else:
                    yield _Serialized(frame)
            outgoing.task_done()
    finally:
        serving.cancel()
    fields = dict(line.split(":", 1) for line in trailers.decode().splitlines())
    if (status := int(fields["grpc-status"])) != 0:
        context.set_code(next(code for code in grpc.StatusCode if code.value[0] == status))
        context.set_details(message := unquote(fields.get("grpc-message", "")))
        context.set_trailing_metadata([(key, fields[key]) for key in fields.keys() & {"retry-after"}])
        raise Error(message)


def _host_list(hosts: str | list[str]) -> list[str]:
    return [host for host in hosts.split(",") if host] if isinstance(hosts, str) else hosts
