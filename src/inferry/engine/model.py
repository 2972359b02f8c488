"""One model's versions over time: load the new, warm it up, switch, drain the old.

Invariants:
- Callers find only `versions`, which changes in one step, after every new worker has loaded.
- Changes to a model run one at a time, under `lock`. Only a rollback from probation does not wait for it.
- All workers of a version have read the same files, or the last good copy of those.
"""

import asyncio
from collections.abc import Awaitable, Callable, Coroutine
from typing import Any, Literal, Protocol, TypeVar

from msgspec.structs import replace

from inferry.core.errors import Conflict, Error, LoadError, NotFound, show
from inferry.core.logs import Named, logger
from inferry.core.settings import ModelSpec
from inferry.engine.loaded_files import LoadedFiles
from inferry.engine.standby import Standby
from inferry.engine.version import NO_RUNNER, ModelVersion, Origin
from inferry.repository.catalog import Catalog, Plan, Source
from inferry.repository.files import differences, fingerprint, is_code_or_weights
from inferry.repository.last_good import keep_copy

_T = TypeVar("_T")


class Host(Protocol):
    """The engine."""

    catalog: Catalog
    #: Whether a last good copy of each version is kept.
    keeps_copies: bool

    def make_version(self, spec: ModelSpec, origin: Origin) -> ModelVersion: ...

    def spawn(self, work: Coroutine[Any, Any, _T]) -> asyncio.Task[_T]: ...

    def switched(self) -> None: ...


class _Lock(asyncio.Lock):
    #: The changes that have yet to get their turn.
    waiting = 0

    async def acquire(self) -> Literal[True]:
        self.waiting += 1
        try:
            return await super().acquire()
        finally:
            self.waiting -= 1


class Model:
    def __init__(self, name: str, host: Host) -> None:
        self.name = name
        self.lock = _Lock()
        #: Those that serve, highest first, and the first of them.
        self.versions: dict[str, ModelVersion] = {}
        self.latest: ModelVersion | None = None
        self.incoming: list[ModelVersion] = []
        self.retiring: dict[ModelVersion, asyncio.Task[None]] = {}
        #: Whether it should be serving, though it may have failed to.
        self.wanted = False
        #: Whether someone has asked for its last unload, which `--watch` then does not undo.
        self.dismissed = False
        self.was_unloaded = False
        #: The plan of the last load, or why there was none; and why that load failed, if it did.
        self.attempted: Plan | str | None = None
        self.failure: str | None = None
        #: The numbers of the versions that have served, the latest last.
        self.history: list[str] = []
        #: Takes the place of the setting once the model has been scaled.
        self.workers: int | None = None
        #: Whether it was loaded only because an ensemble needs it.
        self.implicit = False
        self._host = host
        self._has_swapped = False
        self._files: dict[ModelVersion, LoadedFiles] = {}
        #: Set while the versions that serve are on probation.
        self._standby: Standby | None = None
        #: The files that changed during the last load, and those that the model itself is taken to write.
        self._touched: set[str] = set()
        self._scratch: set[str] = set()

    @property
    def plan(self) -> Plan:
        """That of the versions which serve."""
        return tuple(self._files[version].source for version in self.versions.values())

    @property
    def all_versions(self) -> list[ModelVersion]:
        return [*self.incoming, *self.versions.values(), *self.standing_by, *self.retiring]

    @property
    def standing_by(self) -> list[ModelVersion]:
        return [] if self._standby is None else self._standby.loaded

    @property
    def has_loaded(self) -> bool:
        """Whether it has been ready at some time."""
        return self._has_swapped or (bool(self.versions) and all(each.has_loaded for each in self.versions.values()))

    @property
    def is_remote(self) -> bool:
        return self.latest is not None and self.latest.is_remote

    @property
    def not_ready(self) -> str | None:
        if self.latest is not None:
            return self.latest.not_ready
        return "it is loading" if self.incoming else self.failure or "it is not loaded"

    def install(self, plan: Plan | str) -> None:
        """For a model with nothing to lose. Its versions are found at once, and keep trying if they fail to load."""
        self.end_probation()
        self.wanted, self.attempted, self.failure = True, plan, None
        if isinstance(plan, str):
            self.failure = plan
            logger.error("model %s failed: %s", Named(self.name), plan)
        self._switch([] if isinstance(plan, str) else [self._make(source) for source in plan])

    async def start(self) -> None:
        """Load what `install` has put in place."""
        await asyncio.gather(*(version.start() for version in self.versions.values()))
        if self.latest is not None and self.latest.not_ready is None:
            self._note_served()
            self._host.switched()

    async def swap(
        self,
        plan: Plan,
        *,
        reuse: bool = False,
        commit: Callable[[list[ModelVersion]], Awaitable[None]] | None = None,
        keep_loaded: bool = True,
    ) -> None:
        """Serve `plan`, on probation. If its load or `commit`, which comes before the switch, fails, nothing changes.

        With `reuse`, a version whose files and settings are as they were is not loaded again. Without `keep_loaded`,
        the old versions do not stay loaded during the probation.
        """
        kept = {source.spec.version: self._reusable(source) if reuse else None for source in plan}
        chosen = [kept[source.spec.version] or self._make(source) for source in plan]
        fresh = self.incoming = [version for version in chosen if version not in kept.values()]
        try:
            await self._load(fresh, plan)
            if commit is not None:
                await commit(chosen)
            if any(version not in (*fresh, *self.versions.values()) for version in chosen):
                raise Conflict(f"model {show(self.name)} was rolled back meanwhile: {self.failure}")
        except BaseException:
            await self._discard(fresh)
            raise
        finally:
            self.incoming = []
        for version, source in zip(chosen, plan, strict=True):
            self._files[version].source = source
            if version not in fresh:
                version.tune(source.tuned.settings)
            elif self.workers == 0 and not version.is_remote:
                version.dismiss(version.keepers[0])
        if fresh and self.latest is not None and any(keeper.failure for keeper in self.latest.keepers):
            logger.info("model %s has recovered", Named(self.name))
        self.wanted, self.attempted, self.failure, self._has_swapped = True, plan, None, True
        if fresh or chosen != list(self.versions.values()):
            self._begin_probation(chosen, fresh, keep_loaded=keep_loaded, is_saved=commit is not None)
        self._switch(chosen)
        self._note_served()
        for version in fresh:
            logger.info("model %s serves version %s", Named(self.name), version.spec.version)

    def unload(self, *, asked: bool = True) -> None:
        """Its callers get no further from now on. `retiring` holds the versions that finish the accepted ones."""
        if self.versions:
            logger.info("model %s is unloaded", Named(self.name))
        self.wanted, self.attempted, self.failure, self.workers = False, None, None, None
        self.dismissed, self.was_unloaded = asked, True
        if self._standby is not None and not self._standby.is_deciding:  # Or else accepted requests still need it.
            self.end_probation()
        for version in self.all_versions:
            version.wind_down(f"model {show(self.name)} has been unloaded")
        self._switch([])

    def is_as_attempted(self, plan: Plan | str) -> bool:
        if isinstance(plan, str) or not isinstance(self.attempted, tuple):
            return plan == self.attempted
        return len(plan) == len(self.attempted) and all(
            self._runs_like(one, other) and one.site == other.site
            for one, other in zip(plan, self.attempted, strict=True)
        )

    async def changed_files(self, version: ModelVersion) -> set[str]:
        source = self._files[version].source
        return differences(source.files, await asyncio.to_thread(fingerprint, source.spec)) - self._scratch

    async def read(self, version: str = "") -> Plan:
        """Its plan on disk now. If it cannot be read, that counts as a load which failed."""
        catalog = self._host.catalog
        try:
            return await asyncio.to_thread(lambda: catalog.plan(self.name, catalog.place(self.name), version))
        except LoadError as error:
            self.attempted = self.failure = str(error)
            raise

    async def read_again(self) -> Plan:
        """The plan of the versions that serve. A higher one may be on disk, but nobody has asked for it."""
        try:
            return await self.read(self.latest.spec.version if self.latest and len(self.versions) == 1 else "")
        except NotFound:
            return await self.read()

    def give_up_rollback_to(self, version: str) -> None:
        """For a version that is about to be deleted."""
        if self._standby is not None and any(each.source.spec.version == version for each in self._standby.files):
            self.end_probation()

    def drop_copies(self) -> None:
        """For a server that has stopped."""
        for files in self._files.values():
            files.copy = None

    # What its versions ask of it.

    async def require_whole(self, version: ModelVersion) -> None:
        if self._files[version].uses_copy:
            return
        changed = await self.changed_files(version)
        if torn := sorted(name for name in changed if is_code_or_weights(name, version.spec)):
            raise LoadError(f"{torn[0].partition('/')[2]} changed while the model was loading")
        # Otherwise a model that writes beside itself as it loads would be reloaded without end.
        if not version.keepers[0].tried.is_set() and not version.scheduler.seats:
            self._scratch |= changed & self._touched
            self._touched = changed

    async def successor(self, version: ModelVersion) -> ModelVersion | None:
        if not await self.changed_files(version):
            return None
        if version in self.standing_by:
            await self._files[version].switch_to_copy(version)
            return None
        return await asyncio.shield(self._host.spawn(self._renew(version)))

    def holder_of(self, sequence_id: object) -> ModelVersion | None:
        old = (*self.standing_by, *self.retiring)
        return next((each for each in old if each.sequences and each.sequences.knows(sequence_id)), None)

    # What its standby asks of it.

    def spawn(self, work: Coroutine[Any, Any, _T]) -> asyncio.Task[_T]:
        return self._host.spawn(work)

    def make_like(self, files: LoadedFiles) -> ModelVersion:
        return self._make(files.source, files)

    async def start_as_it_was(self, version: ModelVersion) -> None:
        if (files := self._files.get(version)) is not None and await self.changed_files(version):
            await files.switch_to_copy(version)
        if not version.is_stopping:
            await version.start()
        if version.not_ready is not None:
            raise LoadError(version.not_ready)

    def retire(self, version: ModelVersion) -> None:
        self.retiring[version] = self.spawn(self._retire(version))

    def end_probation(self) -> None:
        """The versions that serve can no longer be rolled back by themselves."""
        standby, self._standby = self._standby, None
        if standby is not None:
            standby.close()

    def restore(self, versions: list[ModelVersion], cause: str, *, saves: bool) -> None:
        self._standby = None
        if not self.wanted:
            for version in versions:
                self.retire(version)
            return
        failed, site = self.plan[0].spec.version, self.plan[0].site
        self.failure = f"version {failed} was rolled back, since it failed before it had answered a request: {cause}"
        logger.error("model %s: %s; version %s serves again", Named(self.name), self.failure, versions[0].spec.version)
        for version in versions:  # Thresholds and names are no part of a version.
            files = self._files[version]
            tuned = replace(files.source.site, thresholds=site.thresholds, rename=site.rename)
            files.source = replace(files.source, site=tuned)
            version.tune(files.source.tuned.settings)
        self._switch(versions)
        self.history = [each for each in self.history if each != failed]
        self._note_served()
        if saves:
            self.spawn(self._save_rollback(self.plan))

    def _begin_probation(
        self, chosen: list[ModelVersion], fresh: list[ModelVersion], *, keep_loaded: bool, is_saved: bool
    ) -> None:
        old = list(self.versions.values())
        can_go_back = old and all(each.has_loaded for each in old) and not (self.is_remote or chosen[0].is_remote)
        # Where several versions are served side by side, one that is added replaces none.
        if fresh != chosen or not can_go_back:
            self.end_probation()
            return
        if self._standby is None:  # Or else the old versions were on probation too, and those before them stay.
            stay_loaded = keep_loaded and all(version.not_ready is None for version in old)
            self._standby = Standby(self, [self._files[version] for version in old], old if stay_loaded else [])
        self._standby.back_up(fresh, is_saved=is_saved)

    async def _save_rollback(self, plan: Plan) -> None:
        """The swap was asked for and saved, so a restart would otherwise serve the version that has failed."""
        async with self.lock:
            if self.plan == plan and len(plan) == 1:
                try:
                    await asyncio.to_thread(self._host.catalog.prefer, plan[0])
                except Error as error:
                    logger.error("model %s: the rollback will not outlive a restart: %s", Named(self.name), error)

    async def _renew(self, version: ModelVersion) -> ModelVersion | None:
        async with self.lock:
            if version in self.versions.values():
                try:
                    await self._reload_for_new_worker(version)
                except LoadError as error:
                    try:
                        await self._files[version].switch_to_copy(version)
                    except LoadError as absence:
                        raise LoadError(f"{error}; {absence}") from None
                    return None
            if version in self.standing_by:
                await self._files[version].switch_to_copy(version)
                return None
            heir = self.versions.get(version.spec.version, self.latest)
            if heir is None or heir is version:
                raise LoadError("its files have changed since it was loaded")
            return heir

    async def _reload_for_new_worker(self, version: ModelVersion) -> None:
        try:
            plan = await self.read_again()
        except NotFound as error:
            self.failure = f"its files are gone: {error}"
            raise LoadError(self.failure) from None
        if self.failure is not None and self.is_as_attempted(plan) and version.not_ready is None:
            raise LoadError(self.failure)  # Requests are waiting, and these very files have failed already.
        logger.warning("model %s needs a new worker, and its files have changed; reloading it", Named(self.name))
        await self.swap(plan, reuse=True, keep_loaded=False)

    async def _load(self, fresh: list[ModelVersion], plan: Plan) -> None:
        serving = self.latest
        await asyncio.gather(*(version.start() for version in fresh))
        for version in fresh:
            if cause := next((keeper.failure for keeper in version.keepers if keeper.failure), None):
                self.attempted, self.failure = plan, f"version {version.spec.version} failed to load: {cause}"
                if serving is not None and serving.not_ready is None:
                    logger.warning(
                        "model %s keeps serving version %s as it was", Named(self.name), serving.spec.version
                    )
                raise LoadError(self.failure)
            if version.not_ready not in (None, NO_RUNNER):  # A shutdown has ended its workers.
                raise LoadError(f"version {version.spec.version} was not loaded: {version.not_ready}")

    async def _discard(self, versions: list[ModelVersion]) -> None:
        await asyncio.gather(*(version.kill() for version in versions))
        for version in versions:
            del self._files[version]

    def _make(self, source: Source, like: LoadedFiles | None = None) -> ModelVersion:
        """`like` are the files of an earlier load of the same source."""
        spec = source.tuned
        if self.workers is not None:  # With none, one still shows that the version loads.
            spec = replace(spec, settings=replace(spec.settings, workers=max(self.workers, 1)))
        version = self._host.make_version(spec, self)
        if like is not None:
            self._files[version] = LoadedFiles(source, like.copy)
        else:
            self._files[version] = LoadedFiles(
                source, keep_copy(spec, source.files) if self._host.keeps_copies else None
            )
        return version

    def _reusable(self, source: Source) -> ModelVersion | None:
        version = self.versions.get(source.spec.version)
        return version if version is not None and self._runs_like(source, self._files[version].source) else None

    def _runs_like(self, one: Source, other: Source) -> bool:
        same_files = differences(one.files, other.files) <= self._scratch
        return same_files and repr((one.spec, one.site.settings)) == repr((other.spec, other.site.settings))  # NaN too.

    def _switch(self, versions: list[ModelVersion]) -> None:
        for old in self.versions.values():
            if old not in versions and old not in self.standing_by:
                self.retire(old)
        self.versions = {version.spec.version: version for version in versions}
        self.latest = versions[0] if versions else None
        self._host.switched()

    def _note_served(self) -> None:
        if self.latest is not None:
            number = self.latest.spec.version
            self.history = [*(each for each in self.history[-20:] if each != number), number]

    async def _retire(self, version: ModelVersion) -> None:
        try:
            await version.retire()
        finally:
            del self.retiring[version], self._files[version]
