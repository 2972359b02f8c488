"""Keeps one worker of a model version running, and replaces it when it dies."""

import asyncio
import contextlib
import enum
import time
from typing import Protocol

from inferry.core.errors import LoadError
from inferry.core.logs import Named, logger
from inferry.core.settings import ModelSpec
from inferry.engine.environments import ModelEnvironment
from inferry.engine.pool.worker import Worker, WorkerDied
from inferry.engine.pool.worker_state import WorkerState
from inferry.engine.scheduling.scheduler import Scheduler

#: A worker counts as failed after this many consecutive deaths that no request explains.
_DEATHS_TO_FAIL = 3
#: A worker that lived this long was healthy, even if it never received a request.
_HEALTHY_S = 10.0
_FIRST_BACKOFF_S = 0.5
_MAX_BACKOFF_S = 30.0
_CLOSE_TIMEOUT_S = 30.0


class WorkerStatus(enum.StrEnum):
    """A worker goes from loading to ready, draining and stopped.

    A death leads back to loading, and repeated deaths to failed, from which the supervisor keeps retrying.
    """

    LOADING = "loading"
    READY = "ready"
    #: Ready, but its version has been replaced and is kept only for a rollback.
    STANDBY = "standby"
    DRAINING = "draining"
    STOPPED = "stopped"
    FAILED = "failed"


class SupervisedVersion(Protocol):
    """What a supervisor needs from its `ModelVersion`, which documents the methods."""

    spec: ModelSpec
    scheduler: Scheduler
    environment: ModelEnvironment

    @property
    def active_supervisors(self) -> "list[WorkerSupervisor]": ...

    def create_worker(self, index: int) -> Worker: ...

    async def load_worker(self, state: WorkerState) -> None: ...

    async def is_superseded(self) -> bool: ...

    def on_worker_change(self, supervisor: "WorkerSupervisor") -> None: ...


class WorkerSupervisor:
    """Supervises one worker and its replacements. The management API presents a supervisor as one worker."""

    def __init__(
        self, version: SupervisedVersion, id: int, index: int, restarts: int = 0, *, remote: Worker | None = None
    ) -> None:
        """A `remote` worker has attached by itself, and is not replaced when it ends."""
        self.id = id
        self.index = index
        self.restarts = restarts
        #: Why the worker has failed. It is cleared when a replacement loads.
        self.failure: str | None = None
        #: Set once the first load has succeeded or failed.
        self.load_attempted = asyncio.Event()
        self.current: WorkerState | None = None
        self._version = version
        self._remote = remote
        self._has_run_remote = self._is_stopped = self._was_displaced = False
        self._task: asyncio.Task[None] | None = None
        self._stopping: asyncio.Task[None] | None = None

    @property
    def status(self) -> WorkerStatus:
        if not self.is_active:
            return WorkerStatus.STOPPED if self._is_stopped else WorkerStatus.DRAINING
        if self.current is not None and self.current.is_open:
            return WorkerStatus.READY
        return WorkerStatus.FAILED if self.failure else WorkerStatus.LOADING

    @property
    def is_active(self) -> bool:
        return not self._is_stopped and self._stopping is None

    def start(self) -> None:
        self._task = asyncio.create_task(self._supervise())

    def stop(self) -> asyncio.Task[None]:
        """Let the worker finish its requests and close its model. The last worker also finishes the queued requests."""
        self._stopping = self._stopping or asyncio.create_task(self._drain())
        return self._stopping

    async def kill(self) -> None:
        if self._task is not None:
            self._task.cancel()
            await asyncio.wait([self._task])
        self._is_stopped = True
        self.load_attempted.set()

    async def _drain(self) -> None:
        scheduler = self._version.scheduler
        await scheduler.wait_until(lambda: self._version.active_supervisors or not scheduler.has_clients)
        if (state := self.current) is not None and state.is_open:
            scheduler.close_worker(state)
            await scheduler.wait_until(lambda: not state.has_clients)
            state.worker.stop()
            with contextlib.suppress(TimeoutError):
                async with asyncio.timeout(_CLOSE_TIMEOUT_S):
                    await state.worker.ended()
        await self.kill()
        self._version.on_worker_change(self)

    def _needs_worker(self) -> bool:
        """A draining worker is still replaced if queued requests would otherwise have no worker."""
        if self._remote is not None:
            return not self._has_run_remote
        return self._stopping is None or (self._version.scheduler.has_queued and not self._version.active_supervisors)

    async def _supervise(self) -> None:
        """Replace a dead worker at once at first, and with exponential backoff once it counts as failed."""
        name = Named(self._version.spec.name)
        deaths, backoff = 0, _FIRST_BACKOFF_S
        while self._needs_worker():
            try:
                if self.load_attempted.is_set() and await self._version.is_superseded():
                    break
                ending, is_explained, was_healthy = await self._run_worker()
                if not self._needs_worker():
                    break
                if self._was_displaced:
                    continue
                if was_healthy:
                    deaths, backoff = 0, _FIRST_BACKOFF_S
                deaths += not is_explained
                reason, has_failed = f"its worker {ending}", deaths >= _DEATHS_TO_FAIL
            except WorkerDied as error:
                if self._was_displaced:
                    continue
                deaths += 1
                reason = f"its worker {error}"
                has_failed = deaths >= _DEATHS_TO_FAIL or not self.load_attempted.is_set()
            except LoadError as error:
                reason, has_failed = str(error), True
                if backoff == _FIRST_BACKOFF_S and (notes := getattr(error, "__notes__", ())):
                    logger.error("model %s raised while loading:\n%s", name, notes[0].rstrip())
            if not has_failed:
                logger.warning("model %s: %s; starting another", name, reason)
                continue
            if reason != self.failure:
                logger.error("model %s failed: %s", name, reason)
            self.failure = reason
            self._notify_version()
            await asyncio.sleep(backoff)
            backoff = min(2 * backoff, _MAX_BACKOFF_S)
        self._is_stopped = True
        self._notify_version()

    async def _run_worker(self) -> tuple[str, bool, bool]:
        """Run one worker. Return how it ended, whether a request may have caused that, and whether it was healthy."""
        version, scheduler = self._version, self._version.scheduler
        if self.load_attempted.is_set():
            self.restarts += 1
            scheduler.statistics.restarts += 1
        await version.environment.prepare(version.spec)  # A build does not count toward the load timeout.
        state = self.current = WorkerState(self._remote or version.create_worker(self.index))
        self._has_run_remote = True
        try:
            await version.load_worker(state)
            self.failure, loaded_at = None, time.monotonic()
            scheduler.open_worker(state)
            self._notify_version()
            ending = await state.worker.ended()
            was_healthy = state.has_responded or time.monotonic() - loaded_at > _HEALTHY_S
            return ending, scheduler.remove_worker(state, ending), was_healthy
        finally:
            state.worker.kill()
            scheduler.close_worker(state)
            if state.nested_calls is not None:
                state.nested_calls.close()
            ending = await state.worker.ended()
            self.current, self._was_displaced = None, state.is_displaced
            if state.id in scheduler.workers:
                scheduler.remove_worker(state, ending)

    def _notify_version(self) -> None:
        self.load_attempted.set()
        self._version.on_worker_change(self)
