"""Rolls a swap back if the new version proves to be broken before it has answered any request.

The new version takes all traffic. If a request meets a model error or a crash there:
- A repeatable request is retried on the previous version. If it succeeds, its client gets that response and the swap
  is rolled back. If it fails there too, the request was at fault.
- Any other request gets its error, and the swap is rolled back.
"""

import asyncio
import contextlib
from collections.abc import Coroutine, Sequence
from typing import Any, Protocol

from inferry.core.errors import Error
from inferry.engine.models.version import ModelVersion
from inferry.engine.requests.pending import PendingRequest


class Swap(Protocol):
    """What a probation can do with the previous version. `Standby` implements it and documents the methods."""

    async def load_previous(self) -> ModelVersion: ...

    def keep_new(self) -> None: ...

    def roll_back(self, cause: str) -> None: ...

    def spawn(self, work: Coroutine[Any, Any, None]) -> asyncio.Task[None]: ...


class Probation:
    """Observes the schedulers of the new versions, and that of the previous version while it retries a request."""

    def __init__(self, swap: Swap, new_versions: Sequence[ModelVersion], previous_number: str) -> None:
        self._swap = swap
        self._new_versions = new_versions
        self._previous_number = previous_number
        #: The requests that are being retried on the previous version, each with its error from the new one.
        self._retries: dict[PendingRequest, Error] = {}
        self._previous: ModelVersion | None = None
        self._has_succeeded = self._is_rejected = self._is_over = False
        for version in new_versions:
            version.scheduler.probation = self

    @property
    def needs_previous(self) -> bool:
        return self._is_rejected or any(not pending.ended for pending in self._retries)

    def end(self) -> None:
        """End the probation without a rollback."""
        self._is_over = True
        for version in (*self._new_versions, self._previous):
            if version is not None and version.scheduler.probation is self:
                version.scheduler.probation = None
        self._pause_new_versions(False)

    def on_success(self, pending: PendingRequest) -> None:
        if (error := self._retries.pop(pending, None)) is not None:
            self._reject(str(error))
        elif self._is_on_new_version(pending) and pending.info.rows:  # Without rows, the model may not have run.
            self._has_succeeded = True
            self._keep_if_proven()

    def on_chunk(self, pending: PendingRequest) -> None:
        """One chunk shows that the previous version works. The new version must finish a whole stream."""
        if pending in self._retries:
            self.on_success(pending)

    def on_failure(self, pending: PendingRequest, error: Error, *, is_models_fault: bool) -> None:
        """End the request, either now or after a retry."""
        if pending in self._retries:
            self._give_up(pending)
        elif not (is_models_fault and self._counts_against_new_version(pending)):
            pending.end(error)
        elif self._may_retry(pending):
            self._retries[pending] = error
            self._swap.spawn(self._retry(pending))
        else:
            self._reject(str(error))
            pending.end(error)

    def on_no_workers(self, cause: str) -> bool:
        """Handle the failure of a new version's last worker. Return whether its requests go to the previous version."""
        if not self._has_succeeded:
            self._reject(cause)
        return self._is_rejected and not self._is_over

    def would_retry(self, pending: PendingRequest) -> bool:
        return self._counts_against_new_version(pending) and self._may_retry(pending)

    def _counts_against_new_version(self, pending: PendingRequest) -> bool:
        if pending.crash_count > 1 and self._may_retry(pending):  # The request has crashed the previous version too.
            return False
        return self._is_on_new_version(pending) and (self._is_rejected or not self._has_succeeded)

    def _is_on_new_version(self, pending: PendingRequest) -> bool:
        return not pending.is_warmup and any(pending.owner is version.scheduler for version in self._new_versions)

    def _may_retry(self, pending: PendingRequest) -> bool:
        # A client that has asked for the new version by its number must not get a response from another.
        names_new_version = pending.version not in ("", self._previous_number)
        is_tied = names_new_version or pending.is_committed or pending.worker_id is not None
        return not is_tied and all(version.spec.settings.repeatable for version in self._new_versions)

    async def _retry(self, pending: PendingRequest) -> None:
        is_queued = False
        try:
            with contextlib.suppress(Error):  # The previous version may not load, or may not accept this request.
                if not self._is_over:
                    self._previous = await self._swap.load_previous()
                is_queued = self._queue_on_previous(pending)
        finally:
            if not is_queued:
                self._give_up(pending)

    def _queue_on_previous(self, pending: PendingRequest) -> bool:
        if (previous := self._previous) is None or pending.ended:
            return False
        if not previous.spec.settings.repeatable:
            self._reject(str(self._retries[pending]))
            return False
        if not self._is_over:
            previous.scheduler.probation = self
        previous.processor.take_over(pending)
        return True

    def _give_up(self, pending: PendingRequest) -> None:
        pending.end(self._retries.pop(pending))
        self._keep_if_proven()

    def _keep_if_proven(self) -> None:
        if self._has_succeeded and not (self.needs_previous or self._is_over):
            self._swap.keep_new()

    def _reject(self, cause: str) -> None:
        if not (self._is_rejected or self._is_over):
            self._is_rejected = True
            self._pause_new_versions(True)
            self._swap.spawn(self._roll_back(cause))

    async def _roll_back(self, cause: str) -> None:
        if not self._is_over:
            self._previous = await self._swap.load_previous()
        if self._is_over or self._previous is None:
            return
        # The new versions stay observed, so that the requests which are still running there are retried too.
        self._is_over = True
        if self._previous.scheduler.probation is self:
            self._previous.scheduler.probation = None
        self._swap.roll_back(cause)
        for version in self._new_versions:
            version.hand_over_to(self._previous)
        self._pause_new_versions(False)

    def _pause_new_versions(self, is_paused: bool) -> None:
        """While the previous version loads, requests wait for it instead of failing on the new one."""
        for version in self._new_versions:
            version.scheduler.dispatcher.set_paused(is_paused)
