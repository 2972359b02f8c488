"""Operations on a model's workers while they serve. A new number of workers lasts through swaps, until an unload."""

import asyncio

from inferry.core.errors import Conflict, InvalidInput, NotFound, show
from inferry.core.settings import MAX_WORKERS
from inferry.engine import snapshot
from inferry.engine.models.model import Model
from inferry.engine.models.version import ModelVersion
from inferry.engine.pool.supervisor import WorkerSupervisor
from inferry.management import reports
from inferry.management.models import DRAIN_WAIT_S, Manager, shielded
from inferry.management.reports import WorkerReport


class WorkerManager(Manager):
    """Lists, starts, stops and reloads workers."""

    async def list_all(self, name: str) -> list[WorkerReport]:
        """List the workers of one model, or of all models if the name is empty."""
        if name:
            await self._find_model(name)
        models = [self._engine.snapshot_model(name)] if name else self._engine.snapshot().models
        return [report for model in models for report in reports.of_workers(model)]

    async def show(self, id: int) -> WorkerReport:
        return _report(*self._find_worker(id))

    @shielded
    async def start(self, name: str) -> WorkerReport:
        model = await self._require_loaded(name)
        async with model.lock:
            await self._scale(model, len(_serving(model).active_supervisors) + 1)
            return _report(model, _serving(model), _serving(model).active_supervisors[-1])

    @shielded
    async def scale(self, name: str, count: int) -> list[WorkerReport]:
        model = await self._require_loaded(name)
        async with model.lock:
            stopping = await self._scale(model, count)
        await _wait_for_drain(stopping)
        return reports.of_workers(snapshot.of_model(model))

    @shielded
    async def reload(self, id: int) -> WorkerReport:
        """Start a replacement, and then stop the worker. If the files have changed, all workers are replaced."""
        async with self._find_worker(id)[0].lock:
            model, version, supervisor = self._find_worker(id)
            if version not in model.versions.values() or not supervisor.is_active:
                raise Conflict(f"worker {id} is {_report(model, version, supervisor).state}; start another")
            _serving(model)
            if await model.files.changed(version):
                await model.swap(await model.read_serving())
                active = _serving(model).active_supervisors
                return _report(model, _serving(model), active[min(supervisor.index, len(active) - 1)])
            replacement = await version.add_worker(supervisor)
            stopping = version.stop_worker(supervisor)
        await _wait_for_drain([stopping])
        return _report(model, version, replacement)

    @shielded
    async def stop(self, id: int) -> WorkerReport:
        async with self._find_worker(id)[0].lock:
            model, version, supervisor = self._find_worker(id)
            stopping = version.stop_worker(supervisor)
            if version is model.latest:
                model.scaled_to = len(version.active_supervisors)
        await _wait_for_drain([stopping])
        return _report(model, version, supervisor)

    async def _scale(self, model: Model, count: int) -> list[asyncio.Task[None]]:
        if not 0 <= count <= MAX_WORKERS:
            raise InvalidInput(f"expected 0 to {MAX_WORKERS} workers, got {show(count)}")
        before, serving = model.scaled_to, _serving(model)
        is_growing = count > len(serving.active_supervisors)
        leaves_shared_worker = count > 0 and self._engine.local_workers.may_share(serving.spec)
        if leaves_shared_worker or (is_growing and await model.files.changed(serving)):
            model.scaled_to = count
            try:
                await model.swap(await model.read_serving())
            except BaseException:
                model.scaled_to = before
                raise
        stopping = []
        try:
            for version in model.versions.values():
                stopping += [version.stop_worker(each) for each in version.active_supervisors[count:][::-1]]
                starting = [version.add_worker() for _ in range(count - len(version.active_supervisors))]
                for outcome in await asyncio.gather(*starting, return_exceptions=True):
                    if isinstance(outcome, BaseException):
                        raise outcome
        finally:
            model.scaled_to = len(_serving(model).active_supervisors)
        return stopping

    async def _find_model(self, name: str) -> Model | None:
        """Return `None` for a model that is on disk and has never been loaded."""
        if name not in self._engine.models:
            await asyncio.to_thread(self._repository.locate, name)
        return self._engine.models.get(name)

    async def _require_loaded(self, name: str) -> Model:
        if (model := await self._find_model(name)) is None:
            raise _not_loaded(name)
        return model

    def _find_worker(self, id: int) -> tuple[Model, ModelVersion, WorkerSupervisor]:
        for model in self._engine.models.values():
            for version in model.all_versions:
                for supervisor in reversed(version.supervisors):  # During a reload two have the id. The newer counts.
                    if supervisor.id == id:
                        return model, version, supervisor
        raise NotFound(f"there is no worker {id}")


def _report(model: Model, version: ModelVersion, supervisor: WorkerSupervisor) -> WorkerReport:
    return reports.of_worker(snapshot.of_worker(version, supervisor, is_standby=version in model.on_standby))


def _serving(model: Model) -> ModelVersion:
    if model.latest is None:
        raise _not_loaded(model.name)
    if model.latest.is_remote:
        raise Conflict(f"the workers of model {show(model.name)} are runners, which are started where they run")
    return model.latest


def _not_loaded(name: str) -> Conflict:
    return Conflict(f"model {show(name)} is not loaded; load it")


async def _wait_for_drain(stopping: list[asyncio.Task[None]]) -> None:
    if stopping:
        await asyncio.wait(stopping, timeout=DRAIN_WAIT_S)
