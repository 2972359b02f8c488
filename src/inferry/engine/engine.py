"""The engine: the one way in to every model of a server.

Invariants:
- Every protocol, job, ensemble and nested call runs a model through `infer` or `stream`.
- A request stays with the version that admitted it until it ends, so a swap never unloads a version under a request.
- The engine is created and used on one event loop.
"""

import asyncio
import contextlib
import itertools
import time
from collections.abc import Callable, Collection, Coroutine, Mapping
from typing import Any, TypeVar

from inferry.core.backend import ModelBackend, ModelInfo
from inferry.core.errors import Error, ErrorTag, LoadError, NotFound, Unavailable, show, unknown_model
from inferry.core.logs import Named, logger
from inferry.core.metrics import Metrics
from inferry.core.request import Request, Response
from inferry.core.request_context import RequestContext, team_of
from inferry.core.settings import ModelSpec
from inferry.engine import snapshot
from inferry.engine.backend import EngineBackend
from inferry.engine.environments import Environments, ModelEnvironment
from inferry.engine.models.fallback import fall_back_to_lower_version
from inferry.engine.models.handover import Handover
from inferry.engine.models.memory_budget import MemoryBudget
from inferry.engine.models.model import Model, ModelServices
from inferry.engine.models.on_demand import NotLoaded, OnDemandLoader
from inferry.engine.models.version import ModelVersion, VersionServices
from inferry.engine.models.version_state import VersionState
from inferry.engine.options import EngineExtensions, EngineOptions
from inferry.engine.pool.cpus import usable_cpus
from inferry.engine.pool.local_workers import LocalWorkers
from inferry.engine.pool.memory import usable_bytes
from inferry.engine.pool.nested_calls import CallGraph, NestedCallServices
from inferry.engine.pool.orphan_reaper import OrphanReaper
from inferry.engine.pool.shared_pool import default_process_count
from inferry.engine.pool.worker import Worker
from inferry.engine.readiness import Readiness
from inferry.engine.requests import request_log
from inferry.engine.requests.admission import AdmissionPolicy
from inferry.engine.requests.media import Fetcher
from inferry.engine.requests.offload import Offload
from inferry.engine.requests.pending import PendingResponse
from inferry.engine.requests.streams import ResponseStream, SingleResponse
from inferry.engine.snapshot import EngineSnapshot, ModelSnapshot, ModelState, OnDemandSnapshot, VersionSnapshot
from inferry.ipc.shared_memory import Arena
from inferry.repository.last_good import unpacked_folders
from inferry.repository.repository import LoadPlan, ModelRepository, Unreadable

_T = TypeVar("_T")
_DEFAULT_MEMORY_SHARE = 0.8
#: Comparing an unknown name with more names than this would hold up the event loop.
_MAX_SUGGESTED_FROM = 200


class Engine:
    """Holds a server's models by name. In its methods, an empty `version` leaves the choice to the model."""

    def __init__(self, repository: ModelRepository, fetcher: Fetcher, options: EngineOptions) -> None:
        self.repository, self.fetcher = repository, fetcher
        self.extensions = EngineExtensions(observers=[request_log.log_ended] if options.logs_requests else [])
        self.environments = Environments(options.installs_requirements)
        self.metrics = Metrics()
        self.call_graph = CallGraph(self._restarting_at)
        self.nested_calls = NestedCallServices(self.call_graph, self.metrics, self._connect, self.is_ready)
        self.arena = Arena()
        self.reaper = OrphanReaper(unpacked_folders())
        self.offload = Offload(self.reaper, options.offload_bytes)
        #: A shutdown clears this first, while requests are still served, so that load balancers stop sending them.
        self.in_service = True
        self.readiness = Readiness(options.strict_readiness)
        #: Every model that has been asked to load. Only management operations should use these objects directly.
        self.models: dict[str, Model] = {}
        self._options = options
        self._cpus = options.cpus or usable_cpus()
        memory = options.max_memory_bytes or int(usable_bytes() * _DEFAULT_MEMORY_SHARE)
        shared = default_process_count(self._cpus, memory) if options.shared_workers is None else options.shared_workers
        self.local_workers = LocalWorkers(
            self.arena, self.reaper, self.environments, self._cpus, shared, on_demand=options.on_demand
        )
        #: These two are `None` unless models are loaded on demand.
        self.loader: OnDemandLoader | None = None
        self._budget: MemoryBudget | None = None
        if options.on_demand:
            self._budget = budget = MemoryBudget(memory, self.models, self.local_workers, self.reaper)
            self.loader = OnDemandLoader(self, budget.evict_one)
            self.local_workers.shared_pool.on_models_lost = lambda names: budget.evict_if_idle(
                self.models[name] for name in names if name in self.models
            )
        self._model_services = ModelServices(
            repository,
            options.keeps_last_good_copies and not options.on_demand,
            self._create_version,
            self.spawn,
            self._on_switch,
            self.infer,
            None if self._budget is None else self._budget.reserve,
        )
        self._worker_ids = itertools.count(1)
        self._tasks: set[asyncio.Task[Any]] = set()
        self._logged_notes: set[tuple[str, str]] = set()
        self._to_preload: Collection[str] = ()

    # Running models.

    def infer(self, name: str, version: str, request: Request) -> PendingResponse:
        """Validate and queue a request, and return an awaitable response. If this raises, the request has not run."""
        request.version = version
        try:
            found = self._version(name, version)
        except NotLoaded:
            return asyncio.create_task(self._load_and_infer(name, version, request))
        if found.route is not None and not version:
            found = found.route(request)
        return found.processor.infer(request)

    async def stream(self, name: str, version: str, request: Request) -> ResponseStream | SingleResponse:
        """Like `infer`, for a method of any kind. The caller must close the stream."""
        request.version = version
        await self.ensure_loaded(name)
        if (found := self._version(name, version)).route is not None and not version:
            found = found.route(request)
        return await found.processor.stream(request)

    async def validate(self, name: str, version: str, request: Request) -> None:
        await self.ensure_loaded(name)
        await self._version(name, version).processor.validate(request)

    async def ensure_loaded(self, name: str) -> None:
        """Load the model if that is done on demand. It may be evicted again at the caller's next `await`."""
        while self.loader is not None and not self.is_loaded(name):
            try:
                await self.loader.load(name)
            except NotFound:
                raise self._unknown(name) from None

    async def acquire(self, name: str, version: str, *, load: bool = False) -> ModelInfo:
        """Like `describe`, but wait for a load. With `load`, a model that is only on disk is loaded in every mode."""
        if load and self.loader is None and not self.is_loaded(name):
            await asyncio.shield(self.spawn(self._load_dependency(name)))
        await self.ensure_loaded(name)
        await self._version(name, version).wait_for_first_load()
        return self.describe(name, version)

    def describe(self, name: str, version: str) -> ModelInfo:
        """Return the model's signatures. Raises `NotFound`, or `Unavailable` if the model is not ready or loaded."""
        return self._version(name, version).processor.info

    def may_have_metadata(self, name: str) -> bool:
        """Return whether the model has another system's metadata, or is not loaded, so that it cannot be told yet."""
        latest = model.latest if (model := self.models.get(name)) is not None else None
        return latest is None or bool(latest.spec.metadata)

    def require_model(self, name: str, version: str) -> None:
        """Raise the error that `infer` would raise if no such version exists. The version need not be ready."""
        try:
            self._version(name, version)
        except NotLoaded:
            if not self.serves(name):
                raise self._unknown(name) from None

    def record_rejection(
        self, name: str, version: str, error: Error, context: RequestContext | None, request_id: str = ""
    ) -> None:
        """Count and log a request that a protocol has refused before `infer`, if it names an existing model."""
        with contextlib.suppress(Error):
            team_of(context).require(name)
            self._version(name, version).processor.record_rejection(error, context, request_id)

    def _version(self, name: str, version: str) -> ModelVersion:
        """The result must be used before the next `await`, since a replaced version takes no more requests."""
        model = self.models.get(name)
        if model is not None and (found := model.versions.get(version) if version else model.latest) is not None:
            return found
        for labelled in model.versions.values() if model is not None and version else ():
            if labelled.spec.version_label == version:
                return labelled
        if self.loader is not None and not self.is_loaded(name):
            raise NotLoaded(f"model {show(name)} is not loaded; a request loads it")
        if model is None:
            raise self._unknown(name)
        unknown = f"Request for unknown model: {show(name)}"
        if model.latest is not None:
            shown = version if version.isdecimal() and len(version) < 20 else show(version)
            raise NotFound(f"{unknown} version {shown} is not found").tagged(ErrorTag.WRONG_NAME)
        if model.should_serve or model.loading:
            raise Unavailable(f"model {show(name)} is not ready: {model.unready_reason}")
        raise NotFound(f"{unknown} has no available versions: {model.unready_reason}").tagged(ErrorTag.WRONG_NAME)

    def _unknown(self, name: str) -> NotFound:
        count = len(self.models) if self.loader is None else len(self.loader.names)
        return unknown_model(name, self.names if self._options.suggests_names and count <= _MAX_SUGGESTED_FROM else ())

    async def _load_and_infer(self, name: str, version: str, request: Request) -> Response:
        await self.ensure_loaded(name)
        return await self.infer(name, version, request)

    def _restarting_at(self, name: str) -> float:
        is_loading = self.loader is not None and self.loader.is_loading(name)
        return time.monotonic() if is_loading else self._version(name, "").restarting_at

    async def _connect(self, name: str, version: str) -> ModelBackend:
        if self._options.loads_called_models:
            await self.acquire(name, version, load=True)
        return EngineBackend(lambda: self, name, version)

    # Reading state.

    @property
    def names(self) -> list[str]:
        """The names of the models that should be serving, or that a request would load."""
        loaded = (name for name, model in self.models.items() if model.should_serve)
        return sorted({*loaded, *(self.loader.names if self.loader else ())})

    def serves(self, name: str) -> bool:
        """Return whether the name is among `names`."""
        return self.is_loaded(name) or (self.loader is not None and name in self.loader.names)

    def is_loaded(self, name: str) -> bool:
        """Return whether the model has been loaded and not unloaded since. It need not be ready."""
        return name in self.models and self.models[name].should_serve

    @property
    def ready(self) -> bool:
        """The server's answer to a readiness probe. On demand, it does not depend on any model's state."""
        if self.loader is not None:
            return self.in_service and self.loader.has_preloaded
        return self.in_service and self.readiness.holds([each for each in self.models.values() if each.should_serve])

    def is_ready(self, name: str, version: str = "") -> bool:
        """A model that a request would load counts as ready, since a probe must not load it."""
        if self.loader is not None and not self.is_loaded(name):
            return self.in_service and self.serves(name) and not self.loader.recent_failure(name)
        with contextlib.suppress(Error):
            return self.in_service and self._version(name, version).passes_probe
        return False

    def snapshot(self, is_visible: Callable[[str], bool] = lambda _: True) -> EngineSnapshot:
        models = [snapshot.of_model(self.models[name]) for name in sorted(filter(is_visible, self.models))]
        if self.loader is None or (budget := self._budget) is None:
            return EngineSnapshot(self.ready, models)
        unloaded = sorted(name for name in self.loader.names if is_visible(name) and not self.is_loaded(name))
        counts = self.loader.load_count, budget.eviction_count
        return EngineSnapshot(
            self.ready, models, OnDemandSnapshot(unloaded, *counts, budget.used_bytes(), budget.limit)
        )

    def model_states(self) -> dict[str, ModelState]:
        """Return the state of each model in a snapshot. This is far cheaper than the snapshot."""
        return {name: snapshot.state_of(model) for name, model in self.models.items()}

    def snapshot_model(self, name: str) -> ModelSnapshot | None:
        return snapshot.of_model(self.models[name]) if name in self.models else None

    def snapshot_version(self, name: str, version: str) -> VersionSnapshot:
        """Raises the same errors as `require_model`, and `NotLoaded`."""
        return snapshot.of_version(self._version(name, version))

    # Starting and stopping.

    def register(self, plans: Mapping[str, LoadPlan | Unreadable]) -> None:
        """Register the initial models. Requests for them are refused as not ready until `start` has loaded them."""
        for name, plan in plans.items():
            self.get_or_add_model(name).register(plan)
        self.readiness.wait_for(self.models.values())

    def register_on_demand(self, names: Collection[str], preloaded: Collection[str]) -> None:
        """Register the models on disk. `start` loads only those that are `preloaded`."""
        self.update_names_on_disk(names)
        self._to_preload = preloaded

    async def start(self, *, is_managed: bool = False, all_or_none: bool = False) -> None:
        """Load the initial models. Raises `LoadError` if none loads, unless they can be fixed while the server runs."""
        if self.loader is not None and self._budget is not None:
            self.spawn(self._budget.enforce())
            await self.loader.preload(self._to_preload)
            return

        async def start_model(model: Model) -> None:
            async with model.lock:
                await model.start()
                if is_managed and not (all_or_none or model.is_ready or model.awaits_runner):
                    await fall_back_to_lower_version(model, self.repository)

        await asyncio.gather(*map(start_model, list(self.models.values())))
        models = [self.models[name] for name in self.names]
        failed = {each.name: each.unready_reason for each in models if not (each.is_ready or each.awaits_runner)}
        failed_versions = {
            model.name: version.status.reason
            for model in models
            for version in model.required_versions
            if version.status.state not in (VersionState.READY, VersionState.NO_RUNNER)
        }
        if all_or_none and (failed or failed_versions):
            causes = _as_lines(failed | failed_versions)
            raise LoadError(f"failed to load all models; --exit-on-error=false would serve the rest{causes}")
        if not is_managed and models and len(failed) == len(models):
            raise LoadError(f"no model could be loaded{_as_lines(failed)}")

    def begin_shutdown(self) -> None:
        """Start the drain timeout of every version, once the server accepts no more requests."""
        for version in self.all_versions():
            version.begin_shutdown("the server is stopping")

    async def finish_accepted(self) -> None:
        await asyncio.gather(*[version.scheduler.finish_accepted() for version in self.all_versions()])

    async def drain(self) -> None:
        """Finish the accepted requests, and let every model close. Clients must have stopped sending."""
        await self.finish_accepted()  # No model may close while an accepted request could still call it.
        await asyncio.gather(*(version.drain() for version in self.all_versions()))

    async def kill_workers(self) -> None:
        await asyncio.gather(*(version.kill() for version in self.all_versions()))

    async def close(self) -> None:
        """End whatever is still running. The engine cannot be used afterwards."""
        for model in self.models.values():
            model.end_probation()
        while self._tasks:
            for task in self._tasks:
                task.cancel()
            await asyncio.wait(self._tasks)
        await self.kill_workers()
        for model in self.models.values():
            model.files.drop_copies()
        self.offload.close()
        self.reaper.close()
        self.arena.close()

    # Managing models.

    def get_or_add_model(self, name: str) -> Model:
        """The caller must have checked that the model exists on disk."""
        if name not in self.models:
            self.models[name] = Model(name, self._model_services)
        return self.models[name]

    def remove_if_unused(self, model: Model) -> None:
        """Forget a model that has left the disk. Until its last request has ended, it stays listed as unloaded."""
        if (
            not (model.should_serve or model.all_versions or model.lock.waiting)
            and self.models.get(model.name) is model
        ):
            del self.models[model.name]

    def update_names_on_disk(self, names: Collection[str]) -> None:
        """Take note of a scan of the repository, so that models which load on demand are listed."""
        if self.loader is not None:
            self.loader.names = set(names)

    def note_on_disk(self, name: str, *, exists: bool) -> None:
        if self.loader is not None:
            (self.loader.names.add if exists else self.loader.names.discard)(name)

    def all_versions(self) -> list[ModelVersion]:
        return [version for model in self.models.values() for version in model.all_versions]

    def spawn(self, work: Coroutine[Any, Any, _T]) -> asyncio.Task[_T]:
        """Run a task that continues if its client disconnects, and that is cancelled when the engine closes."""
        task = asyncio.create_task(work)
        self._tasks.add(task)
        task.add_done_callback(self._on_task_done)
        return task

    def warn_once(self, name: str, note: str) -> None:
        if (name, note) not in self._logged_notes:
            self._logged_notes.add((name, note))
            logger.warning("model %s: %s", Named(name), note)

    async def _load_dependency(self, name: str) -> None:
        await asyncio.to_thread(self.repository.locate, name)
        model = self.get_or_add_model(name)
        async with model.lock:
            if not model.should_serve:
                await model.swap(await model.read())
                model.is_dependency = True

    def _create_version(self, spec: ModelSpec, model: Model) -> ModelVersion:
        extensions, options = self.extensions, self._options
        environment = ModelEnvironment(self.environments)

        def serving() -> list[ModelSpec]:
            """The versions that a swap is about to replace are left out."""
            return [each.spec for other in self.models.values() for each in other.loading or other.versions.values()]

        def create_worker(version: ModelVersion, worker_spec: ModelSpec) -> Worker:
            if (factory := extensions.worker_factories.get(spec.runtime)) is not None:
                return factory(worker_spec, version.scheduler.context_of)
            return self.local_workers.create(worker_spec, environment, serving, lambda: version.scheduler.has_clients)

        for note in spec.notes:
            self.warn_once(spec.name, note)
        services = VersionServices(
            create_worker=create_worker,
            find_remote_workers=extensions.find_remote_workers,
            create_admission_policy=extensions.admission_policies.get(spec.layout, AdmissionPolicy),
            nested_calls=self.nested_calls,
            fetcher=self.fetcher,
            offload=self.offload,
            worker_ids=self._worker_ids,
            observers=extensions.observers,
            debug=options.debug,
            shares_cpu=self._cpus == 1,
            logs_requests=options.logs_requests,
            drain_timeout_s=options.drain_timeout_s,
            environment=environment,
        )
        return ModelVersion(spec, services, Handover(model))

    def _on_switch(self, model: Model) -> None:
        for listener in self.extensions.switch_listeners:
            listener(model)

    def _on_task_done(self, task: asyncio.Task[Any]) -> None:
        self._tasks.discard(task)
        if not task.cancelled() and not isinstance(error := task.exception(), Error | None):
            logger.error("internal error", exc_info=error)


def _as_lines(reasons: Mapping[str, str]) -> str:
    return "".join(f"\n  {name}: {reason}" for name, reason in reasons.items())
