"""One version of a model: its workers, its scheduler, its request processor and its state.

Invariants:
- The version is ready from its first successful load until every worker has failed or been stopped. While a worker is
  only being replaced, requests are accepted and wait.
- All of its workers have the same description.
- Once it has a successor, it starts no more workers, and its queued requests move to that successor.
"""

import asyncio
import contextlib
import dataclasses
import functools
import time
from collections.abc import Callable, Coroutine, Iterator, Sequence
from typing import Any, Protocol

from msgspec.structs import replace

from inferry.core.errors import Error, Interrupted, LoadError, Unavailable, show
from inferry.core.logs import Named, logger
from inferry.core.request import Request
from inferry.core.settings import ModelSpec, Settings
from inferry.core.signature import Execution
from inferry.engine.environments import ModelEnvironment
from inferry.engine.models.version_state import VersionState, VersionStatus
from inferry.engine.models.warmup import warm_up
from inferry.engine.pool.nested_calls import NestedCallHandler, NestedCallServices
from inferry.engine.pool.supervisor import WorkerStatus, WorkerSupervisor
from inferry.engine.pool.worker import Worker, WorkerDied
from inferry.engine.pool.worker_state import WorkerState
from inferry.engine.requests import request_log
from inferry.engine.requests.admission import AdmissionPolicy, AdmissionPolicyFactory
from inferry.engine.requests.media import Fetcher
from inferry.engine.requests.offload import Offload
from inferry.engine.requests.processor import RequestProcessor
from inferry.engine.scheduling.scheduler import Observer, Scheduler
from inferry.ipc.messages import Event, ExecutionChanged, FatalExit, Health, Log, MetricUpdate, NestedCall

#: How long a version without an open worker still reports ready to probes.
_READY_WITHOUT_WORKER_S = 5.0
#: How long a version that has just loaded is kept for the request that it was loaded for.
_FIRST_REQUEST_S = 1.0
#: This is less than the 30 s after which Kubernetes kills a pod by default.
DRAIN_TIMEOUT_S = 25.0


@dataclasses.dataclass(frozen=True)
class VersionServices:
    """What the engine provides to a version."""

    create_worker: Callable[["ModelVersion", ModelSpec], Worker]
    #: Returns the workers that have newly attached for a remote version.
    find_remote_workers: Callable[["ModelVersion"], list[Worker]]
    create_admission_policy: AdmissionPolicyFactory
    nested_calls: NestedCallServices
    fetcher: Fetcher
    offload: Offload
    worker_ids: Iterator[int]
    observers: Sequence[Observer] = ()
    debug: bool = False
    #: Whether the front and the workers have only one CPU between them.
    shares_cpu: bool = False
    logs_requests: bool = False
    #: How long streams may continue once their version or their worker has begun to drain.
    drain_timeout_s: float = DRAIN_TIMEOUT_S
    environment: ModelEnvironment = dataclasses.field(default_factory=ModelEnvironment)


class VersionOwner(Protocol):
    """What a version needs from its model. `Handover` implements and documents the methods."""

    async def require_consistent_files(self, version: "ModelVersion") -> None: ...

    async def find_successor(self, version: "ModelVersion") -> "ModelVersion | None": ...

    def find_sequence_holder(self, request: Request) -> "ModelVersion | None": ...


class ModelVersion:
    """Runs one version of a model. A swap creates a new version beside it, and never changes this one."""

    def __init__(self, spec: ModelSpec, services: VersionServices, owner: VersionOwner) -> None:
        self.spec = spec
        self.environment = services.environment
        self.status = VersionStatus(spec.name)
        #: What has replaced `Description.execution` since the load, if anything has.
        self.changed_execution: Execution | None = None
        self.scheduler = Scheduler(spec, services.observers, debug=services.debug, shares_cpu=services.shares_cpu)
        self.processor = RequestProcessor(
            spec,
            self.status,
            self.scheduler,
            services.fetcher,
            services.offload,
            logs_requests=services.logs_requests,
            find_sequence_holder=self._find_sequence_holder,
            on_admitted=self._on_admitted,
        )
        #: A remote version starts no workers. It uses those that attach to it, for as long as they stay.
        self.is_remote = spec.runtime == "remote"
        self.supervisors = [
            WorkerSupervisor(self, next(services.worker_ids), index)
            for index in range(0 if self.is_remote else spec.settings.workers)
        ]
        self.has_been_ready = False
        #: If the version shares its traffic with others, this chooses one for a request that names no version.
        self.route: Callable[[Request], ModelVersion] | None = None
        self._services, self._owner = services, owner
        self._state_without_workers = VersionState.NO_RUNNER if self.is_remote else VersionState.NO_WORKERS
        self._admission: AdmissionPolicy | None = None
        self._successor: ModelVersion | None = None
        self._drain_timer: asyncio.TimerHandle | None = None

    @property
    def is_stopping(self) -> bool:
        return self.status.state is VersionState.STOPPING

    @property
    def passes_probe(self) -> bool:
        """This is stricter than `status.is_ready`: while a replacement is slow to load, traffic should go elsewhere."""
        scheduler, is_ready = self.scheduler, self._services.nested_calls.is_ready
        return (
            self.status.is_ready
            and all(state.is_healthy for state in scheduler.workers.values())
            and all(is_ready(*dependency) for dependency in self.spec.dependencies)
            and (
                scheduler.has_open_worker
                or time.monotonic() - scheduler.last_worker_closed_at <= _READY_WITHOUT_WORKER_S
            )
        )

    @property
    def restarting_at(self) -> float:
        """The last time that the version's requests had to wait for a worker to load, which may be now."""
        is_loading = any(supervisor.status is WorkerStatus.LOADING for supervisor in self.supervisors)
        is_restarting = is_loading and not self.scheduler.has_open_worker
        return time.monotonic() if is_restarting else self.scheduler.first_worker_opened_at

    @property
    def is_idle(self) -> bool:
        """Whether the version has no work in hand. One that has just loaded is about to get its first request."""
        scheduler, has_sequences = self.scheduler, self._admission is not None and self._admission.has_open_sequences
        is_new = time.monotonic() - scheduler.first_worker_opened_at < _FIRST_REQUEST_S
        is_expecting = is_new and scheduler.last_dispatched_at <= scheduler.first_worker_opened_at
        return not (is_expecting or has_sequences or scheduler.has_clients or self.processor.preparing)

    @property
    def shares_worker(self) -> bool:
        return any(each.current is not None and each.current.shared is not None for each in self.supervisors)

    @property
    def active_supervisors(self) -> list[WorkerSupervisor]:
        """The supervisors that have not been told to stop."""
        return [supervisor for supervisor in self.supervisors if supervisor.is_active]

    async def start(self) -> None:
        """Start the workers, and wait until each has loaded or failed once."""
        for supervisor in self.supervisors:
            supervisor.start()
        if self.is_remote:
            self._attach_remote_workers()
        await self.wait_for_first_load()

    async def wait_for_first_load(self) -> None:
        for supervisor in list(self.supervisors):
            await supervisor.load_attempted.wait()

    def set_labels(self, settings: Settings) -> None:
        """Apply the thresholds and the renaming in `settings` from the next response on."""
        tables = {"thresholds": settings.thresholds, "rename": settings.rename}
        self.spec = replace(self.spec, settings=replace(self.spec.settings, **tables))
        self.processor.set_labels(settings)

    def use_files_of(self, copy: ModelSpec) -> None:
        """Start future workers from a copy of the version's files."""
        self.spec = replace(self.spec, file=copy.file, folder=copy.folder)

    def holds_sequence_of(self, request: Request) -> bool:
        return self._admission is not None and self._admission.holds_sequence_of(request)

    # Scaling.

    def attach(self, remote: Worker) -> None:
        supervisor = WorkerSupervisor(self, next(self._services.worker_ids), 0, remote=remote)
        self.supervisors = [*self.supervisors, supervisor]
        supervisor.start()

    async def add_worker(self, replacing: WorkerSupervisor | None = None) -> WorkerSupervisor:
        """Start a worker and wait until it is ready. It takes the id and index of `replacing`, or of a stopped one."""
        stopped = next((each for each in self.supervisors if each.status is WorkerStatus.STOPPED), None)
        if (old := replacing or stopped) is None:
            index = 1 + max(each.index for each in self.supervisors)
            supervisor = WorkerSupervisor(self, next(self._services.worker_ids), index)
        else:
            supervisor = WorkerSupervisor(self, old.id, old.index, old.restarts + 1)
        kept = (each for each in self.supervisors if each is not old or each.status is not WorkerStatus.STOPPED)
        self.supervisors = [*kept, supervisor]
        supervisor.start()
        await supervisor.load_attempted.wait()
        if supervisor.status is not WorkerStatus.READY:
            await supervisor.kill()
            self.on_worker_change(supervisor)
            raise LoadError(supervisor.failure or "the worker ended as soon as it had loaded")
        return supervisor

    def stop_worker(self, supervisor: WorkerSupervisor) -> asyncio.Task[None]:
        """Drain a worker and stop it. If it is the last one, new requests are refused from now on."""
        if self.active_supervisors == [supervisor] and not self.is_stopping:
            self.status.move_to(self._state_without_workers)
            self._close_sequences()

        def end_streams() -> None:
            own = [supervisor.current] if supervisor.current else []
            message = self._drain_message("its worker is being stopped")
            self.scheduler.end_streams(message, own if self.active_supervisors else None)

        timer = asyncio.get_running_loop().call_later(self._services.drain_timeout_s, end_streams)
        (stopping := supervisor.stop()).add_done_callback(lambda _: timer.cancel())
        return stopping

    def _attach_remote_workers(self) -> None:
        if self.is_stopping:
            return
        try:
            self.status.move_to(VersionState.NO_RUNNER)
            for worker in self._services.find_remote_workers(self):
                self.attach(worker)
        except Error as error:
            self.status.move_to(VersionState.FAILED, str(error))
            logger.error("model %s failed: %s", Named(self.spec.name), error)

    # Stopping.

    def begin_shutdown(self, reason: str) -> None:
        """Limit how long streams and idle sequences may continue, now that clients cannot reach the version."""
        if self._admission is not None:
            self._admission.shorten_sequences()
        self._start_drain_timer(reason)

    def hand_over_to(self, successor: "ModelVersion") -> None:
        """Move the queued requests to the version that has replaced this one, and start no more workers."""
        self._successor = successor
        self._move_queued_requests(successor)

    async def retire(self) -> None:
        """Finish all accepted requests and open sequences, and then stop. The version must be unreachable already."""
        try:
            self._start_drain_timer(f"version {self.spec.version} of model {show(self.spec.name)} is no longer served")
            while self.processor.preparing:
                await asyncio.wait(self.processor.preparing)
            await self.scheduler.wait_until(lambda: self._admission is None or not self._admission.has_open_sequences)
            await self.drain()
        finally:
            await self.kill()

    async def drain(self) -> None:
        """Refuse new requests, finish the accepted ones, and let the model close."""
        self.status.move_to(VersionState.STOPPING)
        self._close_sequences()
        if self.supervisors:
            await asyncio.wait([supervisor.stop() for supervisor in self.supervisors])

    async def kill(self) -> None:
        """Fail the remaining requests, and end the workers."""
        self.status.move_to(VersionState.STOPPING)
        if self._drain_timer is not None:
            self._drain_timer.cancel()
        self.scheduler.fail_queued(Unavailable("the server stopped before this request was run"))
        self.scheduler.fail_running(Interrupted("the server stopped before this request was answered"))
        await asyncio.gather(*(supervisor.kill() for supervisor in self.supervisors))

    def _start_drain_timer(self, reason: str) -> None:
        """Streams and sequences may never end by themselves, so they are ended after the drain timeout."""

        def end_streams() -> None:
            self.scheduler.end_streams(self._drain_message(reason))
            self._close_sequences()
            # The timer repeats because a connection that is still open can start another stream.
            self._drain_timer = asyncio.get_running_loop().call_later(1, end_streams)

        if self._drain_timer is None:
            self._drain_timer = asyncio.get_running_loop().call_later(self._services.drain_timeout_s, end_streams)

    def _drain_message(self, reason: str) -> str:
        return f"{reason}, and this stream did not end within {self._services.drain_timeout_s:g} s (--drain-timeout-s)"

    def _close_sequences(self) -> None:
        if self._admission is not None:
            self._admission.close_sequences()

    def _move_queued_requests(self, successor: "ModelVersion") -> None:
        """These requests have no partial response, so each is still answered by a single version."""
        while successor._successor is not None:
            successor = successor._successor
        name = show(self.spec.name)
        for pending in self.scheduler.take_queued():
            try:
                successor.processor.take_over(pending)
            except Error as error:
                pending.end(Unavailable(f"model {name} has changed since this request came: {error}"))
        self.scheduler.fail_queued(Unavailable(f"model {name} has been reloaded; start the sequence again"))

    # These four methods implement `SupervisedVersion`.

    def create_worker(self, index: int) -> Worker:
        return self._services.create_worker(self, replace(self.spec, worker_index=index))

    async def load_worker(self, state: WorkerState) -> None:
        """Start a worker and warm it up. Raises `LoadError` or `WorkerDied`."""
        scheduler, limit = self.scheduler, self.spec.settings.load_timeout_s
        if state.shared is not None:
            await state.shared.wait_for_turn()
        try:
            async with asyncio.timeout(min(limit, 1e9)):
                description = await state.worker.start(
                    functools.partial(scheduler.on_results, state), functools.partial(self._on_event, state)
                )
        except TimeoutError:
            state.worker.kill(is_hung=True)
            raise LoadError(f"its worker did not load the model within {limit:g} s (load_timeout_s)") from None
        if not self.is_remote:
            await self._owner.require_consistent_files(self)
        if not description.is_same_as(self.processor.loaded_description):
            if scheduler.workers:
                raise LoadError(f"a new worker gives another signature than those that serve: {description.main}")
            scheduler.fail_queued(Unavailable(f"the signature of model {show(self.spec.name)} has changed"))
            self._admission = self._services.create_admission_policy(self.spec, description, scheduler)
            self.processor.configure(description, self._admission, self.spec.settings)
        scheduler.add_worker(state)
        assert self._admission is not None
        if self.spec.settings.warmup or self._admission.has_warmup:
            await _unless_worker_dies(state.worker, warm_up(self._admission, state, self.spec, description))

    async def is_superseded(self) -> bool:
        """Return whether another version has taken over because the files changed. Raises `LoadError` if none can."""
        if self._successor is None:
            self._successor = await self._owner.find_successor(self)
        return self._successor is not None

    def on_worker_change(self, supervisor: WorkerSupervisor) -> None:
        """Update the version's state after a worker has become ready, failed or stopped."""
        if self._admission is not None:
            self._admission.on_workers_changed()
        if supervisor.status is WorkerStatus.READY:
            self.has_been_ready = True
            if not (self.status.is_ready or self.is_stopping):
                if supervisor.restarts and self.status.state is not VersionState.NO_WORKERS:
                    logger.info("model %s has recovered", Named(self.spec.name))
                self.status.move_to(VersionState.READY)
            return
        is_replaced = any(each.id == supervisor.id and each is not supervisor for each in self.supervisors)
        if supervisor.status is WorkerStatus.STOPPED and (is_replaced or self.is_remote):
            self.supervisors = [each for each in self.supervisors if each is not supervisor]
        if self._has_no_workers:
            self._on_no_workers(supervisor)

    @property
    def _has_no_workers(self) -> bool:
        return all(each.status is WorkerStatus.STOPPED or each.failure is not None for each in self.supervisors)

    def _on_no_workers(self, last: WorkerSupervisor) -> None:
        if self._successor is not None:
            self._move_queued_requests(self._successor)
            return
        failure = next((each.failure for each in (last, *self.supervisors) if each.status is WorkerStatus.FAILED), None)
        if failure and self.scheduler.probation is not None and self.scheduler.probation.on_no_workers(failure):
            return
        if not self.is_stopping:
            self.status.move_to(VersionState.FAILED if failure else self._state_without_workers, failure or "")
        cause = failure or last.failure or self._state_without_workers.value
        self.scheduler.fail_queued(Unavailable(f"model {show(self.spec.name)} is not ready: {cause}"))
        if self.is_remote and last.failure is None:
            self._attach_remote_workers()  # A worker that was refused for its different signature may serve now.

    def _find_sequence_holder(self, request: Request) -> RequestProcessor | None:
        if self._admission is None or not self._admission.lacks_sequence_of(request):
            return None
        holder = self._owner.find_sequence_holder(request)
        return None if holder is None else holder.processor

    def _on_admitted(self) -> None:
        """A request that was downloading its media may reach the queue after the last worker has gone."""
        if self._successor is not None and self._has_no_workers:
            self._move_queued_requests(self._successor)

    def _on_event(self, state: WorkerState, event: Event) -> None:
        services = self._services.nested_calls
        if isinstance(event, NestedCall):
            state.nested_calls = state.nested_calls or NestedCallHandler(self.spec.name, state, services)
            state.nested_calls.handle(event)
        elif isinstance(event, FatalExit):
            state.fatal_exit = event
        elif isinstance(event, Health):
            state.is_healthy = event.ready
        elif isinstance(event, ExecutionChanged):
            self.changed_execution = event.execution
        elif isinstance(event, Log):
            request_log.log_model_output(self.spec, event, state.find(event.during))
        elif isinstance(event, MetricUpdate):
            with contextlib.suppress(ValueError):  # The model already got this error when it created the metric.
                services.metrics.apply(event.change)
        else:
            self.scheduler.on_progress(state, event)


async def _unless_worker_dies(worker: Worker, warmup: Coroutine[Any, Any, None]) -> None:
    warming, ending = asyncio.create_task(warmup), asyncio.create_task(worker.ended())
    try:
        await asyncio.wait((warming, ending), return_when=asyncio.FIRST_COMPLETED)
        if not warming.done():
            raise WorkerDied(f"{ending.result()} while warming up")
        warming.result()
    finally:
        warming.cancel()
        ending.cancel()
