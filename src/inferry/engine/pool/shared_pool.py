"""Decides which model versions share worker processes, and which process each one gets."""

import time
from collections.abc import Callable

from msgspec.structs import replace

from inferry.core.logs import Named, logger
from inferry.core.settings import ModelSpec
from inferry.engine.pool.orphan_reaper import OrphanReaper
from inferry.engine.pool.shared_process import SharedProcess, SharedWorker
from inferry.ipc.shared_memory import Arena
from inferry.runtimes.registry import TABULAR_RUNTIMES

_RUNTIMES = (*TABULAR_RUNTIMES, "onnx")
_MAX_DEFAULT_PROCESSES, _MEMORY_PER_PROCESS = 8, 1 << 30
#: The replacement of a process that was lost sooner than this starts after a delay, which doubles each time.
_HEALTHY_S = 10.0
_FIRST_BACKOFF_S, _MAX_BACKOFF_S = 0.1, 5.0


def default_process_count(cpus: int, memory_bytes: int) -> int:
    """Allow a process for every two CPUs, as long as their libraries take only a small part of the memory."""
    return max(min(cpus // 2, memory_bytes // _MEMORY_PER_PROCESS, _MAX_DEFAULT_PROCESSES), 1)


class SharedPool:
    """Up to `limit` shared processes. Each of the first versions gets a new process, and later ones the emptiest."""

    def __init__(self, arena: Arena, reaper: OrphanReaper, limit: int) -> None:
        self.limit = limit
        #: This is called with the names of the models whose process has died, before they are loaded again.
        self.on_models_lost: Callable[[list[str]], None] = lambda _: None
        self._arena, self._reaper = arena, reaper
        self._processes: list[SharedProcess] = []
        #: These two sets hold the names and numbers of versions.
        self._isolated: set[tuple[str, str]] = set()
        self._killed_while_running: set[tuple[str, str]] = set()
        self._next_backoff_s = self._start_after = 0.0

    @property
    def has_room_for_process(self) -> bool:
        """Whether the next version would start a new process."""
        self._processes = [process for process in self._processes if process.accepts_workers]
        return len(self._processes) < self.limit

    def accepts(self, spec: ModelSpec) -> bool:
        """Return whether a version may share. It must be repeatable, since another's crash makes its requests rerun."""
        settings = spec.settings
        return (
            self.limit > 0
            and spec.runtime in _RUNTIMES
            and spec.is_plain_data
            and settings.repeatable
            and settings.device in (None, "cpu")
            and not (settings.isolated or settings.workers > 1 or settings.threads or spec.is_shadow)
            and not (spec.config or {}).get("instance_group")
            and (spec.name, spec.version) not in self._isolated
        )

    def create_worker(
        self, spec: ModelSpec, count_threads: Callable[[], int], has_requests: Callable[[], bool]
    ) -> SharedWorker:
        """`count_threads` is called only if a process has to be started."""
        if self.has_room_for_process:
            delay_s = max(self._start_after - time.monotonic(), 0)
            self._processes.append(SharedProcess(self, self._arena, self._reaper, count_threads(), delay_s))
        process = min(self._processes, key=lambda each: len(each.workers))
        settings = replace(spec.settings, threads=process.threads)
        return process.add(replace(spec, settings=settings, is_shared=True), has_requests)

    # These two methods implement `ProcessOwner`.

    def isolate(self, spec: ModelSpec, reason: str = "") -> None:
        """Give this version a worker of its own from now on."""
        self._isolated.add((spec.name, spec.version))
        if reason:
            logger.warning("model %s gets a worker of its own, since %s", Named(spec.name), reason)

    def on_process_lost(self, process: SharedProcess, ending: str, suspect: SharedWorker | None) -> None:
        """Handle the death of a process that still has versions. `suspect` is the one that it was running."""
        names, now = [worker.spec.name for worker in process.workers.values()], time.monotonic()
        models = f"model {names[0]}" if len(names) == 1 else f"{len(names)} models"
        logger.warning("the shared worker of %s %s; starting another", models, ending)
        if now - process.created_at > _HEALTHY_S:
            self._next_backoff_s = 0.0
        self._start_after = now + self._next_backoff_s
        self._next_backoff_s = min(max(2 * self._next_backoff_s, _FIRST_BACKOFF_S), _MAX_BACKOFF_S)
        if suspect is not None:
            key = (suspect.spec.name, suspect.spec.version)
            # SIGKILL comes from outside, so the version that happened to be running is blamed only the second time.
            if ending.endswith("SIGKILL") and key not in self._killed_while_running:
                self._killed_while_running.add(key)
            else:
                self.isolate(suspect.spec, f"a shared worker {ending} while running it")
        self.on_models_lost(names)
