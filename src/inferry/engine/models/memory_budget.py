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
from inferry.core.logs import logger
from inferry.engine.models.model import Model
from inferry.engine.models.version import ModelVersion
from inferry.engine.pool.local_workers import LocalWorkers
from inferry.engine.pool.memory import resident_bytes
from inferry.engine.pool.orphan_reaper import OrphanReaper
from inferry.repository.files import OWN, Fingerprint, is_code_or_weights
from inferry.repository.repository import LoadPlan
from inferry.runtimes.registry import RUNTIMES

_MB = 1 << 20
#: Loads fill this share of the limit. The rest is for requests, and for estimates that are too low.
_TARGET_SHARE = 0.9
#: Above this share, idle models are evicted even if nothing is loading, and loads are stopped.
_CRITICAL_SHARE = 0.96
#: How long a load waits for busy models to become idle.
ROOM_TIMEOUT_S = 30.0
_BUSY_INTERVAL_S, _IDLE_INTERVAL_S = 0.02, 0.5
#: A loaded model is assumed to take this many times the size of its files, and at least the minimum.
_BYTES_PER_FILE_BYTE, _MIN_MODEL_BYTES = 2, _MB // 2


@dataclasses.dataclass(eq=False)
class _Load:
    """A load in progress."""

    versions: list[ModelVersion]
    reserved_bytes: int
    #: Moving this timeout's deadline stops the load.
    timeout: asyncio.Timeout
    #: What the versions had taken when the load was stopped.
    reached_bytes: int = 0


@dataclasses.dataclass(frozen=True)
class _Measurement:
    """The memory that a model's workers took at its last load, which holds while its files are the same."""

    files: list[Fingerprint]
    size: int
    #: Whether that load was stopped, so that the model needs more than `size`.
    is_lower_bound: bool


class MemoryBudget:
    """The limit applies to the sum of the processes' resident memory."""

    def __init__(self, limit: int, models: Mapping[str, Model], workers: LocalWorkers, reaper: OrphanReaper) -> None:
        self.limit = limit
        self.eviction_count = 0
        self._target, self._critical = int(limit * _TARGET_SHARE), int(limit * _CRITICAL_SHARE)
        self._models, self._workers, self._reaper = models, workers, reaper
        self._loads: set[_Load] = set()
        self._measurements: dict[str, _Measurement] = {}
        #: Without this lock, each of several loads would evict models for the same shortage.
        self._evicting = asyncio.Lock()
        self._has_new_load = asyncio.Event()

    def used_bytes(self) -> int:
        return sum(map(resident_bytes, [os.getpid(), *self._reaper.pids]))

    @contextlib.asynccontextmanager
    async def reserve(self, model: Model, versions: list[ModelVersion], plan: LoadPlan) -> AsyncIterator[None]:
        """Wraps the load of a model's new versions. Raises `Unavailable` if they do not fit."""
        files = [source.files for source in plan]
        measured = self._measurements.get(model.name)
        measured = measured if measured is not None and measured.files == files else None
        self._require_possible(model, max(map(_least_bytes, versions, _files_of(versions, plan))), measured)
        needed = await self._wait_for_room(model, versions, plan, measured)
        load = _Load(versions, needed, asyncio.timeout(None))
        try:
            async with load.timeout:
                self._loads.add(load)
                self._has_new_load.set()
                yield
        except TimeoutError:
            raise self._stopped(model, files, load.reached_bytes) from None
        finally:
            self._loads.discard(load)
        if self.used_bytes() > self._critical and not await self._evict_until(self._critical):
            raise self._stopped(model, files, _held_bytes(versions))
        if not any(version.shares_worker for version in versions):
            self._measurements[model.name] = _Measurement(files, _held_bytes(versions), is_lower_bound=False)

    async def enforce(self) -> None:
        """Measure the memory for as long as the server runs, since loads and requests both make it grow."""
        has_warned = False
        while True:
            self._has_new_load.clear()
            with contextlib.suppress(TimeoutError):
                async with asyncio.timeout(_BUSY_INTERVAL_S if self._loads else _IDLE_INTERVAL_S):
                    await self._has_new_load.wait()
            if self.used_bytes() <= self._critical:
                continue
            await self._evict_until(self._target)
            if (used := self.used_bytes()) > self._critical and self._loads:
                self._stop(max(self._loads, key=lambda each: _held_bytes(each.versions)))
            elif used > self.limit and not has_warned:
                has_warned = True
                logger.warning("the server uses %d MB, over %s; no model can be evicted now", used // _MB, self._flag)

    def evict_if_idle(self, models: Iterable[Model]) -> None:
        for model in models:
            if model.may_be_evicted:
                model.evict()
                self.eviction_count += 1

    @property
    def _flag(self) -> str:
        return f"--max-memory-mb ({self.limit // _MB})"

    def _require_possible(self, model: Model, least: int, measured: _Measurement | None) -> None:
        """Refuse a model that is known not to fit, before anything is evicted for it."""
        if measured is not None and measured.is_lower_bound:
            least = max(least, measured.size)
        if least > self._target - resident_bytes(os.getpid()) or (
            measured is not None and measured.is_lower_bound and least > self._target - self._unevictable_bytes()
        ):
            raise self._too_large(model, least)

    async def _wait_for_room(
        self, model: Model, versions: list[ModelVersion], plan: LoadPlan, measured: _Measurement | None
    ) -> int:
        """Return the estimate that room was made for. If nothing more can be freed, the load is tried regardless."""
        deadline = time.monotonic() + ROOM_TIMEOUT_S

        def estimate() -> int:
            return measured.size if measured else sum(map(self._estimate, versions, _files_of(versions, plan)))

        while not await self._evict_until(self._target - (needed := estimate()), counts_reserved=True):
            others = (each for each in self._models.values() if each is not model)
            if not (self._loads or any(each.retiring or (each.versions and not each.is_pinned) for each in others)):
                break
            if time.monotonic() > deadline:
                raise Unavailable(
                    f"model {show(model.name)} does not fit in memory now: it needs about {needed // _MB + 1} MB, "
                    f"and the models that fill {self._flag} have been busy for {ROOM_TIMEOUT_S:g} s"
                )
            await asyncio.sleep(_BUSY_INTERVAL_S)
        return needed

    def _estimate(self, version: ModelVersion, files: Fingerprint) -> int:
        spec = version.spec
        size = sum(stamp[0] for name, stamp in files.items() if is_code_or_weights(name, spec))
        data, process = max(_BYTES_PER_FILE_BYTE * size, _MIN_MODEL_BYTES), RUNTIMES[spec.runtime].worker_mb * _MB
        if self._workers.may_share(spec):
            return data + process * self._workers.shared_pool.has_room_for_process
        return (data + process) * len(version.supervisors)

    async def _evict_until(self, wanted: int, *, counts_reserved: bool = False) -> bool:
        """Evict idle models until no more than `wanted` bytes are used. Return whether that was reached."""

        def excess() -> int:
            return self.used_bytes() + counts_reserved * sum(load.reserved_bytes for load in self._loads) - wanted

        async with self._evicting:
            while (remaining := excess()) > 0:
                if not (victims := list(self._least_recently_used(remaining))):
                    return False
                self.evict_if_idle(victims)
                await asyncio.wait([task for model in victims for task in model.retiring.values()])
        return True

    def _least_recently_used(self, size: int) -> Iterator[Model]:
        """Yield the models that may be evicted, in order, until their memory adds up to `size`."""
        for model in sorted((each for each in self._models.values() if each.versions), key=_last_used_at):
            if size > 0 and model.may_be_evicted:
                size -= _held_bytes(model.all_versions)
                yield model

    def _unevictable_bytes(self) -> int:
        pinned = [version for model in self._models.values() if model.is_pinned for version in model.all_versions]
        pids = {os.getpid(), *(pid for version in pinned for pid, _ in _processes_of(version))}
        return sum(map(resident_bytes, pids))

    def _stop(self, load: _Load) -> None:
        self._loads.discard(load)
        load.reached_bytes = _held_bytes(load.versions)
        load.timeout.reschedule(0)

    def _stopped(self, model: Model, files: list[Fingerprint], size: int) -> Unavailable:
        self._measurements[model.name] = _Measurement(files, size, is_lower_bound=True)
        logger.warning("%s", error := self._too_large(model, size))
        return error

    def _too_large(self, model: Model, least: int) -> Unavailable:
        return Unavailable(
            f"model {show(model.name)} does not fit in memory: it needs at least {least // _MB} MB, and {self._flag} "
            f"must also hold the server itself and the models that are pinned or busy"
        )


def _files_of(versions: list[ModelVersion], plan: LoadPlan) -> list[Fingerprint]:
    by_number = {source.spec.version: source.files for source in plan}
    return [by_number[version.spec.version] for version in versions]


def _least_bytes(version: ModelVersion, files: Fingerprint) -> int:
    """A model that is one file takes at least the size of that file."""
    return files.get(OWN + Path(version.spec.file).name, (0,))[0]


def _last_used_at(model: Model) -> float:
    return max(version.scheduler.last_used_at for version in model.versions.values())


def _processes_of(version: ModelVersion) -> Iterator[tuple[int, int]]:
    """Yield the id of each process, with the number of versions that share it."""
    for supervisor in version.supervisors:
        if (state := supervisor.current) is not None and (pid := state.worker.pid) is not None:
            yield pid, state.sharer_count


def _held_bytes(versions: Iterable[ModelVersion]) -> int:
    return sum(resident_bytes(pid) // sharers for version in versions for pid, sharers in _processes_of(version))
