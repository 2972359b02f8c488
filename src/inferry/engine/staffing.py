"""What can be done to a model's workers while they serve. Their number holds through swaps, until an unload."""

import asyncio

from inferry.core.errors import Conflict, InvalidInput, NotFound, show
from inferry.core.settings import MAX_WORKERS
from inferry.engine import reports
from inferry.engine.keeper import Keeper
from inferry.engine.management import DRAIN_PATIENCE_S, Manager, to_its_end
from inferry.engine.model import Model
from inferry.engine.reports import WorkerReport
from inferry.engine.version import ModelVersion


class WorkerManager(Manager):
    async def list_all(self, name: str) -> list[WorkerReport]:
        """Of one model, or with no name, of all."""
        models = [await self._model(name)] if name else [each for _, each in sorted(self._engine.models.items())]
        return [report for model in models if model is not None for report in reports.of_workers(model)]

    async def show(self, id: int) -> WorkerReport:
        return reports.of_worker(*self._find(id)[1:])

    @to_its_end
    async def start(self, name: str) -> WorkerReport:
        model = await self._loaded(name)
        async with model.lock:
            await self._scale(model, len(_serving(model).staff) + 1)
            return reports.of_worker(_serving(model), _serving(model).staff[-1])

    @to_its_end
    async def scale(self, name: str, count: int) -> list[WorkerReport]:
        model = await self._loaded(name)
        async with model.lock:
            leaving = await self._scale(model, count)
        await _drained(leaving)
        return reports.of_workers(model)

    @to_its_end
    async def reload(self, id: int) -> WorkerReport:
        """Its replacement is ready before it leaves. If the files have changed, all workers are replaced."""
        async with self._find(id)[0].lock:
            model, version, keeper = self._find(id)
            if version not in model.versions.values() or not keeper.is_staying:
                raise Conflict(f"worker {id} is {keeper.state}; start another")
            _serving(model)
            if await model.changed_files(version):
                await model.swap(await model.read_again())
                staff = _serving(model).staff
                return reports.of_worker(_serving(model), staff[min(keeper.place, len(staff) - 1)])
            replacement = await version.hire(keeper)
            leaving = version.dismiss(keeper)
        await _drained([leaving])
        return reports.of_worker(version, replacement)

    @to_its_end
    async def stop(self, id: int) -> WorkerReport:
        async with self._find(id)[0].lock:
            model, version, keeper = self._find(id)
            leaving = version.dismiss(keeper)
            if version is model.latest:
                model.workers = len(version.staff)
        await _drained([leaving])
        return reports.of_worker(version, keeper)

    async def _scale(self, model: Model, count: int) -> list[asyncio.Task[None]]:
        if not 0 <= count <= MAX_WORKERS:
            raise InvalidInput(f"expected 0 to {MAX_WORKERS} workers, got {show(count)}")
        before = model.workers
        if count > len(_serving(model).staff) and await model.changed_files(_serving(model)):
            model.workers = count
            try:
                await model.swap(await model.read_again())
            except BaseException:
                model.workers = before
                raise
        leaving = []
        try:
            for version in model.versions.values():
                leaving += [version.dismiss(keeper) for keeper in version.staff[count:][::-1]]
                hired = [version.hire() for _ in range(count - len(version.staff))]
                for outcome in await asyncio.gather(*hired, return_exceptions=True):
                    if isinstance(outcome, BaseException):
                        raise outcome
        finally:
            model.workers = len(_serving(model).staff)
        return leaving

    async def _model(self, name: str) -> Model | None:
        """`None` for one that is on disk and has never been loaded."""
        if name not in self._engine.models:
            await asyncio.to_thread(self._catalog.place, name)
        return self._engine.models.get(name)

    async def _loaded(self, name: str) -> Model:
        if (model := await self._model(name)) is None:
            raise _not_loaded(name)
        return model

    def _find(self, id: int) -> tuple[Model, ModelVersion, Keeper]:
        for model in self._engine.models.values():
            for version in model.all_versions:
                for keeper in reversed(version.keepers):  # During its reload there are two, and the newer counts.
                    if keeper.id == id:
                        return model, version, keeper
        raise NotFound(f"there is no worker {id}")


def _serving(model: Model) -> ModelVersion:
    if model.latest is None:
        raise _not_loaded(model.name)
    if model.latest.is_remote:
        raise Conflict(f"the workers of model {show(model.name)} are runners, which are started where they run")
    return model.latest


def _not_loaded(name: str) -> Conflict:
    return Conflict(f"model {show(name)} is not loaded; load it")


async def _drained(leaving: list[asyncio.Task[None]]) -> None:
    if leaving:
        await asyncio.wait(leaving, timeout=DRAIN_PATIENCE_S)
