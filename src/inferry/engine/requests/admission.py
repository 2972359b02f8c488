"""The extension point that decides how a validated request waits for a worker, with its default behaviour."""

from collections.abc import Callable, Mapping
from typing import Any, TypeAlias

from inferry.core.errors import ErrorTag, InvalidInput, show
from inferry.core.request import Request
from inferry.core.settings import ModelSpec
from inferry.core.signature import Description
from inferry.core.tensors import RawTensor
from inferry.engine.pool.worker_state import WorkerState
from inferry.engine.requests.pending import PendingRequest
from inferry.engine.requests.validation import RequestInfo
from inferry.engine.scheduling.request_queues import QueuePolicy
from inferry.engine.scheduling.scheduler import Scheduler

LOWEST_PRIORITY = 2**31


class AdmissionPolicy:
    """Queues each request according to its `priority` and `timeout` parameters.

    A subclass may instead answer a request from a cache, or tie related requests (a sequence) to one worker. The
    methods after `admit` exist for such policies, and do nothing here.
    """

    #: Whether a request without parameters may skip `admit` and go straight to the scheduler.
    admits_directly = True
    has_warmup = False

    def __init__(self, spec: ModelSpec, description: Description, scheduler: Scheduler) -> None:
        """A policy is created when a worker has described the model. It may raise `LoadError`."""
        self.scheduler = scheduler

    def admit(self, request: Request, inputs: Mapping[str, RawTensor], info: RequestInfo) -> PendingRequest:
        controls = read_queue_controls(request.parameters or {})
        # Priority 1 is the most urgent, and a request without a priority comes after all that have one.
        priority = controls.get("priority", 0)
        rank = priority and min(priority, LOWEST_PRIORITY) - LOWEST_PRIORITY - 1
        policy = QueuePolicy(rank, to_seconds(controls.get("timeout", 0)))
        pending = self.scheduler.submit(request, inputs, info, policy)
        if info.separate:
            pending.parameters = info.options | controls
        return pending

    @property
    def has_open_sequences(self) -> bool:
        return False

    def holds_sequence_of(self, request: Request) -> bool:
        return False

    def lacks_sequence_of(self, request: Request) -> bool:
        """Return whether the request continues a sequence that may be open in a version which has been replaced."""
        return False

    def shorten_sequences(self) -> None:
        """Clients can no longer reach the version, so an idle sequence should end soon."""

    def close_sequences(self) -> None:
        """No more requests will be admitted, so each sequence ends with the requests that it has."""

    def on_workers_changed(self) -> None:
        """A worker has become ready or has ended."""

    def on_labels_changed(self) -> None:
        """The model's thresholds or label names have changed, so stored responses are out of date."""

    async def warm_up(self, worker: WorkerState) -> None:
        """Run the policy's own warm-up requests on a new worker, if `has_warmup`. Raises `LoadError` if one fails."""


AdmissionPolicyFactory: TypeAlias = Callable[[ModelSpec, Description, Scheduler], AdmissionPolicy]


def read_queue_controls(parameters: Mapping[str, Any]) -> dict[str, Any]:
    return {name: require_unsigned(name, parameters[name]) for name in ("priority", "timeout") if name in parameters}


def require_unsigned(name: str, value: object) -> int:
    if type(value) is not int or not 0 <= value < 2**64:
        expected = "a whole number of microseconds" if name == "timeout" else "a whole number that is not negative"
        raise InvalidInput(f"parameter {name!r}: expected {expected}, got {show(value)}").tagged(ErrorTag.OPTIONS)
    return value


def to_seconds(microseconds: int) -> float | None:
    return min(microseconds / 1e6, 1e9) or None
