"""Keeps the server and its child processes within `--max-memory-mb`, by evicting the least recently used models.

A model's need is not known until it has been loaded. So a load first makes room for an estimate, and memory is then
measured while the load runs. A load that would still break the limit is stopped.
"""

import asyncio
import contextlib
import dataclasses
import os
import time
from collections.abc import AsyncIterator, Iterable, Iterator, Mapping
from pathlib import Path

from inferry.core.errors import Unavailable, show
from inferry.core.garbage import PacedCollector
from inferry.core.logs import logger
from inferry.engine.models.model import Model
from inferry.engine.models.version import ModelVersion
from inferry.engine.pool.local_workers import LocalWorkers
from inferry.engine.pool.memory import resident_bytes
from inferry.engine.pool.orphan_reaper import OrphanReaper
from inferry.engine.pool.worker_state import WorkerState
from inferry.repository.files import OWN, Fingerprint, is_code_or_weights
from inferry.repository.repository import LoadPlan
from inferry.runtimes.registry import RUNTIMES

_MB = 1 << 20
#: Above this share of the limit, a load evicts others. The rest is for requests, and for estimates that are too low.
_TARGET_SHARE = 0.9
#: Above this share, idle models are evicted even if nothing is loading, and loads are stopped.
_CRITICAL_SHARE = 0.96
#: How long a load waits for busy models to become idle.
ROOM_TIMEOUT_S = 30.0
#: The share of the time that collecting evicted models may take.
_COLLECTION_SHARE = 0.01
_BUSY_INTERVAL_S, _IDLE_INTERVAL_S = 0.02, 0.5
#: A loaded model is assumed to take this many times the size of its files, and at least the minimum.
_BYTES_PER_FILE_BYTE, _MIN_MODEL_BYTES = 2, _MB // 2


class DoesNotFit(Unavailable):
    """A load was refused or stopped for lack of memory."""

    #: Whether other models or their libraries took part of the memory, so that another attempt may succeed.
    was_crowded = False


@dataclasses.dataclass(eq=False)
class _Load:
    """A load in progress."""

    versions: list[ModelVersion]
    reserved_bytes: int
    #: Moving this timeout's deadline stops the load.
    timeout: asyncio.Timeout
    #: This is set when the load is stopped.
    error: DoesNotFit | None = None


class MemoryBudget:
    """The limit applies to the sum of the processes' resident memory."""

    def __init__(self, limit: int, models: Mapping[str, Model], workers: LocalWorkers, reaper: OrphanReaper) -> None:
        self.limit = limit
        self.eviction_count = 0
        self._target, self._critical = int(limit * _TARGET_SHARE), int(limit * _CRITICAL_SHARE)
        self._models, self._workers, self._reaper = models, workers, reaper
        self._loads: set[_Load] = set()
        #: By model, the files of its last load, and the memory that its own workers then took.
        self._measured: dict[str, tuple[list[Fingerprint], int]] = {}
        #: Without this lock, each of several loads would evict models for the same shortage.
        self._evicting = asyncio.Lock()
        self._has_new_load = asyncio.Event()
        self._collector = PacedCollector(_COLLECTION_SHARE)

    def used_bytes(self) -> int:
        return sum(map(resident_bytes, [os.getpid(), *self._reaper.pids]))

    @contextlib.asynccontextmanager
    async def reserve(self, model: Model, versions: list[ModelVersion], plan: LoadPlan) -> AsyncIterator[None]:
        """Wraps the load of a model's new versions. Raises `Unavailable` if they do not fit."""
        files = [source.files for version in versions for source in plan if source.spec.version == version.spec.version]
        # A model that is one file takes at least the size of that file, and nothing is evicted if that is too much.
        if (least := max(map(_file_bytes, versions, files))) > self._target - resident_bytes(os.getpid()):
            raise self._does_not_fit(model.name, f"its file alone has {least // _MB} MB")
        load = _Load(versions, await self._wait_for_room(model, versions, files), asyncio.timeout(None))
        try:
            async with load.timeout:
                self._loads.add(load)
                self._has_new_load.set()
                yield
                await self._evict_if_critical()
                self._stop_if_over(load)
        except TimeoutError:
            if load.error is None:
                raise
        finally:
            self._loads.discard(load)
        if load.error is not None:
            raise load.error
        if not any(version.shares_worker for version in versions):
            self._measured[model.name] = files, _held_bytes(versions)

    async def enforce(self) -> None:
        """Measure the memory for as long as the server runs, since loads and requests both make it grow."""
        has_warned = False
        while True:
            self._has_new_load.clear()
            with contextlib.suppress(TimeoutError):
                async with asyncio.timeout(_BUSY_INTERVAL_S if self._loads else _IDLE_INTERVAL_S):
                    await self._has_new_load.wait()
            await self._evict_if_critical()
            if self._loads:
                self._stop_if_over(max(self._loads, key=_loading_bytes))
            elif not has_warned and (used := self.used_bytes()) > self.limit:
                has_warned = True
                logger.warning("the server uses %d MB, over %s; no model can be evicted now", used // _MB, self._flag)

    async def evict_one(self) -> bool:
        """Evict the idle model that was used least recently. Return whether there was one."""
        async with self._evicting:
            return await self._evict(list(self._least_recently_used(1))[:1])

    def evict_if_idle(self, models: Iterable[Model]) -> None:
        for model in models:
            if model.may_be_evicted:
                model.evict()
                self.eviction_count += 1

    @property
    def _flag(self) -> str:
        return f"--max-memory-mb ({self.limit // _MB})"

    async def _wait_for_room(self, model: Model, versions: list[ModelVersion], files: list[Fingerprint]) -> int:
        """Return the estimate that room was made for. If nothing more can be freed, the load is tried regardless."""
        deadline = time.monotonic() + ROOM_TIMEOUT_S
        measured_files, measured_bytes = self._measured.get(model.name, ([], 0))

        def estimate() -> int:
            return measured_bytes if measured_files == files else sum(map(self._estimate, versions, files))

        while not await self._make_room(needed := estimate()):
            if not self._may_free_more(model.name):
                break
            if time.monotonic() > deadline:
                raise Unavailable(
                    f"model {show(model.name)} does not fit in memory now: it needs about {needed // _MB + 1} MB, "
                    f"and the models that fill {self._flag} have been busy for {ROOM_TIMEOUT_S:g} s"
                )
            await asyncio.sleep(_BUSY_INTERVAL_S)
        return needed

    async def _make_room(self, needed: int) -> bool:
        """Return whether there is room for a load.

        A process keeps part of what an evicted model has freed, and reuses it for the next model. So while the total is
        not critical, a load only evicts as much as it needs. Evicting until the total fell could evict every model.
        """
        async with self._evicting:
            total = self.used_bytes() + sum(load.reserved_bytes for load in self._loads) + needed
            if total <= self._target:
                return True
            if total <= self._critical and await self._evict(
                list(self._least_recently_used(min(needed, total - self._target)))
            ):
                return True
        return await self._evict_until(self._target - needed, counts_reserved=True)

    def _estimate(self, version: ModelVersion, files: Fingerprint) -> int:
        spec = version.spec
        size = sum(stamp[0] for name, stamp in files.items() if is_code_or_weights(name, spec))
        data, process = max(_BYTES_PER_FILE_BYTE * size, _MIN_MODEL_BYTES), RUNTIMES[spec.runtime].worker_mb * _MB
        if self._workers.may_share(spec):
            return data + process * self._workers.shared_pool.has_room_for_process
        return (data + process) * len(version.supervisors)

    def _may_free_more(self, name: str) -> bool:
        """Return whether any other model holds memory that it will release or that can be taken from it later."""
        others = (each for each in self._models.values() if each.name != name)
        is_loading = any(load.versions[0].spec.name != name for load in self._loads)
        return is_loading or any(each.retiring or (each.versions and not each.is_pinned) for each in others)

    async def _evict_if_critical(self) -> None:
        if self.used_bytes() > self._critical:
            await self._evict_until(self._target)

    async def _evict_until(self, wanted: int, *, counts_reserved: bool = False) -> bool:
        """Evict idle models until no more than `wanted` bytes are used. Return whether that was reached."""

        def excess() -> int:
            return self.used_bytes() + counts_reserved * sum(load.reserved_bytes for load in self._loads) - wanted

        async with self._evicting:
            while (remaining := excess()) > 0:
                if not await self._evict(list(self._least_recently_used(remaining))):
                    return False
        return True

    async def _evict(self, victims: list[Model]) -> bool:
        self.evict_if_idle(victims)
        if tasks := [task for model in victims for task in model.retiring.values()]:
            await asyncio.wait(tasks)
            # A version is in reference cycles, and the automatic full collections are too rare to free it in time.
            self._collector.collect_if_due()
        return bool(tasks)

    def _least_recently_used(self, size: int) -> Iterator[Model]:
        """Yield the models that may be evicted, in order, until their memory adds up to `size`."""
        for model in sorted((each for each in self._models.values() if each.versions), key=_last_used_at):
            if size > 0 and model.may_be_evicted:
                size -= _held_bytes(model.all_versions)
                yield model

    def _stop_if_over(self, load: _Load) -> None:
        """Stopping a load in a shared worker takes a kill of the whole process, so that waits for the limit itself."""
        shared = [state.shared for version in load.versions for state in _states_of(version) if state.shared]
        if load.error is not None or (used := self.used_bytes()) <= (self.limit if shared else self._critical):
            return
        name = load.versions[0].spec.name
        load.error = self._does_not_fit(name, f"the server had reached {used // _MB} MB when its load was stopped")
        load.error.was_crowded = self._may_free_more(name) or any(not each.is_first for each in shared)
        logger.warning("%s", load.error)
        self._loads.discard(load)
        load.timeout.reschedule(0)
        for worker in shared:
            worker.kill_process()

    def _does_not_fit(self, name: str, reason: str) -> DoesNotFit:
        return DoesNotFit(
            f"model {show(name)} does not fit in memory: {reason}. {self._flag} must hold the model, its libraries, "
            "the server itself, and the models that are pinned or busy"
        )


def _file_bytes(version: ModelVersion, files: Fingerprint) -> int:
    return files.get(OWN + Path(version.spec.file).name, (0,))[0]


def _last_used_at(model: Model) -> float:
    return max(version.scheduler.last_used_at for version in model.versions.values())


def _states_of(version: ModelVersion) -> list[WorkerState]:
    return [supervisor.current for supervisor in version.supervisors if supervisor.current is not None]


def _held_bytes(versions: Iterable[ModelVersion]) -> int:
    """Each version in a shared process counts for an equal part of it."""
    states = (state for version in versions for state in _states_of(version))
    return sum(resident_bytes(pid) // state.sharer_count for state in states if (pid := state.worker.pid))


def _loading_bytes(load: _Load) -> int:
    """A shared process counts for the one load that it is running."""
    states = (state for version in load.versions for state in _states_of(version))
    pids = (state.worker.pid for state in states if state.shared is None or state.shared.turn.is_set())
    return sum(resident_bytes(pid) for pid in pids if pid)
