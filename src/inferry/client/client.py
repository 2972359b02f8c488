"""The client of Inferry, and of any other server of the Open Inference Protocol."""

import os
import threading
import time
from typing import ClassVar, Self

from inferry.client.handle import AsyncModelHandle, ModelHandle
from inferry.client.http import HttpTransport
from inferry.client.plugins import BearerAuth, Plugin, headers_from, require_plain_function
from inferry.client.remote import RemoteBackend, Retries
from inferry.client.transport import Target, Transport
from inferry.core.backend import run_sync
from inferry.core.errors import Conflict, DeadlineExceeded, Error, NotFound, Unavailable, Unsupported, show

_File = str | os.PathLike[str]
_PROBE_TIMEOUT_S = 5.0
_PROBE_INTERVAL_S = 0.05


class _Client:
    _blocking: ClassVar[bool]

    def __init__(
        self,
        url: str,
        *,
        api_key: str | None = None,
        timeout: float | None = 600,
        retries: int = 3,
        tls_ca: _File | None = None,
        tls_cert: _File | None = None,
        tls_key: _File | None = None,
    ) -> None:
        """`url` starts with `http://`, `https://`, `grpc://` or `grpcs://`. Nothing connects until it must.

        `timeout` is the most seconds that a call may take, a stream to its end. A call that is known not to have
        started is sent up to `retries` more times. `tls_ca` takes the place of the system's authorities.
        """
        self._target = Target.parse(url, tls_ca, tls_cert, tls_key)
        self._key = None if api_key is None else BearerAuth(api_key)
        self._timeout = timeout
        self._retries = Retries(retries, blocking=self._blocking)
        self._plugin: Plugin | None = None
        self._lock = threading.Lock()
        self._transport: Transport
        if self._target.scheme.startswith("http"):
            self._transport = HttpTransport(self._target, self._headers, blocking=self._blocking)
            return
        try:
            from inferry.client.grpc import GrpcTransport
        except ModuleNotFoundError:
            raise Unsupported("a client for gRPC needs grpcio; run: pip install 'inferry[grpc]'") from None
        self._transport = GrpcTransport(self._target, self._headers, blocking=self._blocking)

    def __repr__(self) -> str:
        return f"<inferry.{type(self).__name__} of {self._target}>"

    def register_plugin(self, plugin: Plugin) -> None:
        """Have `plugin(request)` edit `request.headers` before each request. There is room for one."""
        require_plain_function(plugin, "a plugin is")
        with self._lock:
            if self._plugin is not None:
                raise Conflict("a plugin is already registered; unregister it first")
            self._plugin = plugin

    def plugin(self) -> Plugin | None:
        return self._plugin

    def unregister_plugin(self) -> None:
        with self._lock:
            if self._plugin is None:
                raise NotFound("no plugin is registered")
            self._plugin = None

    def _headers(self) -> dict[str, str]:
        return {} if self._key is self._plugin is None else headers_from(self._key, self._plugin)

    def _link(self, name: str, version: str | int, timeout: float | None) -> tuple[RemoteBackend, float | None]:
        timeout = self._timeout if timeout is None else timeout
        return RemoteBackend(self._transport, self._retries, name, str(version), timeout), timeout

    async def _why_not_ready(self, model: str, version: str | int, timeout: float) -> str | None:
        try:
            ready = await self._transport.is_ready(model, str(version), time.monotonic() + timeout)
        except (Unavailable, DeadlineExceeded) as error:
            return str(error)
        return None if ready else f"{self._target} says that it is not"

    async def _wait_until_ready(self, model: str, version: str | int, timeout: float) -> None:
        deadline = time.monotonic() + timeout
        while reason := await self._why_not_ready(model, version, max(min(timeout, _PROBE_TIMEOUT_S), 0.1)):
            if time.monotonic() >= deadline:
                try:  # Readiness gives no reason, and metadata does.
                    if model:
                        await self._transport.describe(model, str(version), time.monotonic() + 1)
                except Error as error:
                    reason = str(error)
                subject = f"model {show(model)}" if model else "the server"
                raise DeadlineExceeded(f"{subject} was not ready within {timeout:g} s: {reason}")
            await self._retries.sleep(_PROBE_INTERVAL_S)


class Client(_Client):
    """Calls a server's models. Threads may share it, and its handles."""

    _blocking = True

    def model(
        self, name: str, *, version: str | int = "", timeout: float | None = None, priority: int = 0
    ) -> ModelHandle:
        """Read a model's description, and return a handle to it. `timeout` takes the place of the client's."""
        link, timeout = self._link(name, version, timeout)
        run_sync(link.describe())
        return ModelHandle(name, link, timeout, priority)

    def is_ready(self, model: str = "", *, version: str | int = "") -> bool:
        """Whether a model is ready, or with none named, the server. One that cannot be reached is not."""
        return run_sync(self._why_not_ready(model, version, _PROBE_TIMEOUT_S)) is None

    def wait_until_ready(self, model: str = "", *, version: str | int = "", timeout: float = 60) -> None:
        """Raises `DeadlineExceeded` if `is_ready` is still false after `timeout` seconds."""
        run_sync(self._wait_until_ready(model, version, timeout))

    def close(self) -> None:
        """Close the connections, and so end the calls that are under way."""
        run_sync(self._transport.close())

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()


class AsyncClient(_Client):
    """`Client` for one asyncio loop."""

    _blocking = False

    def model(
        self, name: str, *, version: str | int = "", timeout: float | None = None, priority: int = 0
    ) -> AsyncModelHandle:
        """A handle to a model. Its description is read at its first call, or when the handle is awaited."""
        link, timeout = self._link(name, version, timeout)
        return AsyncModelHandle(name, link, timeout, priority)

    async def is_ready(self, model: str = "", *, version: str | int = "") -> bool:
        return await self._why_not_ready(model, version, _PROBE_TIMEOUT_S) is None

    async def wait_until_ready(self, model: str = "", *, version: str | int = "", timeout: float = 60) -> None:
        await self._wait_until_ready(model, version, timeout)

    async def close(self) -> None:
        await self._transport.close()

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *exception: object) -> None:
        await self.close()
