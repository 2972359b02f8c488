"""The `inferry runner` command."""

import os
from collections.abc import Callable
from typing import Any

import click
import uvloop

from inferry.cli.banner import describe
from inferry.cli.common import flag, log_format_flag, model_flags, reporting_errors, tls_flags
from inferry.cli.signals import Signals
from inferry.client.plugins import BearerAuth, headers_from
from inferry.client.transport import Target
from inferry.core.errors import Error, InvalidInput, show
from inferry.core.settings import RUNNER_KEY_VARIABLE, RUNNER_TOKEN_VARIABLE
from inferry.net.exchange import Exchange
from inferry.net.limits import BodyMemory, Limits
from inferry.net.listener import Listener
from inferry.net.session import ListenerContext
from inferry.options import ServerOptions
from inferry.routing.access import Access, Level, is_loopback
from inferry.routing.routes import Routes
from inferry.service import Service, read_models
from inferry.telemetry import log_settings


@click.command(
    epilog=f"The key is read from {RUNNER_KEY_VARIABLE}, or else a session token from {RUNNER_TOKEN_VARIABLE}."
)
@click.argument("paths", metavar="PATH...", nargs=-1, required=True)
@click.option(
    "--hub", required=True, envvar="INFERRY_HUB", show_envvar=True, help="Its URL, such as grpcs://hub.example:8001."
)
@click.option(
    "--runner-id",
    required=True,
    envvar="INFERRY_RUNNER_ID",
    show_envvar=True,
    help="As a rule, the model's name on the hub.",
)
@flag("model", None, str, "The one to serve, if there are several. The others are loaded for it to call.")
@flag("user-id", "", str, "For a hub that asks for it, as with the next two.")
@flag("compute-cluster-id", "", str, "")
@flag("nodepool-id", "", str, "")
@flag("polls", 4, click.IntRange(1, 512), "How many items it takes at one time.")
@flag("check-runner-exists", False, bool, "Exit at once if the hub does not know the runner id.", is_flag=True)
@flag("host", "127.0.0.1", str, "The address of the probes.")
@flag("allow-anonymous", False, bool, "Open the probes, which take no key, beyond loopback.", is_flag=True)
@flag("health-port", 8080, click.IntRange(-1, 65535), "The port of the probes. 0 takes any free one, and -1 none.")
@flag("debug", False, bool, "Add a model's traceback to its errors.", is_flag=True)
@log_format_flag
@tls_flags
@model_flags
def runner(paths: tuple[str, ...], **flags: Any) -> None:
    """Serve the model at PATH through a hub, by dialling out to it."""
    with reporting_errors():
        log_settings.write_to(serving=True)
        log_settings.change({"log_format": flags.pop("log_format") or "default"})
        uvloop.run(_run(paths, flags))


async def _run(paths: tuple[str, ...], flags: dict[str, Any]) -> None:
    from inferry.compat.clarifai.runner import Identity, Runner

    key, token = (os.environ.get(name, "").strip() for name in (RUNNER_KEY_VARIABLE, RUNNER_TOKEN_VARIABLE))
    if not (key or token):
        raise InvalidInput(f"set {RUNNER_KEY_VARIABLE} to the hub's key for runners")
    headers_from(BearerAuth(key or token))
    if flags["health_port"] >= 0 and not (is_loopback(flags["host"]) or flags["allow_anonymous"]):
        raise InvalidInput(
            f"the probes' port on {show(flags['host'])} would be open to anyone who can reach it. "
            "Pass --allow-anonymous, or --host 127.0.0.1, or --health-port -1"
        )
    ids = flags["runner_id"], flags["user_id"], flags["compute_cluster_id"], flags["nodepool_id"]
    identity = Identity(*ids, key, token)
    hub_url = flags["hub"] if "://" in flags["hub"] else f"grpc://{flags['hub']}"
    hub = Target.parse(hub_url, flags["tls_ca"], flags["tls_cert"], flags["tls_key"])
    signals = Signals()
    options = {name: flags[name] for name in ("debug", "install_requirements")}
    server_options = ServerOptions(flags["device"], flags["allow_url_host"], **options)
    service = Service(read_models(paths, server_options), server_options)
    engine, started = service.engine, False
    if flags["model"] is None and len(engine.names) != 1:
        raise InvalidInput(f"there are {len(engine.names)} models; choose with --model: {', '.join(engine.names)}")
    name = flags["model"] or engine.names[0]
    runner = Runner(engine, name, hub, identity, flags["polls"])
    probes = _probes(flags["host"], liveness=lambda: True, readiness=lambda: runner.is_ready, startup=lambda: started)

    async def start() -> None:
        if flags["check_runner_exists"]:
            await runner.check_exists()
        await service.start()
        engine.describe(name, "")

    async def stop() -> None:
        try:
            await runner.stop()
        finally:
            probes.abort()
            await service.stop()

    try:
        port = None if flags["health_port"] < 0 else await probes.listen(flags["host"], flags["health_port"])
        if started := await signals.unless_signalled(start()):
            runner.start()
            addresses = [f"  Hub     {hub}"]
            if port is not None:
                addresses.append(f"  Probes  http://{flags['host']}:{port}/healthz/readiness")
            click.echo("\n".join([*describe(engine.snapshot_model(name)), "", *addresses, ""]))
            await signals.wait()
    finally:
        stopped = await signals.unless_signalled(stop())
    if not stopped:
        raise Error("stopped before every request was answered")


def _probes(host: str, **conditions: Callable[[], bool]) -> Listener:
    limits = Limits(max_request_bytes=1024, max_connections=64)
    routes = Routes(limits, Access(host, environment={}))

    def probe(condition: Callable[[], bool]) -> Callable[[Exchange], Any]:
        async def respond(exchange: Exchange) -> None:
            exchange.respond(200 if condition() else 503, ())

        return respond

    for name, condition in conditions.items():
        routes.add("GET", f"/healthz/{name}", probe(condition), Level.PROBE)
    return Listener(ListenerContext(routes, limits, BodyMemory(lambda size: memoryview(bytearray(size)), 1 << 20)))
