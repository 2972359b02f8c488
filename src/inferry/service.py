"""Puts the engine, the protocols and the listener together. The command and the embedded server both run one."""

import asyncio
import os
from collections.abc import Iterable
from typing import NamedTuple

from inferry.core.errors import Unavailable
from inferry.engine.engine import Engine
from inferry.net.limits import BodyMemory, Limits
from inferry.net.listener import Listener
from inferry.net.session import Site
from inferry.protocols import grpc_health, grpc_reflection, inference_grpc, inference_http, instances
from inferry.protocols.routes import Routes
from inferry.repository.discovery import discover

#: The bodies being read at one time may add up to this many of the largest, and at least to the floor.
_LARGEST_BODIES_AT_ONCE = 4
_BODY_MEMORY_FLOOR = 64 << 20


class Addresses(NamedTuple):
    """Where a server listens, as URLs such as `http://127.0.0.1:8000` and `grpc://127.0.0.1:8001`."""

    http: str
    grpc: str


class Service:
    def __init__(self, paths: Iterable[str | os.PathLike[str]], limits: Limits) -> None:
        self.engine = Engine(discover(paths))
        self.routes = Routes(limits)
        for protocol in (inference_http, inference_grpc, instances, grpc_health):
            protocol.register(self.routes, self.engine)
        grpc_reflection.register(self.routes)
        capacity = max(_LARGEST_BODIES_AT_ONCE * limits.max_request_bytes, _BODY_MEMORY_FLOOR)
        self._listener = Listener(Site(self.routes, limits, BodyMemory(self.engine.arena.allocate, capacity)))

    async def listen(self, host: str, http_port: int, grpc_port: int) -> Addresses:
        """Both ports speak both protocols, so they may be the same one."""
        http = await self._open(host, http_port)
        grpc = http if grpc_port == http_port != 0 else await self._open(host, grpc_port)
        shown = f"[{host}]" if ":" in host else host
        return Addresses(f"http://{shown}:{http}", f"grpc://{shown}:{grpc}")

    async def stop(self, grace_s: float = 0) -> None:
        """Report unready, keep serving for `grace_s`, answer all that was accepted, and close the models.

        Cancelling this drops the connections and kills the workers.
        """
        self.engine.in_service = False
        try:
            await asyncio.sleep(grace_s)
            await self._listener.drain()
            await self.engine.drain()
        finally:
            self._listener.abort()
            await self.engine.kill()

    async def _open(self, host: str, port: int) -> int:
        try:
            return await self._listener.listen(host, port)
        except OSError as error:
            cause = os.strerror(error.errno) if error.errno and error.errno > 0 else error.strerror
            raise Unavailable(f"cannot listen on {host}, port {port}: {cause}") from None
