"""Rolls a swap back if the new version turns out to be broken before it has answered any request.

The new version takes all traffic. The previous one stays loaded for a few seconds, and can be loaded again after that.

- A repeatable request that meets a model error or a crash is run on the previous version. If it succeeds there, its
  client gets that answer and the swap is rolled back. If it fails there too, the request was at fault.
- Any other request gets its error, and the swap is rolled back.
"""

import asyncio
import contextlib
from collections.abc import Coroutine, Sequence
from typing import Any, Protocol

from inferry.core.errors import Error
from inferry.engine.call import Call
from inferry.engine.version import ModelVersion


class Swap(Protocol):
    """The way back to the previous version."""

    async def load_previous(self) -> ModelVersion:
        """The previous version, once it can take requests. Raises `LoadError`, and then ends the probation."""

    def keep_new(self) -> None: ...

    def roll_back(self, cause: str) -> None: ...

    def spawn(self, work: Coroutine[Any, Any, None]) -> asyncio.Task[None]: ...


class Probation:
    """The schedulers of the new versions report to it, and so does that of a previous one while it retries a call."""

    def __init__(self, swap: Swap, versions: Sequence[ModelVersion], previous_number: str) -> None:
        self._swap = swap
        self._previous_number = previous_number
        self._versions = versions
        #: The calls that are run again on the previous version, each with the error that it met on the new one.
        self._retries: dict[Call, Error] = {}
        self._fallback: ModelVersion | None = None
        self._has_answered = self._is_rejected = self._is_over = False
        for version in versions:
            version.scheduler.probation = self

    @property
    def is_deciding(self) -> bool:
        """Whether the previous version is in use."""
        return self._is_rejected or any(not call.ended for call in self._retries)

    def end(self) -> None:
        """The new versions stay, or something else has taken their place."""
        self._is_over = True
        for version in (*self._versions, self._fallback):
            if version is not None and version.scheduler.probation is self:
                version.scheduler.probation = None
        self._pause(False)

    def answered(self, call: Call) -> None:
        if (error := self._retries.pop(call, None)) is not None:
            self._reject(str(error))
        elif self._is_on_new_version(call) and call.form.rows:  # With no rows, the model may not have run at all.
            self._has_answered = True
            self._keep_if_proven()

    def began_answering(self, call: Call) -> None:
        """A stream's first chunk shows that the previous version works. A new one must also finish the stream."""
        if call in self._retries:
            self.answered(call)

    def failed(self, call: Call, error: Error, *, is_models_fault: bool) -> None:
        """Ends the call, now or after it has been run again."""
        if call in self._retries:
            self._give_up(call)
        elif not (is_models_fault and self._counts(call)):
            call.end(error)
        elif self._may_repeat(call):
            self._retries[call] = error
            self._swap.spawn(self._retry(call))
        else:
            self._reject(str(error))
            call.end(error)

    def would_retry(self, call: Call) -> bool:
        return self._counts(call) and self._may_repeat(call)

    def cannot_serve(self, cause: str) -> bool:
        """A new version has no worker left. Says whether its requests will go to the previous one."""
        if not self._has_answered:
            self._reject(cause)
        return self._is_rejected and not self._is_over

    def _counts(self, call: Call) -> bool:
        if call.deaths > 1 and self._may_repeat(call):  # It has killed a worker of the previous version too.
            return False
        return self._is_on_new_version(call) and (self._is_rejected or not self._has_answered)

    def _is_on_new_version(self, call: Call) -> bool:
        return call.counted and any(call.owner is version.scheduler for version in self._versions)

    def _may_repeat(self, call: Call) -> bool:
        is_committed = call.seat is not None or (call.stream is not None and call.stream.committed)
        # A client that has asked for the new version by its number must not get an answer from another.
        is_tied = call.version not in ("", self._previous_number)
        return not (is_committed or is_tied) and all(each.spec.settings.repeatable for each in self._versions)

    async def _retry(self, call: Call) -> None:
        is_queued = False
        try:
            with contextlib.suppress(Error):  # The previous version does not load, or takes no such request.
                if not self._is_over:
                    self._fallback = await self._swap.load_previous()
                is_queued = self._queue_on_fallback(call)
        finally:
            if not is_queued:
                self._give_up(call)

    def _queue_on_fallback(self, call: Call) -> bool:
        if (fallback := self._fallback) is None or call.ended:
            return False
        if not fallback.spec.settings.repeatable:
            self._reject(str(self._retries[call]))
            return False
        if not self._is_over:
            fallback.scheduler.probation = self
        fallback.take_over(call)
        return True

    def _give_up(self, call: Call) -> None:
        call.end(self._retries.pop(call))
        self._keep_if_proven()

    def _keep_if_proven(self) -> None:
        if self._has_answered and not (self.is_deciding or self._is_over):
            self._swap.keep_new()

    def _reject(self, cause: str) -> None:
        if not (self._is_rejected or self._is_over):
            self._is_rejected = True
            self._pause(True)
            self._swap.spawn(self._roll_back(cause))

    async def _roll_back(self, cause: str) -> None:
        if not self._is_over:
            self._fallback = await self._swap.load_previous()
        if self._is_over or self._fallback is None:
            return
        # The new versions go on reporting, so that the calls which are still running there are retried too.
        self._is_over = True
        if self._fallback.scheduler.probation is self:
            self._fallback.scheduler.probation = None
        self._swap.roll_back(cause)
        for version in self._versions:
            version.hand_over_to(self._fallback)
        self._pause(False)

    def _pause(self, is_paused: bool) -> None:
        """While the previous version loads, requests wait for it, rather than fail on the new one."""
        for version in self._versions:
            version.scheduler.is_paused = is_paused
            version.scheduler.dispatch_soon()
