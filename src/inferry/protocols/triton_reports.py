"""What a server tells of its models in Triton's forms: their configuration and their statistics."""

from typing import Any

from inferry.core.triton_config import Config
from inferry.engine.engine import Engine
from inferry.engine.statistics import Tally
from inferry.engine.version import ModelVersion
from inferry.net.exchange import Exchange
from inferry.protocols.inference_grpc import SERVICE
from inferry.protocols.inference_http import respond_json
from inferry.protocols.routes import Routes
from inferry.wire import model_config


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


def _serving(engine: Engine) -> list[ModelVersion]:
    versions = [version for name in engine.names for version in reversed(engine.models[name].versions.values())]
    return [version for version in versions if version.not_ready is None]


def _statistics(version: ModelVersion) -> dict[str, Any]:
    """The front times a worker's whole call, so none of that counts as the handling of inputs or of outputs."""
    counted = version.scheduler.statistics.settled()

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
            "success": _duration(counted.total.tally),
            "fail": _duration(counted.failure),
            "queue": _duration(counted.queue.tally),
            **computing(counted.compute.tally),
            "cache_hit": _duration(counted.cache_hit),
            "cache_miss": _duration(Tally(counted.cache_misses)),
        },
        "response_stats": {},
        "batch_stats": [{"batch_size": size, **computing(tally)} for size, tally in sorted(counted.batches.items())],
        "memory_usage": [],
    }


def _duration(tally: Tally) -> dict[str, int]:
    return {"count": tally.count, "ns": int(tally.seconds * 1e9)}
