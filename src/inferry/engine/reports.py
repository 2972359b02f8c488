"""What management tells of models and workers."""

from typing import Any, Literal

import msgspec

from inferry.engine.keeper import Keeper, WorkerState
from inferry.engine.model import Model
from inferry.engine.version import NO_RUNNER, ModelVersion
from inferry.workers.memory import resident_bytes


class WorkerReport(msgspec.Struct):
    id: int
    model: str
    version: str
    state: WorkerState | Literal["standby"]
    #: 0 while it has no process.
    pid: int
    #: Resident.
    memory_bytes: int
    restarts: int
    #: Those that it holds just now.
    requests: int
    error: str


class ModelReport(msgspec.Struct):
    name: str
    state: Literal["ready", "loading", "failed", "stopped", "draining", "unloaded"]
    #: The one that a request with no version reaches.
    version: str = ""
    #: Those on disk, lowest first.
    versions: list[str] = []
    #: Whether `version` was chosen over a higher one.
    pinned: bool = False
    runtime: str = ""
    #: Why it is not ready, or else why its last load failed.
    error: str = ""
    signatures: list[str] = []
    #: As they are in force: the model's own, with the site's over them.
    settings: dict[str, Any] = {}
    thresholds: dict[str, float] = {}
    rename: dict[str, str] = {}
    workers: list[WorkerReport] = []


def of_worker(version: ModelVersion, keeper: Keeper) -> WorkerReport:
    pid, held = (keeper.seat.worker.pid or 0, len(keeper.seat.held())) if keeper.seat else (0, 0)
    spec, memory = version.spec, pid and resident_bytes(pid)
    return WorkerReport(
        keeper.id, spec.name, spec.version, keeper.state, pid, memory, keeper.restarts, held, keeper.failure or ""
    )


def of_workers(model: Model) -> list[WorkerReport]:
    reports = [of_worker(version, keeper) for version in model.all_versions for keeper in version.keepers]
    on_standby = {keeper.id for version in model.standing_by for keeper in version.keepers}
    for report in reports:
        if report.id in on_standby and report.state == "ready":
            report.state = "standby"
    return sorted(reports, key=lambda report: report.id)


def of_model(name: str, model: Model | None, on_disk: list[str]) -> ModelReport:
    report = ModelReport(name, "unloaded", versions=on_disk[::-1])
    if model is None:
        return report
    report.error, report.workers = model.failure or "", of_workers(model)
    if (latest := model.latest) is None:
        report.state = (
            "loading" if model.incoming else "failed" if model.failure else "draining" if model.retiring else "unloaded"
        )
        return report
    spec, pin = latest.spec, model.plan[0].site.pin
    report.version, report.runtime = spec.version, spec.runtime
    report.pinned = pin is not None and str(pin.version) == spec.version and on_disk[:1] != [spec.version]
    report.pinned &= pin is not None and all(int(version) <= pin.over for version in on_disk)
    report.settings, report.thresholds, report.rename = (
        spec.settings.settings,
        spec.settings.thresholds,
        spec.settings.rename,
    )
    if latest.not_ready is None:
        report.state, report.signatures = "ready", list(map(str, latest.description.signatures.values()))
    elif latest.is_remote:
        report.state, report.error = "loading" if latest.not_ready == NO_RUNNER else "failed", latest.not_ready
    elif not latest.staff:
        report.state = "stopped"
    elif all(keeper.failure for keeper in latest.staff):
        report.state, report.error = "failed", latest.not_ready
    else:
        report.state = "loading"
    return report
