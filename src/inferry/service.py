"""Assembles a server from the engine, its services, the plug-ins and the listeners."""

import asyncio
import os
import pkgutil
import re
from collections.abc import Collection, Iterable, Mapping, Sequence
from typing import TYPE_CHECKING, NamedTuple

from inferry.core.descriptors import budget
from inferry.core.errors import InvalidInput, Unsupported, show
from inferry.core.logs import logger
from inferry.core.settings import API_KEY_VARIABLE, DEVICE_PATTERN
from inferry.engine.engine import Engine
from inferry.engine.options import EngineOptions
from inferry.jobs.manager import JobManager
from inferry.management.models import ModelManager
from inferry.management.watcher import Watcher
from inferry.net import tls
from inferry.net.fetch import UrlFetcher
from inferry.net.limits import BodyMemory, Limits
from inferry.net.listener import Listener
from inferry.net.session import ListenerContext
from inferry.options import NetworkOptions, ServerOptions
from inferry.protocols.ops.routes import add_metrics_route
from inferry.protocols.plugin import ACROSS_REPLICAS, Plugin, ServerContext
from inferry.repository.repository import LoadPlan, ModelRepository, Unreadable
from inferry.routing.access import Access, require_authentication
from inferry.routing.keys_file import KeysFile
from inferry.routing.middleware import BOTH_PROTOCOLS, ProtocolName
from inferry.routing.routes import Routes
from inferry.telemetry.prediction_log import PredictionLog

if TYPE_CHECKING:
    from inferry.telemetry.tracing import OpenTelemetryTracing

#: The first route that matches wins. Triton comes first because `/v2/models/stats` would match a model's route.
PLUGINS = (
    "inferry.compat.triton.plugin:TritonPlugin",
    "inferry.protocols.v2.routes:V2Plugin",
    "inferry.protocols.v1.routes:V1Plugin",
    "inferry.protocols.openai.routes:OpenAIPlugin",
    "inferry.protocols.ops.routes:OpsPlugin",
    "inferry.protocols.console.routes:ConsolePlugin",
    "inferry.batch.console:FileScoringPlugin",
    "inferry.compat.graphpipe.routes:GraphPipePlugin",
    "inferry.compat.clarifai.routes:ClarifaiPlugin",
    "inferry.compat.mlflow.routes:MLflowPlugin",
    "inferry.compat.mlserver.routes:MLServerPlugin",
    "inferry.compat.tensorflow_serving.routes:TensorFlowServingPlugin",
    "inferry.protocols.jobs.routes:JobsPlugin",
    "inferry.protocols.admin.routes:AdminPlugin",
)
#: The request bodies in memory may add up to this many of the largest size, and at least to the minimum.
_LARGEST_BODIES_AT_ONCE = 4
_MIN_BODY_MEMORY = 64 << 20


class Addresses(NamedTuple):
    """Where a server listens, as URLs such as `http://127.0.0.1:8000` and `grpc://127.0.0.1:8001`."""

    http: str
    grpc: str


class InitialModels(NamedTuple):
    """A server's repository, the names of the models in it, and the plans of those to load at the start."""

    repository: ModelRepository
    names: Collection[str]
    plans: Mapping[str, LoadPlan | Unreadable]


def read_models(paths: Iterable[str | os.PathLike[str]], options: ServerOptions) -> InitialModels:
    """Read what a server starts with. This blocks, for long if models have to be downloaded."""
    if options.device is not None and not re.fullmatch(DEVICE_PATTERN, options.device):
        raise InvalidInput(f"device: expected cpu, mps, cuda or cuda:N, got {show(options.device)}")
    repository = ModelRepository(
        paths,
        device=options.device,
        state_dir=options.state_dir,
        folder_only_paths=options.folder_only_paths,
        layouts=options.layouts,
        cache_dir=options.cache_dir,
        max_cache_bytes=options.max_cache_bytes,
    )
    if options.select_model is not None:
        return InitialModels(repository, (), options.select_model(repository))
    found = repository.initial_scan(may_be_empty=options.is_managed or options.exit_on_error is not None)
    repository.require_found(found, options.preloaded_models)
    plans = repository.initial_plans(found, () if options.on_demand else options.load_models)
    return InitialModels(repository, list(found), plans)


class Service:
    """One running server. The `serve` command and the embedded server each own one."""

    def __init__(self, models: InitialModels, options: ServerOptions) -> None:
        repository, select = models.repository, options.select_model
        self._teams = None if options.keys_file is None else KeysFile(options.keys_file)
        engine_options = EngineOptions(
            strict_readiness=options.strict_readiness,
            drain_timeout_s=options.drain_timeout_s,
            keeps_last_good_copies=select is None,
            loads_called_models=select is not None,
            offload_bytes=_body_memory_bytes(options.max_download_bytes),
            debug=options.debug,
            logs_requests=options.log_requests,
            cpus=options.cpus,
            # A program that serves one model, such as a batch run, has nothing to share a worker with.
            shared_workers=0 if select else options.shared_workers,
            on_demand=options.on_demand,
            max_memory_bytes=options.max_memory_bytes,
            suggests_names=self._teams is None,
            installs_requirements=options.install_requirements,
        )
        engine = self.engine = Engine(
            repository, UrlFetcher(options.url_hosts, options.max_download_bytes), engine_options
        )
        self.jobs = JobManager(engine, options.state_dir, options.job_ttl_s, options.max_jobs_bytes)
        self._options = options
        self._context = ServerContext(engine, ModelManager(engine, options.max_bundle_bytes), self.jobs, options)
        try:
            if options.prediction_log is not None:
                self._context.prediction_log = PredictionLog(options.prediction_log, engine.reaper)
                engine.extensions.observers.append(self._context.prediction_log.on_ended)
            self._plugins: list[Plugin] = [pkgutil.resolve_name(name)(self._context) for name in PLUGINS]
            for unread in self._context.unread_options:  # Ignoring them could drop an access restriction.
                raise Unsupported(f"no plug-in of this server reads {type(unread).__name__}")
        except BaseException:
            engine.arena.close()
            raise
        self._tracing = _start_tracing()
        if self._tracing is not None:
            engine.extensions.observers.append(self._tracing.on_ended)
        self._listeners: list[Listener] = []
        self._watcher_task: asyncio.Task[None] | None = None
        engine.register(models.plans)
        preloaded = models.names if "*" in options.preloaded_models else options.preloaded_models
        engine.register_on_demand(models.names, preloaded)

    async def start(self) -> None:
        """Load the models. Raises `LoadError` if none can serve and that cannot be fixed while the server runs."""
        options = self._options
        if self._context.prediction_log is not None:
            await self._context.prediction_log.start()
        if self._teams is not None:
            self.engine.spawn(self._teams.follow())
        if options.watch:
            loads_new = options.load_models is None and not options.on_demand
            watcher = Watcher(self.engine, loads_new=loads_new, interval_s=options.watch_interval_s)
            self._watcher_task = self.engine.spawn(watcher.run())
        for plugin in self._plugins:
            plugin.start()
        self.jobs.resume()
        await self.engine.start(is_managed=options.is_managed, all_or_none=bool(options.exit_on_error))

    def routes(
        self, network: NetworkOptions, access: Access, protocols: Collection[ProtocolName] = BOTH_PROTOCOLS
    ) -> Routes:
        routes = Routes(network.limits, access, network.root_path, protocols, self._tracing)
        for plugin in self._plugins:
            plugin.add_routes(routes)
        for plugin in self._plugins if self._options.is_replica else ():
            for reason, pattern in plugin.single_server_routes:
                routes.refuse_all(re.compile(pattern), Unsupported(f"{reason}, {ACROSS_REPLICAS}"))
        return routes

    def hosted_context(self, address: str, allow_hosts: Sequence[str]) -> ListenerContext:
        """Return what is needed to serve requests that another program's listener receives on that address."""
        network = NetworkOptions(address, 0, 0)
        routes = self.routes(network, Access(address, allow_hosts, teams=self._teams))
        return ListenerContext(routes, network.limits, self._body_memory(network.limits))

    async def listen(self, network: NetworkOptions) -> Addresses:
        """Open the ports. A protocol that is turned off gets an empty URL.

        Normally both ports serve both protocols, so they may be the same port. If the protocols have different access
        rules, each port serves only its own, since otherwise one port would bypass the rules of the other.
        """
        limits, memory = network.limits, self._body_memory(network.limits)
        hosts = dict.fromkeys(("http", "grpc", "metrics"), network.host) | {**network.hosts}
        default_tls = (network.tls_cert, network.tls_key, network.tls_client_ca)
        tls_files = {"http": default_tls, "grpc": network.grpc_tls or default_tls, "metrics": default_tls}
        roles = [*network.protocols, *["metrics"] * (network.metrics_port is not None)]
        same_host_and_tls = hosts["http"] == hosts["grpc"] and not network.grpc_tls
        is_one_port = same_host_and_tls and "http" in roles and network.grpc_port == network.http_port != 0
        same_rules = same_host_and_tls and not network.separates_protocols and {"http", "grpc"} <= {*roles}
        is_one_listener = is_one_port or same_rules
        listeners: dict[str, Listener] = {}
        if not (network.allow_anonymous or self._teams):
            if "*" in network.cors_origins and not Access(network.host).needs_key:
                raise InvalidInput(
                    f"--cors-origin '*' lets any web page call the server; set {API_KEY_VARIABLE}, "
                    "or pass --allow-anonymous"
                )
            for role in roles:  # Every port is checked before the first is opened.
                require_authentication(hosts[role], role, mutual_tls=tls_files[role][2] is not None)

        def create_listener(role: str) -> Listener:
            access = Access(
                hosts[role],
                network.allow_hosts,
                explicit=self._options.load_models is not None,
                teams=self._teams,
                cors_origins=network.cors_origins,
            )
            if role == "metrics":
                add_metrics_route(routes := Routes(limits, access), self._context)
            else:
                routes = self.routes(
                    network, access, [each for each in network.protocols if is_one_listener or each == role]
                )
            return Listener(ListenerContext(routes, limits, memory))

        async def open_port(role: str, port: int) -> str:
            host, owner = hosts[role], "http" if is_one_listener and role == "grpc" else role
            context = tls.server_context(*tls_files[role])
            if owner not in listeners:
                listeners[owner] = create_listener(owner)
            port = await listeners[owner].listen(host, port, context, reuse=role in network.reused_ports)
            return f"{'s' if context else ''}://{f'[{host}]' if ':' in host else host}:{port}"

        try:
            http = grpc = ""
            if "http" in roles:
                http = await open_port("http", network.http_port)
            if "grpc" in roles:
                grpc = http if is_one_port else await open_port("grpc", network.grpc_port)
            if network.metrics_port is not None:
                logger.info("metrics are at http%s/metrics", await open_port("metrics", network.metrics_port))
        except BaseException:
            for listener in listeners.values():
                listener.abort()
            raise
        self._listeners += listeners.values()
        if budget.max_connections < limits.max_connections:
            logger.info("the limit on open files (ulimit -n) leaves room for %d connections", budget.max_connections)
        return Addresses(http and f"http{http}", grpc and f"grpc{grpc}")

    async def stop(self, grace_s: float = 0) -> None:
        """Report unready, keep serving for `grace_s`, answer every accepted request, and close the models.

        Cancelling this drops the connections and kills the workers.
        """
        self.engine.in_service = False
        if self._watcher_task is not None:
            self._watcher_task.cancel()
        try:
            await asyncio.sleep(grace_s)
            self.jobs.stop()
            self.engine.begin_shutdown()
            for plugin in self._plugins:
                await plugin.drain()
            await asyncio.gather(*(listener.drain(self._options.drain_timeout_s) for listener in self._listeners))
            await self.jobs.drain()
            await self.engine.drain()
        finally:
            for listener in self._listeners:
                listener.abort()
            if self._context.prediction_log is not None:
                await self._context.prediction_log.close()
            self.engine.repository.close()
            await self.engine.close()
            self.jobs.close()
            for plugin in self._plugins:
                plugin.close()
            if self._tracing is not None:
                await asyncio.to_thread(self._tracing.close)

    def _body_memory(self, limits: Limits) -> BodyMemory:
        return BodyMemory(self.engine.arena.allocate, _body_memory_bytes(limits.max_request_bytes))


def _body_memory_bytes(largest_body: int) -> int:
    return max(_LARGEST_BODIES_AT_ONCE * largest_body, _MIN_BODY_MEMORY)


def _start_tracing() -> "OpenTelemetryTracing | None":
    """Platforms set these variables for every container, so a missing extra does not stop the server."""
    variables = ("OTEL_TRACES_EXPORTER", "OTEL_EXPORTER_OTLP_TRACES_ENDPOINT", "OTEL_EXPORTER_OTLP_ENDPOINT")
    is_wanted = next(filter(None, map(os.environ.get, variables)), "none").strip() != "none"
    if not is_wanted or os.environ.get("OTEL_SDK_DISABLED", "").strip().lower() == "true":
        return None
    try:
        from inferry.telemetry.tracing import OpenTelemetryTracing
    except ModuleNotFoundError:
        logger.warning("OTEL_* variables are set, but traces need more packages; run: pip install 'inferry[otel]'")
        return None
    return OpenTelemetryTracing()
