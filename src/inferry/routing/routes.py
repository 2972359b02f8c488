"""The table of every HTTP route and gRPC method, and the handler that every exchange goes through."""

import dataclasses
import functools
import re
from collections.abc import Callable, Collection, Coroutine, Sequence
from typing import Any, Protocol
from urllib.parse import quote, unquote

import msgspec
from msgspec.structs import replace

from inferry.core.columns import MAX_COLUMNS_BYTES
from inferry.core.errors import Error, Forbidden, InvalidInput, NotFound, Unsupported, show
from inferry.core.request import Request
from inferry.core.request_context import RequestContext
from inferry.core.signature import Description
from inferry.core.tensors import Buffer
from inferry.net import compression, grpc
from inferry.net.exchange import JSON, Exchange, Handling, Headers
from inferry.net.limits import Limits
from inferry.net.status import MethodNotAllowed
from inferry.routing import cors
from inferry.routing.access import Access, Level
from inferry.routing.middleware import BOTH_PROTOCOLS, Middleware, ProtocolName, RequestHeaders, ResponseFilter
from inferry.wire.protobuf import POOL, message_class, parse

#: A handler receives the exchange, followed by the values of its template's fields in order.
HttpHandler = Callable[..., Handling]
OnError = Callable[[Exchange, Error], None]
_MAX_CACHED_TARGET_BYTES = 1024
#: Probes need no key, so their messages must be too small to use up the memory for bodies.
_MAX_PROBE_BYTES = 16 * 1024
_MAX_SETTINGS_BYTES = 512 * 1024
_PROBE_LEVELS = (Level.PROBE, Level.MODEL_PROBE)
_ROUTING_KEY = b"inferry-routing-key"
_NO_CONTEXT = RequestContext()


@dataclasses.dataclass(frozen=True)
class Route:
    """One HTTP route: a method and a path template, with its handler and the key that it needs."""

    method: str
    template: str
    handler: HttpHandler
    level: Level
    #: Sends the error to a client that is denied access, for a protocol that has its own error format.
    refuse: OnError | None = None

    @functools.cached_property
    def model_position(self) -> int | None:
        """The position of `{name}` among the template's fields. In a route that is open to teams, it is a model."""
        fields = re.findall(r"\{(\w+)\}", self.template)
        return fields.index("name") if "name" in fields else None


class Tracing(Protocol):
    """The part of the tracer that the route table uses."""

    def begin(self, exchange: Exchange, route: str | None) -> Any:
        """Start the span of an exchange. `route` is an HTTP route's template, or `None` for a gRPC call."""

    async def follow(self, span: Any, exchange: Exchange, handling: Coroutine[Any, Any, None]) -> None:
        """Await the handler, and end the span."""


class Routes:
    """The route table of one listener. It caches the route of each path, so it must not change once it serves."""

    def __init__(
        self,
        limits: Limits,
        access: Access,
        root_path: str = "",
        protocols: Collection[ProtocolName] = BOTH_PROTOCOLS,
        tracing: Tracing | None = None,
    ) -> None:
        """`root_path` is the sub-path under which a proxy publishes these routes."""
        self._root_path = _encoded_root_path(root_path)
        self._protocols = protocols
        self._tracing = tracing
        self._middleware: list[Middleware] = []
        #: Whether this listener or its middleware refuses any request that `access` allows.
        self._is_restricted = set(protocols) != set(BOTH_PROTOCOLS)
        self._prepares_every_request = False
        self.limits = limits
        self._max_small_bytes = min(limits.max_request_bytes, MAX_COLUMNS_BYTES)
        self.access = access
        self._has_cors = bool(access.cors)
        self.http: list[Route] = []
        self.grpc: dict[bytes, tuple[grpc.Method, Level]] = {}
        self._resolve = functools.lru_cache(maxsize=512)(self._match)

    def add(
        self, method: str, template: str, handler: HttpHandler, level: Level = Level.API, refuse: OnError | None = None
    ) -> None:
        """`{name}` in a template matches one segment of a path. The first template that matches wins."""
        self.http.append(Route(method, template, handler, level, refuse))

    def add_grpc(
        self, name: str, handler: Callable[..., Any], level: Level = Level.API, *, served_as: str = ""
    ) -> None:
        """Serve the method `package.Service.Method` from `POOL`, with a handler that works on encoded messages."""
        descriptor = POOL.FindMethodByName(name)
        path = "/{}/{}".format(*(served_as or name).rsplit(".", 1))
        self.grpc[path.encode()] = grpc.Method(handler, descriptor.client_streaming, descriptor.server_streaming), level

    def add_unary(self, name: str, function: Callable[..., Any], level: Level = Level.API) -> None:
        """Serve a unary method. The function, which may be async, maps the request message to the response's fields.

        If the method is open to teams, the function also gets the client's `Team`.
        """
        is_for_teams = level in (Level.TEAM, Level.MODEL_PROBE)
        descriptor = POOL.FindMethodByName(name)
        request, response = (message_class(kind.full_name) for kind in (descriptor.input_type, descriptor.output_type))

        async def handler(data: Buffer, call: grpc.GrpcCall) -> list[bytes]:
            fields = function(parse(request, data), call.team) if is_for_teams else function(parse(request, data))
            return [response(**(fields if isinstance(fields, dict) else await fields)).SerializeToString()]

        self.add_grpc(name, handler, level)

    def add_middleware(self, middleware: Middleware) -> None:
        self._middleware.append(middleware)
        self._is_restricted |= type(middleware).check is not Middleware.check
        self._prepares_every_request |= middleware.prepares_every_request

    def must_prepare(self, request: Request) -> bool:
        """Return whether the request needs `prepare`, whatever its model."""
        has_extensions = request.tensor_extensions is not None or request.tensor_parameters is not None
        return has_extensions or self._prepares_every_request

    def prepare(self, request: Request, description: Description, headers: RequestHeaders) -> list[ResponseFilter]:
        """Pass a decoded request through the middleware, and return the filters to apply to its responses."""
        filters = [found for each in self._middleware if (found := each.prepare(request, description, headers))]
        if request.tensor_extensions is not None:
            raise Unsupported("this server supports neither shared memory nor classification")
        return filters

    def edit_metadata(self, fields: dict[str, Any], description: Description) -> None:
        for middleware in self._middleware:
            middleware.edit_metadata(fields, description)

    def edit_model_list(self, fields: dict[str, Any]) -> None:
        for middleware in self._middleware:
            middleware.edit_model_list(fields)

    def edit_status(self, fields: dict[str, Any], name: str, version: str) -> None:
        for middleware in self._middleware:
            middleware.edit_status(fields, name, version)

    def translate_generate_error(self, error: Error, description: Description) -> InvalidInput | None:
        translations = (each.translate_generate_error(error, description) for each in self._middleware)
        return next(filter(None, translations), None)

    def refuse_all(self, pattern: re.Pattern[str], error: Error) -> None:
        """Make routes fail with `error` if `pattern` matches their `METHOD TEMPLATE` or their gRPC path."""

        async def refuse(*_: object) -> None:
            raise type(error)(*error.args)

        for index, route in enumerate(self.http):
            if pattern.search(f"{route.method} {route.template}"):
                self.http[index] = Route(route.method, route.template, refuse, Level.TEAM)
        for path, (method, _) in self.grpc.items():
            if pattern.search(path.decode()):
                self.grpc[path] = (dataclasses.replace(method, handler=refuse), Level.TEAM)

    def __call__(self, exchange: Exchange) -> Handling:
        """Route a request and check its access."""
        if self._root_path:
            self._strip_root_path(exchange)
        headers, target = exchange.headers, exchange.target
        if b"x-request-id" in headers or _ROUTING_KEY in headers:
            request_id = headers.get(b"x-request-id", b"")[:200].decode("utf-8", "replace")
            exchange.context = RequestContext(request_id, None, headers.get(_ROUTING_KEY, b""))
        if self._has_cors and (preflight := self._apply_cors(exchange)) is not None:
            return preflight
        if (exchange.multiplexed or target in self.grpc) and grpc.is_grpc(exchange):
            return self._call_grpc(exchange)
        resolve = self._resolve if len(target) <= _MAX_CACHED_TARGET_BYTES else self._match
        route, arguments = resolve(exchange.method, target)
        try:
            if (team := self.access.check(headers, route.level)) is not None:
                exchange.context = replace(exchange.context or _NO_CONTEXT, team=team)
                if route.model_position is not None:
                    (team.admit if route.method in ("POST", "PUT") else team.require)(
                        str(arguments[route.model_position])
                    )
            if self._is_restricted:
                self._check_restrictions("http", route.template, exchange)
        except Error as error:
            return _refuse(exchange, error.with_traceback(None), route.refuse or grpc.refuse)
        if self._tracing is not None and route.template and exchange.method not in (b"GET", b"HEAD"):
            return _traced(self._tracing, exchange, route.template, _handle(route.handler, exchange, arguments))
        return route.handler(exchange, *arguments)

    def _call_grpc(self, exchange: Exchange) -> Coroutine[Any, Any, None]:
        method, level = self.grpc.get(exchange.target) or (None, Level.TEAM)
        try:
            if (team := self.access.check(exchange.headers, level)) is not None:
                exchange.context = replace(exchange.context or _NO_CONTEXT, team=team)
            if self._is_restricted:
                self._check_restrictions("grpc", exchange.target.decode("latin-1"), exchange)
            if method is None:
                raise Unsupported(f"there is no gRPC method {show(exchange.target.decode('latin-1'))}")
        except Error as error:
            return _refuse(exchange, error.with_traceback(None), functools.partial(grpc.refuse, method=method))
        limit = _MAX_PROBE_BYTES if level in _PROBE_LEVELS else self.limits.max_request_bytes
        handling = grpc.GrpcCall(exchange, limit).serve(method)
        if self._tracing is not None and level not in (*_PROBE_LEVELS, Level.RUNNER):
            return _traced(self._tracing, exchange, None, handling)
        return handling

    def _apply_cors(self, exchange: Exchange) -> Coroutine[Any, Any, None] | None:
        """Let an allowed page read the response. For a preflight, which has no key, return the handler."""
        headers, target = exchange.headers, exchange.target
        if b"origin" not in headers:
            return None
        asked = headers.get(cors.REQUESTED_METHOD) if exchange.method == b"OPTIONS" else None
        level = self.grpc[target][1] if target in self.grpc else self._match(asked or exchange.method, target)[0].level
        if self.access.is_cors_request(headers, level):
            exchange.extra_headers = self.access.cors.response_headers(headers[b"origin"])
        return None if asked is None else self._answer_preflight(exchange)

    async def _answer_preflight(self, exchange: Exchange) -> None:
        self.access.check(exchange.headers, Level.PROBE)
        if not exchange.extra_headers:
            raise Forbidden("a page from another origin may call only models")
        exchange.respond(200, cors.preflight_headers(exchange.headers))

    def prefix(self, exchange: Exchange) -> str:
        """Return the percent-encoded prefix that a client must put before a route's path. No header can change it."""
        return self._root_path + exchange.prefix

    def small_body(self, exchange: Exchange) -> Buffer | None:
        """Return the body if it is small, uncompressed and complete. Otherwise, await `read_body`."""
        if b"content-encoding" in exchange.headers:
            return None
        return exchange.body.read_whole(self._max_small_bytes)

    async def read_settings(self, exchange: Exchange) -> Buffer:
        """Read a body that holds no tensors or files. Its limit is low, since it is parsed on the event loop."""
        return await self.read_body(exchange, min(self.limits.max_request_bytes, _MAX_SETTINGS_BYTES))

    async def read_body(self, exchange: Exchange, limit: int | None = None) -> Buffer:
        """Return the whole body, decompressed. The content type is ignored, since clients send any type or none."""
        limit = limit or self.limits.max_request_bytes
        encoding = exchange.headers.get(b"content-encoding")
        if encoding is None or (encoding := encoding.strip().lower()) == b"identity":
            return await exchange.body.read_all(limit)
        compression.require_known(encoding)
        return await compression.decompress(await exchange.body.read_all(limit), encoding, limit)

    def _check_restrictions(self, protocol: ProtocolName, route: str, exchange: Exchange) -> None:
        """gRPC-Web arrives as HTTP, and must pass the checks of both protocols."""
        checked = BOTH_PROTOCOLS if protocol == "grpc" and grpc.is_web(exchange) else (protocol,)
        if checked[0] not in self._protocols:
            raise Forbidden(f"this port takes only {'gRPC' if checked[0] == 'http' else 'HTTP'}")
        for middleware in self._middleware:
            for each in checked:
                middleware.check(each, route, exchange.headers)

    def _strip_root_path(self, exchange: Exchange) -> None:
        """Remove the root path, which only some proxies strip. A target that already matches a route is kept."""
        target = exchange.target
        rest = target.removeprefix(self._root_path.encode())
        is_under_root = rest != target and rest[:1] in (b"", b"/", b"?")
        if is_under_root and target not in self.grpc and not self._match(exchange.method, target)[0].template:
            exchange.target = b"/" + rest.removeprefix(b"/")

    def _match(self, method: bytes, target: bytes) -> tuple[Route, Sequence[object]]:
        """Find the route. A miss gets a route too, so that a client without a key cannot learn which routes exist."""
        wanted = "GET" if method == b"HEAD" else method.decode("latin-1")
        text = target.partition(b"?")[0].decode(errors="replace")
        allowed: list[str] = []
        template = ""
        for route in self.http:
            if template in ("", route.template) and (match := _pattern(route.template).fullmatch(text)):
                template = route.template
                if route.method == wanted:
                    return route, tuple(map(unquote, match.groups()))
                allowed += {route.method} - {*allowed}
        miss = MethodNotAllowed(wanted, allowed) if allowed else NotFound(f"there is no route {show(text)}")
        return Route(wanted, "", _refuse, Level.TEAM), [miss]


@functools.lru_cache(maxsize=256)
def with_version(headers: Headers, version: str) -> Headers:
    """Add the header that names the version which has answered, for a body that has no field for it."""
    return (*headers, (b"inferry-model-version", version.encode()))


def respond_json(exchange: Exchange, value: object, status: int = 200) -> None:
    exchange.respond(status, JSON, [msgspec.json.encode(value)])


def _encoded_root_path(path: str) -> str:
    first, *segments = path.removesuffix("/").split("/")
    if first or {"", ".", ".."} & {*map(unquote, segments)} or not path.isprintable() or {"?", "#"} & {*path}:
        raise InvalidInput(f"--root-path: expected a path such as /inference, got {show(path)}")
    return "".join(f"/{quote(unquote(segment), safe='@:,+=')}" for segment in segments)


async def _handle(handler: HttpHandler, exchange: Exchange, arguments: Sequence[object]) -> None:
    await handler(exchange, *arguments)


def _traced(
    tracing: Tracing, exchange: Exchange, route: str | None, handling: Coroutine[Any, Any, None]
) -> Coroutine[Any, Any, None]:
    span = tracing.begin(exchange, route)
    exchange.context = replace(exchange.context or _NO_CONTEXT, span=span)
    return tracing.follow(span, exchange, handling)


@functools.cache
def _pattern(template: str) -> re.Pattern[str]:
    return re.compile(re.sub(r"\\{\w+\\}", "([^/]+)", re.escape(template)).replace(":", "(?::|%3[Aa])") + "/?")


async def _refuse(exchange: Exchange, error: Error, refuse: OnError = grpc.refuse) -> None:
    refuse(exchange, error)
