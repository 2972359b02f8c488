"""The options of a server. The command line and the embedded server both fill these in."""

import dataclasses
from collections.abc import Callable, Collection, Mapping, Sequence
from pathlib import Path
from typing import TypeAlias

from inferry.engine.models.version import DRAIN_TIMEOUT_S
from inferry.jobs.manager import MAX_BYTES, TTL_S
from inferry.net.limits import Limits
from inferry.net.tls import File
from inferry.repository import store
from inferry.repository.layouts import Layout
from inferry.repository.repository import LoadPlan, ModelRepository
from inferry.routing.middleware import BOTH_PROTOCOLS, ProtocolName
from inferry.telemetry.prediction_log import PredictionLogOptions

#: A certificate, its key, and the authority that must have signed clients' certificates.
TlsFiles: TypeAlias = tuple[File | None, File | None, File | None]


@dataclasses.dataclass(frozen=True)
class NetworkOptions:
    """Where to listen and whom to admit. A port's role is `http`, `grpc` or `metrics`."""

    host: str
    http_port: int
    grpc_port: int
    allow_hosts: Sequence[str] = ()
    tls_cert: File | None = None
    tls_key: File | None = None
    tls_client_ca: File | None = None
    limits: Limits = dataclasses.field(default_factory=Limits)
    #: Whether a port beyond loopback may be opened with neither an API key nor mutual TLS.
    allow_anonymous: bool = False
    #: The sub-path under which a proxy publishes the server.
    root_path: str = ""
    metrics_port: int | None = None
    #: By role, the address that replaces `host`.
    hosts: Mapping[str, str] = dataclasses.field(default_factory=dict)
    #: The roles whose ports are opened with `SO_REUSEPORT`.
    reused_ports: Collection[str] = ()
    grpc_tls: TlsFiles | None = None
    protocols: Collection[ProtocolName] = BOTH_PROTOCOLS
    #: Whether the two protocols have different access rules, so that each port must serve only its own protocol.
    separates_protocols: bool = False
    #: The origins of the web pages that may call models.
    cors_origins: Sequence[str] = ()


@dataclasses.dataclass(frozen=True)
class ServerOptions:
    """Which models are loaded, and how they and their jobs are run."""

    #: The device of the models whose settings name none.
    device: str | None = None
    url_hosts: Sequence[str] = ()
    max_download_bytes: int = Limits.max_request_bytes
    #: Whether a model that has a `requirements.txt` gets an environment built from it.
    install_requirements: bool = False
    #: The name in the server's metadata.
    name: str = "inferry"
    watch: bool = False
    watch_interval_s: float | None = None
    #: In explicit mode, the models to start with, where `*` means all. It is `None` in the other modes.
    load_models: Sequence[str] | None = None
    #: Selects the single model to start with. The models that it calls are loaded on demand.
    select_model: Callable[[ModelRepository], Mapping[str, LoadPlan]] | None = None
    has_admin_key: bool = False
    #: Whether one model that fails at the start ends the server. With `None`, only the failure of all models does.
    exit_on_error: bool | None = None
    state_dir: Path | None = None
    job_ttl_s: float = TTL_S
    max_jobs_bytes: int = MAX_BYTES
    max_bundle_bytes: int = store.MAX_BYTES
    #: `ModelRepository` explains these four.
    cache_dir: Path | None = None
    max_cache_bytes: int | None = None
    folder_only_paths: Collection[str] = ()
    layouts: Sequence[Layout] = ()
    keys_file: Path | None = None
    prediction_log: PredictionLogOptions | None = None
    #: On demand, the models to load at the start.
    preloaded_models: Sequence[str] = ()
    #: `EngineOptions` explains these.
    on_demand: bool = False
    max_memory_bytes: int | None = None
    shared_workers: int | None = None
    strict_readiness: bool | None = None
    drain_timeout_s: float = DRAIN_TIMEOUT_S
    debug: bool = False
    log_requests: bool = False
    cpus: int | None = None
    #: Whether the server is one of several behind one address, so that no state may last between requests.
    is_replica: bool = False
    #: A plug-in takes its own entry with `ServerContext.take_options`.
    plugin_options: Sequence[object] = ()

    @property
    def is_managed(self) -> bool:
        """Whether models can be added and fixed while the server runs, so that it may start without any."""
        return self.has_admin_key or self.watch or self.load_models is not None or self.exit_on_error is False
