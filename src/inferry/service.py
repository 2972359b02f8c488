"""Puts the engine, the protocols and the listener together. The command and the embedded server both run one."""

import asyncio
import dataclasses
import logging
import os
import re
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import NamedTuple

from inferry.core.errors import InvalidInput, show
from inferry.core.settings import API_KEY_VARIABLE, DEVICE_PATTERN
from inferry.engine.engine import Engine
from inferry.engine.jobs import MAX_BYTES, TTL_S, Jobs
from inferry.engine.management import ModelManager
from inferry.engine.staffing import WorkerManager
from inferry.engine.watch import Watcher
from inferry.fetch import UrlFetcher
from inferry.net import tls
from inferry.net.limits import BodyMemory, Limits
from inferry.net.listener import Listener
from inferry.net.session import Site
from inferry.protocols import (
    admin,
    admin_bundles,
    generate,
    grpc_health,
    grpc_reflection,
    inference_grpc,
    inference_http,
    instances,
    jobs,
    triton_repository,
)
from inferry.protocols.access import Access, is_loopback
from inferry.protocols.routes import Routes
from inferry.repository import store
from inferry.repository.catalog import Catalog

logger = logging.getLogger("inferry")

#: The bodies being read at one time may add up to this many of the largest, and at least to the floor.
_LARGEST_BODIES_AT_ONCE = 4
_BODY_MEMORY_FLOOR = 64 << 20


class Addresses(NamedTuple):
    """Where a server listens, as URLs such as `http://127.0.0.1:8000` and `grpc://127.0.0.1:8001`."""

    http: str
    grpc: str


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
    #: Whether someone can add and mend models while the server runs, so that it may start with none.
    administered: bool = False
    state_dir: Path | None = None
    job_ttl_s: float = TTL_S
    max_jobs_bytes: int = MAX_BYTES
    max_bundle_bytes: int = store.MAX_BYTES

    @property
    def is_managed(self) -> bool:
        return self.administered or self.watch or self.load_models is not None


class Service:
    def __init__(self, paths: Iterable[str | os.PathLike[str]], policy: Policy) -> None:
        if policy.device is not None and not re.fullmatch(DEVICE_PATTERN, policy.device):
            raise InvalidInput(f"device: expected cpu, mps, cuda or cuda:N, got {show(policy.device)}")
        catalog = Catalog(paths, device=policy.device, state_dir=policy.state_dir)
        plans = catalog.survey(policy.load_models, may_be_empty=policy.is_managed)
        self.engine = Engine(catalog, plans, UrlFetcher(policy.url_hosts, policy.max_download_bytes))
        self.jobs = Jobs(self.engine, policy.state_dir, policy.job_ttl_s, policy.max_jobs_bytes)
        self._policy = policy
        self._listeners: list[Listener] = []
        self._watching: asyncio.Task[None] | None = None

    async def start(self) -> None:
        """Load the models. Raises `LoadError` if none can serve, and nobody could mend that."""
        if self._policy.watch:
            watcher = Watcher(self.engine, loads_new=self._policy.load_models is None)
            self._watching = self.engine.spawn(watcher.run())
        self.jobs.resume()
        await self.engine.start(managed=self._policy.is_managed)

    def routes(self, limits: Limits, access: Access) -> Routes:
        engine, routes = self.engine, Routes(limits, access)
        models = ModelManager(engine, self._policy.max_bundle_bytes)
        for protocol in (inference_http, inference_grpc, generate, instances, grpc_health):
            protocol.register(routes, engine)
        jobs.register(routes, engine, self.jobs)
        triton_repository.register(routes, engine, models)
        admin.register(routes, models, WorkerManager(engine))
        admin_bundles.register(routes, models)
        grpc_reflection.register(routes)
        return routes

    async def listen(self, network: Network) -> Addresses:
        """Both ports speak both protocols, so they may be the same one."""
        host, limits = network.host, network.limits
        access = Access(host, network.allow_hosts, explicit=self._policy.load_models is not None)
        context = tls.server_context(network.tls_cert, network.tls_key, network.tls_client_ca)
        capacity = max(_LARGEST_BODIES_AT_ONCE * limits.max_request_bytes, _BODY_MEMORY_FLOOR)
        memory = BodyMemory(self.engine.arena.allocate, capacity)
        listener = Listener(Site(self.routes(limits, access), limits, memory))
        try:
            http = await listener.listen(host, network.http_port, context)
            shared = network.grpc_port == network.http_port != 0
            grpc = http if shared else await listener.listen(host, network.grpc_port, context)
        except BaseException:
            listener.abort()
            raise
        self._listeners.append(listener)
        if not (is_loopback(host) or access.needs_key or network.tls_client_ca):
            logger.warning("anyone who can reach %s can call the models: %s is not set", host, API_KEY_VARIABLE)
        place = ("s" if context else "") + "://" + (f"[{host}]" if ":" in host else host)
        return Addresses(f"http{place}:{http}", f"grpc{place}:{grpc}")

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
            await asyncio.gather(*(listener.drain() for listener in self._listeners))
            await self.jobs.drain()
            await self.engine.drain()
        finally:
            for listener in self._listeners:
                listener.abort()
            await self.engine.kill()
            self.jobs.close()
