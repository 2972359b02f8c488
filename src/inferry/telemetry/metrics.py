"""Collects the readings for `/metrics`: the server's own series, those of plug-ins, and those that models keep."""

import os
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import NamedTuple

from inferry.core.about import __version__
from inferry.core.background_writer import dropped_lines
from inferry.core.metrics import MetricKind, Metrics, Reading, Series
from inferry.engine.pool.memory import resident_bytes
from inferry.engine.pool.supervisor import WorkerStatus
from inferry.engine.scheduling.statistics import Histogram
from inferry.engine.snapshot import EngineSnapshot, ModelSnapshot, VersionSnapshot
from inferry.telemetry.prediction_log import PredictionLog


class VersionMetric(NamedTuple):
    """A metric family that has the labels `model` and `version`."""

    name: str
    kind: MetricKind
    help: str
    #: Returns one value, or several values, each under the name and value of one more label.
    read: Callable[[VersionSnapshot], float | Histogram | dict[tuple[str, str], float]]


_OWN_METRICS = (
    VersionMetric(
        "inferry_requests_total",
        "counter",
        "Requests, by how they ended",
        lambda it: {("outcome", outcome): count for outcome, count in it.statistics.outcomes.items()},
    ),
    *(
        VersionMetric(f"inferry_{name}", "histogram", help, read)
        for name, help, read in (
            ("request_duration_seconds", "An answered request's time in all", lambda it: it.statistics.total),
            ("queue_duration_seconds", "An answered request's time in the queue", lambda it: it.statistics.queue),
            ("model_duration_seconds", "An answered request's time with a worker", lambda it: it.statistics.compute),
            ("batch_size_rows", "The rows that a worker has answered at once", lambda it: it.statistics.batch_sizes),
        )
    ),
    VersionMetric("inferry_queue_depth", "gauge", "Requests that wait for a worker", lambda it: it.queued_count),
    VersionMetric("inferry_open_streams", "gauge", "Streams that workers hold", lambda it: it.stream_count),
    VersionMetric(
        "inferry_workers",
        "gauge",
        "Workers that are ready",
        lambda it: sum(worker.status is WorkerStatus.READY for worker in it.workers),
    ),
    VersionMetric(
        "inferry_worker_restarts_total",
        "counter",
        "Workers started in the place of a dead one",
        lambda it: it.statistics.restarts,
    ),
    VersionMetric(
        "inferry_worker_memory_bytes",
        "gauge",
        "The resident memory of all the workers",
        lambda it: sum(worker.memory_bytes for worker in it.workers),
    ),
)


def of_models(snapshot: EngineSnapshot, extra: Sequence[VersionMetric]) -> list[list[Reading]]:
    """Return the readings of each family that is labelled by model."""
    versions, models = snapshot.served_versions, snapshot.served_models
    ready = [
        Reading(
            Series("inferry_model_ready", "gauge", "Whether the model can take requests", (("model", model.name),)),
            int(bool(model.latest and model.latest.passes_probe)),
        )
        for model in models
    ]
    return [*(list(_read(metric, versions)) for metric in (*_OWN_METRICS, *extra)), ready, *_traffic_families(models)]


def of_server(snapshot: EngineSnapshot, prediction_log: PredictionLog | None) -> list[list[Reading]]:
    rows: list[tuple[str, MetricKind, str, float]] = [
        ("inferry_log_lines_dropped_total", "counter", "Lines of output that were not read in time", dropped_lines()),
        (
            "process_resident_memory_bytes",
            "gauge",
            "Of the front process, without its workers",
            resident_bytes(os.getpid()),
        ),
    ]
    if (demand := snapshot.on_demand) is not None:
        rows += [
            ("inferry_model_loads_total", "counter", "Models loaded on demand", demand.load_count),
            ("inferry_model_evictions_total", "counter", "Models unloaded to free memory", demand.eviction_count),
            ("inferry_memory_used_bytes", "gauge", "The resident memory of all the processes", demand.used_bytes),
            ("inferry_memory_limit_bytes", "gauge", "The limit on that memory", demand.limit_bytes),
        ]
    if prediction_log is not None:
        dropped = prediction_log.dropped_count
        rows.append(
            ("inferry_predictions_dropped_total", "counter", "Requests missing from the prediction log", dropped)
        )
    build = Reading(Series("inferry_build_info", "gauge", "The server's version", (("version", __version__),)), 1)
    return [[build], *([Reading(Series(name, kind, help, ()), value)] for name, kind, help, value in rows)]


def kept_by_models(metrics: Metrics, own: Sequence[Sequence[Reading]]) -> list[list[Reading]]:
    """A model's own metric is left out if the server has one of the same name."""
    taken = {family[0].series.name for family in own if family}
    return [[*family.values()] for name, family in metrics.families.items() if name not in taken]


def _read(metric: VersionMetric, versions: Iterable[VersionSnapshot]) -> Iterator[Reading]:
    name, kind, help, read = metric
    for version in versions:
        model, number = ("model", version.spec.name), ("version", version.spec.version)
        value = read(version)
        if isinstance(value, Histogram):
            yield Reading(Series(name, kind, help, (model, number), value.bounds), value.sum, value.counts.tolist())
        elif isinstance(value, dict):
            yield from (
                Reading(Series(name, kind, help, (model, label, number)), each) for label, each in value.items()
            )
        else:
            yield Reading(Series(name, kind, help, (model, number)), value)


def _traffic_families(models: Sequence[ModelSnapshot]) -> Iterable[list[Reading]]:
    families: dict[str, list[Reading]] = {}

    def add(name: str, kind: MetricKind, help: str, value: float, **labels: str) -> None:
        families.setdefault(name, []).append(Reading(Series(name, kind, help, tuple(sorted(labels.items()))), value))

    for model in models:
        if (traffic := model.traffic) is None:
            continue
        for version, share in traffic.shares.items():
            about = "The version's share of the requests that name no version"
            add("inferry_traffic_share_ratio", "gauge", about, share / 100, model=model.name, version=version)
        if traffic.shadow is None:
            continue
        report, labels = model.shadow_report, {"model": model.name, "version": traffic.shadow}
        counts = {"agreed": report.compared - report.disagreed, "disagreed": report.disagreed}
        for result, count in (counts | {"failed": report.failed, "skipped": report.skipped}).items():
            add(
                "inferry_shadow_requests_total",
                "counter",
                "Copies for a shadow, by result",
                count,
                result=result,
                **labels,
            )
        for output, each in report.outputs.items():
            about = "The largest difference between a shadow's value and the live one"
            add("inferry_shadow_max_difference", "gauge", about, each.max_difference, output=output, **labels)
    return families.values()
