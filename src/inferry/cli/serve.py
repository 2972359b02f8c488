"""`inferry serve`."""

import asyncio
import contextlib
import gc
import logging
import resource
import signal
from collections.abc import Callable, Coroutine
from typing import Any, TypeVar

import click
import uvloop

from inferry.cli.banner import banner
from inferry.core.errors import Error
from inferry.core.settings import API_KEY_VARIABLE
from inferry.net.limits import Limits
from inferry.service import Network, Service

_F = TypeVar("_F", bound=Callable[..., Any])
_PORT = click.IntRange(0, 65535)
_FILE = click.Path(dir_okay=False)

logger = logging.getLogger("inferry")


def _seconds(least: float) -> click.FloatRange:
    return click.FloatRange(least, 86_400)


def _flag(name: str, default: object, kind: Any, help: str, **more: Any) -> Callable[[_F], _F]:
    variable = f"INFERRY_{name.upper().replace('-', '_')}"
    more |= {"envvar": variable, "show_default": True, "show_envvar": True}
    return click.option(f"--{name}", default=default, type=kind, help=help, **more)


@click.command(epilog=f"Set {API_KEY_VARIABLE} to require a key of every caller but the health probes.")
@click.argument("paths", metavar="PATH...", nargs=-1, required=True)
@_flag("host", "127.0.0.1", str, "The address to listen on.")
@_flag("http-port", 8000, _PORT, "0 takes any free port.")
@_flag("grpc-port", 8001, _PORT, "0 takes any free port.")
@_flag("allow-host", (), str, "A name that callers reach this server by, or whose pages may call it.", multiple=True)
@_flag("tls-cert", None, _FILE, "The server's certificate chain, as PEM. Turns TLS on for both ports.")
@_flag("tls-key", None, _FILE, "Its private key, unless that is in the same file.")
@_flag("tls-client-ca", None, _FILE, "Require of each client a certificate that these have signed.")
@_flag("max-request-mb", 256, click.IntRange(1, 2047), "The largest request, as sent and decompressed.")
@_flag("max-connections", Limits.max_connections, click.IntRange(1), "The most that are open at one time.")
@_flag("client-timeout-s", Limits.client_timeout_s, _seconds(0.1), "How long a client may stall, sending or reading.")
@_flag("grace-s", 0, _seconds(0), "How long to keep serving after SIGTERM, while reporting unready.")
def serve(paths: tuple[str, ...], grace_s: float, allow_host: tuple[str, ...], **flags: Any) -> None:
    """Serve the models at each PATH: a model's file, a model's folder, or a folder of those."""
    limits = Limits(flags.pop("max_request_mb") << 20, flags.pop("max_connections"), flags.pop("client_timeout_s"))
    hosts = [host for entry in allow_host for host in entry.split(",") if host]
    _log_to_stderr()
    _allow_many_connections()
    try:
        uvloop.run(_serve(paths, Network(allow_hosts=hosts, limits=limits, **flags), grace_s))
    except Error as error:
        raise click.ClickException(str(error)) from None


async def _serve(paths: tuple[str, ...], network: Network, grace_s: float) -> None:
    service = Service(paths)
    signals: asyncio.Queue[None] = asyncio.Queue()
    for number in (signal.SIGINT, signal.SIGTERM):
        asyncio.get_running_loop().add_signal_handler(number, signals.put_nowait, None)
    grace = 0.0  # A server that never came up has no traffic to see off.
    try:
        # The ports open first, so that probes are answered and quick models serve while slow ones load.
        addresses = await service.listen(network)
        if await _unless_signalled(service.engine.start(), signals):
            click.echo(banner(service.engine, network, addresses))
            gc.freeze()  # What start-up made lives for good, and need not be walked by every collection.
            gc.set_threshold(20_000)  # Requests in flight are no garbage, and 700 objects is a few dozen of them.
            await signals.get()
            grace = grace_s
        logger.info("stopping once the accepted requests are answered; signal again to stop now")
    finally:
        stopped = await _unless_signalled(service.stop(grace), signals)
    if not stopped:
        raise Error("stopped before every request was answered")


async def _unless_signalled(work: Coroutine[Any, Any, None], signals: asyncio.Queue[None]) -> bool:
    """Run `work`, cancelling it if a signal comes first. Says whether it finished."""
    task, signalled = asyncio.create_task(work), asyncio.create_task(signals.get())
    await asyncio.wait((task, signalled), return_when=asyncio.FIRST_COMPLETED)
    if signalled.done() and task.done():
        signals.put_nowait(None)  # It is meant for whatever comes next.
    signalled.cancel()
    task.cancel()
    with contextlib.suppress(asyncio.CancelledError):
        await task
    return not task.cancelled()


def _log_to_stderr() -> None:
    handler = logging.StreamHandler()
    handler.setFormatter(logging.Formatter("%(asctime)s %(levelname)s %(message)s", "%Y-%m-%d %H:%M:%S"))
    logger.addHandler(handler)
    logger.setLevel(logging.INFO)


def _allow_many_connections() -> None:
    """The usual soft limit of 1,024 descriptors is there for `select`, which nothing here uses."""
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    wanted = 65_536 if hard == resource.RLIM_INFINITY else min(hard, 65_536)
    if soft != resource.RLIM_INFINITY and soft < wanted:
        with contextlib.suppress(ValueError, OSError):
            resource.setrlimit(resource.RLIMIT_NOFILE, (wanted, hard))
