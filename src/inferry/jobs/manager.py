"""Accepts jobs, and submits them to their models as background requests, which yield to all other requests.

Invariants:
- A job is on disk before it is acknowledged, and its outcome is on disk before any client sees it.
- The store is used on only one thread, so its calls run in the order in which they are made.
- A job that is not in `_active` and has not ended is `queued` on disk.
"""

import asyncio
import concurrent.futures
import contextlib
import dataclasses
import functools
import os
import time
from collections.abc import Callable, Coroutine
from pathlib import Path
from typing import TYPE_CHECKING, Any, TypeVar

from inferry.core.errors import Error, NotFound, Unavailable, Unsupported, show
from inferry.core.failure import Failure
from inferry.core.jobs import MAX_WAIT_S, JobForm, JobStatus, check_job_id, public_id, stored_id
from inferry.core.logs import logger
from inferry.core.request import BACKGROUND, Request, Response, is_control
from inferry.engine.engine import Engine
from inferry.engine.requests.pending import PendingRequest, PendingResponse
from inferry.engine.snapshot import VersionSnapshot

if TYPE_CHECKING:
    from inferry.jobs.store import JobStore, QueuedJob

_T = TypeVar("_T")

TTL_S = 7 * 24 * 3600.0
MAX_BYTES = 4 << 30
#: These limits bound the jobs of one model that are in memory at one time.
_MAX_ACTIVE, _MAX_ACTIVE_BYTES = 256, 64 << 20
_RETRY_S = 0.5
_MAX_SWEEP_S = 60.0


@dataclasses.dataclass
class _ActiveJob:
    """A job that has been read from the store, and whose outcome has not been saved yet."""

    model: str
    id: str
    size: int
    pending: PendingResponse | None = None
    withdrawn: bool = False

    @property
    def is_waiting(self) -> bool:
        pending = self.pending
        return pending is None or (isinstance(pending, PendingRequest) and pending.owner.is_queued(pending))

    def withdraw(self) -> None:
        self.withdrawn = True
        if self.pending is not None:
            self.pending.cancel()


class JobManager:
    """Stores, runs, reports and cancels the jobs of all models. An `owner` is the name of a team."""

    def __init__(
        self, engine: Engine, state_dir: Path | None, ttl_s: float = TTL_S, max_bytes: int = MAX_BYTES
    ) -> None:
        self._engine = engine
        self._path = state_dir / "jobs.sqlite" if state_dir and max_bytes else None
        self._ttl_s = ttl_s
        self._max_bytes = max_bytes
        self._thread = concurrent.futures.ThreadPoolExecutor(1, "inferry-jobs")
        self._store: JobStore | None = None
        #: The models that may have queued jobs. This is `None` until the store has been queried.
        self._models_with_jobs: set[str] | None = None
        self._active: dict[int, _ActiveJob] = {}
        self._outcomes: dict[int, Response | Failure | None] = {}
        self._watchers: dict[tuple[str, str], set[asyncio.Future[None]]] = {}
        self._changes: set[asyncio.Task[JobStatus]] = set()
        self._retry_at: dict[str, float] = {}
        self._wake = asyncio.Event()
        self._runner: asyncio.Task[None] | None = None
        self._stopping = False
        engine.extensions.switch_listeners.append(lambda _: self._wake.set())

    def resume(self) -> None:
        """Resume the jobs that an earlier run of the server has left."""
        if self._path is not None and os.path.exists(self._path):  # noqa: PTH110
            self._start()

    async def put(
        self, name: str, version: str, id: str, form: JobForm, request: Request, owner: str = ""
    ) -> JobStatus:
        """Store a job. The request is validated now, so that the client does not learn of a mistake only later."""
        id = stored_id(owner, check_job_id(id))
        if request.tensor_extensions is not None:
            raise Unsupported("a job can use neither shared memory nor classification")
        try:
            await self._engine.acquire(name, version)
            await self._engine.validate(name, version, request)
        except Error:
            if not await self.exists(name, id):  # An existing job may have been accepted by an earlier model.
                raise
        request.parameters = {key: value for key, value in (request.parameters or {}).items() if not is_control(key)}

        async def store() -> JobStatus:
            await self._with_store(lambda store: store.put(name, id, version, form, request, time.time() - self._ttl_s))
            if self._models_with_jobs is not None:
                self._models_with_jobs.add(name)
            self._start()
            return await self.get(name, id)

        return await self._run_shielded(store())

    async def exists(self, name: str, id: str, owner: str = "") -> bool:
        with contextlib.suppress(Error):
            return bool(await self._find(name, stored_id(owner, id)))
        return False

    async def get(self, name: str, id: str, wait_s: float = 0, owner: str = "") -> JobStatus:
        """Return a job's status. Wait up to `wait_s` for the job to end, but not past the start of a shutdown."""
        id = stored_id(owner, id)
        loop, deadline = asyncio.get_running_loop(), time.monotonic() + min(wait_s, MAX_WAIT_S)
        while True:
            watchers = self._watchers.setdefault((name, id), set())
            watchers.add(changed := loop.create_future())
            try:
                status = (await self._find(name, id))[1]
                if status.ended or self._stopping or (left := deadline - time.monotonic()) <= 0:
                    return status
                await asyncio.wait([changed], timeout=left)
            finally:
                watchers.discard(changed)
                if not watchers:
                    del self._watchers[name, id]

    async def cancel(self, name: str, id: str, owner: str = "") -> JobStatus:
        """Cancel a job, unless it has already ended."""
        id = stored_id(owner, id)

        async def cancel() -> JobStatus:
            number, _ = await self._find(name, id)
            await self._with_store(lambda store: store.cancel(number))
            if number in self._active:
                self._active[number].withdraw()
            self._notify(name, id)
            return await self.get(name, id)

        return await self._run_shielded(cancel())

    async def purge(self, name: str, id: str, owner: str = "") -> JobStatus:
        """Remove a job, cancelling it if it has not ended. Return its last state, without its result."""
        id = stored_id(owner, id)

        async def purge() -> JobStatus:
            number, status = await self._find(name, id)
            await self._with_store(lambda store: store.purge(number))
            if number in self._active:
                self._active[number].withdraw()
            self._notify(name, id)
            return JobStatus(
                status.id, status.state if status.ended else "cancelled", status.form, failure=status.failure
            )

        return await self._run_shielded(purge())

    def stop(self) -> None:
        """Start no more jobs. Those that have not started wait on disk for the next run."""
        self._stopping = True
        for active in self._active.values():
            if active.is_waiting:
                active.withdraw()
        for key in list(self._watchers):
            self._notify(*key)
        self._wake.set()

    async def drain(self) -> None:
        """After `stop`, wait until the jobs that were running have ended and are stored."""
        while self._changes:
            await asyncio.wait(self._changes)
        if self._runner is not None:
            await asyncio.wait([self._runner])

    def close(self) -> None:
        self._thread.shutdown(cancel_futures=True)
        if self._store is not None:
            self._store.close()

    def _run_shielded(self, change: Coroutine[Any, Any, JobStatus]) -> asyncio.Future[JobStatus]:
        """Run a change in a task that continues if the client disconnects. A shutdown waits for the task."""
        self._changes.add(task := self._engine.spawn(change))
        task.add_done_callback(self._changes.discard)
        return asyncio.shield(task)

    async def _find(self, name: str, id: str) -> tuple[int, JobStatus]:
        found = None
        if self._store is not None or self._path is None or os.path.exists(self._path):  # noqa: PTH110
            found = await self._with_store(lambda store: store.get(name, id, time.time() - self._ttl_s))
            if self._runner is None:  # Another server has created and released the store since this one started.
                self._start()
        if found is None:
            kept = f"one that has ended is kept for {self._ttl_s:g} s"
            why = "the server's --state-dir holds no jobs at all" if self._store is None else kept
            raise NotFound(f"model {show(name)} has no job {show(public_id(id))}; {why}")
        number, status = found
        if not status.ended and number in self._active:
            active = self._active[number]
            # A withdrawn or rejected job has left the engine's queue without running, and will be queued on disk again.
            is_requeued = active.withdrawn or (number in self._outcomes and self._outcomes[number] is None)
            status.state = "queued" if is_requeued or active.is_waiting else "running"
        return found

    def _with_store(self, operation: Callable[["JobStore"], _T]) -> asyncio.Future[_T]:
        def run() -> _T:
            if self._path is None:
                remedy = "give it a state_dir" if self._max_bytes else "its --max-jobs-mb is 0"
                raise Unsupported(f"this server keeps no jobs; {remedy}")
            if self._store is None:
                from inferry.jobs.store import JobStore  # Most servers never need SQLite.

                self._store = JobStore(self._path, self._max_bytes)
                logger.info("jobs are kept in %s", self._path)
            return operation(self._store)

        return asyncio.get_running_loop().run_in_executor(self._thread, run)

    def _start(self) -> None:
        if self._runner is None:
            self._runner = self._engine.spawn(self._run())
        self._wake.set()

    async def _run(self) -> None:
        sweep_every, swept_at, last_error = min(self._ttl_s / 2, _MAX_SWEEP_S), time.monotonic(), ""
        while self._active or not self._stopping:
            self._wake.clear()
            self._withdraw_from_unready_models()
            try:
                await self._save_outcomes()
                if time.monotonic() - swept_at >= sweep_every:
                    swept_at, loaded = time.monotonic(), set(self._engine.names)
                    await self._with_store(functools.partial(_expire, time.time() - self._ttl_s, loaded))
                if self._models_with_jobs is None:
                    self._models_with_jobs = set()
                    self._models_with_jobs |= await self._with_store(lambda store: store.waiting_models())
                for name in list(self._models_with_jobs):
                    await self._submit_jobs(name)
                last_error = ""
            except Error as error:  # The disk may be full, for example. Outcomes wait in memory until it has room.
                self._models_with_jobs = None
                if last_error != (last_error := str(error)):
                    logger.error("%s", last_error)
                if self._stopping:
                    return
                await asyncio.sleep(_RETRY_S)
                continue
            with contextlib.suppress(TimeoutError):
                async with asyncio.timeout(_RETRY_S if self._models_with_jobs else sweep_every):
                    if self._active or not self._stopping:
                        await self._wake.wait()

    def _withdraw_from_unready_models(self) -> None:
        """Withdraw the waiting jobs of models that are not ready, so that they do not delay an unload."""
        unready = {name for name in {each.model for each in self._active.values()} if self._ready_version(name) is None}
        for active in self._active.values():
            if active.model in unready and active.is_waiting:
                active.withdraw()

    def _ready_version(self, name: str) -> VersionSnapshot | None:
        with contextlib.suppress(Error):
            return version if (version := self._engine.snapshot_version(name, "")).description else None
        return None

    async def _save_outcomes(self) -> None:
        """Save all the outcomes since the last call, in one transaction."""
        if outcomes := dict(self._outcomes):
            await self._with_store(lambda store: store.finish(outcomes))
        for number, outcome in outcomes.items():
            del self._outcomes[number]
            active = self._active.pop(number)
            self._notify(active.model, active.id)
            if outcome is None and self._models_with_jobs is not None:
                self._models_with_jobs.add(active.model)

    async def _submit_jobs(self, name: str) -> None:
        if self._stopping:
            return
        if (version := self._ready_version(name)) is None:
            self._load_if_jobs_wait(name)
            return
        current = {number: active for number, active in self._active.items() if active.model == name}
        room, repeatable = _max_active_jobs(version) - len(current), version.spec.settings.repeatable
        free = _MAX_ACTIVE_BYTES - sum(active.size for active in current.values())
        if room <= 0 or free <= 0 or time.monotonic() < self._retry_at.get(name, 0):
            return
        assert self._models_with_jobs is not None
        self._models_with_jobs.discard(name)  # Do this first, so that a job that arrives during the query is not lost.
        jobs = None
        try:
            jobs = await self._with_store(lambda store: store.next(name, set(current), room, free, mark=not repeatable))
        finally:
            if jobs != []:
                self._models_with_jobs.add(name)
        for job in jobs:
            self._active[job.number] = _ActiveJob(name, job.id, job.request.size)
            self._engine.spawn(self._run_job(job, self._active[job.number]))

    def _load_if_jobs_wait(self, name: str) -> None:
        """Start the load of a model that is loaded on demand. Its end wakes the runner."""
        engine = self._engine
        if engine.loader is not None and engine.serves(name) and not engine.is_loaded(name):
            with contextlib.suppress(Unavailable):
                engine.loader.begin(name)

    async def _run_job(self, job: "QueuedJob", active: _ActiveJob) -> None:
        outcome: Response | Failure | None = None
        job.request.rank = BACKGROUND
        try:
            if not (active.withdrawn or self._stopping) and self._engine.serves(active.model):
                active.pending = self._engine.infer(active.model, job.version, job.request)
                outcome = await active.pending
        except asyncio.CancelledError:
            if not active.withdrawn:
                raise
        except Error as error:
            if type(error) is Unavailable:  # The job has not run, and will be retried.
                self._retry_at[active.model] = time.monotonic() + _RETRY_S
            else:
                outcome = Failure.of(error)
        self._outcomes[job.number] = outcome
        self._wake.set()

    def _notify(self, name: str, id: str) -> None:
        for changed in self._watchers.get((name, id), ()):
            if not changed.done():
                changed.set_result(None)


def _max_active_jobs(version: VersionSnapshot) -> int:
    """Allow enough jobs to keep all batches full, but if a crash would fail them, only as many as can run at once."""
    assert version.description is not None
    signature = version.description.main
    at_once = max(len(version.active_workers), 1) * max(signature.max_batch_size, 16 if signature.is_async else 1)
    return min(max(2 * at_once, 32) if version.spec.settings.repeatable else at_once, _MAX_ACTIVE)


def _expire(before: float, loaded: set[str], store: "JobStore") -> None:
    store.expire(before, loaded)
