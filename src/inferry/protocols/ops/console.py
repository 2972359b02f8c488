"""The console: its page at `/`, its files, and the state that it polls. Only the state needs a key."""

import functools
import secrets
import time
from importlib import resources
from typing import Any

from inferry.core.about import __version__
from inferry.core.errors import NotFound, show
from inferry.core.signature import Signature
from inferry.engine.engine import Engine
from inferry.engine.snapshot import ModelSnapshot, ModelState, VersionSnapshot
from inferry.management import reports
from inferry.net.exchange import Exchange, Headers
from inferry.protocols import samples
from inferry.routing.access import Level
from inferry.routing.routes import Routes, respond_json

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
#: This id lets the page notice that the counters have restarted, or come from another replica.
_INSTANCE = secrets.token_hex(8)


def register(routes: Routes, engine: Engine) -> None:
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
        snapshot = engine.snapshot(exchange.team.may_see)
        about = {"version": __version__, "instance": _INSTANCE, "time": time.monotonic(), "ready": snapshot.is_ready}
        by_name = {name: _unloaded_model(name) for name in snapshot.unloaded_names}
        for model in snapshot.models:
            if model.name in by_name:  # It has been evicted or has failed, or it is loading.
                by_name[model.name] |= {"state": model.state, "error": model.failure}
            else:
                by_name[model.name] = _model(model)
        models = [by_name[name] for name in sorted(by_name)]
        respond_json(exchange, about | {"needs_key": routes.access.needs_key, "models": models})

    async def methods(exchange: Exchange, name: str, version: str) -> None:
        respond_json(exchange, list(map(_method, engine.describe(name, version).description.signatures.values())))

    async def load(exchange: Exchange, name: str) -> None:
        await engine.ensure_loaded(name)
        respond_json(exchange, {})

    routes.add("GET", "/", root, Level.PROBE)
    routes.add("GET", "/console/files/{file}", file, Level.PROBE)
    routes.add("GET", "/console/state", state, Level.TEAM)
    routes.add("GET", "/console/models/{name}/{version}", methods, Level.TEAM)
    routes.add("POST", "/console/models/{name}", load, Level.TEAM)


@functools.cache
def _files() -> dict[str, tuple[bytes, bytes]]:
    """Return each file's content type and content. A client's name is only looked up here, never used as a path."""
    found = {entry.name: entry for entry in (resources.files("inferry") / "console").iterdir()}
    kinds = {name: _CONTENT_TYPES.get(name.rpartition(".")[2]) for name in found}
    return {name: (kind, found[name].read_bytes()) for name, kind in kinds.items() if kind}


def _model(model: ModelSnapshot) -> dict[str, Any]:
    """The model's settings are left out, since they may hold secrets that only the admin key may read."""
    report = reports.of_model(model.name, model, [])
    shown = {key: getattr(report, key) for key in ("name", "state", "version", "runtime", "error", "signatures")}
    return shown | {"workers": report.workers, "versions": list(map(_version, model.serving))}


def _unloaded_model(name: str) -> dict[str, Any]:
    """Describe a model that a request would load."""
    empty = {"version": "", "runtime": "", "error": "", "signatures": [], "workers": [], "versions": []}
    return {"name": name, "state": ModelState.UNLOADED, "loads_on_demand": True, **empty}


def _version(version: VersionSnapshot) -> dict[str, Any]:
    counts = version.statistics
    histograms = {"total": counts.total, "queue": counts.queue, "model": counts.compute, "batch": counts.batch_sizes}
    return {
        "version": version.spec.version,
        "ready": version.passes_probe,
        "outcomes": counts.outcomes,
        "queued": version.queued_count,
        "streams": version.stream_count,
        **{name: {"bounds": it.bounds, "counts": it.counts.tolist(), "sum": it.sum} for name, it in histograms.items()},
    }


def _method(signature: Signature) -> dict[str, Any]:
    """Describe a method. Its sample maps each input's name to one row's value, or to a whole tensor."""
    sample: dict[str, Any] = {}
    for field in signature.all_inputs:
        if samples.sample_size(alone := Signature(signature.method, (field,), ())) <= _MAX_SAMPLE_VALUES:
            sample |= samples.sample_generate_body(alone)
    about = {"name": signature.name, "summary": str(signature), "is_guess": samples.is_guess(signature)}
    return about | {"signature": signature, "sample": sample}
