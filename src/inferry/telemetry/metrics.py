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
from inferry.engine.snapshot import EngineSnapshot, VersionSnapshot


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


def collect(snapshot: EngineSnapshot, extra: Sequence[VersionMetric], of_models: Metrics) -> list[Iterable[Reading]]:
    """Return the readings of each family. A model's own metric is left out if the server has one of the same name."""
    versions = snapshot.served_versions
    families = [
        *(list(_read(metric, versions)) for metric in _OWN_METRICS),
        *_server_families(snapshot),
        *(list(_read(metric, versions)) for metric in extra),
    ]
    own = {family[0].series.name: family for family in families if family}
    return [*own.values(), *(family.values() for name, family in of_models.families.items() if name not in own)]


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


def _server_families(snapshot: EngineSnapshot) -> Iterator[list[Reading]]:
    yield [
        Reading(
            Series("inferry_model_ready", "gauge", "Whether the model can take requests", (("model", model.name),)),
            int(bool(model.latest and model.latest.passes_probe)),
        )
        for model in snapshot.served_models
    ]
    yield [Reading(Series("inferry_build_info", "gauge", "The server's version", (("version", __version__),)), 1)]
    dropped = Series("inferry_log_lines_dropped_total", "counter", "Lines of output that were not read in time", ())
    yield [Reading(dropped, dropped_lines())]
    memory = Series("process_resident_memory_bytes", "gauge", "Of the front process, without its workers", ())
    yield [Reading(memory, resident_bytes(os.getpid()))]
