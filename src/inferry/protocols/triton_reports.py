"""What a server tells of its models in Triton's forms: their configuration, their statistics, and `/metrics`."""

from collections.abc import Callable, Iterator
from typing import Any

from inferry.core.metrics import MetricKind, Reading, Series
from inferry.core.triton_config import Config
from inferry.engine.engine import Engine
from inferry.engine.statistics import Statistics, Tally
from inferry.engine.version import ModelVersion
from inferry.net.exchange import Exchange
from inferry.protocols.inference_grpc import SERVICE
from inferry.protocols.inference_http import respond_json
from inferry.protocols.routes import Routes
from inferry.wire import model_config, prometheus

_TEXT = ((b"content-type", b"text/plain; version=0.0.4; charset=utf-8"),)
_SERIES: list[tuple[str, MetricKind, str, Callable[[ModelVersion], float]]] = [
    ("request_success", "counter", "Requests that were answered", lambda it: it.scheduler.statistics.success.count),
    ("count", "counter", "Rows that the model has answered", lambda it: it.scheduler.statistics.rows),
    ("exec_count", "counter", "Calls of the model", lambda it: it.scheduler.statistics.executions),
    ("request_duration_us", "counter", "Their time in all", lambda it: _microseconds(it.scheduler.statistics.success)),
    (
        "queue_duration_us",
        "counter",
        "Their time in the queue",
        lambda it: _microseconds(it.scheduler.statistics.queue),
    ),
    (
        "compute_infer_duration_us",
        "counter",
        "Their time in a worker",
        lambda it: _microseconds(it.scheduler.statistics.compute),
    ),
    ("pending_request_count", "gauge", "Requests that wait", lambda it: it.scheduler.queued),
]
_CACHE_SERIES: list[tuple[str, str, Callable[[Statistics], float]]] = [
    ("num_hits", "Requests that the cache has answered", lambda it: it.cache_hit.count),
    ("num_misses", "Answers that the cache did not have", lambda it: it.cache_misses),
    ("hit_duration", "The microseconds that hits have taken", lambda it: _microseconds(it.cache_hit)),
]


def register(routes: Routes, engine: Engine) -> None:
    """Before the routes of models, since `/v2/models/stats` would pass for one."""

    def config(name: str, version: str) -> Config:
        model = engine.model(name, version)
        return model_config.of_model(model.spec, model.description, len(model.staff))

    def statistics(name: str, version: str) -> dict[str, Any]:
        if name:
            engine.model(name, version)
        chosen = [
            each for each in _serving(engine) if name in ("", each.spec.name) and version in ("", each.spec.version)
        ]
        return {"model_stats": list(map(_statistics, chosen))}

    async def config_http(exchange: Exchange, name: str, version: str = "") -> None:
        respond_json(exchange, config(name, version))

    async def statistics_http(exchange: Exchange, name: str = "", version: str = "") -> None:
        respond_json(exchange, statistics(name, version))

    routes.add("GET", "/v2/models/stats", statistics_http)
    for model in ("/v2/models/{name}", "/v2/models/{name}/versions/{version}"):
        routes.add("GET", f"{model}/config", config_http)
        routes.add("GET", f"{model}/stats", statistics_http)
    routes.add_unary(
        f"{SERVICE}.ModelConfig", lambda it: {"config": model_config.to_message(config(it.name, it.version))}
    )
    routes.add_unary(f"{SERVICE}.ModelStatistics", lambda it: statistics(it.name, it.version))


def register_metrics(routes: Routes, engine: Engine) -> None:
    async def metrics(exchange: Exchange) -> None:
        own = (family.values() for family in engine.metrics.families.values())
        exchange.respond(200, _TEXT, [prometheus.encode([*_families(_serving(engine)), *own])])

    routes.add("GET", "/metrics", metrics)


def _serving(engine: Engine) -> list[ModelVersion]:
    versions = [version for name in engine.names for version in reversed(engine.models[name].versions.values())]
    return [version for version in versions if version.not_ready is None]


def _families(versions: list[ModelVersion]) -> Iterator[list[Reading]]:
    def series(name: str, kind: MetricKind, about: str, version: ModelVersion, **more: str) -> Series:
        labels = {"model": version.spec.name, **more, "version": version.spec.version}
        return Series(f"nv_{name}", kind, about, tuple(labels.items()))

    for name, kind, about, value in _SERIES:
        yield [Reading(series(f"inference_{name}", kind, about, version), value(version)) for version in versions]
    for name, about, count in _CACHE_SERIES:
        yield [
            Reading(series(f"cache_{name}_per_model", "counter", about, version), count(version.scheduler.statistics))
            for version in versions
            if version.cache is not None
        ]
    yield [
        Reading(
            series("inference_request_failure", "counter", "Requests that failed", version, reason=reason),
            version.scheduler.statistics.failures[reason],
        )
        for version in versions
        for reason in ("REJECTED", "CANCELED", "BACKEND", "OTHER")
    ]


def _statistics(version: ModelVersion) -> dict[str, Any]:
    """The front times a worker's whole call, so none of that counts as the handling of inputs or of outputs."""
    counted = version.scheduler.statistics

    def computing(tally: Tally) -> dict[str, dict[str, int]]:
        untimed = _duration(Tally(tally.count))
        return {"compute_input": untimed, "compute_infer": _duration(tally), "compute_output": untimed}

    return {
        "name": version.spec.name,
        "version": version.spec.version,
        "last_inference": int(counted.last * 1000),
        "inference_count": counted.rows,
        "execution_count": counted.executions,
        "inference_stats": {
            "success": _duration(counted.success),
            "fail": _duration(counted.failure),
            "queue": _duration(counted.queue),
            **computing(counted.compute),
            "cache_hit": _duration(counted.cache_hit),
            "cache_miss": _duration(Tally(counted.cache_misses)),
        },
        "response_stats": {},
        "batch_stats": [{"batch_size": size, **computing(tally)} for size, tally in sorted(counted.batches.items())],
        "memory_usage": [],
    }


def _duration(tally: Tally) -> dict[str, int]:
    return {"count": tally.count, "ns": int(tally.seconds * 1e9)}


def _microseconds(tally: Tally) -> int:
    return int(tally.seconds * 1e6)
