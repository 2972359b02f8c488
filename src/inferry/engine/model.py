"""One model's versions over time: load the new, warm it up, switch, drain the old.

Invariants:
- Callers find only `versions`, which changes in one step, after every new worker has loaded.
- Changes to a model run one at a time, under `lock`.
- All workers of a version have read the same files.
"""

import asyncio
from collections.abc import Awaitable, Callable, Coroutine
from typing import Any, Literal, Protocol, TypeVar

from msgspec.structs import replace

from inferry.core.errors import LoadError, NotFound
from inferry.core.logs import Named, logger
from inferry.core.settings import ModelSpec
from inferry.engine.call import Call
from inferry.engine.version import NO_RUNNER, ModelVersion, Origin
from inferry.repository.catalog import Catalog, Plan, Source
from inferry.repository.files import differences, fingerprint, is_code_or_weights

_T = TypeVar("_T")


class Host(Protocol):
    """The engine."""

    catalog: Catalog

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
        self._sources: dict[ModelVersion, Source] = {}
        self._recent: Call | None = None
        #: The files that changed during the last load, and those that the model itself is taken to write.
        self._touched: set[str] = set()
        self._scratch: set[str] = set()

    @property
    def plan(self) -> Plan:
        """That of the versions which serve."""
        return tuple(self._sources[version] for version in self.versions.values())

    @property
    def all_versions(self) -> list[ModelVersion]:
        return [*self.incoming, *self.versions.values(), *self.retiring]

    @property
    def not_ready(self) -> str | None:
        if self.latest is not None:
            return self.latest.not_ready
        return "it is loading" if self.incoming else self.failure or "it is not loaded"

    def install(self, plan: Plan | str) -> None:
        """For a model with nothing to lose. Its versions are found at once, and keep trying if they fail to load."""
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
        self, plan: Plan, *, reuse: bool = False, commit: Callable[[list[ModelVersion]], Awaitable[None]] | None = None
    ) -> None:
        """Serve `plan`. If that or `commit`, which comes just before the switch, fails, nothing has changed.

        With `reuse`, a version whose files and settings are as they were is not loaded again.
        """
        kept = {source.spec.version: self._reusable(source) if reuse else None for source in plan}
        chosen = [kept[source.spec.version] or self._make(source) for source in plan]
        fresh = self.incoming = [version for version in chosen if version not in kept.values()]
        try:
            await self._load(fresh, plan)
            if commit is not None:
                await commit(chosen)
        except BaseException:
            await asyncio.gather(*(version.kill() for version in fresh))
            for version in fresh:
                del self._sources[version]
            raise
        finally:
            self.incoming = []
        for version, source in zip(chosen, plan, strict=True):
            self._sources[version] = source
            if version not in fresh:
                version.tune(source.tuned.settings)
            elif self.workers == 0 and not version.is_remote:
                version.dismiss(version.keepers[0])
        if fresh and self.latest is not None and any(keeper.failure for keeper in self.latest.keepers):
            logger.info("model %s has recovered", Named(self.name))
        self.wanted, self.attempted, self.failure = True, plan, None
        self._switch(chosen)
        self._note_served()
        for version in fresh:
            logger.info("model %s serves version %s", Named(self.name), version.spec.version)

    def unload(self, *, asked: bool = True) -> None:
        """Its callers get no further from now on. `retiring` holds the versions that finish the accepted ones."""
        if self.versions:
            logger.info("model %s is unloaded", Named(self.name))
        self.wanted, self.attempted, self.failure, self.workers = False, None, None, None
        self.dismissed = asked
        for version in self.all_versions:
            version.wind_down()
        self._switch([])

    def is_as_attempted(self, plan: Plan | str) -> bool:
        if isinstance(plan, str) or not isinstance(self.attempted, tuple):
            return plan == self.attempted
        return len(plan) == len(self.attempted) and all(
            self._runs_like(one, other) and one.site == other.site
            for one, other in zip(plan, self.attempted, strict=True)
        )

    async def changed_files(self, version: ModelVersion) -> set[str]:
        source = self._sources[version]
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

    # What its versions ask of it.

    async def require_whole(self, version: ModelVersion) -> None:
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
        return await asyncio.shield(self._host.spawn(self._renew(version)))

    def holder_of(self, sequence_id: object) -> ModelVersion | None:
        return next((each for each in self.retiring if each.sequences and each.sequences.knows(sequence_id)), None)

    def recent_call(self) -> Call | None:
        return self._recent

    async def _renew(self, version: ModelVersion) -> ModelVersion:
        async with self.lock:
            if version in self.versions.values():
                logger.warning(
                    "model %s needs a new worker, and its files have changed; reloading it", Named(self.name)
                )
                try:
                    await self.swap(await self.read_again(), reuse=True)
                except NotFound as error:
                    raise LoadError(f"its files are gone: {error}") from None
            heir = self.versions.get(version.spec.version, self.latest)
            if heir is None or heir is version:
                raise LoadError("its files have changed since it was loaded")
            return heir

    async def _load(self, fresh: list[ModelVersion], plan: Plan) -> None:
        serving = self.latest
        if serving is not None and serving.spec.settings.repeatable:
            serving.scheduler.observe = self._remember
        try:
            await asyncio.gather(*(version.start() for version in fresh))
        finally:
            self._recent = None
            if serving is not None:
                serving.scheduler.observe = None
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

    def _remember(self, call: Call) -> None:
        if call.form.method != "stream":
            self._recent = call

    def _make(self, source: Source) -> ModelVersion:
        spec = source.tuned
        if self.workers is not None:  # With none, one still shows that the version loads.
            spec = replace(spec, settings=replace(spec.settings, workers=max(self.workers, 1)))
        version = self._host.make_version(spec, self)
        self._sources[version] = source
        return version

    def _reusable(self, source: Source) -> ModelVersion | None:
        version = self.versions.get(source.spec.version)
        return version if version is not None and self._runs_like(source, self._sources[version]) else None

    def _runs_like(self, one: Source, other: Source) -> bool:
        same_files = differences(one.files, other.files) <= self._scratch
        return same_files and repr((one.spec, one.site.settings)) == repr((other.spec, other.site.settings))  # NaN too.

    def _switch(self, versions: list[ModelVersion]) -> None:
        for old in self.versions.values():
            if old not in versions:
                self.retiring[old] = self._host.spawn(self._retire(old))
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
            del self.retiring[version], self._sources[version]
