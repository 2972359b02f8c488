"""One model's versions over time: load the new, warm it up, switch to it, and drain the old.

Invariants:
- Requests can reach only `versions`, which changes in one step, after every new worker has loaded.
- Changes to a model run one at a time, under `lock`. Only a rollback from probation does not wait for the lock.
- All workers of a version have read the same files, or the last good copy of those files.
"""

import asyncio
import contextlib
import dataclasses
from collections.abc import Awaitable, Callable, Coroutine, Iterator
from contextlib import AbstractAsyncContextManager
from typing import Any, Literal, NamedTuple, Protocol, TypeVar

from msgspec.structs import replace

from inferry.core.errors import Conflict, Error, LoadError, NotFound, show
from inferry.core.logs import Named, logger
from inferry.core.settings import ModelSpec
from inferry.engine.models.loaded_files import FilesByVersion, LoadedFiles
from inferry.engine.models.shadow import Infer
from inferry.engine.models.standby import Standby
from inferry.engine.models.traffic import SplitRecords, TrafficSplit
from inferry.engine.models.version import ModelVersion
from inferry.engine.models.version_state import VersionState
from inferry.engine.scheduling.statistics import Statistics
from inferry.repository.last_good import keep_copy
from inferry.repository.repository import LoadPlan, ModelRepository, Unreadable, VersionSource

_T = TypeVar("_T")


class Spawn(Protocol):
    """The type of `Engine.spawn`."""

    def __call__(self, work: Coroutine[Any, Any, _T], /) -> asyncio.Task[_T]: ...


@dataclasses.dataclass(frozen=True)
class ModelServices:
    """What the engine provides to a model."""

    repository: ModelRepository
    keeps_last_good_copies: bool
    create_version: "Callable[[ModelSpec, Model], ModelVersion]"
    spawn: Spawn
    on_switch: "Callable[[Model], None]"
    infer: Infer
    #: Wraps the load of new versions, if memory is limited.
    reserve_memory: "Callable[[Model, list[ModelVersion], LoadPlan], AbstractAsyncContextManager[None]] | None" = None


class LoadFailure(NamedTuple):
    """Why a model's last load failed or was rolled back."""

    message: str
    #: The version that is at fault, if the failure concerns one version.
    version: str = ""


class Evicted(NamedTuple):
    """What a model keeps through an eviction, so that its next load continues where it stopped."""

    #: The version that served, or nothing if several did.
    version: str
    statistics: dict[str, Statistics]
    last_attempt: LoadPlan | Unreadable | None
    failure: LoadFailure | None


class _CountingLock(asyncio.Lock):
    """A lock that knows how many tasks are waiting for it."""

    waiting = 0

    async def acquire(self) -> Literal[True]:
        self.waiting += 1
        try:
            return await super().acquire()
        finally:
            self.waiting -= 1


class Model:
    """All versions of one model that are loading, serving, on standby or draining."""

    def __init__(self, name: str, services: ModelServices) -> None:
        self.name = name
        self.lock = _CountingLock()
        self.spawn = services.spawn
        #: The versions that serve, in the order of their plan. `latest` is the first: the stable one, or the highest.
        self.versions: dict[str, ModelVersion] = {}
        self.latest: ModelVersion | None = None
        self.loading: list[ModelVersion] = []
        self.retiring: dict[ModelVersion, asyncio.Task[None]] = {}
        #: True from a load until an unload, even if the load has failed.
        self.should_serve = False
        self.was_unloaded = False
        #: `--watch` does not undo an unload that a client has requested.
        self.was_unloaded_on_request = False
        self.last_attempt: LoadPlan | Unreadable | None = None
        self.failure: LoadFailure | None = None
        #: The numbers of the versions that have served, the most recent last.
        self.history: list[str] = []
        #: Once the model has been scaled, this replaces the `workers` setting.
        self.scaled_to: int | None = None
        #: Whether the model was loaded only because another model depends on it.
        self.is_dependency = False
        self.split: TrafficSplit | None = None
        self.split_records = SplitRecords()
        self.evicted: Evicted | None = None
        self.files = FilesByVersion()
        self._services, self._repository = services, services.repository
        self._has_swapped = False
        self._standby: Standby | None = None

    @property
    def plan(self) -> LoadPlan:
        """The plan of the versions that serve."""
        return tuple(self.files[version].source for version in self.versions.values())

    @property
    def on_standby(self) -> list[ModelVersion]:
        return [] if self._standby is None else self._standby.loaded

    @property
    def all_versions(self) -> list[ModelVersion]:
        return [*self.loading, *self.versions.values(), *self.on_standby, *self.retiring]

    @property
    def required_versions(self) -> list[ModelVersion]:
        """The versions that readiness depends on. A model serves without its canaries and its shadow."""
        return list(self.versions.values())[: 1 if self.split else None]

    @property
    def has_been_ready(self) -> bool:
        versions = self.required_versions
        return self._has_swapped or (bool(versions) and all(version.has_been_ready for version in versions))

    @property
    def is_ready(self) -> bool:
        return self.latest is not None and self.latest.status.is_ready

    @property
    def is_remote(self) -> bool:
        return self.latest is not None and self.latest.is_remote

    @property
    def is_pinned(self) -> bool:
        """Whether the model must stay loaded. A remote model takes no memory here, and its runners would be lost."""
        return self.is_remote or any(version.spec.settings.pinned for version in self.versions.values())

    @property
    def may_be_evicted(self) -> bool:
        is_changing = self.lock.locked() or (self._standby is not None and self._standby.is_in_use)
        is_idle = all(version.is_idle for version in self.all_versions)
        return bool(self.versions) and is_idle and not (self.is_pinned or is_changing)

    @property
    def awaits_runner(self) -> bool:
        return self.latest is not None and self.latest.status.state is VersionState.NO_RUNNER

    @property
    def unready_reason(self) -> str:
        """Why the model takes no requests. It is empty while the model is ready."""
        if self.latest is not None:
            return self.latest.status.reason
        return "it is loading" if self.loading else self.failure.message if self.failure else "it is not loaded"

    # Reading from disk.

    async def read(self, version: str = "") -> LoadPlan:
        """Read the model's current plan from disk. An error counts as a failed load."""
        repository = self._repository
        try:
            return await asyncio.to_thread(lambda: repository.plan(self.name, repository.locate(self.name), version))
        except LoadError as error:
            self.mark_unreadable(Unreadable(str(error)))
            raise

    async def read_serving(self) -> LoadPlan:
        """Read the versions that serve again. A higher version may be on disk, but nobody has asked for it."""
        try:
            return await self.read(self.latest.spec.version if self.latest and len(self.versions) == 1 else "")
        except NotFound:
            return await self.read()

    def mark_unreadable(self, attempt: Unreadable) -> None:
        self.last_attempt, self.failure = attempt, LoadFailure(attempt.reason)

    def matches_last_attempt(self, plan: LoadPlan | Unreadable) -> bool:
        if isinstance(plan, Unreadable) or not isinstance(self.last_attempt, tuple):
            return plan == self.last_attempt
        return len(plan) == len(self.last_attempt) and all(
            self.files.would_run_alike(one, other) and one.site == other.site
            for one, other in zip(plan, self.last_attempt, strict=True)
        )

    # Loading and unloading.

    def register(self, plan: LoadPlan | Unreadable) -> None:
        """Register the versions of a model that is not serving yet. After `start`, failed loads are retried."""
        self.end_probation()
        self.should_serve, self.last_attempt, self.failure = True, plan, None
        if isinstance(plan, Unreadable):
            self.mark_unreadable(plan)
            logger.error("model %s failed: %s", Named(self.name), plan.reason)
        self._switch([] if isinstance(plan, Unreadable) else [self._create_version(source) for source in plan])

    async def start(self) -> None:
        """Load the versions that `register` has set up."""
        await asyncio.gather(*(version.start() for version in self.versions.values()))
        if self.is_ready:
            self._record_history()
            self._services.on_switch(self)

    async def swap(
        self,
        plan: LoadPlan,
        *,
        reuse: bool = False,
        commit: Callable[[list[ModelVersion]], Awaitable[None]] | None = None,
        keep_loaded: bool = True,
    ) -> None:
        """Load `plan`, await `commit`, and switch to the new versions on probation. After an error nothing has changed.

        With `reuse`, a version whose files and settings are unchanged is not loaded again. Without `keep_loaded`, the
        old versions do not stay loaded during the probation.
        """
        reused = {source.spec.version: self._find_reusable(source) if reuse else None for source in plan}
        chosen = [reused[source.spec.version] or self._create_version(source) for source in plan]
        new = self.loading = [version for version in chosen if version not in reused.values()]
        try:
            reserve = self._services.reserve_memory
            async with reserve(self, new, plan) if reserve and new else contextlib.nullcontext():
                await self._load(new, plan)
            if commit is not None:
                await commit(chosen)
            if any(version not in (*new, *self.versions.values()) for version in chosen):
                cause = self.failure and self.failure.message
                raise Conflict(f"model {show(self.name)} was rolled back meanwhile: {cause}")
        except BaseException:
            await asyncio.gather(*(version.kill() for version in new))
            for version in new:
                del self.files[version]
            raise
        finally:
            self.loading = []
        for version, source in zip(chosen, plan, strict=True):
            self.files[version].source = source
            if version not in new:
                version.set_labels(source.effective_spec.settings)
            elif self.scaled_to == 0 and not version.is_remote:
                version.stop_worker(version.supervisors[0])
        if new and self.latest is not None and any(supervisor.failure for supervisor in self.latest.supervisors):
            logger.info("model %s has recovered", Named(self.name))
        self.should_serve, self.last_attempt, self.failure, self._has_swapped = True, plan, None, True
        if new or chosen != list(self.versions.values()):
            self._begin_probation(chosen, new, keep_loaded=keep_loaded, is_saved=commit is not None)
        self._switch(chosen)
        self._record_history()
        for version in new:
            logger.info("model %s serves version %s", Named(self.name), version.spec.version)

    @contextlib.contextmanager
    def scaled_up_from_zero(self) -> Iterator[None]:
        """Wraps an explicit load, which gives workers to a model that was scaled to zero, unless the load fails."""
        if (before := self.scaled_to) == 0:
            self.scaled_to = None
        try:
            yield
        except BaseException:
            self.scaled_to = before
            raise

    def unload(self, *, on_request: bool = True) -> None:
        """Refuse new requests from now on. The versions in `retiring` finish the accepted ones."""
        if self.versions:
            logger.info("model %s is unloaded", Named(self.name))
        self.should_serve, self.last_attempt, self.failure, self.scaled_to = False, None, None, None
        self.was_unloaded, self.was_unloaded_on_request = True, on_request
        if self._standby is not None and not self._standby.is_in_use:
            self.end_probation()
        for version in self.all_versions:
            version.begin_shutdown(f"model {show(self.name)} has been unloaded")
        self._switch([])

    def evict(self) -> None:
        """Unload an idle model to free its memory."""
        plan, attempt, scaled_to = self.plan, self.last_attempt, self.scaled_to
        version = plan[0].spec.version if len(plan) == 1 and plan[0].site.traffic is None else ""
        statistics = {number: each.scheduler.statistics for number, each in self.versions.items()}
        if isinstance(attempt, tuple):  # A lease would keep the model's files in the download cache.
            attempt = tuple(replace(source, lease=None) for source in attempt)
        evicted = Evicted(version, statistics, attempt, self.failure)
        self.unload(on_request=False)
        self.evicted, self.scaled_to = evicted, scaled_to

    async def _load(self, versions: list[ModelVersion], plan: LoadPlan) -> None:
        serving = self.latest
        await asyncio.gather(*(version.start() for version in versions))
        for version in versions:
            number, status = version.spec.version, version.status
            if cause := next((each.failure for each in version.supervisors if each.failure), None):
                self.last_attempt, self.failure = plan, LoadFailure(f"version {number} failed to load: {cause}", number)
                if serving is not None and serving.status.is_ready:
                    logger.warning(
                        "model %s keeps serving version %s as it was", Named(self.name), serving.spec.version
                    )
                raise LoadError(self.failure.message)
            if status.state not in (VersionState.READY, VersionState.NO_RUNNER):  # A shutdown has ended its workers.
                raise LoadError(f"version {number} was not loaded: {status.reason}")

    def _create_version(self, source: VersionSource, earlier: LoadedFiles | None = None) -> ModelVersion:
        spec = source.effective_spec
        if self.scaled_to is not None:  # A model that is scaled to zero still starts one worker, to test the load.
            spec = replace(spec, settings=replace(spec.settings, workers=max(self.scaled_to, 1), isolated=True))
        version = self._services.create_version(spec, self)
        if self.evicted is not None and spec.version in self.evicted.statistics:
            version.scheduler.statistics = self.evicted.statistics[spec.version]
        if earlier is not None:
            copy = earlier.copy
        else:
            copy = keep_copy(spec, source.files) if self._services.keeps_last_good_copies else None
        self.files[version] = LoadedFiles(source, copy)
        return version

    def _find_reusable(self, source: VersionSource) -> ModelVersion | None:
        version = self.versions.get(source.spec.version)
        is_reusable = version is not None and self.files.would_run_alike(source, self.files[version].source)
        return version if is_reusable else None

    def _switch(self, versions: list[ModelVersion]) -> None:
        for old in self.versions.values():
            if old not in versions and old not in self.on_standby:
                self.retire(old)
        self.versions = {version.spec.version: version for version in versions}
        self.latest, self.evicted = versions[0] if versions else None, None
        self._renew_split()
        self._services.on_switch(self)

    def _record_history(self) -> None:
        if self.latest is not None:
            number = self.latest.spec.version
            self.history = [*(each for each in self.history[-20:] if each != number), number]

    # Canaries and shadows.

    def _renew_split(self) -> None:
        if self.split is not None:
            self.split.close()
        plan, self.split = self.plan, None
        wanted = plan[0].site.traffic if plan else None
        if plan and wanted is None:
            self.split_records = SplitRecords()
        if len(plan) > 1 and wanted is not None and (traffic := wanted.among(self.versions)) is not None:
            self.split_records.follow(plan)
            self.split = TrafficSplit(traffic, self.versions, self.split_records, self._services.infer, self._withdraw)

    def _withdraw(self, version: ModelVersion, cause: str) -> None:
        """Take a canary or the shadow out of the split. The stable version gets its share and its queued requests."""
        assert self.split is not None
        kept, number = [each for each in self.versions.values() if each is not version], version.spec.version
        traffic = self.split.traffic.among([each.spec.version for each in kept]) if len(kept) > 1 else None
        for files in map(self.files.__getitem__, kept):
            files.source = replace(files.source, site=replace(files.source.site, traffic=traffic))
        self.failure = LoadFailure(f"version {number} was rolled back, since {cause}", number)
        logger.error("model %s: %s", Named(self.name), self.failure.message)
        self.split_records.forget(number)
        self._switch(kept)
        version.hand_over_to(kept[0])
        self.spawn(self._save_rollback(self.plan))

    # Probation and rollback. The public methods from `recreate` on implement `StandbyOwner`.

    def forbid_rollback_to(self, version: str) -> None:
        if self._standby is not None and any(each.source.spec.version == version for each in self._standby.files):
            self.end_probation()

    def recreate(self, files: LoadedFiles) -> ModelVersion:
        return self._create_version(files.source, files)

    async def start_as_before(self, version: ModelVersion) -> None:
        """Start a recreated version from its own files if they are unchanged, and otherwise from its last good copy."""
        if (files := self.files.get(version)) is not None and await self.files.changed(version):
            await files.switch_to_copy(version)
        if not version.is_stopping:
            await version.start()
        if not version.status.is_ready:
            raise LoadError(version.status.reason)

    def retire(self, version: ModelVersion) -> None:
        async def retire() -> None:
            try:
                await version.retire()
            finally:
                del self.retiring[version], self.files[version]

        self.retiring[version] = self.spawn(retire())

    def end_probation(self) -> None:
        """Keep the versions that serve. They can no longer be rolled back automatically."""
        standby, self._standby = self._standby, None
        if standby is not None:
            standby.close()

    def restore(self, versions: list[ModelVersion], cause: str, *, is_saved: bool) -> None:
        """Serve the previous versions again, after the new ones have failed their probation."""
        self._standby = None
        if not self.should_serve:
            for version in versions:
                self.retire(version)
            return
        failed, site = self.plan[0].spec.version, self.plan[0].site
        message = f"version {failed} was rolled back, since it failed before it had answered a request: {cause}"
        self.failure = LoadFailure(message, failed)
        logger.error("model %s: %s; version %s serves again", Named(self.name), message, versions[0].spec.version)
        for version in versions:  # Thresholds and label names belong to the site, so a rollback keeps them.
            files = self.files[version]
            relabelled = replace(files.source.site, thresholds=site.thresholds, rename=site.rename)
            files.source = replace(files.source, site=relabelled)
            version.set_labels(files.source.effective_spec.settings)
        self._switch(versions)
        self.history = [each for each in self.history if each != failed]
        self._record_history()
        if is_saved:
            self.spawn(self._save_rollback(self.plan))

    def _begin_probation(
        self, chosen: list[ModelVersion], new: list[ModelVersion], *, keep_loaded: bool, is_saved: bool
    ) -> None:
        old = list(self.versions.values())
        can_roll_back = old and all(each.has_been_ready for each in old) and not (self.is_remote or chosen[0].is_remote)
        # Where several versions serve side by side, an added version replaces none, and so has no fallback. The
        # versions of a split are judged by their error rates instead.
        if new != chosen or not can_roll_back or self.split or self.files[chosen[0]].source.site.traffic:
            self.end_probation()
            return
        if self._standby is None:  # Otherwise the old versions were unproven too, and their standby is kept.
            stay_loaded = keep_loaded and all(version.status.is_ready for version in old)
            self._standby = Standby(self, [self.files[version] for version in old], old if stay_loaded else [])
        self._standby.begin_probation(new, is_saved=is_saved)

    async def _save_rollback(self, plan: LoadPlan) -> None:
        """The site file records the swap, so without this a restart would serve the failed version again."""
        async with self.lock:
            if self.plan == plan and (len(plan) == 1 or self.split is not None):
                try:
                    saved = await asyncio.to_thread(self._repository.save_preferred, plan[0])
                    # To `--watch`, the saved file is not a change. Loading it would clear the reason for the rollback.
                    self.last_attempt = tuple(replace(source, site=saved) for source in plan)
                except Error as error:
                    logger.error("model %s: the rollback will not outlive a restart: %s", Named(self.name), error)
