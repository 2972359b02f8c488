"""The table of every HTTP route and gRPC method, and the handler that every exchange goes through."""

import dataclasses
import functools
import re
from collections.abc import Callable, Collection, Coroutine, Sequence
from typing import Any, Protocol
from urllib.parse import quote, unquote

import msgspec

from inferry.core.errors import Error, Forbidden, InvalidInput, NotFound, Unsupported, show
from inferry.core.memo import remember
from inferry.core.request import Request
from inferry.core.request_context import RequestContext
from inferry.core.signature import Description
from inferry.core.tensors import Buffer
from inferry.net import compression, grpc
from inferry.net.exchange import JSON, Exchange
from inferry.net.limits import Limits
from inferry.net.status import MethodNotAllowed
from inferry.routing.access import Access, Level
from inferry.routing.middleware import BOTH_PROTOCOLS, Middleware, ProtocolName, RequestHeaders, ResponseFilter
from inferry.wire.protobuf import POOL, message_class, parse

#: A handler receives the exchange, followed by the values of its template's fields in order.
HttpHandler = Callable[..., Coroutine[Any, Any, None]]
OnError = Callable[[Exchange, Error], None]
_MAX_CACHED_TARGET_BYTES = 1024
#: Probes need no key, so their messages must be too small to use up the memory for bodies.
_MAX_PROBE_BYTES = 16 * 1024
_MAX_SETTINGS_BYTES = 512 * 1024


@dataclasses.dataclass(frozen=True)
class Route:
    """One HTTP route: a method and a path template, with its handler and the key that it needs."""

    method: str
    template: str
    handler: HttpHandler
    level: Level
    #: Sends the error to a client that is denied access, for a protocol that has its own error format.
    refuse: OnError | None = None


class Tracing(Protocol):
    """The part of the tracer that the route table uses."""

    def begin(self, exchange: Exchange, route: str | None) -> Any:
        """Start the span of an exchange. `route` is an HTTP route's template, or `None` for a gRPC call."""

    async def follow(self, span: Any, exchange: Exchange, handling: Coroutine[Any, Any, None]) -> None:
        """Await the handler, and end the span."""


class Routes:
    """The route table of one listener. Access decisions are cached, so it must not change after the first request."""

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
        #: Unless this is set, a request without tensor extensions may skip `prepare`.
        self.prepares_every_request = False
        self.limits = limits
        self.access = access
        self.http: list[Route] = []
        self.grpc: dict[bytes, tuple[grpc.Method, Level]] = {}
        self._resolve = functools.lru_cache(maxsize=512)(self._match)
        #: By the `headers_key` of a request that was admitted, the handler and its arguments after the exchange.
        self._admitted: dict[object, tuple[HttpHandler, tuple[object, ...]]] = {}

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

    def add_unary(self, name: str, function: Callable[[Any], Any], level: Level = Level.API) -> None:
        """Serve a unary method. The function, which may be async, maps the request message to the response's fields."""
        descriptor = POOL.FindMethodByName(name)
        request, response = (message_class(kind.full_name) for kind in (descriptor.input_type, descriptor.output_type))

        async def handler(data: Buffer, call: grpc.GrpcCall) -> list[bytes]:
            fields = function(parse(request, data))
            return [response(**(fields if isinstance(fields, dict) else await fields)).SerializeToString()]

        self.add_grpc(name, handler, level)

    def add_middleware(self, middleware: Middleware) -> None:
        self._middleware.append(middleware)
        self.prepares_every_request |= middleware.prepares_every_request

    def prepare(self, request: Request, description: Description, headers: RequestHeaders) -> list[ResponseFilter]:
        """Pass a decoded request through the middleware, and return the filters to apply to its responses."""
        filters = [found for each in self._middleware if (found := each.prepare(request, description, headers))]
        if request.tensor_extensions is not None:
            raise Unsupported("this server supports neither shared memory nor classification")
        return filters

    def translate_generate_error(self, error: Error, description: Description) -> InvalidInput | None:
        translations = (each.translate_generate_error(error, description) for each in self._middleware)
        return next(filter(None, translations), None)

    def refuse_all(self, pattern: re.Pattern[str], error: Error) -> None:
        """Make routes fail with `error` if `pattern` matches their `METHOD TEMPLATE` or their gRPC path."""

        async def refuse(*_: object) -> None:
            raise type(error)(*error.args)

        for index, route in enumerate(self.http):
            if pattern.search(f"{route.method} {route.template}"):
                self.http[index] = Route(route.method, route.template, refuse, Level.API)
        for path, (method, _) in self.grpc.items():
            if pattern.search(path.decode()):
                self.grpc[path] = (dataclasses.replace(method, handler=refuse), Level.API)

    def __call__(self, exchange: Exchange) -> Coroutine[Any, Any, None]:
        """Route a request and check its access. Both depend only on the headers, so the result is cached."""
        if (cached := self._admitted.get(exchange.headers_key)) is not None:
            return cached[0](exchange, *cached[1])
        route = method = None
        if self._root_path:
            self._strip_root_path(exchange)
        if b"x-request-id" in exchange.headers:
            exchange.context = RequestContext(exchange.headers[b"x-request-id"][:200].decode(errors="replace"))
        try:
            if not ((exchange.multiplexed or exchange.target in self.grpc) and grpc.is_grpc(exchange)):
                resolve = self._resolve if len(exchange.target) <= _MAX_CACHED_TARGET_BYTES else self._match
                route, arguments = resolve(exchange.method, exchange.target)
                self.access.check(exchange.headers, route.level)
                self._check_middleware("http", route.template, exchange)
                handler, is_traceable = route.handler, bool(route.template) and exchange.method not in (b"GET", b"HEAD")
            else:
                method, level = self.grpc.get(exchange.target) or (None, Level.API)
                self.access.check(exchange.headers, level)
                self._check_middleware("grpc", exchange.target.decode("latin-1"), exchange)
                if method is None:
                    raise Unsupported(f"there is no gRPC method {show(exchange.target.decode('latin-1'))}")
                arguments = (method, _MAX_PROBE_BYTES if level is Level.PROBE else self.limits.max_request_bytes)
                handler, is_traceable = _serve_grpc, level not in (Level.PROBE, Level.RUNNER)
        except Error as error:
            refuse = (route and route.refuse) or functools.partial(grpc.refuse, method=method)
            return _refuse(exchange, error.with_traceback(None), refuse)
        if self._tracing is not None and is_traceable:
            return _traced(self._tracing, exchange, route.template if route else None, handler(exchange, *arguments))
        if exchange.headers_key is not None and exchange.context is None:
            remember(self._admitted, exchange.headers_key, (handler, tuple(arguments)))
        return handler(exchange, *arguments)

    def prefix(self, exchange: Exchange) -> str:
        """Return the percent-encoded prefix that a client must put before a route's path. No header can change it."""
        return self._root_path + exchange.prefix

    def small_body(self, exchange: Exchange) -> Buffer | None:
        """Return the body if it is available without awaiting `read_body`, as the body of a small request is."""
        if b"content-encoding" in exchange.headers:
            return None
        return exchange.body.read_whole(self.limits.max_request_bytes)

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

    def _check_middleware(self, protocol: ProtocolName, route: str, exchange: Exchange) -> None:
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
                    return route, [unquote(field) for field in match.groups()]
                allowed += {route.method} - {*allowed}
        miss = MethodNotAllowed(wanted, allowed) if allowed else NotFound(f"there is no route {show(text)}")
        return Route(wanted, "", _refuse, Level.API), [miss]


def respond_json(exchange: Exchange, value: object, status: int = 200) -> None:
    exchange.respond(status, JSON, [msgspec.json.encode(value)])


def _encoded_root_path(path: str) -> str:
    first, *segments = path.removesuffix("/").split("/")
    if first or {"", ".", ".."} & {*map(unquote, segments)} or not path.isprintable() or {"?", "#"} & {*path}:
        raise InvalidInput(f"--root-path: expected a path such as /inference, got {show(path)}")
    return "".join(f"/{quote(unquote(segment), safe='@:,+=')}" for segment in segments)


def _serve_grpc(exchange: Exchange, method: grpc.Method, limit: int) -> Coroutine[Any, Any, None]:
    return grpc.GrpcCall(exchange, limit).serve(method)


def _traced(
    tracing: Tracing, exchange: Exchange, route: str | None, handling: Coroutine[Any, Any, None]
) -> Coroutine[Any, Any, None]:
    span = tracing.begin(exchange, route)
    exchange.context = RequestContext(exchange.context.request_id if exchange.context else "", span)
    return tracing.follow(span, exchange, handling)


@functools.cache
def _pattern(template: str) -> re.Pattern[str]:
    return re.compile(re.sub(r"\\{\w+\\}", "([^/]+)", re.escape(template)).replace(":", "(?::|%3[Aa])") + "/?")


async def _refuse(exchange: Exchange, error: Error, refuse: OnError = grpc.refuse) -> None:
    refuse(exchange, error)
