"""The console: its page at `/`, its files, and the state that it polls. The page and its files need no key."""

import functools
import secrets
from importlib import resources
from typing import Any

from inferry.core.about import __version__
from inferry.core.errors import NotFound, show
from inferry.core.signature import Signature
from inferry.net.exchange import Exchange, Headers
from inferry.protocols import samples
from inferry.protocols.console import previews
from inferry.protocols.console.state import ConsoleState, Viewer
from inferry.protocols.plugin import Plugin, ServerContext
from inferry.routing.access import Level
from inferry.routing.routes import Routes, respond_json
from inferry.telemetry.activity import ActivityRecorder
from inferry.wire.forms import read_query

_CONTENT_TYPES = {"html": b"text/html", "css": b"text/css", "js": b"text/javascript", "svg": b"image/svg+xml"}
_PAGE_HEADERS: Headers = (
    (
        b"content-security-policy",
        b"default-src 'none'; script-src 'self'; style-src 'self'; connect-src 'self'; img-src 'self' blob: data:; "
        b"media-src blob:; base-uri 'self'; form-action 'none'; frame-ancestors 'none'",
    ),
    (b"x-content-type-options", b"nosniff"),
    (b"cache-control", b"no-cache"),
    (b"vary", b"accept"),
)
#: The page itself generates any sample that has more values than this.
_MAX_SAMPLE_VALUES = 4096
#: This id lets the page notice that the server has restarted, and so may have other signatures.
_INSTANCE = secrets.token_hex(8)


class ConsolePlugin(Plugin):
    """Serves the console. `batch.console` adds the route that scores a file."""

    def __init__(self, server: ServerContext) -> None:
        super().__init__(server)
        self._activity = ActivityRecorder(server.engine)
        self._state = ConsoleState(server, self._activity)

    def start(self) -> None:
        self.server.engine.spawn(self._activity.run())

    def add_routes(self, routes: Routes) -> None:
        engine, access = self.server.engine, routes.access
        is_managed = access.has_admin_key and not self.server.options.is_replica

        async def root(exchange: Exchange) -> None:
            """KServe's clients use this route as a liveness probe."""
            if b"text/html" in exchange.headers.get(b"accept", b""):
                await file(exchange, "index.html")
            else:
                respond_json(exchange, {"status": "alive"})

        async def file(exchange: Exchange, name: str) -> None:
            if (found := _files().get(name)) is None:
                raise NotFound(f"the console has no file {show(name)}")
            kind, content = found
            if name == "index.html" and (prefix := routes.prefix(exchange)):
                # The page's links are relative, and its own address may lack the final slash.
                content = content.replace(b"<head>", f'<head>\n  <base href="{prefix}/">'.encode(), 1)
            exchange.respond(200, ((b"content-type", kind + b"; charset=utf-8"), *_PAGE_HEADERS), [content])

        async def state(exchange: Exchange) -> None:
            is_admin = is_managed and access.allows(exchange.headers, Level.ADMIN)
            # Whoever may turn on the request log may read errors, unless that is anyone on the network.
            reads_errors = access.allows(exchange.headers, Level.TUNE) and (access.has_keys or access.is_local)
            models = await self._state.describe(Viewer(exchange.team, is_admin, reads_errors), query_of(exchange))
            about = {"version": __version__, "instance": _INSTANCE, "ready": engine.ready}
            about["is_on_demand"] = self.server.options.on_demand
            keys = {"needs_key": access.needs_key, "is_managed": is_managed, "is_admin": is_admin}
            respond_json(exchange, about | keys | models)

        async def methods(exchange: Exchange, name: str, version: str) -> None:
            respond_json(exchange, list(map(_method, engine.describe(name, version).description.signatures.values())))

        async def load(exchange: Exchange, name: str) -> None:
            await engine.ensure_loaded(name)
            respond_json(exchange, {})

        async def preview(exchange: Exchange, name: str) -> None:
            engine.require_model(name, "")
            body = await routes.read_body(exchange)
            png = await engine.offload.decode(len(body), previews.to_png, body)
            exchange.respond(200, ((b"content-type", b"image/png"),), [png])

        routes.add("GET", "/", root, Level.PROBE)
        routes.add("GET", "/console/files/{file}", file, Level.PROBE)
        routes.add("GET", "/console/state", state, Level.TEAM)
        routes.add("GET", "/console/models/{name}/{version}", methods, Level.TEAM)
        routes.add("POST", "/console/models/{name}", load, Level.TEAM)
        routes.add("POST", "/console/previews/{name}", preview, Level.TEAM)


def query_of(exchange: Exchange) -> dict[str, str]:
    return {name: value.decode(errors="replace") for name, value in read_query(exchange.target.partition(b"?")[2])}


@functools.cache
def _files() -> dict[str, tuple[bytes, bytes]]:
    """Return each file's content type and content. A client's name is only looked up here, never used as a path."""
    found = {entry.name: entry for entry in (resources.files("inferry") / "console").iterdir()}
    kinds = {name: _CONTENT_TYPES.get(name.rpartition(".")[2]) for name in found}
    return {name: (kind, found[name].read_bytes()) for name, kind in kinds.items() if kind}


def _method(signature: Signature) -> dict[str, Any]:
    """Describe a method. Its sample maps each input's name to one row's value, or to a whole tensor."""
    sample: dict[str, Any] = {}
    for field in signature.all_inputs:
        if samples.sample_size(alone := Signature(signature.method, (field,), ())) <= _MAX_SAMPLE_VALUES:
            sample |= samples.sample_generate_body(alone)
    about = {"name": signature.name, "summary": str(signature), "is_guess": samples.is_guess(signature)}
    return about | {"signature": signature, "sample": sample}
