"""Creates the workers that run on this machine: in a shared process where that is safe, and otherwise in their own."""

from collections.abc import Callable, Sequence

from msgspec.structs import replace

from inferry.core.settings import ModelSpec
from inferry.engine.environments import Environments, ModelEnvironment
from inferry.engine.pool.cpus import threads_per_worker
from inferry.engine.pool.orphan_reaper import OrphanReaper
from inferry.engine.pool.process_worker import ProcessWorker
from inferry.engine.pool.shared_pool import SharedPool
from inferry.engine.pool.worker import Worker
from inferry.ipc.shared_memory import Arena


class LocalWorkers:
    """Chooses the kind of each worker, and its share of the CPUs."""

    def __init__(
        self,
        arena: Arena,
        reaper: OrphanReaper,
        environments: Environments,
        cpus: int,
        shared_processes: int,
        *,
        on_demand: bool,
    ) -> None:
        self.shared_pool = SharedPool(arena, reaper, shared_processes)
        self._environments = environments
        self._arena, self._reaper, self._cpus, self._on_demand = arena, reaper, cpus, on_demand

    def may_share(self, spec: ModelSpec) -> bool:
        return self.shared_pool.accepts(spec) and not self._environments.has_own(spec)

    def create(
        self,
        spec: ModelSpec,
        environment: ModelEnvironment,
        serving: Callable[[], Sequence[ModelSpec]],
        has_requests: Callable[[], bool],
    ) -> Worker:
        """`serving` returns the versions that divide the CPUs among them, including this one."""
        if self.may_share(spec):
            return self.shared_pool.create_worker(spec, lambda: self._count_threads(serving()), has_requests)
        settings = replace(spec.settings, threads=spec.settings.threads or self._count_threads(serving()))
        return ProcessWorker(replace(spec, settings=settings), self._arena, self._reaper, environment)

    def _count_threads(self, specs: Sequence[ModelSpec]) -> int:
        own = [spec for spec in specs if not self.may_share(spec)]
        sharing, limit = len(specs) - len(own), self.shared_pool.limit
        # On demand, the other shared processes will start later, and a process cannot change its threads.
        return threads_per_worker(own, self._cpus, limit if self._on_demand and sharing else min(sharing, limit))
