"""Puts the engine, the protocols and the listener together. The command and the embedded server both run one."""

import asyncio
import dataclasses
import logging
import os
import re
from collections.abc import Iterable, Sequence
from typing import NamedTuple

from msgspec.structs import replace

from inferry.core.errors import InvalidInput, show
from inferry.core.settings import API_KEY_VARIABLE, DEVICE_PATTERN, ModelSpec
from inferry.engine.engine import Engine
from inferry.fetch import UrlFetcher
from inferry.net import tls
from inferry.net.limits import BodyMemory, Limits
from inferry.net.listener import Listener
from inferry.net.session import Site
from inferry.protocols import generate, grpc_health, grpc_reflection, inference_grpc, inference_http, instances
from inferry.protocols.access import Access, is_loopback
from inferry.protocols.routes import Routes
from inferry.repository.discovery import discover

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


def build_routes(engine: Engine, limits: Limits, access: Access) -> Routes:
    routes = Routes(limits, access)
    for protocol in (inference_http, inference_grpc, generate, instances, grpc_health):
        protocol.register(routes, engine)
    grpc_reflection.register(routes)
    return routes


class Service:
    def __init__(
        self,
        paths: Iterable[str | os.PathLike[str]],
        *,
        device: str | None = None,
        url_hosts: Iterable[str] = (),
        max_download_bytes: int = Limits.max_request_bytes,
    ) -> None:
        """`device` is for the models whose settings name none."""
        if device is not None and not re.fullmatch(DEVICE_PATTERN, device):
            raise InvalidInput(f"device: expected cpu, mps, cuda or cuda:N, got {show(device)}")
        found = discover(paths)
        for name, spec in found.items():
            if isinstance(spec, ModelSpec) and spec.settings.device is None:
                found[name] = replace(spec, settings=replace(spec.settings, device=device))
        self.engine = Engine(found, UrlFetcher(url_hosts, max_download_bytes))
        self._listeners: list[Listener] = []

    async def listen(self, network: Network) -> Addresses:
        """Both ports speak both protocols, so they may be the same one."""
        host, limits = network.host, network.limits
        access = Access(host, network.allow_hosts)
        context = tls.server_context(network.tls_cert, network.tls_key, network.tls_client_ca)
        capacity = max(_LARGEST_BODIES_AT_ONCE * limits.max_request_bytes, _BODY_MEMORY_FLOOR)
        memory = BodyMemory(self.engine.arena.allocate, capacity)
        listener = Listener(Site(build_routes(self.engine, limits, access), limits, memory))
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
        try:
            await asyncio.sleep(grace_s)
            await asyncio.gather(*(listener.drain() for listener in self._listeners))
            await self.engine.drain()
        finally:
            for listener in self._listeners:
                listener.abort()
            await self.engine.kill()
