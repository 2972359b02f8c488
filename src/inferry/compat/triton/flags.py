"""Adds the flags of `tritonserver` to `inferry serve`, so that an existing start command keeps working."""

import dataclasses
import re
from collections.abc import Callable
from typing import Any, TypeVar

import click

from inferry.cli.common import FILE, flag, log_format_flag
from inferry.compat.triton.layout import TritonLayout
from inferry.compat.triton.middleware import HeaderFilter, header_filter
from inferry.compat.triton.plugin import TritonOptions
from inferry.compat.triton.restrictions import ApiRestrictions, read_rules
from inferry.core.logs import logger
from inferry.options import NetworkOptions, ServerOptions
from inferry.repository.layouts import default_layouts
from inferry.routing.middleware import BOTH_PROTOCOLS
from inferry.telemetry import log_settings

_F = TypeVar("_F", bound=Callable[..., Any])
_ROLES = ("http", "grpc", "metrics")
#: Triton's defaults, which apply only with `--model-repository`.
_DEFAULTS: dict[str, Any] = {
    "id": "triton",
    "metrics-port": 8002,
    "exit-on-error": True,
    "strict-readiness": True,
    "exit-timeout-secs": 30,
}
#: The types of the supported flags that would clutter `--help`. docs/triton.md lists them.
_HIDDEN: dict[str, Any] = {
    **{f"{role}-address": str for role in _ROLES},
    **{f"allow-{role}": bool for role in _ROLES},
    **{f"reuse-{role}-port": bool for role in _ROLES[:2]},
    **{f"{role}-header-forward-pattern": str for role in _ROLES[:2]},
    **dict.fromkeys(
        ("log-info", "log-warning", "log-error", "grpc-use-ssl", "grpc-use-ssl-mutual", "strict-model-config"), bool
    ),
    **dict.fromkeys(("grpc-server-cert", "grpc-server-key", "grpc-root-cert", "log-file", "trace-file"), FILE),
    "log-verbose": lambda value: int(value if str(value).isdecimal() else bool(click.BOOL(value))),
    "response-cache-byte-size": click.IntRange(0),
    **dict.fromkeys(("model-config-name", "trace-rate", "trace-count", "trace-log-frequency"), str),
    "http-max-input-size": click.IntRange(1, 2**31 - 1, clamp=True),
    "repository-poll-secs": click.FloatRange(0.1, 86_400, clamp=True),
}
_REPEATABLE = (
    "model-store",
    "model-repo",  # Triton accepts any prefix of a flag's name, and this prefix is common.
    "http-restricted-api",
    "grpc-restricted-protocol",
    "cache-config",
    "trace-config",
    "trace-level",
)
_NO_EFFECT = """
    allow-cpu-metrics allow-gpu-metrics allow-sagemaker allow-vertex-ai backend-config backend-directory
    buffer-manager-thread-count cache-directory cuda-memory-pool-byte-size cuda-virtual-address-size enable-peer-access
    grpc-http2-max-ping-strikes grpc-http2-max-pings-without-data grpc-http2-min-recv-ping-interval-without-data
    grpc-infer-allocation-pool-size grpc-infer-response-compression-level grpc-infer-thread-count
    grpc-keepalive-permit-without-calls grpc-keepalive-time grpc-keepalive-timeout grpc-max-connection-age
    grpc-max-connection-age-grace grpc-max-response-pool-size host-policy http-thread-count metrics-config
    metrics-interval-ms min-supported-compute-capability model-load-gpu-limit model-load-retry-count
    model-load-thread-count model-namespacing pinned-memory-pool-byte-size rate-limit rate-limit-resource
    repoagent-directory sagemaker-port sagemaker-safe-port-range sagemaker-thread-count vertex-ai-default-model
    vertex-ai-port vertex-ai-thread-count
""".split()  # noqa: SIM905


def triton_flags(command: _F) -> _F:
    default = "  [default: {} with --model-repository]"
    repository_help = "A PATH, with Triton's defaults for these flags. All of its other flags are taken too."
    readiness_help = "true: ready only while every model is. false: while any is." + default.format("true")
    exit_timeout_help = "The longest that a shutdown waits for requests." + default.format(30)
    shown = [
        flag("model-repository", (), str, repository_help, multiple=True),
        log_format_flag,
        flag("id", None, str, "The server's name in its metadata." + default.format("triton")),
        flag("metrics-port", None, click.IntRange(0, 65535), "A port for /metrics alone." + default.format(8002)),
        flag("exit-on-error", None, bool, "Exit if any model fails to load at the start." + default.format("true")),
        flag("strict-readiness", None, bool, readiness_help),
        flag("exit-timeout-secs", None, click.FloatRange(0, 86_400), exit_timeout_help),
        flag("allow-client-shm", False, bool, "Let callers pass tensors in this machine's shared memory."),
    ]
    hidden = [flag(name, None, kind, "", hidden=True) for name, kind in _HIDDEN.items()]
    hidden += [flag(name, (), str, "", hidden=True, multiple=True) for name in (*_REPEATABLE, *_NO_EFFECT)]
    hidden.append(flag("disable-auto-complete-config", False, bool, "", hidden=True, is_flag=True))
    for option in reversed([*shown, *hidden]):
        command = option(command)
    return command


class TritonFlags:
    """Applies the values of Triton's flags to the log and to the server's options."""

    def __init__(self, flags: dict[str, Any]) -> None:
        """Remove Triton's flags from `flags`."""
        others = ("model-repository", "log-format", "allow-client-shm", "disable-auto-complete-config")
        names = (*others, *_DEFAULTS, *_HIDDEN, *_REPEATABLE, *_NO_EFFECT)
        values = {name: flags.pop(name.replace("-", "_")) for name in names}
        self.paths: tuple[str, ...] = (*values["model-repository"], *values["model-store"], *values["model-repo"])
        explicit = {name: value for name, value in values.items() if value not in (None, ())}
        self._values: dict[str, Any] = (_DEFAULTS if self.paths else {}) | explicit
        self.exit_timeout_s: float | None = self._values.get("exit-timeout-secs")

    def start_log(self) -> None:
        values = self._values
        log_settings.write_to(values.get("log-file"), serving=True)
        keys = {name: name.replace("-", "_") for name in ("log-info", "log-warning", "log-error", "log-format")}
        keys["log-verbose"] = "log_verbose_level"
        log_settings.change({key: values[name] for name, key in keys.items() if name in values})
        for name in filter(values.__contains__, _NO_EFFECT):
            logger.warning("--%s has no effect here", name)

    def apply_to_network(self, network: NetworkOptions, *, host_is_given: bool) -> NetworkOptions:
        values = self._values
        hosts = {role: values[f"{role}-address"] for role in _ROLES if f"{role}-address" in values}
        if self.paths and not host_is_given and not hosts.keys() >= {"http", "grpc"}:
            logger.warning(
                "listening on %s, where Triton would on every address; for that, add --host 0.0.0.0 "
                "with an API key, mutual TLS or --allow-anonymous",
                network.host,
            )
        max_bytes = values.get("http-max-input-size", network.limits.max_request_bytes)
        return dataclasses.replace(
            network,
            hosts=hosts,
            metrics_port=values.get("metrics-port") if values.get("allow-metrics", True) else None,
            reused_ports=[role for role in _ROLES if values.get(f"reuse-{role}-port")],
            grpc_tls=self._grpc_tls(),
            protocols=[protocol for protocol in BOTH_PROTOCOLS if values.get(f"allow-{protocol}", True)],
            separates_protocols=self._restrictions() is not None,
            limits=dataclasses.replace(network.limits, max_request_bytes=max_bytes),
        )

    def apply_to_server(self, options: ServerOptions) -> ServerOptions:
        values = self._values
        is_strict = values["disable-auto-complete-config"] or values.get("strict-model-config", False)
        patterns = {protocol: self._header_filter(f"{protocol}-header-forward-pattern") for protocol in BOTH_PROTOCOLS}
        forwarded = {protocol: pattern for protocol, pattern in patterns.items() if pattern is not None}
        triton_options = TritonOptions(
            self._restrictions(), forwarded, values["allow-client-shm"], self._cache_bytes(), *self._tracing()
        )
        layout = TritonLayout(bool(self.paths), not is_strict, values.get("model-config-name", ""))
        return dataclasses.replace(
            options,
            name=values.get("id", options.name),
            folder_only_paths=self.paths,
            layouts=[layout if isinstance(each, TritonLayout) else each for each in default_layouts()],
            watch_interval_s=values.get("repository-poll-secs"),
            exit_on_error=values.get("exit-on-error"),
            strict_readiness=values.get("strict-readiness"),
            drain_timeout_s=self._drain_timeout_s(options.drain_timeout_s),
            plugin_options=[] if triton_options == TritonOptions() else [triton_options],
        )

    def _restrictions(self) -> ApiRestrictions | None:
        http = read_rules(self._values.get("http-restricted-api", ()))
        grpc = read_rules(self._values.get("grpc-restricted-protocol", ()), "triton-grpc-protocol-")
        return ApiRestrictions(http, grpc) if http or grpc else None

    def _drain_timeout_s(self, requested: float) -> float:
        """End the drain early enough that streams get their error before the exit timeout closes the connections."""
        return requested if self.exit_timeout_s is None else min(requested, 0.9 * self.exit_timeout_s)

    def _grpc_tls(self) -> tuple[str, str | None, str | None] | None:
        values, mutual = self._values, self._values.get("grpc-use-ssl-mutual")
        if not (mutual or values.get("grpc-use-ssl")):
            return None
        if "grpc-server-cert" not in values or (mutual and "grpc-root-cert" not in values):
            raise click.UsageError("TLS for gRPC needs --grpc-server-cert, and mutual TLS also --grpc-root-cert")
        return values["grpc-server-cert"], values.get("grpc-server-key"), values["grpc-root-cert"] if mutual else None

    def _header_filter(self, name: str) -> HeaderFilter | None:
        try:
            return header_filter(self._values[name]) if self._values.get(name) else None
        except ValueError as error:
            raise click.UsageError(f"--{name}: {error}") from None

    def _cache_bytes(self) -> int:
        size: int = self._values.get("response-cache-byte-size", 0)
        for entry in self._values.get("cache-config", ()):
            if match := re.fullmatch(r"local,size=([0-9]{1,18})", entry):
                size = int(match[1])
            else:
                name = entry.partition("=")[0]  # The value is not logged, since it may be a password.
                logger.warning("--cache-config %s has no effect here; there is local,size=BYTES", name)
        return size

    def _tracing(self) -> tuple[str, dict[str, Any]]:
        keys = ("file", "rate", "count", "log-frequency")
        pairs = [(key, self._values[f"trace-{key}"]) for key in keys if f"trace-{key}" in self._values]
        pairs += [("level", level) for level in self._values.get("trace-level", ())]
        for entry in self._values.get("trace-config", ()):
            if match := re.fullmatch(r"(?:triton,)?(file|rate|count|level|log-frequency)=(.*)", entry):
                pairs.append((match[1], match[2]))
            elif entry != "mode=triton":
                logger.warning("--trace-config %s has no effect here", entry.partition("=")[0])
        values, levels = dict(pairs), [value.upper() for key, value in pairs if key == "level"]
        if "TENSORS" in levels:
            logger.warning("the trace level TENSORS gives only timestamps here")
        settings = {
            "trace_rate": values.get("rate"),
            "trace_count": values.get("count"),
            "log_frequency": values.get("log-frequency"),
            "trace_level": levels if levels and "file" in values else None,
        }
        return values.get("file", ""), {key: value for key, value in settings.items() if value is not None}
