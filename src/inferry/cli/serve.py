"""`inferry serve`."""

import asyncio
import contextlib
import gc
import logging
import resource
import signal
from collections.abc import Coroutine
from typing import Any

import click
import uvloop

from inferry.cli.banner import banner
from inferry.cli.common import FILE, flag, log_to_stderr, model_flags, reporting_errors, split_commas
from inferry.core.errors import Error
from inferry.core.settings import API_KEY_VARIABLE
from inferry.net.limits import Limits
from inferry.service import Network, Service

_PORT = click.IntRange(0, 65535)

logger = logging.getLogger("inferry")


def _seconds(least: float) -> click.FloatRange:
    return click.FloatRange(least, 86_400)


@click.command(epilog=f"Set {API_KEY_VARIABLE} to require a key of every caller but the health probes.")
@click.argument("paths", metavar="PATH...", nargs=-1, required=True)
@flag("host", "127.0.0.1", str, "The address to listen on.")
@flag("http-port", 8000, _PORT, "0 takes any free port.")
@flag("grpc-port", 8001, _PORT, "0 takes any free port.")
@flag(
    "allow-host",
    (),
    str,
    "A name that callers reach this server by, or whose pages may call it.",
    multiple=True,
    callback=split_commas,
)
@flag("tls-cert", None, FILE, "The server's certificate chain, as PEM. Turns TLS on for both ports.")
@flag("tls-key", None, FILE, "Its private key, unless that is in the same file.")
@flag("tls-client-ca", None, FILE, "Require of each client a certificate that these have signed.")
@flag("max-request-mb", 256, click.IntRange(1, 2047), "The largest request, as sent and decompressed.")
@flag("max-connections", Limits.max_connections, click.IntRange(1), "The most that are open at one time.")
@flag("client-timeout-s", Limits.client_timeout_s, _seconds(0.1), "How long a client may stall, sending or reading.")
@flag("grace-s", 0, _seconds(0), "How long to keep serving after SIGTERM, while reporting unready.")
@model_flags
def serve(
    paths: tuple[str, ...],
    grace_s: float,
    device: str | None,
    allow_url_host: list[str],
    allow_host: list[str],
    **flags: Any,
) -> None:
    """Serve the models at each PATH: a model's file, a model's folder, a folder of those, or hf://ORG/NAME."""
    limits = Limits(flags.pop("max_request_mb") << 20, flags.pop("max_connections"), flags.pop("client_timeout_s"))
    network = Network(allow_hosts=allow_host, limits=limits, **flags)
    log_to_stderr()
    _allow_many_connections()

    async def run() -> None:
        service = Service(paths, device=device, url_hosts=allow_url_host, max_download_bytes=limits.max_request_bytes)
        await _serve(service, network, grace_s)

    with reporting_errors():
        uvloop.run(run())


async def _serve(service: Service, network: Network, grace_s: float) -> None:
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


def _allow_many_connections() -> None:
    """The usual soft limit of 1,024 descriptors is there for `select`, which nothing here uses."""
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    wanted = 65_536 if hard == resource.RLIM_INFINITY else min(hard, 65_536)
    if soft != resource.RLIM_INFINITY and soft < wanted:
        with contextlib.suppress(ValueError, OSError):
            resource.setrlimit(resource.RLIMIT_NOFILE, (wanted, hard))
