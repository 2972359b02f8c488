"""A read-only view of the engine's models. Reports, metrics and metadata read this view and nothing else."""

import dataclasses
import enum

from inferry.core.settings import ModelSpec
from inferry.core.signature import Description, Execution
from inferry.engine.models.model import Model
from inferry.engine.models.shadow import ShadowReport
from inferry.engine.models.version import ModelVersion
from inferry.engine.models.version_state import VersionState
from inferry.engine.pool.memory import resident_bytes
from inferry.engine.pool.supervisor import WorkerStatus, WorkerSupervisor
from inferry.engine.scheduling.statistics import Statistics
from inferry.repository.site import Pin, Traffic


class ModelState(enum.StrEnum):
    """The state of a model as users see it."""

    READY = "ready"
    LOADING = "loading"
    FAILED = "failed"
    STOPPED = "stopped"
    DRAINING = "draining"
    UNLOADED = "unloaded"


@dataclasses.dataclass(frozen=True)
class WorkerSnapshot:
    """One worker. Its `pid` is 0 while it has no process on this machine."""

    id: int
    spec: ModelSpec
    status: WorkerStatus
    pid: int
    restarts: int
    request_count: int
    failure: str
    is_shared: bool
    #: The number of versions that run in the worker's process.
    sharer_count: int

    @property
    def memory_bytes(self) -> int:
        """The resident memory, or an equal part of it in a shared process. Reading it takes a system call."""
        return self.pid and resident_bytes(self.pid) // self.sharer_count


@dataclasses.dataclass(frozen=True)
class VersionSnapshot:
    """One version. Its `description` is `None`, and it has an `unready_reason`, unless it is ready."""

    spec: ModelSpec
    state: VersionState
    unready_reason: str
    passes_probe: bool
    description: Description | None
    #: `Description.execution`, as it is now.
    execution: Execution | None
    statistics: Statistics
    queued_count: int
    stream_count: int
    workers: list[WorkerSnapshot]

    @property
    def active_workers(self) -> list[WorkerSnapshot]:
        return [each for each in self.workers if each.status not in (WorkerStatus.DRAINING, WorkerStatus.STOPPED)]


@dataclasses.dataclass(frozen=True)
class ModelSnapshot:
    """One model, which need not be loaded. `Model` explains the fields."""

    name: str
    state: ModelState
    should_serve: bool
    unready_reason: str
    failure: str
    serving: list[VersionSnapshot]
    loading: list[VersionSnapshot]
    on_standby: list[VersionSnapshot]
    retiring: list[VersionSnapshot]
    history: list[str]
    #: The numbers of the versions in the last load, whether or not that succeeded.
    attempted: list[str]
    pin: Pin | None
    traffic: Traffic | None
    shadow_report: ShadowReport

    @property
    def latest(self) -> VersionSnapshot | None:
        return self.serving[0] if self.serving else None

    @property
    def workers(self) -> list[WorkerSnapshot]:
        versions = (*self.loading, *self.serving, *self.on_standby, *self.retiring)
        return sorted((worker for version in versions for worker in version.workers), key=lambda worker: worker.id)


@dataclasses.dataclass(frozen=True)
class OnDemandSnapshot:
    """The state of a server that loads models on demand."""

    #: The models that a request would load, in order.
    unloaded: list[str]
    load_count: int
    eviction_count: int
    used_bytes: int
    limit_bytes: int


@dataclasses.dataclass(frozen=True)
class EngineSnapshot:
    """Every model that has been asked to load, in the order of their names."""

    is_ready: bool
    models: list[ModelSnapshot]
    on_demand: OnDemandSnapshot | None = None

    @property
    def unloaded_names(self) -> list[str]:
        return [] if self.on_demand is None else self.on_demand.unloaded

    @property
    def served_models(self) -> list[ModelSnapshot]:
        return [model for model in self.models if model.should_serve]

    @property
    def served_versions(self) -> list[VersionSnapshot]:
        """Each model's versions are listed lowest first."""
        return [version for model in self.served_models for version in reversed(model.serving)]

    @property
    def unready_reasons(self) -> dict[str, str]:
        return {model.name: model.unready_reason for model in self.served_models if model.unready_reason}


def of_worker(version: ModelVersion, supervisor: WorkerSupervisor, *, is_standby: bool = False) -> WorkerSnapshot:
    current, status = supervisor.current, supervisor.status
    pid, held = (current.worker.pid or 0, len(current.held())) if current else (0, 0)
    status = WorkerStatus.STANDBY if is_standby and status is WorkerStatus.READY else status
    sharing = (current.shared is not None, current.sharer_count) if current else (False, 1)
    failure = supervisor.failure or ""
    return WorkerSnapshot(supervisor.id, version.spec, status, pid, supervisor.restarts, held, failure, *sharing)


def of_version(version: ModelVersion, *, is_standby: bool = False) -> VersionSnapshot:
    status, scheduler = version.status, version.scheduler
    description = version.processor.info.description if status.is_ready else None
    return VersionSnapshot(
        spec=version.spec,
        state=status.state,
        unready_reason=status.reason,
        passes_probe=version.passes_probe,
        description=description,
        execution=version.changed_execution or (description.execution if description else None),
        statistics=scheduler.statistics.flushed(),
        queued_count=scheduler.queued_count,
        stream_count=sum(state.stream_count for state in scheduler.workers.values()),
        workers=[of_worker(version, supervisor, is_standby=is_standby) for supervisor in version.supervisors],
    )


def of_model(model: Model) -> ModelSnapshot:
    attempt = model.last_attempt
    return ModelSnapshot(
        name=model.name,
        state=state_of(model),
        should_serve=model.should_serve,
        unready_reason=model.unready_reason,
        failure=model.failure.message if model.failure else "",
        serving=[of_version(version) for version in model.versions.values()],
        loading=[of_version(version) for version in model.loading],
        on_standby=[of_version(version, is_standby=True) for version in model.on_standby],
        retiring=[of_version(version) for version in model.retiring],
        history=list(model.history),
        attempted=[source.spec.version for source in attempt] if isinstance(attempt, tuple) else [],
        pin=model.plan[0].site.pin if model.versions else None,
        traffic=None if model.split is None else model.split.traffic,
        shadow_report=model.split_records.shadow,
    )


def state_of(model: Model) -> ModelState:
    if (latest := model.latest) is None:
        if model.loading or model.failure:
            return ModelState.LOADING if model.loading else ModelState.FAILED
        return ModelState.DRAINING if model.retiring else ModelState.UNLOADED
    if model.is_ready:
        return ModelState.READY
    if latest.is_remote:
        return ModelState.LOADING if model.awaits_runner else ModelState.FAILED
    if not (supervisors := latest.active_supervisors):
        return ModelState.STOPPED
    return ModelState.FAILED if all(supervisor.failure for supervisor in supervisors) else ModelState.LOADING
