"""The models of one server, by name."""

import asyncio
import contextlib
import itertools
from collections.abc import Awaitable, Callable, Coroutine, Mapping, Sequence
from typing import Any, TypeVar

from msgspec.structs import replace

from inferry.core.caller import Caller
from inferry.core.errors import Error, LoadError, NotFound, Unavailable, show, suggest
from inferry.core.logs import Named, logger
from inferry.core.metrics import Metrics
from inferry.core.settings import ModelSpec
from inferry.core.worker import Worker
from inferry.engine import journal
from inferry.engine.cache import ResponseCache
from inferry.engine.call import Call
from inferry.engine.ensemble import EnsembleWorker
from inferry.engine.media import Fetcher
from inferry.engine.model import Model
from inferry.engine.relay import Peers
from inferry.engine.scheduler import Observer
from inferry.engine.triton_traces import Tracer
from inferry.engine.version import DRAIN_TIMEOUT_S, NO_RUNNER, ModelVersion, Origin
from inferry.repository.catalog import Catalog, Plan, versions_at
from inferry.repository.last_good import unpacked_folders
from inferry.workers.arena import Arena
from inferry.workers.cpus import usable_cpus
from inferry.workers.guardian import Guardian
from inferry.workers.offload import Offload
from inferry.workers.process import ProcessWorker

_T = TypeVar("_T")


class Engine:
    """Made and used on one event loop. A request holds the version it was given until it ends."""

    def __init__(
        self,
        catalog: Catalog,
        plans: Mapping[str, Plan | str],
        fetcher: Fetcher,
        *,
        strict: bool | None = None,
        drain_timeout_s: float = DRAIN_TIMEOUT_S,
        keeps_copies: bool = True,
        offload_bytes: int = 1 << 30,
        cache_bytes: int = 0,
        tracer: Tracer | None = None,
        debug: bool = False,
        observers: Sequence[Observer] = (),
        logs_requests: bool = False,
        is_replica: bool = False,
        cpus: int | None = None,
    ) -> None:
        """`plans` are the models to start with, or why each cannot be read. For `strict`, see `ready`."""
        self.metrics = Metrics()
        self.tracer = tracer or Tracer()
        self.control: Callable[[str, str, Mapping[str, Any]], Awaitable[None]] | None = None
        #: Gives a worker for each runner that is attached for a remote model.
        self.runners: Callable[[ModelVersion], list[Worker]] = lambda _: []
        self._observers = [self.tracer.ended, *observers, *[journal.ended] * logs_requests]
        self._debug, self._logs_requests, self._is_replica = debug, logs_requests, is_replica
        #: Whether a model that another one calls is loaded for it, as an ensemble's step always is.
        self.loads_callees = False
        self._strict = strict
        self._drain_timeout_s = drain_timeout_s
        self.keeps_copies = keeps_copies
        self._cache = ResponseCache(cache_bytes) if cache_bytes else None
        self._noted: set[tuple[str, str]] = set()
        self.catalog = catalog
        self.arena = Arena()
        self._guardian = Guardian(unpacked_folders())
        self.offload = Offload(self._guardian, offload_bytes)
        #: Cleared first in a shutdown, while requests are still served, so that balancers look elsewhere.
        self.in_service = True
        #: Whether a model that it served has gone from the disk, as all do when a volume is lost.
        self.has_lost_a_model = False
        #: Every model that has been asked to load, whether or not it is loaded now.
        self.models: dict[str, Model] = {}
        #: Called whenever the versions that serve may have changed.
        self.on_switch: Callable[[], None] = lambda: None
        self.fetcher = fetcher
        self._peers = Peers(self)
        self._worker_ids = itertools.count(1)
        self._tasks: set[asyncio.Task[Any]] = set()
        self._cpus = cpus or usable_cpus()
        self._starting = [source.spec for plan in plans.values() if not isinstance(plan, str) for source in plan]
        for name, plan in plans.items():
            self.record(name).install(plan)
        self._starting = []
        #: The models of the start that have neither loaded nor been unloaded yet.
        self._awaited = [model for model in self.models.values() if not model.is_remote]

    @property
    def ready(self) -> bool:
        """By default: once each model of the start has loaded or been unloaded, and for as long as any model works.

        So a rolling update waits for a slow model and halts at a broken one, while one model's later failure does not
        take the others out of service. Strictly, every model must be ready now; leniently, any one. A server that is to
        have no model is ready.
        """
        wanted = [model for model in self.models.values() if model.wanted]
        if self._strict:
            return self.in_service and all(
                model.versions and all(each.is_ready for each in model.versions.values()) for model in wanted
            )
        any_works = any(model.latest and model.latest.is_ready for model in wanted)
        if self._strict is not None:
            return self.in_service and (any_works or not wanted)
        self._awaited = [model for model in self._awaited if not (model.has_loaded or model.was_unloaded)]
        # Runners can dial in only to a server that gets traffic.
        needs_none = all(model.is_remote for model in wanted) if wanted else not self.has_lost_a_model
        return self.in_service and not self._awaited and (any_works or needs_none)

    @property
    def names(self) -> list[str]:
        return sorted(name for name, model in self.models.items() if model.wanted)

    @property
    def failures(self) -> dict[str, str]:
        """Why each model that is not ready is not."""
        return {name: reason for name in self.names if (reason := self.models[name].not_ready)}

    def model(self, name: str, version: str = "") -> ModelVersion:
        """Use it in the same turn of the loop: a version that has been swapped out takes no more requests."""
        model = self.models.get(name)
        if model is not None and (found := model.versions.get(version) if version else model.latest) is not None:
            return found
        unknown = f"Request for unknown model: {show(name)}"
        if model is None:
            advice = suggest(name, self.names)
            raise NotFound(f"{unknown} is not found{f'; {advice}' if advice.endswith('?') else ''}")
        if model.latest is not None:
            shown = version if version.isdecimal() and len(version) < 20 else show(version)
            raise NotFound(f"{unknown} version {shown} is not found")
        if model.wanted or model.incoming:
            raise Unavailable(f"model {show(name)} is not ready: {model.not_ready}")
        raise NotFound(f"{unknown} has no available versions: {model.not_ready}")

    def is_ready(self, name: str, version: str = "") -> bool:
        with contextlib.suppress(Error):
            return self.in_service and self.model(name, version).is_ready
        return False

    def turned_away(self, name: str, version: str, label: str, error: Error, caller: Caller | None) -> None:
        """Count a request that could not be read, if it names a model of ours."""
        with contextlib.suppress(Error):
            self.model(name, version).turned_away(error, caller, label)

    def record(self, name: str) -> Model:
        """The model of a name that is known to be on disk."""
        if name not in self.models:
            self.models[name] = Model(name, self)
        return self.models[name]

    async def require(self, name: str, version: str) -> ModelVersion:
        """For an ensemble's step. A model that nobody has loaded is loaded for it."""

        async def load() -> None:
            await asyncio.to_thread(self.catalog.place, name)
            model = self.record(name)
            async with model.lock:
                if not model.wanted:
                    await model.swap(await model.read())
                    model.implicit = True

        if name not in self.names:
            await asyncio.shield(self.spawn(load()))
        await self.model(name, version).wait_until_tried()
        return self.model(name, version)

    def forget(self, model: Model) -> None:
        """For one that has left the disk. Until its last requests have ended, it is kept as unloaded."""
        if not (model.wanted or model.all_versions or model.lock.waiting) and self.models.get(model.name) is model:
            del self.models[model.name]

    async def start(self, *, managed: bool = False, all_or_none: bool = False) -> None:
        """Load every model. Raises `LoadError` if none can serve, unless they can be mended while the server runs."""
        await asyncio.gather(*(self._start(model, managed and not all_or_none) for model in list(self.models.values())))
        reasons = self.failures | {
            each.spec.name: each.not_ready
            for model in self.models.values()
            for each in model.versions.values()
            if each.not_ready
        }
        reasons = {name: reason for name, reason in reasons.items() if reason != NO_RUNNER}
        if all_or_none and reasons:
            causes = "".join(f"\n  {name}: {reason}" for name, reason in reasons.items())
            raise LoadError(f"failed to load all models; --exit-on-error=false would serve the rest{causes}")
        if not managed and self.names and len(reasons.keys() & self.failures.keys()) == len(self.names):
            causes = "".join(f"\n  {name}: {reason}" for name, reason in self.failures.items())
            raise LoadError(f"no model could be loaded{causes}")

    def wind_down(self) -> None:
        """For a shutdown, once no more requests are taken."""
        for version in self.versions():
            version.wind_down("the server is stopping")

    async def drain(self) -> None:
        """Finish the accepted requests, and let every model close. Its callers must have stopped sending."""
        # No model closes while an accepted request may still call it.
        await asyncio.gather(*[version.scheduler.finish_accepted() for version in self.versions()])
        await asyncio.gather(*(version.drain() for version in self.versions()))

    async def kill(self) -> None:
        """End whatever is left. The engine cannot be used again."""
        for model in self.models.values():
            model.end_probation()
        while self._tasks:
            for task in self._tasks:
                task.cancel()
            await asyncio.wait(self._tasks)
        await asyncio.gather(*(version.kill() for version in self.versions()))
        for model in self.models.values():
            model.drop_copies()
        self.offload.close()
        self._guardian.close()
        self.arena.close()
        self.tracer.close()

    def spawn(self, work: Coroutine[Any, Any, _T]) -> asyncio.Task[_T]:
        """Work that goes on if whoever asked for it leaves, and that ends with the engine."""
        task = asyncio.create_task(work)
        self._tasks.add(task)
        task.add_done_callback(self._finished)
        return task

    def make_version(self, spec: ModelSpec, origin: Origin) -> ModelVersion:
        others = [
            each.spec for model in self.models.values() if model.name != spec.name for each in model.versions.values()
        ]
        specs = [
            spec,
            *(each for each in self._starting or others if (each.name, each.version) != (spec.name, spec.version)),
        ]
        threads = share_cpus(specs, self._cpus)[0].settings.threads

        def find(id: int) -> list[Call]:
            return [call for seat in version.scheduler.seats for call in seat.find([id])]

        def make_worker(placed: ModelSpec) -> Worker:
            if placed.runtime == "ensemble":
                return EnsembleWorker(placed, self._peers, find)
            placed = replace(placed, settings=replace(placed.settings, threads=threads))
            return ProcessWorker(placed, self.arena, self._guardian)

        self._tell_notes(spec)
        version = ModelVersion(spec, make_worker, self._peers, self.fetcher, origin, self._worker_ids)
        version.cache, version.logs_requests, version.is_replica = self._cache, self._logs_requests, self._is_replica
        version.scheduler.observers, version.scheduler.debug = self._observers, self._debug
        version.drain_timeout_s, version.offload = self._drain_timeout_s, self.offload
        version.runners = lambda: self.runners(version)
        return version

    def switched(self) -> None:
        self.on_switch()

    async def _start(self, model: Model, managed: bool) -> None:
        async with model.lock:
            await model.start()
            if managed and model.not_ready not in (None, NO_RUNNER):
                await self._fall_back(model)

    async def _fall_back(self, model: Model) -> None:
        """A version that failed in a swap is still on disk, and must not take the model down at the next start."""
        attempted, failure = model.attempted, model.not_ready
        with contextlib.suppress(Error):
            versions = await asyncio.to_thread(lambda: versions_at(self.catalog.place(model.name)))
            failed = model.latest.spec.version if model.latest else versions[0]
            pin = (await asyncio.to_thread(lambda: self.catalog.site(model.name, self.catalog.place(model.name)))).pin
            lower = [each for each in versions if int(each) < int(failed)]
            # Those that a rollback has left come last.
            for version in sorted(lower, key=lambda each: pin is not None and pin.version < int(each) <= pin.over):
                with contextlib.suppress(LoadError):
                    await model.swap(await model.read(version))
                    failure = f"version {failed} failed to load: {failure}"
                    break
        if model.latest is None or model.not_ready is None:
            model.failure = failure
        model.attempted = attempted

    def _tell_notes(self, spec: ModelSpec) -> None:
        uncached = self._cache is None and (spec.config or {}).get("response_cache", {}).get("enable")
        for note in (*spec.notes, *["response_cache has no effect without --cache-config"] * bool(uncached)):
            if (spec.name, note) not in self._noted:
                self._noted.add((spec.name, note))
                logger.warning("model %s: %s", Named(spec.name), note)

    def versions(self) -> list[ModelVersion]:
        """Also those that are loading or draining."""
        return [version for model in self.models.values() for version in model.all_versions]

    def _finished(self, task: asyncio.Task[Any]) -> None:
        self._tasks.discard(task)
        if not task.cancelled() and not isinstance(error := task.exception(), Error | None):
            logger.error("internal error", exc_info=error)


def share_cpus(specs: list[ModelSpec], cpus: int) -> list[ModelSpec]:
    """Give each worker with no `threads` of its own an equal share of the CPUs that the others leave."""
    claimed = sum(spec.settings.workers * (spec.settings.threads or 0) for spec in specs)
    local = [spec for spec in specs if spec.runtime not in ("ensemble", "remote")]
    sharing = sum(spec.settings.workers for spec in local if spec.settings.threads is None)
    share = max(1, (cpus - claimed) // max(sharing, 1))
    return [replace(spec, settings=replace(spec.settings, threads=spec.settings.threads or share)) for spec in specs]
