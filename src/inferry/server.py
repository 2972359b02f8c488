"""The embedded server, which runs as an object inside another program."""

import asyncio
import atexit
import concurrent.futures
import contextlib
import dataclasses
import functools
import os
import threading
from collections.abc import Callable, Coroutine, Sequence
from pathlib import Path
from typing import Any, Self, TypeVar

import uvloop

from inferry.client.handle import AsyncModelHandle, ModelHandle
from inferry.core.errors import LoadError, Unavailable
from inferry.embedded import EmbeddedBackend, EmbeddedThreadBackend, OpenStreams
from inferry.engine.engine import Engine
from inferry.net import asgi
from inferry.net.asgi import App, Receive, Scope, Send
from inferry.net.session import ListenerContext
from inferry.net.tls import File
from inferry.options import NetworkOptions, ServerOptions
from inferry.repository.repository import LoadPlan, ModelRepository
from inferry.routing.access import Access
from inferry.service import Addresses, Service, read_models
from inferry.telemetry import log_settings

_T = TypeVar("_T")


class AsyncServer:
    """Serves the models at `paths` from the running event loop. No port is opened until `listen`.

    Each path is a model's file, a model's folder, or a repository of those, on disk or at a URL in object storage.
    The models run in worker processes, as they do under `inferry serve`, and the keywords match that command's flags.
    Jobs need a `state_dir`.
    """

    def __init__(
        self,
        *paths: str | os.PathLike[str],
        device: str | None = None,
        allow_url_hosts: Sequence[str] = (),
        watch: bool = False,
        state_dir: str | os.PathLike[str] | None = None,
        install_requirements: bool = False,
    ) -> None:
        if not paths:
            raise TypeError("give the path of a model or of a repository")
        state = None if state_dir is None else Path(state_dir).expanduser().absolute()
        self._paths, self._options = paths, ServerOptions(device, allow_url_hosts, watch=watch, state_dir=state)
        with_options(self, install_requirements=install_requirements)
        self._streams = OpenStreams()
        self._service: Service | None = None
        self._starting = asyncio.Lock()
        self._closed = False

    async def start(self) -> Self:
        """Load the models. Raise `LoadError` if none loads. If only some fail, their failures are logged."""
        async with self._starting:
            if self._service is None and not self._closed:
                log_settings.unblock_last_resort()
                models = await asyncio.to_thread(read_models, self._paths, self._options)
                if self._closed:
                    return self
                self._service = Service(models, self._options)
                try:
                    await self._service.start()
                except BaseException:
                    await self.close()
                    raise
        return self

    async def listen(
        self,
        host: str = "127.0.0.1",
        http_port: int = 8000,
        grpc_port: int = 8001,
        *,
        allow_hosts: Sequence[str] = (),
        tls_cert: File | None = None,
        tls_key: File | None = None,
        tls_client_ca: File | None = None,
        allow_anonymous: bool = False,
        root_path: str = "",
    ) -> Addresses:
        """Also serve over the network, and return the two URLs. The arguments are `inferry serve`'s flags."""
        tls_files = tls_cert, tls_key, tls_client_ca
        network = NetworkOptions(
            host, http_port, grpc_port, allow_hosts, *tls_files, allow_anonymous=allow_anonymous, root_path=root_path
        )
        await self.start()
        return await self._running().listen(network)

    def asgi(self, *, allow_hosts: Sequence[str] = ()) -> App:
        """Return an ASGI app with every HTTP route, for this event loop. The first request starts the server.

        As the main app, it starts and closes the server with its lifespan. A mounted app gets no lifespan events.
        """
        return asgi.with_lifespan(self._asgi_app(allow_hosts), self.start, self.close)

    def model(
        self, name: str, *, version: str | int = "", timeout: float | None = None, priority: int = 0
    ) -> AsyncModelHandle:
        """Return a handle to a model. `timeout` limits each of its calls, in seconds."""
        return AsyncModelHandle(name, self._backend(name, version), timeout, priority)

    async def close(self) -> None:
        """Finish the unary calls already accepted, end the handles' streams, and close the models."""
        await asyncio.sleep(0)  # This lets the tasks of calls that were made just now begin.
        service, self._service, self._closed = self._service, None, True
        self._streams.abort()
        if service is not None:
            await service.stop()

    async def __aenter__(self) -> Self:
        return await self.start()

    async def __aexit__(self, *exception: object) -> None:
        await self.close()

    def _asgi_app(self, allow_hosts: Sequence[str]) -> App:
        Access("", allow_hosts)  # This makes an unusable key fail now instead of at each request.

        @functools.lru_cache(maxsize=16)
        def context_for(address: str) -> ListenerContext:
            return self._running().hosted_context(address, allow_hosts)

        async def serve(scope: Scope, receive: Receive, send: Send) -> None:
            (await self.start())._running()
            address, port = scope.get("server") or ("", None)
            await asgi.serve(context_for("" if port is None else address), scope, receive, send, lambda: self._closed)

        return serve

    def _backend(self, name: str, version: str | int) -> EmbeddedBackend:
        self._running().engine.require_model(name, str(version))
        return EmbeddedBackend(self._running, self._streams, name, str(version))

    def _running(self) -> Service:
        if self._service is None:
            raise Unavailable("the server is closed" if self._closed else "the server has not been started")
        return self._service


class Server:
    """The synchronous version of `AsyncServer`. It runs on its own thread, and any thread may use it."""

    def __init__(
        self,
        *paths: str | os.PathLike[str],
        device: str | None = None,
        allow_url_hosts: Sequence[str] = (),
        watch: bool = False,
        state_dir: str | os.PathLike[str] | None = None,
        install_requirements: bool = False,
    ) -> None:
        self._server = AsyncServer(
            *paths,
            device=device,
            allow_url_hosts=allow_url_hosts,
            watch=watch,
            state_dir=state_dir,
            install_requirements=install_requirements,
        )
        self._lock = threading.RLock()
        self._loop: asyncio.AbstractEventLoop | None = None
        self._closed = False

    def start(self) -> Self:
        """Load the models. Raise `LoadError` if none loads. `with`, `model` and `listen` call this method."""
        with self._lock:
            if self._loop is None and not self._closed:
                self._loop = uvloop.new_event_loop()
                self._thread = threading.Thread(target=self._loop.run_forever, name="inferry", daemon=True)
                self._thread.start()
                atexit.register(self.close)
                try:
                    self._submit(self._server.start()).result()
                except BaseException:
                    self.close()
                    raise
        return self

    def listen(
        self,
        host: str = "127.0.0.1",
        http_port: int = 8000,
        grpc_port: int = 8001,
        *,
        allow_hosts: Sequence[str] = (),
        tls_cert: File | None = None,
        tls_key: File | None = None,
        tls_client_ca: File | None = None,
        allow_anonymous: bool = False,
        root_path: str = "",
    ) -> Addresses:
        """Also serve over the network, and return the two URLs. The arguments are `inferry serve`'s flags."""
        tls_files = tls_cert, tls_key, tls_client_ca
        network = NetworkOptions(
            host, http_port, grpc_port, allow_hosts, *tls_files, allow_anonymous=allow_anonymous, root_path=root_path
        )
        return self.start()._submit(self._server._running().listen(network)).result()

    def asgi(self, *, allow_hosts: Sequence[str] = ()) -> App:
        """Return an ASGI app with every HTTP route, for any event loop. `AsyncServer.asgi` avoids a thread switch.

        As the main app, it closes the server with its lifespan. A mounted app gets no lifespan events.
        """
        app = self._server._asgi_app(allow_hosts)
        self.start()

        async def serve(scope: Scope, receive: Receive, send: Send) -> None:
            async def run() -> None:
                await app(scope, *proxies)

            proxies = asgi.for_loop(asyncio.get_running_loop(), receive, send)
            await asyncio.wrap_future(self._submit(run()))

        return asgi.with_lifespan(serve, lambda: asyncio.sleep(0), lambda: asyncio.to_thread(self.close))

    def model(
        self, name: str, *, version: str | int = "", timeout: float | None = None, priority: int = 0
    ) -> ModelHandle:
        """Return a handle to a model. `timeout` limits each of its calls, in seconds."""
        backend = EmbeddedThreadBackend(self.start()._server._backend(name, version), self._submit, self._call_soon)
        return ModelHandle(name, backend, timeout, priority)

    def close(self) -> None:
        """Finish the unary calls already accepted, end the handles' streams, and close the models."""
        with self._lock:
            loop, self._closed = None if self._closed else self._loop, True
        if loop is None:
            return
        atexit.unregister(self.close)
        try:
            self._submit(self._server.close()).result()  # Meanwhile, other threads still read their responses.
            with self._lock:
                self._loop = None
            asyncio.run_coroutine_threadsafe(_wait_for_other_tasks(), loop).result()
        finally:
            self._loop = None
            loop.call_soon_threadsafe(loop.stop)
            self._thread.join()
            loop.close()

    def __enter__(self) -> Self:
        return self.start()

    def __exit__(self, *exception: object) -> None:
        self.close()

    def _submit(self, coroutine: Coroutine[Any, Any, _T]) -> concurrent.futures.Future[_T]:
        with self._lock:
            if self._loop is None:
                coroutine.close()
                raise Unavailable("the server is closed")
            return asyncio.run_coroutine_threadsafe(coroutine, self._loop)

    def _call_soon(self, callback: Callable[[], None]) -> None:
        """Schedule a callback on the loop. This takes no lock, since garbage collection may call it from any code."""
        if (loop := self._loop) is not None:
            with contextlib.suppress(RuntimeError):
                loop.call_soon_threadsafe(callback)


def engine_of(server: Server | AsyncServer) -> Engine:
    """Return a running server's engine. This function is internal to Inferry."""
    return (server._server if isinstance(server, Server) else server)._running().engine


def kill_workers(server: Server) -> None:
    """Kill the workers, so that closing waits for no call. This function is internal to Inferry."""
    server._submit(engine_of(server).kill_workers()).result()


def with_options(server: AsyncServer, **changes: Any) -> AsyncServer:
    """Set options that users cannot set, on a server that has not started. This function is internal to Inferry."""
    server._options = dataclasses.replace(server._options, **changes)
    return server


def open_model(
    path: str,
    name: str,
    version: str,
    device: str | None,
    url_hosts: Sequence[str],
    *,
    renamed: bool = False,
    install_requirements: bool = False,
) -> tuple[Server, ModelHandle]:
    """Start a server for the model that `plan_single` chooses. Raises `LoadError` if that model does not load."""
    server, chosen = Server(path, device=device, allow_url_hosts=url_hosts), {}

    def choose(repository: ModelRepository) -> dict[str, LoadPlan]:
        chosen.update(repository.plan_single(name, version, renamed=renamed))
        return chosen

    with_options(server._server, select_model=choose, install_requirements=install_requirements)
    engine = engine_of(server.start())
    found = next(iter(chosen))
    if reason := engine.snapshot().unready_reasons.get(found):  # `start` succeeds if only a called model has loaded.
        server.close()
        raise LoadError(f"model {found!r} could not be loaded: {reason}")
    return server, server.model(found)


async def _wait_for_other_tasks() -> None:
    """Wait for the loop's other tasks, whose results reach the waiting threads only while the loop still runs."""
    await asyncio.gather(*asyncio.all_tasks() - {asyncio.current_task()}, return_exceptions=True)
