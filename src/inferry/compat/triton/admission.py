"""Triton's schedulers as an admission policy: priority levels, queue policies, sequences and the response cache."""

import functools
import secrets
from collections.abc import Mapping
from typing import Any

from msgspec.structs import replace

from inferry.compat.triton import warmup
from inferry.compat.triton.response_cache import ResponseCache
from inferry.compat.triton.sequences import SequenceScheduler
from inferry.core.errors import ErrorTag, InvalidInput, Unsupported, show
from inferry.core.request import Request, Response
from inferry.core.settings import ModelSpec
from inferry.core.signature import Description
from inferry.core.tensors import RawTensor
from inferry.engine.pool.worker_state import WorkerState
from inferry.engine.requests.admission import (
    LOWEST_PRIORITY,
    AdmissionPolicy,
    read_queue_controls,
    require_unsigned,
    to_seconds,
)
from inferry.engine.requests.pending import PendingRequest
from inferry.engine.requests.validation import RequestInfo
from inferry.engine.scheduling.request_queues import QueuePolicy
from inferry.engine.scheduling.scheduler import Scheduler
from inferry.protocols.plugin import ACROSS_REPLICAS

_NO_QUEUE_POLICY = {
    "timeout_action": "REJECT",
    "default_timeout_microseconds": 0,
    "allow_timeout_override": False,
    "max_queue_size": 0,
}


class TritonAdmissionPolicy(AdmissionPolicy):
    """Admits requests as the model's configuration says. `cache` is `None` unless the model uses the cache."""

    def __init__(
        self,
        spec: ModelSpec,
        description: Description,
        scheduler: Scheduler,
        cache: ResponseCache | None,
        is_replica: bool,
    ) -> None:
        super().__init__(spec, description, scheduler)
        config = description.config or {}
        self._spec, self._description, self._cache, self._is_replica = spec, description, cache, is_replica
        self._batching = config.get("dynamic_batching", {})
        self._sequences = SequenceScheduler(spec, config, scheduler) if "sequence_batching" in config else None
        self._cache_namespace = secrets.token_bytes(16)
        self.admits_directly = not (cache or self._sequences) and self._queue_policy(0, 0) == QueuePolicy()
        self.has_warmup = bool(config.get("model_warmup"))

    def admit(self, request: Request, inputs: Mapping[str, RawTensor], info: RequestInfo) -> PendingRequest:
        if self._is_replica and self._sequences is not None:
            raise Unsupported(f"model {show(self._spec.name)} keeps sequences, {ACROSS_REPLICAS}")
        parameters = request.parameters
        controls = read_queue_controls(parameters) | _read_sequence_controls(parameters) if parameters else {}
        if self._sequences is not None:
            pending = self._sequences.submit(request, dict(inputs), info, controls)
        else:
            policy = self._queue_policy(controls.get("priority", 0), controls.get("timeout", 0))
            submit = self.scheduler.submit if self._cache is None else self._submit_through_cache
            pending = submit(request, inputs, info, policy)
        if info.separate and (controls or info.options):
            pending.parameters = info.options | controls
        return pending

    @property
    def has_open_sequences(self) -> bool:
        return self._sequences is not None and bool(self._sequences.live)

    def holds_sequence_of(self, request: Request) -> bool:
        return self._sequences is not None and self._sequences.is_open((request.parameters or {}).get("sequence_id"))

    def lacks_sequence_of(self, request: Request) -> bool:
        if self._sequences is None or not request.parameters or request.parameters.get("sequence_start"):
            return False
        return not self.holds_sequence_of(request)

    def shorten_sequences(self) -> None:
        if self._sequences is not None:
            self._sequences.shorten_idle_timeout()

    def close_sequences(self) -> None:
        if self._sequences is not None:
            self._sequences.close()

    def on_workers_changed(self) -> None:
        if self._sequences is not None:
            self._sequences.update_workers()

    def on_labels_changed(self) -> None:
        self._cache_namespace = secrets.token_bytes(16)

    async def warm_up(self, worker: WorkerState) -> None:
        await warmup.run_samples(self.scheduler, worker, self._spec, self._description)

    def _submit_through_cache(
        self, request: Request, inputs: Mapping[str, RawTensor], info: RequestInfo, policy: QueuePolicy
    ) -> PendingRequest:
        assert self._cache is not None
        key = self._cache.key(self._cache_namespace, inputs, info)
        if (cached := self._cache.get(key)) is None:
            pending = self.scheduler.submit(request, inputs, info, policy)
            pending.on_end = functools.partial(self._store_in_cache, key)
        else:
            pending = self.scheduler.create(request, inputs, info)
            pending.end(replace(cached, id=request.id))
        return pending

    def _store_in_cache(self, key: bytes, pending: PendingRequest) -> None:
        if self._cache is not None and isinstance(pending.outcome, Response):
            self.scheduler.statistics.cache_misses += 1
            self._cache.put(key, pending.outcome)

    def _queue_policy(self, priority: int, microseconds: int) -> QueuePolicy:
        default_level = self._batching.get("default_priority_level", 0)
        level = priority if 0 < priority <= self._batching.get("priority_levels", 0) else default_level
        policy = self._batching.get("priority_queue_policy", {}).get(str(level))
        policy = policy or self._batching.get("default_queue_policy", _NO_QUEUE_POLICY)
        timeout = policy["default_timeout_microseconds"]
        if policy["allow_timeout_override"] and microseconds:
            timeout = min(timeout or microseconds, microseconds)
        # Ranks are even, so that a demoted request can go behind its own level and still before the next level.
        rank = 2 * (min(level, LOWEST_PRIORITY) - min(default_level, LOWEST_PRIORITY))
        return QueuePolicy(rank, to_seconds(timeout), policy["timeout_action"] == "DELAY", policy["max_queue_size"])


def _read_sequence_controls(parameters: Mapping[str, Any]) -> dict[str, Any]:
    controls = {}
    if id := parameters.get("sequence_id"):
        controls["sequence_id"] = id if isinstance(id, str) else require_unsigned("sequence_id", id)
    for name in ("sequence_start", "sequence_end"):
        if type(value := parameters.get(name, False)) is not bool:
            raise InvalidInput(f"parameter {name!r}: expected true or false, got {show(value)}").tagged(
                ErrorTag.OPTIONS
            )
        if value:
            controls[name] = True
    return controls
