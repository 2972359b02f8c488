"""The client for Inferry and for any other server of the Open Inference Protocol."""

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
    """The state and logic that `Client` and `AsyncClient` share."""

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
        """`url` starts with `http://`, `https://`, `grpc://` or `grpcs://`. Connections are opened on first use.

        `timeout` limits each call, or each whole stream, in seconds. A call that is known not to have started is
        retried up to `retries` times. `tls_ca` replaces the system's certificate authorities.
        """
        self._target = Target.parse(url, tls_ca, tls_cert, tls_key)
        self._auth = None if api_key is None else BearerAuth(api_key)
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
        """Have `plugin(request)` edit `request.headers` before each request. A client has at most one plugin."""
        require_plain_function(plugin, "a plugin is")
        with self._lock:
            if self._plugin is not None:
                raise Conflict("a plugin is already registered; unregister it first")
            self._plugin = plugin

    def plugin(self) -> Plugin | None:
        """Return the registered plugin, or `None`."""
        return self._plugin

    def unregister_plugin(self) -> None:
        """Remove the plugin. Raises `NotFound` if there is none."""
        with self._lock:
            if self._plugin is None:
                raise NotFound("no plugin is registered")
            self._plugin = None

    def _headers(self) -> dict[str, str]:
        return {} if self._auth is self._plugin is None else headers_from(self._auth, self._plugin)

    def _backend(self, name: str, version: str | int, timeout: float | None) -> tuple[RemoteBackend, float | None]:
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
                try:  # A readiness check gives no reason, but a request for the metadata does.
                    if model:
                        await self._transport.describe(model, str(version), time.monotonic() + 1)
                except Error as error:
                    reason = str(error)
                subject = f"model {show(model)}" if model else "the server"
                raise DeadlineExceeded(f"{subject} was not ready within {timeout:g} s: {reason}")
            await self._retries.sleep(_PROBE_INTERVAL_S)


class Client(_Client):
    """Calls a server's models. Threads may share a client and its handles."""

    _blocking = True

    def model(
        self, name: str, *, version: str | int = "", timeout: float | None = None, priority: int = 0
    ) -> ModelHandle:
        """Read a model's description, and return a handle to the model. `timeout` overrides the client's timeout."""
        backend, timeout = self._backend(name, version, timeout)
        run_sync(backend.describe())
        return ModelHandle(name, backend, timeout, priority)

    def is_ready(self, model: str = "", *, version: str | int = "") -> bool:
        """Return whether a model is ready or, with no model named, the server. An unreachable server is not ready."""
        return run_sync(self._why_not_ready(model, version, _PROBE_TIMEOUT_S)) is None

    def wait_until_ready(self, model: str = "", *, version: str | int = "", timeout: float = 60) -> None:
        """Wait until `is_ready` is true. Raise `DeadlineExceeded` if that takes over `timeout` seconds."""
        run_sync(self._wait_until_ready(model, version, timeout))

    def close(self) -> None:
        """Close the connections, which ends the calls in progress."""
        run_sync(self._transport.close())

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()


class AsyncClient(_Client):
    """The asyncio version of `Client`. Use it on one event loop only."""

    _blocking = False

    def model(
        self, name: str, *, version: str | int = "", timeout: float | None = None, priority: int = 0
    ) -> AsyncModelHandle:
        """Return a handle to a model. The description is read at the first call, or when the handle is awaited."""
        backend, timeout = self._backend(name, version, timeout)
        return AsyncModelHandle(name, backend, timeout, priority)

    async def is_ready(self, model: str = "", *, version: str | int = "") -> bool:
        """Like `Client.is_ready`."""
        return await self._why_not_ready(model, version, _PROBE_TIMEOUT_S) is None

    async def wait_until_ready(self, model: str = "", *, version: str | int = "", timeout: float = 60) -> None:
        """Like `Client.wait_until_ready`."""
        await self._wait_until_ready(model, version, timeout)

    async def close(self) -> None:
        """End the open calls with `Unavailable`, and close the connections."""
        await self._transport.close()

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *exception: object) -> None:
        await self.close()
