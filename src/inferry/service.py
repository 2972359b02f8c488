"""Puts the engine, the protocols and the listener together. The command and the embedded server both run one."""

import asyncio
import dataclasses
import os
import re
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple

from inferry.core.descriptors import budget
from inferry.core.errors import InvalidInput, show
from inferry.core.logs import logger
from inferry.core.settings import DEVICE_PATTERN
from inferry.engine.control import TritonControl
from inferry.engine.engine import Engine
from inferry.engine.jobs import MAX_BYTES, TTL_S, Jobs
from inferry.engine.management import ModelManager
from inferry.engine.staffing import WorkerManager
from inferry.engine.triton_traces import Tracer
from inferry.engine.version import DRAIN_TIMEOUT_S
from inferry.engine.watch import Watcher
from inferry.fetch import UrlFetcher
from inferry.net import tls
from inferry.net.limits import BodyMemory, Limits
from inferry.net.listener import Listener
from inferry.net.session import Site
from inferry.protocols import (
    admin,
    admin_bundles,
    console,
    generate,
    graphpipe,
    grpc_health,
    grpc_reflection,
    inference_grpc,
    inference_http,
    instances,
    jobs,
    metrics,
    openapi,
    replicas,
    triton_reports,
    triton_repository,
    triton_settings,
)
from inferry.protocols.access import Access, require_authentication
from inferry.protocols.clarifai import routes as clarifai
from inferry.protocols.extensions import Extensions
from inferry.protocols.regions import Regions
from inferry.protocols.restrictions import Gate
from inferry.protocols.routes import Routes
from inferry.repository import store
from inferry.repository.catalog import Catalog, Plan
from inferry.repository.triton import Reading

if TYPE_CHECKING:
    from inferry.telemetry import Telemetry

#: The bodies being read at one time may add up to this many of the largest, and at least to the floor.
_LARGEST_BODIES_AT_ONCE = 4
_BODY_MEMORY_FLOOR = 64 << 20


class Addresses(NamedTuple):
    """Where a server listens, as URLs such as `http://127.0.0.1:8000` and `grpc://127.0.0.1:8001`."""

    http: str
    grpc: str


@dataclasses.dataclass(frozen=True)
class TritonNetwork:
    """What Triton's flags add to `Network`."""

    #: In the server's metadata.
    name: str = "inferry"
    #: In the place of `host`, by `http`, `grpc` and `metrics`.
    hosts: Mapping[str, str] = dataclasses.field(default_factory=dict)
    metrics_port: int | None = None
    #: Those of the three whose ports other processes may listen on too.
    reused: Collection[str] = ()
    #: The certificate, its key and the clients' authority, for the gRPC port alone.
    grpc_tls: tuple[tls.File | None, tls.File | None, tls.File | None] | None = None
    gate: Gate | None = None
    forwarded: tuple[Callable[[bytes], bool] | None, Callable[[bytes], bool] | None] = (None, None)
    shares_memory: bool = False


@dataclasses.dataclass(frozen=True)
class Network:
    """Where to listen and whom to let in. The keys come from the environment."""

    host: str
    http_port: int
    grpc_port: int
    allow_hosts: Sequence[str] = ()
    tls_cert: tls.File | None = None
    tls_key: tls.File | None = None
    tls_client_ca: tls.File | None = None
    limits: Limits = dataclasses.field(default_factory=Limits)
    triton: TritonNetwork = dataclasses.field(default_factory=TritonNetwork)
    #: Whether a port beyond loopback may be opened with neither the API key nor mutual TLS.
    allow_anonymous: bool = False
    #: The sub-path under which a proxy publishes the server.
    root_path: str = ""


@dataclasses.dataclass(frozen=True)
class Policy:
    """Which models are loaded, and how they and their jobs are kept."""

    #: For the models whose settings name none.
    device: str | None = None
    url_hosts: Sequence[str] = ()
    max_download_bytes: int = Limits.max_request_bytes
    watch: bool = False
    #: In explicit mode, the models to start with, where `*` is all. `None` is the usual mode.
    load_models: Sequence[str] | None = None
    #: Picks the one model that is wanted. Those that it calls are loaded when it does.
    only: Callable[[Catalog], Mapping[str, Plan]] | None = None
    #: Whether someone can add and mend models while the server runs, so that it may start with none.
    administered: bool = False
    state_dir: Path | None = None
    job_ttl_s: float = TTL_S
    max_jobs_bytes: int = MAX_BYTES
    max_bundle_bytes: int = store.MAX_BYTES
    reading: Reading = dataclasses.field(default_factory=Reading)
    watch_interval_s: float | None = None
    #: Whether one model that fails at the start ends the server. `None`: only if all do, and nobody can mend that.
    exit_on_error: bool | None = None
    #: See `Engine.ready`.
    strict_readiness: bool | None = None
    drain_timeout_s: float = DRAIN_TIMEOUT_S
    cache_bytes: int = 0
    debug: bool = False
    log_requests: bool = False
    #: Whether it is one of several behind one address, so that nothing may last from one request to the next.
    is_replica: bool = False
    #: For the workers to share. `None` is all that the process may use.
    cpus: int | None = None
    trace_file: str = ""
    trace_settings: Mapping[str, Any] | None = None

    @property
    def is_managed(self) -> bool:
        return self.administered or self.watch or self.load_models is not None or self.exit_on_error is False


class Service:
    def __init__(self, paths: Iterable[str | os.PathLike[str]], policy: Policy) -> None:
        if policy.device is not None and not re.fullmatch(DEVICE_PATTERN, policy.device):
            raise InvalidInput(f"device: expected cpu, mps, cuda or cuda:N, got {show(policy.device)}")
        catalog = Catalog(paths, device=policy.device, state_dir=policy.state_dir, reading=policy.reading)
        may_be_empty = policy.is_managed or policy.exit_on_error is not None
        plans = policy.only(catalog) if policy.only else catalog.survey(policy.load_models, may_be_empty=may_be_empty)
        fetcher, tracer = (
            UrlFetcher(policy.url_hosts, policy.max_download_bytes),
            Tracer(policy.trace_file, policy.trace_settings),
        )
        self._telemetry = _telemetry()
        self.engine = Engine(
            catalog,
            plans,
            fetcher,
            strict=policy.strict_readiness,
            drain_timeout_s=policy.drain_timeout_s,
            offload_bytes=_body_memory(policy.max_download_bytes),
            keeps_copies=policy.only is None,
            cache_bytes=policy.cache_bytes,
            tracer=tracer,
            debug=policy.debug,
            observers=[self._telemetry.ended] if self._telemetry else [],
            logs_requests=policy.log_requests,
            is_replica=policy.is_replica,
            cpus=policy.cpus,
        )
        self.engine.loads_callees = policy.only is not None
        if policy.load_models is not None:
            self.engine.control = TritonControl(self.engine)
        self.jobs = Jobs(self.engine, policy.state_dir, policy.job_ttl_s, policy.max_jobs_bytes)
        self._clarifai = clarifai.Gateway(self.engine)
        self._policy = policy
        self._listeners: list[Listener] = []
        self._watching: asyncio.Task[None] | None = None

    async def start(self) -> None:
        """Load the models. Raises `LoadError` if none can serve, and nobody could mend that."""
        if self._policy.watch:
            watcher = Watcher(
                self.engine, loads_new=self._policy.load_models is None, interval_s=self._policy.watch_interval_s
            )
            self._watching = self.engine.spawn(watcher.run())
        self.jobs.resume()
        await self.engine.start(managed=self._policy.is_managed, all_or_none=bool(self._policy.exit_on_error))

    def routes(
        self, network: Network, access: Access, extensions: Extensions | None = None, gate: Gate | None = None
    ) -> Routes:
        engine, routes = self.engine, Routes(network.limits, access, extensions, gate, network.root_path)
        routes.tracing = self._telemetry
        models = ModelManager(engine, self._policy.max_bundle_bytes)
        triton_reports.register(routes, engine)
        inference_http.register(routes, engine, network.triton.name)
        inference_grpc.register(routes, engine, network.triton.name)
        for protocol in (generate, instances, console, openapi, graphpipe, grpc_health, triton_settings, metrics):
            protocol.register(routes, engine)
        clarifai.register(routes, self._clarifai)
        jobs.register(routes, engine, self.jobs)
        triton_repository.register(routes, engine, models, TritonControl(engine))
        admin.register(routes, models, WorkerManager(engine), engine.offload)
        admin_bundles.register(routes, models)
        grpc_reflection.register(routes)
        if self._policy.is_replica:
            replicas.withhold(routes)
        return routes

    def hosted_site(self, address: str, allow_hosts: Sequence[str]) -> Site:
        """For another program's listener on that address."""
        network = Network(address, 0, 0)
        return Site(self.routes(network, Access(address, allow_hosts)), network.limits, self._memory(network.limits))

    def _memory(self, limits: Limits) -> BodyMemory:
        return BodyMemory(self.engine.arena.allocate, _body_memory(limits.max_request_bytes))

    async def listen(self, network: Network) -> Addresses:
        """Both ports speak both protocols, so they may be the same one. One that is turned off has no URL.

        Where Triton's flags guard the two differently, each keeps to its own, or it would be a way round the other's.
        """
        limits, triton, allocate = network.limits, network.triton, self.engine.arena.allocate
        memory = self._memory(limits)
        regions, usual_tls = (
            Regions(allowed=triton.shares_memory),
            (network.tls_cert, network.tls_key, network.tls_client_ca),
        )
        gate, hosts = (
            triton.gate or Gate({}, {}),
            dict.fromkeys(("http", "grpc", "metrics"), network.host) | {**triton.hosts},
        )
        alike = hosts["http"] == hosts["grpc"] and not triton.grpc_tls
        shared = alike and gate.allows_http and network.grpc_port == network.http_port != 0
        together = shared or (alike and triton.gate is None)
        listeners: dict[str, Listener] = {}
        tls_files = {"http": usual_tls, "grpc": triton.grpc_tls or usual_tls, "metrics": usual_tls}
        opened = {"http": gate.allows_http, "grpc": gate.allows_grpc, "metrics": triton.metrics_port is not None}
        for role, (_, _, client_ca) in tls_files.items():  # Every port is checked before the first is opened.
            if opened[role] and not network.allow_anonymous:
                require_authentication(hosts[role], role, mutual_tls=client_ca is not None)

        def listener_for(role: str) -> Listener:
            host = hosts[role]
            access = Access(host, network.allow_hosts, explicit=self._policy.load_models is not None)
            if role == "metrics":
                metrics.register(routes := Routes(limits, access), self.engine)
            else:
                extensions = Extensions(regions, triton.forwarded, allocate, limits.max_request_bytes, access.has_keys)
                routes = self.routes(network, access, extensions, triton.gate if together else gate.only(role))
            return Listener(Site(routes, limits, memory))

        async def open_port(role: str, port: int) -> str:
            host, owner = hosts[role], "http" if together and role == "grpc" else role
            context = tls.server_context(*tls_files[role])
            if owner not in listeners:
                listeners[owner] = listener_for(owner)
            port = await listeners[owner].listen(host, port, context, reuse=role in triton.reused)
            return f"{'s' if context else ''}://{f'[{host}]' if ':' in host else host}:{port}"

        try:
            http = grpc = ""
            if gate.allows_http:
                http = await open_port("http", network.http_port)
            if gate.allows_grpc:
                grpc = http if shared else await open_port("grpc", network.grpc_port)
            if triton.metrics_port is not None:
                logger.info("metrics are at http%s/metrics", await open_port("metrics", triton.metrics_port))
        except BaseException:
            for listener in listeners.values():
                listener.abort()
            raise
        self._listeners += listeners.values()
        if budget.max_connections < limits.max_connections:
            logger.info("the limit on open files (ulimit -n) leaves room for %d connections", budget.max_connections)
        return Addresses(http and f"http{http}", grpc and f"grpc{grpc}")

    async def stop(self, grace_s: float = 0) -> None:
        """Report unready, keep serving for `grace_s`, answer all that was accepted, and close the models.

        Cancelling this drops the connections and kills the workers.
        """
        self.engine.in_service = False
        if self._watching is not None:
            self._watching.cancel()
        try:
            await asyncio.sleep(grace_s)
            self.jobs.stop()
            self.engine.wind_down()
            await self._clarifai.see_off_runners()
            await asyncio.gather(*(listener.drain(self._policy.drain_timeout_s) for listener in self._listeners))
            await self.jobs.drain()
            await self.engine.drain()
        finally:
            for listener in self._listeners:
                listener.abort()
            await self.engine.kill()
            self.jobs.close()
            if self._telemetry is not None:
                await asyncio.to_thread(self._telemetry.close)


def _body_memory(largest: int) -> int:
    return max(_LARGEST_BODIES_AT_ONCE * largest, _BODY_MEMORY_FLOOR)


def _telemetry() -> "Telemetry | None":
    """Platforms set these variables for every container, so a missing extra does not stop the server."""
    variables = ("OTEL_TRACES_EXPORTER", "OTEL_EXPORTER_OTLP_TRACES_ENDPOINT", "OTEL_EXPORTER_OTLP_ENDPOINT")
    wanted = next(filter(None, map(os.environ.get, variables)), "none").strip() != "none"
    if not wanted or os.environ.get("OTEL_SDK_DISABLED", "").strip().lower() == "true":
        return None
    try:
        from inferry.telemetry import Telemetry
    except ModuleNotFoundError:
        logger.warning("OTEL_* variables are set, but traces need more packages; run: pip install 'inferry[otel]'")
        return None
    return Telemetry()
