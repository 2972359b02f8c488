"""The `inferry serve` command, which runs the server."""

import contextlib
import gc
import hashlib
import os
import resource
from pathlib import Path
from typing import Any

import click
import uvloop
from click.core import ParameterSource

from inferry.cli.banner import banner
from inferry.cli.common import FILE, flag, list_flag, model_flags, reporting_errors
from inferry.cli.signals import Signals
from inferry.compat.mlserver.server_settings import MLServerSettings
from inferry.compat.triton.flags import TritonFlags, triton_flags
from inferry.core.errors import Error
from inferry.core.logs import logger
from inferry.core.settings import ADMIN_KEY_VARIABLE, API_KEY_VARIABLE
from inferry.engine.models.version import DRAIN_TIMEOUT_S
from inferry.jobs.manager import MAX_BYTES, TTL_S
from inferry.net.limits import Limits
from inferry.options import NetworkOptions, ServerOptions
from inferry.repository import store
from inferry.repository.external import is_address
from inferry.service import Service, read_models
from inferry.storage import cache
from inferry.storage.urls import is_url, redact
from inferry.telemetry.prediction_log import PredictionLogOptions

_PORT = click.IntRange(0, 65535)


def _seconds(minimum: float) -> click.FloatRange:
    return click.FloatRange(minimum, 86_400)


@click.command(
    epilog=f"Set {API_KEY_VARIABLE} to require a key of every caller but the health probes, "
    f"and {ADMIN_KEY_VARIABLE} to turn management on."
)
@click.argument("paths", metavar="PATH...", nargs=-1)
@flag("host", "127.0.0.1", str, "The address to listen on.")
@flag("http-port", 8000, _PORT, "0 takes any free port.")
@flag("grpc-port", 8001, _PORT, "0 takes any free port.")
@list_flag("allow-host", "A name that callers reach this server by, or whose pages may call it.")
@list_flag("cors-origin", "An origin, such as https://example.com, whose web pages may call the models.")
@flag("keys-file", None, FILE, "A TOML file of named keys, each with its models and rate limit.")
@flag("allow-anonymous", False, bool, "Listen beyond loopback with neither an API key nor mutual TLS.", is_flag=True)
@flag("root-path", "", str, "The sub-path under which a proxy publishes this server, such as /inference.")
@flag("tls-cert", None, FILE, "The server's certificate chain, as PEM. Turns TLS on for both ports.")
@flag("tls-key", None, FILE, "Its private key, unless that is in the same file.")
@flag("tls-client-ca", None, FILE, "Require of each client a certificate that these have signed.")
@flag("max-request-mb", 256, click.IntRange(1, 2047), "The largest request, as sent and decompressed.")
@flag("max-connections", Limits.max_connections, click.IntRange(1), "The most that are open at one time.")
@flag("client-timeout-s", Limits.client_timeout_s, _seconds(0.1), "How long a client may stall, sending or reading.")
@flag("grace-s", 0, _seconds(0), "How long to keep serving after SIGTERM, while reporting unready.")
@flag("drain-timeout-s", DRAIN_TIMEOUT_S, _seconds(0), "How long open streams may go on after a swap or SIGTERM.")
@flag("watch", False, bool, "Follow the paths: load edits and new versions, and unload what is removed.", is_flag=True)
@flag(
    "model-control-mode",
    "none",
    click.Choice(["none", "explicit", "poll", "on-demand"], case_sensitive=False),
    "explicit starts with only --load-model, and lets callers load and unload. poll is --watch. "
    "on-demand loads each model at its first request.",
)
@list_flag("load-model", "In explicit and on-demand mode, a model to start with. * is all.")
@flag(
    "max-memory-mb", None, click.IntRange(1), "On demand, the limit on all processes.  [default: 80% of what there is]"
)
@flag("shared-workers", None, click.IntRange(0), "The most processes that models share. 0 gives each model its own.")
@flag("state-dir", None, click.Path(file_okay=False), "Where jobs are kept.  [default: under ~/.local/state/inferry]")
@flag("job-ttl-s", TTL_S, click.FloatRange(0.1, 1e9), "How long a job is kept after its end.")
@flag("max-jobs-mb", MAX_BYTES >> 20, click.IntRange(0), "The room for jobs and their results. 0 turns jobs off.")
@flag("max-bundle-mb", store.MAX_BYTES >> 20, click.IntRange(1), "The largest model to be imported, unpacked.")
@flag("cache-dir", None, click.Path(path_type=Path), "Where downloads are kept.  [default: ~/.cache/inferry]")
@flag("max-cache-mb", cache.MAX_BYTES >> 20, click.IntRange(1), "The room for downloads from object storage.")
@flag("debug", False, bool, "Add a model's traceback to its errors. It shows callers the model's code.", is_flag=True)
@flag("log-requests", False, bool, "Log a line for each request to a model.", is_flag=True)
@flag("log-predictions", None, click.Path(file_okay=False), "A folder in which to log inputs and outputs.")
@flag("log-predictions-sample", 1.0, click.FloatRange(0, 1, min_open=True), "The share of the requests to log.")
@flag("log-predictions-max-mb", 1024, click.IntRange(1), "The room for that log. The oldest files are removed.")
@model_flags
@triton_flags
def serve(paths: tuple[str, ...], grace_s: float, allow_host: list[str], **flags: Any) -> None:
    """Serve the models at each PATH: a model's file, a model's folder, a folder of those, or hf://ORG/NAME.

    A PATH may be a URL in object storage, such as s3://BUCKET/models, or an MLflow URI, such as models:/NAME@ALIAS.
    """
    triton = TritonFlags(flags)
    if not (paths := (*paths, *triton.paths)):
        raise click.UsageError("Missing argument 'PATH...'.")
    limits = Limits(flags.pop("max_request_mb") << 20, flags.pop("max_connections"), flags.pop("client_timeout_s"))
    _allow_many_connections()

    async def run() -> None:
        await _serve(Service(read_models(paths, options), options), network, grace_s, triton.exit_timeout_s)

    with reporting_errors():
        triton.start_log()
        mlserver = MLServerSettings(paths)
        mlserver.apply_to_flags(flags, _is_given)
        options = mlserver.apply_to_server(triton.apply_to_server(_server_options(flags, paths[0], limits)))
        network = NetworkOptions(allow_hosts=allow_host, cors_origins=flags.pop("cors_origin"), limits=limits, **flags)
        network = mlserver.apply_to_network(triton.apply_to_network(network, host_is_given=_is_given("host")))
        uvloop.run(run())


def _is_given(flag_name: str) -> bool:
    return click.get_current_context().get_parameter_source(flag_name) is not ParameterSource.DEFAULT


def _server_options(flags: dict[str, Any], first_path: str, limits: Limits) -> ServerOptions:
    """Build the server's options, and remove the flags that they use from `flags`."""
    mode, names, state_dir = flags.pop("model_control_mode"), flags.pop("load_model"), flags.pop("state_dir")
    if names and mode not in ("explicit", "on-demand"):
        raise click.UsageError("--load-model needs --model-control-mode=explicit or on-demand")
    if (memory_mb := flags.pop("max_memory_mb")) and mode != "on-demand":
        raise click.UsageError(
            "--max-memory-mb needs --model-control-mode=on-demand, since only then can models be evicted"
        )
    keys_file, log_folder = flags.pop("keys_file"), flags.pop("log_predictions")
    log_limits = flags.pop("log_predictions_sample"), flags.pop("log_predictions_max_mb") << 20
    return ServerOptions(
        device=flags.pop("device"),
        install_requirements=flags.pop("install_requirements"),
        debug=flags.pop("debug"),
        log_requests=flags.pop("log_requests"),
        url_hosts=flags.pop("allow_url_host"),
        max_download_bytes=limits.max_request_bytes,
        drain_timeout_s=flags.pop("drain_timeout_s"),
        watch=flags.pop("watch") or mode == "poll",
        load_models=names if mode == "explicit" else None,
        on_demand=mode == "on-demand",
        preloaded_models=names if mode == "on-demand" else (),
        max_memory_bytes=memory_mb and memory_mb << 20,
        shared_workers=flags.pop("shared_workers"),
        keys_file=None if keys_file is None else _absolute(keys_file),
        prediction_log=PredictionLogOptions(_absolute(log_folder), *log_limits) if log_folder else None,
        has_admin_key=ADMIN_KEY_VARIABLE in os.environ,
        state_dir=_absolute(state_dir) if state_dir else _default_state_dir(first_path),
        job_ttl_s=flags.pop("job_ttl_s"),
        max_jobs_bytes=flags.pop("max_jobs_mb") << 20,
        max_bundle_bytes=flags.pop("max_bundle_mb") << 20,
        cache_dir=flags.pop("cache_dir"),
        max_cache_bytes=flags.pop("max_cache_mb") << 20,
    )


def _absolute(path: str) -> Path:
    return Path(path).expanduser().absolute()


def _default_state_dir(path: str) -> Path:
    """Name the folder after the served path, so a restart from any folder finds it and other servers do not."""
    is_remote = is_address(path) or is_url(path)
    absolute = redact(path) if is_remote else os.path.abspath(os.path.expanduser(path))  # noqa: PTH100, PTH111
    home = os.environ.get("XDG_STATE_HOME") or os.path.expanduser("~/.local/state")  # noqa: PTH111
    return Path(home, "inferry", f"{Path(absolute).name[:40]}-{hashlib.sha256(os.fsencode(absolute)).hexdigest()[:12]}")


async def _serve(service: Service, network: NetworkOptions, grace_s: float, timeout_s: float | None) -> None:
    signals = Signals()
    grace = 0.0  # A server that never became ready has no traffic, so it needs no grace period.
    try:
        # The ports open first, so that probes are answered and quick models serve while slow ones load.
        addresses = await service.listen(network)
        if await signals.unless_signalled(service.start()):
            click.echo(banner(service.engine, network, addresses))
            gc.freeze()  # The objects created at start-up live forever, so garbage collection need not scan them.
            gc.set_threshold(20_000)  # A few dozen live requests would reach the default of 700 objects.
            await signals.wait()
            grace = grace_s
        logger.info("stopping once the accepted requests are answered; signal again to stop now")
    finally:
        stop_timeout_s = None if timeout_s is None else grace + max(timeout_s, 0.5)
        stopped = await signals.unless_signalled(service.stop(grace), stop_timeout_s)
    if not stopped:
        raise Error("stopped before every request was answered")


def _allow_many_connections() -> None:
    """Raise the soft limit on descriptors. The usual 1,024 exists for `select`, which Inferry does not use."""
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    wanted = 65_536 if hard == resource.RLIM_INFINITY else min(hard, 65_536)
    if soft != resource.RLIM_INFINITY and soft < wanted:
        with contextlib.suppress(ValueError, OSError):
            resource.setrlimit(resource.RLIMIT_NOFILE, (wanted, hard))
