"""`/metrics`: the server's own series, Triton's under their exact names, and those that models keep."""

import os
from collections.abc import Callable, Iterator
from typing import TypeAlias

from inferry.core.about import __version__
from inferry.core.background_writer import dropped_lines
from inferry.core.metrics import MetricKind, Reading, Series
from inferry.engine import reports
from inferry.engine.engine import Engine
from inferry.engine.statistics import Histogram, Statistics
from inferry.engine.version import ModelVersion
from inferry.net.exchange import Exchange
from inferry.protocols.routes import Routes
from inferry.wire import prometheus
from inferry.workers.memory import resident_bytes

#: One value for a version; or several, each with one more label; or none.
_Value: TypeAlias = float | Histogram | dict[tuple[str, str], float] | None
_TEXT = ((b"content-type", b"text/plain; version=0.0.4; charset=utf-8"),)
_REASONS = ("REJECTED", "CANCELED", "BACKEND", "OTHER")


def register(routes: Routes, engine: Engine) -> None:
    async def metrics(exchange: Exchange) -> None:
        own = {family[0].series.name: family for family in _families(engine) if family}
        kept = [family.values() for name, family in engine.metrics.families.items() if name not in own]
        exchange.respond(200, _TEXT, [prometheus.encode([*own.values(), *kept])])

    routes.add("GET", "/metrics", metrics)


def _families(engine: Engine) -> Iterator[list[Reading]]:
    versions = [version for name in engine.names for version in reversed(engine.models[name].versions.values())]

    def family(
        name: str, kind: MetricKind, about: str, read: Callable[[Statistics, ModelVersion], _Value]
    ) -> list[Reading]:
        readings = []
        for version in versions:
            labels = (("model", version.spec.name), ("version", version.spec.version))
            value = read(version.scheduler.statistics.settled(), version)
            if isinstance(value, Histogram):
                series = Series(name, kind, about, labels, value.bounds)
                readings.append(Reading(series, value.sum, value.counts.tolist()))
            elif isinstance(value, dict):
                for label, each in value.items():
                    readings.append(Reading(Series(name, kind, about, (labels[0], label, labels[1])), each))
            elif value is not None:
                readings.append(Reading(Series(name, kind, about, labels), value))
        return readings

    for name, (kind, about, read) in _OURS.items():
        yield family(f"inferry_{name}", kind, about, read)
    loaded = {name: engine.models[name].latest for name in engine.names}
    ready = "Whether the model can take requests"
    yield [
        Reading(Series("inferry_model_ready", "gauge", ready, (("model", name),)), int(bool(it and it.is_ready)))
        for name, it in loaded.items()
    ]
    yield [Reading(Series("inferry_build_info", "gauge", "The server's version", (("version", __version__),)), 1)]
    dropped = Series("inferry_log_lines_dropped_total", "counter", "Lines of output that were not read in time", ())
    yield [Reading(dropped, dropped_lines())]
    memory = Series("process_resident_memory_bytes", "gauge", "Of the front process, without its workers", ())
    yield [Reading(memory, resident_bytes(os.getpid()))]
    for name, (kind, about, read) in _TRITON.items():
        yield family(f"nv_{name}", kind, about, read)


def _microseconds(seconds: float) -> int:
    return int(seconds * 1e6)


_Table: TypeAlias = dict[str, tuple[MetricKind, str, Callable[[Statistics, ModelVersion], _Value]]]
_OURS: _Table = {
    "requests_total": (
        "counter",
        "Requests, by how they ended",
        lambda it, _: {("outcome", outcome): count for outcome, count in it.outcomes.items()},
    ),
    "request_duration_seconds": ("histogram", "An answered request's time in all", lambda it, _: it.total),
    "queue_duration_seconds": ("histogram", "An answered request's time in the queue", lambda it, _: it.queue),
    "model_duration_seconds": ("histogram", "An answered request's time with a worker", lambda it, _: it.compute),
    "batch_size_rows": ("histogram", "The rows that a worker has answered at once", lambda it, _: it.batch_sizes),
    "queue_depth": ("gauge", "Requests that wait for a worker", lambda _, it: it.scheduler.queued),
    "open_streams": ("gauge", "Streams that workers hold", lambda _, it: it.scheduler.streams),
    "workers": ("gauge", "Workers that are ready", lambda _, it: sum(each.state == "ready" for each in it.keepers)),
    "worker_restarts_total": ("counter", "Workers started in the place of a dead one", lambda it, _: it.restarts),
    "worker_memory_bytes": (
        "gauge",
        "The resident memory of all the workers",
        lambda _, it: sum(reports.of_worker(it, keeper).memory_bytes for keeper in it.keepers),
    ),
}
_TRITON: _Table = {
    "inference_request_success": ("counter", "Requests that were answered", lambda it, _: it.outcomes["ok"]),
    "inference_request_failure": (
        "counter",
        "Requests that failed",
        lambda it, _: {("reason", reason): it.failures[reason] for reason in _REASONS},
    ),
    "inference_count": ("counter", "Rows that the model has answered", lambda it, _: it.rows),
    "inference_exec_count": ("counter", "Calls of the model", lambda it, _: it.executions),
    "inference_request_duration_us": ("counter", "Time in all", lambda it, _: _microseconds(it.total.sum)),
    "inference_queue_duration_us": ("counter", "Time in the queue", lambda it, _: _microseconds(it.queue.sum)),
    "inference_compute_infer_duration_us": ("counter", "Time in a worker", lambda it, _: _microseconds(it.compute.sum)),
    # Dashboards add the three, and a sum with a missing series is empty.
    "inference_compute_input_duration_us": ("counter", "Counted under compute_infer", lambda *_: 0),
    "inference_compute_output_duration_us": ("counter", "Counted under compute_infer", lambda *_: 0),
    "inference_pending_request_count": ("gauge", "Requests that wait", lambda _, it: it.scheduler.queued),
    "cache_num_hits_per_model": (
        "counter",
        "Requests that the cache has answered",
        lambda it, version: None if version.cache is None else it.cache_hit.count,
    ),
    "cache_num_misses_per_model": (
        "counter",
        "Answers that the cache did not have",
        lambda it, version: None if version.cache is None else it.cache_misses,
    ),
    "cache_hit_duration_per_model": (
        "counter",
        "The microseconds that hits have taken",
        lambda it, version: None if version.cache is None else _microseconds(it.cache_hit.seconds),
    ),
}
