"""The engine: the one way in to every model of a server.

Invariants:
- Every protocol, job, ensemble and nested call runs a model through `infer` or `stream`.
- A request stays with the version that admitted it until it ends, so a swap never unloads a version under a request.
- The engine is created and used on one event loop.
"""

import asyncio
import contextlib
import dataclasses
import itertools
from collections.abc import Callable, Coroutine, Mapping
from typing import Any, TypeAlias, TypeVar

from msgspec.structs import replace

from inferry.core.backend import ModelBackend, ModelInfo
from inferry.core.errors import Error, ErrorTag, LoadError, NotFound, Unavailable, show, suggest
from inferry.core.logs import Named, logger
from inferry.core.metrics import Metrics
from inferry.core.request import Request
from inferry.core.request_context import RequestContext
from inferry.core.settings import ModelSpec
from inferry.engine import snapshot
from inferry.engine.backend import EngineBackend
from inferry.engine.environments import Environments, ModelEnvironment
from inferry.engine.models.model import Model, ModelServices
from inferry.engine.models.version import DRAIN_TIMEOUT_S, ModelVersion, VersionOwner, VersionServices
from inferry.engine.models.version_state import VersionState
from inferry.engine.pool.cpus import share_cpus, usable_cpus
from inferry.engine.pool.nested_calls import CallGraph, NestedCallServices
from inferry.engine.pool.orphan_reaper import OrphanReaper
from inferry.engine.pool.process_worker import ProcessWorker
from inferry.engine.pool.worker import Worker
from inferry.engine.requests import request_log
from inferry.engine.requests.admission import AdmissionPolicy, AdmissionPolicyFactory
from inferry.engine.requests.media import Fetcher
from inferry.engine.requests.offload import Offload
from inferry.engine.requests.pending import PendingResponse
from inferry.engine.requests.streams import ResponseStream, SingleResponse
from inferry.engine.scheduling.scheduler import Observer
from inferry.engine.snapshot import EngineSnapshot, ModelSnapshot, VersionSnapshot
from inferry.ipc.shared_memory import Arena
from inferry.repository.last_good import unpacked_folders
from inferry.repository.repository import LoadPlan, ModelRepository, Unreadable

_T = TypeVar("_T")
#: Creates a worker from a spec and a function that returns the context of one of that worker's work items.
WorkerFactory: TypeAlias = Callable[[ModelSpec, Callable[[int], RequestContext | None]], Worker]


@dataclasses.dataclass(frozen=True)
class EngineOptions:
    """The server's options that concern the engine."""

    #: `Engine.ready` explains the three values.
    strict_readiness: bool | None = None
    drain_timeout_s: float = DRAIN_TIMEOUT_S
    keeps_last_good_copies: bool = True
    #: Whether a nested call loads the model that it calls, if that is not loaded.
    loads_called_models: bool = False
    #: The total size of the requests that helper processes may be decoding at one time.
    offload_bytes: int = 1 << 30
    debug: bool = False
    logs_requests: bool = False
    #: The CPUs that the workers share. `None` means all that the process may use.
    cpus: int | None = None
    installs_requirements: bool = False


@dataclasses.dataclass
class EngineExtensions:
    """The hooks that plug-ins and services set before any model is registered."""

    #: By runtime, the factory of a worker that is not a child process.
    worker_factories: dict[str, WorkerFactory] = dataclasses.field(default_factory=dict)
    #: Returns the workers that have newly attached for a remote version.
    find_remote_workers: Callable[[ModelVersion], list[Worker]] = lambda _: []
    #: By repository layout, the policy that replaces the default `AdmissionPolicy`.
    admission_policies: dict[str, AdmissionPolicyFactory] = dataclasses.field(default_factory=dict)
    observers: list[Observer] = dataclasses.field(default_factory=list)
    #: These are called whenever the set of versions that serve may have changed.
    switch_listeners: list[Callable[[], None]] = dataclasses.field(default_factory=list)


class Engine:
    """Holds a server's models by name. In its methods, an empty `version` means the highest version that serves."""

    def __init__(self, repository: ModelRepository, fetcher: Fetcher, options: EngineOptions) -> None:
        self.repository, self.fetcher = repository, fetcher
        self.extensions = EngineExtensions(observers=[request_log.log_ended] if options.logs_requests else [])
        self.environments = Environments(options.installs_requirements)
        self.metrics = Metrics()
        self.call_graph = CallGraph(lambda name: self._version(name, "").restarting_at)
        self.nested_calls = NestedCallServices(self.call_graph, self.metrics, self._connect, self.is_ready)
        self.arena = Arena()
        self._reaper = OrphanReaper(unpacked_folders())
        self.offload = Offload(self._reaper, options.offload_bytes)
        #: A shutdown clears this first, while requests are still served, so that load balancers stop sending them.
        self.in_service = True
        #: Whether a served model has disappeared from disk, as all do when a volume is lost.
        self.has_lost_a_model = False
        #: Every model that has been asked to load. Only management operations should use these objects directly.
        self.models: dict[str, Model] = {}
        self._options = options
        self._model_services = ModelServices(
            repository, options.keeps_last_good_copies, self._create_version, self.spawn, self._on_switch
        )
        self._cpus = options.cpus or usable_cpus()
        self._worker_ids = itertools.count(1)
        self._tasks: set[asyncio.Task[Any]] = set()
        self._logged_notes: set[tuple[str, str]] = set()
        self._initial_specs: list[ModelSpec] = []
        self._awaited_for_readiness: list[Model] = []

    # Running models.

    def infer(self, name: str, version: str, request: Request) -> PendingResponse:
        """Validate and queue a request, and return an awaitable response. If this raises, the request has not run."""
        request.version = version
        return self._version(name, version).processor.infer(request)

    async def stream(self, name: str, version: str, request: Request) -> ResponseStream | SingleResponse:
        """Like `infer`, for a method of any kind. The caller must close the stream."""
        request.version = version
        return await self._version(name, version).processor.stream(request)

    async def validate(self, name: str, version: str, request: Request) -> None:
        await self._version(name, version).processor.validate(request)

    async def acquire(self, name: str, version: str, *, load: bool = False) -> ModelInfo:
        """Like `describe`, but wait for a load in progress. With `load`, also load a model that is only on disk."""
        if load and not (name in self.models and self.models[name].should_serve):
            await asyncio.shield(self.spawn(self._load_dependency(name)))
        await self._version(name, version).wait_for_first_load()
        return self.describe(name, version)

    def describe(self, name: str, version: str) -> ModelInfo:
        """Return the model's signatures. Raises `NotFound`, or `Unavailable` if the model is not ready."""
        return self._version(name, version).processor.info

    def require_model(self, name: str, version: str) -> None:
        """Raise the error that `infer` would raise if no such version exists. The version need not be ready."""
        self._version(name, version)

    def record_rejection(
        self, name: str, version: str, error: Error, context: RequestContext | None, request_id: str = ""
    ) -> None:
        """Count and log a request that a protocol has refused before `infer`, if it names an existing model."""
        with contextlib.suppress(Error):
            self._version(name, version).processor.record_rejection(error, context, request_id)

    def _version(self, name: str, version: str) -> ModelVersion:
        """The result must be used before the next `await`, since a replaced version takes no more requests."""
        model = self.models.get(name)
        if model is not None and (found := model.versions.get(version) if version else model.latest) is not None:
            return found
        unknown = f"Request for unknown model: {show(name)}"
        if model is None:
            advice = suggest(name, self.names, list_all=False)
            raise NotFound(f"{unknown} is not found{f'; {advice}' if advice else ''}").tagged(ErrorTag.WRONG_NAME)
        if model.latest is not None:
            shown = version if version.isdecimal() and len(version) < 20 else show(version)
            raise NotFound(f"{unknown} version {shown} is not found").tagged(ErrorTag.WRONG_NAME)
        if model.should_serve or model.loading:
            raise Unavailable(f"model {show(name)} is not ready: {model.unready_reason}")
        raise NotFound(f"{unknown} has no available versions: {model.unready_reason}").tagged(ErrorTag.WRONG_NAME)

    async def _connect(self, name: str, version: str) -> ModelBackend:
        if self._options.loads_called_models:
            await self.acquire(name, version, load=True)
        return EngineBackend(lambda: self, name, version)

    # Reading state.

    @property
    def names(self) -> list[str]:
        """The names of the models that should be serving."""
        return sorted(name for name, model in self.models.items() if model.should_serve)

    @property
    def ready(self) -> bool:
        """The server's answer to a readiness probe.

        By default the server is ready once each initial model has loaded or been unloaded, and for as long as any
        model works. So a rolling update waits for a slow model and halts at a broken one, while one model's later
        failure does not take the others out of service. With strict readiness every model must be ready now, and with
        lenient readiness any one model. A server that should have no models is ready.
        """
        strict, models = self._options.strict_readiness, [each for each in self.models.values() if each.should_serve]
        if not self.in_service:
            return False
        if strict:
            return all(
                model.versions and all(each.passes_probe for each in model.versions.values()) for model in models
            )
        any_works = any(model.latest and model.latest.passes_probe for model in models)
        if strict is not None:
            return any_works or not models
        awaited = [model for model in self._awaited_for_readiness if not (model.has_been_ready or model.was_unloaded)]
        self._awaited_for_readiness = awaited
        # Remote models do not count, since their runners can attach only to a server that receives traffic.
        needs_no_model = all(model.is_remote for model in models) if models else not self.has_lost_a_model
        return not awaited and (any_works or needs_no_model)

    def is_ready(self, name: str, version: str = "") -> bool:
        with contextlib.suppress(Error):
            return self.in_service and self._version(name, version).passes_probe
        return False

    def snapshot(self) -> EngineSnapshot:
        return EngineSnapshot(self.ready, [snapshot.of_model(self.models[name]) for name in sorted(self.models)])

    def snapshot_model(self, name: str) -> ModelSnapshot | None:
        return snapshot.of_model(self.models[name]) if name in self.models else None

    def snapshot_version(self, name: str, version: str) -> VersionSnapshot:
        """Raises the same errors as `require_model`."""
        return snapshot.of_version(self._version(name, version))

    # Starting and stopping.

    def register(self, plans: Mapping[str, LoadPlan | Unreadable]) -> None:
        """Register the initial models. Requests for them are refused as not ready until `start` has loaded them."""
        self._initial_specs = [source.spec for plan in plans.values() if isinstance(plan, tuple) for source in plan]
        for name, plan in plans.items():
            self.get_or_add_model(name).register(plan)
        self._initial_specs = []
        self._awaited_for_readiness = [model for model in self.models.values() if not model.is_remote]

    async def start(self, *, is_managed: bool = False, all_or_none: bool = False) -> None:
        """Load the initial models. Raises `LoadError` if none loads, unless they can be fixed while the server runs."""

        async def start_model(model: Model) -> None:
            async with model.lock:
                await model.start()
                if is_managed and not (all_or_none or model.is_ready or model.awaits_runner):
                    await model.fall_back_to_lower_version()

        await asyncio.gather(*map(start_model, list(self.models.values())))
        models = [self.models[name] for name in self.names]
        failed = {each.name: each.unready_reason for each in models if not (each.is_ready or each.awaits_runner)}
        failed_versions = {
            model.name: version.status.reason
            for model in models
            for version in model.versions.values()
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
            model.drop_copies()
        self.offload.close()
        self._reaper.close()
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

    def _create_version(self, spec: ModelSpec, owner: VersionOwner) -> ModelVersion:
        serving = [
            each.spec for model in self.models.values() if model.name != spec.name for each in model.versions.values()
        ]
        others = [
            each for each in self._initial_specs or serving if (each.name, each.version) != (spec.name, spec.version)
        ]
        threads = share_cpus([spec, *others], self._cpus)[0].settings.threads
        extensions, options = self.extensions, self._options
        environment = ModelEnvironment(self.environments)

        def create_worker(version: ModelVersion, worker_spec: ModelSpec) -> Worker:
            if (factory := extensions.worker_factories.get(spec.runtime)) is not None:
                return factory(worker_spec, version.scheduler.context_of)
            settings = replace(worker_spec.settings, threads=threads)
            return ProcessWorker(replace(worker_spec, settings=settings), self.arena, self._reaper, environment)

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
        return ModelVersion(spec, services, owner)

    def _on_switch(self) -> None:
        for listener in self.extensions.switch_listeners:
            listener()

    def _on_task_done(self, task: asyncio.Task[Any]) -> None:
        self._tasks.discard(task)
        if not task.cancelled() and not isinstance(error := task.exception(), Error | None):
            logger.error("internal error", exc_info=error)


def _as_lines(reasons: Mapping[str, str]) -> str:
    return "".join(f"\n  {name}: {reason}" for name, reason in reasons.items())
