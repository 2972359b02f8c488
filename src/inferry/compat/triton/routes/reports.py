"""The routes that report a model's configuration and statistics in Triton's formats."""

from typing import Any

from inferry.compat.triton import config_message
from inferry.compat.triton.configuration import Config
from inferry.core.teams import Team
from inferry.engine.engine import Engine
from inferry.engine.scheduling.statistics import Tally
from inferry.engine.snapshot import VersionSnapshot
from inferry.net.exchange import Exchange
from inferry.protocols.v2.grpc import SERVICE
from inferry.routing.access import Level
from inferry.routing.routes import Routes, respond_json


def register(routes: Routes, engine: Engine) -> None:
    async def config(name: str, version: str) -> Config:
        await engine.ensure_loaded(name)
        description, model = engine.describe(name, version).description, engine.snapshot_version(name, version)
        return config_message.of_model(model.spec, description, len(model.active_workers))

    def statistics(name: str, version: str, team: Team) -> dict[str, Any]:
        if name:
            team.require(name)
            engine.require_model(name, version)
        ready = [
            each
            for each in engine.snapshot(name.__eq__ if name else team.may_see).served_versions
            if each.description is not None
        ]
        chosen = [each for each in ready if version in ("", each.spec.version)]
        return {"model_stats": list(map(_statistics, chosen))}

    async def config_http(exchange: Exchange, name: str, version: str = "") -> None:
        respond_json(exchange, await config(name, version))

    async def statistics_http(exchange: Exchange, name: str = "", version: str = "") -> None:
        respond_json(exchange, statistics(name, version, exchange.team))

    async def config_grpc(request: Any, team: Team) -> dict[str, Any]:
        team.require(request.name)
        return {"config": config_message.to_message(await config(request.name, request.version))}

    routes.add("GET", "/v2/models/stats", statistics_http, Level.TEAM)
    for model in ("/v2/models/{name}", "/v2/models/{name}/versions/{version}"):
        routes.add("GET", f"{model}/config", config_http, Level.TEAM)
        routes.add("GET", f"{model}/stats", statistics_http, Level.TEAM)
    routes.add_unary(f"{SERVICE}.ModelConfig", config_grpc, Level.TEAM)
    routes.add_unary(f"{SERVICE}.ModelStatistics", lambda it, team: statistics(it.name, it.version, team), Level.TEAM)


def _statistics(version: VersionSnapshot) -> dict[str, Any]:
    """The front process times a worker's whole call, so `compute_input` and `compute_output` take no time."""
    stats = version.statistics

    def compute_times(tally: Tally) -> dict[str, dict[str, int]]:
        untimed = _duration(Tally(tally.count))
        return {"compute_input": untimed, "compute_infer": _duration(tally), "compute_output": untimed}

    return {
        "name": version.spec.name,
        "version": version.spec.version,
        "last_inference": int(stats.last_request_time * 1000),
        "inference_count": stats.rows,
        "execution_count": stats.executions,
        "inference_stats": {
            "success": _duration(stats.total.tally),
            "fail": _duration(stats.failure),
            "queue": _duration(stats.queue.tally),
            **compute_times(stats.compute.tally),
            "cache_hit": _duration(stats.cache_hit),
            "cache_miss": _duration(Tally(stats.cache_misses)),
        },
        "response_stats": {},
        "batch_stats": [{"batch_size": size, **compute_times(tally)} for size, tally in sorted(stats.batches.items())],
        "memory_usage": [],
    }


def _duration(tally: Tally) -> dict[str, int]:
    return {"count": tally.count, "ns": int(tally.seconds * 1e9)}
