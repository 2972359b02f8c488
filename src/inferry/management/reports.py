"""The management API's descriptions of models and workers."""

from typing import Any

import msgspec

from inferry.engine.models.shadow import ShadowReport
from inferry.engine.pool.supervisor import WorkerStatus
from inferry.engine.snapshot import ModelSnapshot, ModelState, WorkerSnapshot
from inferry.repository.site import Traffic


class WorkerReport(msgspec.Struct):
    """The `Worker` message of the management API, whose `.proto` file documents the fields."""

    id: int
    model: str
    version: str
    state: WorkerStatus
    pid: int
    memory_bytes: int
    restarts: int
    requests: int
    error: str
    shared: bool


class OutputComparison(msgspec.Struct):
    """The `OutputComparison` message of the management API."""

    name: str
    disagreed: int
    mean_difference: float
    max_difference: float


class ShadowComparison(msgspec.Struct):
    """The `Shadow` message of the management API."""

    version: str
    compared: int
    disagreed: int
    failed: int
    skipped: int
    outputs: list[OutputComparison]


class ModelReport(msgspec.Struct):
    """The `Model` message of the management API."""

    name: str
    state: ModelState
    #: The version that a request without a version reaches.
    version: str = ""
    #: The versions on disk, lowest first.
    versions: list[str] = []
    #: Whether `version` was chosen over a higher one.
    pinned: bool = False
    runtime: str = ""
    #: Why the model is not ready, or else why its last load failed.
    error: str = ""
    signatures: list[str] = []
    #: These are the values in effect: the model's own, overridden by the site's.
    settings: dict[str, Any] = {}
    thresholds: dict[str, float] = {}
    rename: dict[str, str] = {}
    workers: list[WorkerReport] = []
    #: By version, its percentage of the requests that name no version. It is empty unless the traffic is split.
    traffic: dict[str, float] = {}
    shadow: ShadowComparison | None = None


def of_worker(worker: WorkerSnapshot) -> WorkerReport:
    spec, counts = worker.spec, (worker.memory_bytes, worker.restarts, worker.request_count)
    return WorkerReport(
        worker.id, spec.name, spec.version, worker.status, worker.pid, *counts, worker.failure, worker.is_shared
    )


def of_workers(model: ModelSnapshot | None) -> list[WorkerReport]:
    return [] if model is None else list(map(of_worker, model.workers))


def of_model(name: str, model: ModelSnapshot | None, on_disk: list[str]) -> ModelReport:
    """`on_disk` lists the versions highest first."""
    if model is None:
        return ModelReport(name, ModelState.UNLOADED, versions=on_disk[::-1])
    report = ModelReport(name, model.state, versions=on_disk[::-1], error=model.failure, workers=of_workers(model))
    if (latest := model.latest) is None:
        return report
    spec, settings, pin = latest.spec, latest.spec.settings, model.pin
    report.version, report.runtime = spec.version, spec.runtime
    if pin is not None and str(pin.version) == spec.version and on_disk[:1] != [spec.version]:
        report.pinned = all(int(version) <= pin.over for version in on_disk)
    report.settings, report.thresholds, report.rename = settings.settings, settings.thresholds, settings.rename
    add_traffic(report, model.traffic, model)
    if latest.description is not None:
        report.signatures = list(map(str, latest.description.signatures.values()))
    elif model.state is ModelState.FAILED or spec.runtime == "remote":
        report.error = latest.unready_reason
    return report


def add_traffic(report: ModelReport, traffic: Traffic | None, model: ModelSnapshot | None) -> None:
    if traffic is not None:
        counts = ShadowReport() if model is None else model.shadow_report
        report.traffic = traffic.shares
        report.shadow = None if traffic.shadow is None else _of_shadow(traffic.shadow, counts)


def _of_shadow(version: str, counts: ShadowReport) -> ShadowComparison:
    outputs = [
        OutputComparison(name, each.disagreed, each.mean_difference, each.max_difference)
        for name, each in counts.outputs.items()
    ]
    return ShadowComparison(version, counts.compared, counts.disagreed, counts.failed, counts.skipped, outputs)
