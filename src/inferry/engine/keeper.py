"""Keeps one of a version's workers running. To those who manage a server, this is the worker."""

import asyncio
import contextlib
import time
from typing import Literal, Protocol, TypeAlias

from inferry.core.descriptors import budget
from inferry.core.errors import LoadError
from inferry.core.logs import Named, logger
from inferry.core.settings import ModelSpec
from inferry.core.worker import Worker, WorkerDied
from inferry.engine.scheduler import Scheduler
from inferry.engine.seat import Seat

#: loading -> ready -> draining -> stopped. A death leads back to loading, and too many of them to failed, from
#: which it tries again by itself. Nothing leads on from stopped.
WorkerState: TypeAlias = Literal["loading", "ready", "draining", "stopped", "failed"]

#: Deaths in a row that no request explains, before a worker counts as failed.
_DEATHS_TO_FAIL = 3
#: A worker that lived this long was healthy, even if it never got a request.
_HEALTHY_S = 10.0
_FIRST_BACKOFF_S = 0.5
_MAX_BACKOFF_S = 30.0
_CLOSE_TIMEOUT_S = 30.0


class Home(Protocol):
    """The version that a keeper works for."""

    spec: ModelSpec
    scheduler: Scheduler

    @property
    def staff(self) -> "list[Keeper]": ...

    def new_seat(self, place: int) -> Seat: ...

    async def load(self, seat: Seat) -> None:
        """Start its worker and warm it up. Raises `LoadError` or `WorkerDied`."""

    async def is_superseded(self) -> bool:
        """Whether its files have changed, and another version has taken over. Raises `LoadError` if none can."""

    def changed(self, keeper: "Keeper") -> None: ...


class Keeper:
    def __init__(self, home: Home, id: int, place: int, restarts: int = 0, *, given: Worker | None = None) -> None:
        """A worker that is `given` has come by itself, and is not replaced."""
        self._given = given
        self._given_has_served = False
        self.id = id
        self.place = place
        self.restarts = restarts
        #: Why it has failed, until a worker next loads.
        self.failure: str | None = None
        #: Set once it has loaded or failed.
        self.tried = asyncio.Event()
        self.seat: Seat | None = None
        self.leaving = False
        self._home = home
        self._task: asyncio.Task[None] | None = None
        self._stopping: asyncio.Task[None] | None = None
        self._stopped = False

    @property
    def state(self) -> WorkerState:
        if self._stopped or self.leaving:
            return "stopped" if self._stopped else "draining"
        return "ready" if self.seat is not None and self.seat.open else "failed" if self.failure else "loading"

    @property
    def is_staying(self) -> bool:
        return not (self._stopped or self.leaving)

    def start(self) -> None:
        self._task = asyncio.create_task(self._keep())

    def stop(self) -> asyncio.Task[None]:
        """Let the worker finish what it holds, and close its model. The last one also finishes what is queued."""
        if self._stopping is None:
            self.leaving = True
            self._stopping = asyncio.create_task(self._stop())
        return self._stopping

    async def kill(self) -> None:
        if self._task is not None:
            self._task.cancel()
            await asyncio.wait([self._task])
        self._stopped = True
        self.tried.set()

    async def _stop(self) -> None:
        scheduler = self._home.scheduler
        await scheduler.wait_until(lambda: self._home.staff or not scheduler.has_callers)
        if (seat := self.seat) is not None and seat.open:
            scheduler.close(seat)
            await scheduler.wait_until(lambda: not seat.has_callers)
            seat.worker.stop()
            with contextlib.suppress(TimeoutError):
                async with asyncio.timeout(_CLOSE_TIMEOUT_S):
                    await seat.worker.ended()
        await self.kill()
        self._home.changed(self)

    def _is_wanted(self) -> bool:
        """One that is leaving is still replaced, if requests would otherwise be left with no worker."""
        if self._given is not None:
            return not self._given_has_served
        return not self.leaving or (self._home.scheduler.has_waiting and not self._home.staff)

    async def _keep(self) -> None:
        """A worker is replaced at once at first, and then with growing pauses."""
        name = Named(self._home.spec.name)
        deaths, backoff = 0, _FIRST_BACKOFF_S
        while self._is_wanted():
            try:
                if self.tried.is_set() and await self._home.is_superseded():
                    break
                ending, explained, healthy = await self._serve()
                if not self._is_wanted():
                    break
                if healthy:
                    deaths, backoff = 0, _FIRST_BACKOFF_S
                deaths += not explained
                reason, failing = f"its worker {ending}", deaths >= _DEATHS_TO_FAIL
            except WorkerDied as error:
                deaths += 1
                reason, failing = f"its worker {error}", deaths >= _DEATHS_TO_FAIL or not self.tried.is_set()
            except LoadError as error:
                reason, failing = str(error), True
                if backoff == _FIRST_BACKOFF_S and (notes := getattr(error, "__notes__", ())):
                    logger.error("model %s raised while loading:\n%s", name, notes[0].rstrip())
            if not failing:
                logger.warning("model %s: %s; starting another", name, reason)
                continue
            if reason != self.failure:
                logger.error("model %s failed: %s", name, reason)
            self.failure = reason
            self._report()
            await asyncio.sleep(backoff)
            backoff = min(2 * backoff, _MAX_BACKOFF_S)
        self._stopped = True
        self._report()

    async def _serve(self) -> tuple[str, bool, bool]:
        """One worker's life: how it ended, whether a request may have been the cause, and whether it was healthy."""
        home, scheduler = self._home, self._home.scheduler
        await budget.make_room_for_worker()
        self.restarts += self.tried.is_set()
        scheduler.statistics.restarts += self.tried.is_set()
        seat = self.seat = home.new_seat(self.place) if self._given is None else Seat(self._given)
        self._given_has_served = True
        try:
            await home.load(seat)
            self.failure, loaded_at = None, time.monotonic()
            scheduler.open(seat)
            self._report()
            ending = await seat.worker.ended()
            return (
                ending,
                scheduler.detach(seat, ending),
                seat.has_answered or time.monotonic() - loaded_at > _HEALTHY_S,
            )
        finally:
            seat.worker.kill()
            scheduler.close(seat)
            if seat.relay is not None:
                seat.relay.close()
            ending = await seat.worker.ended()
            self.seat = None
            if seat in scheduler.seats:
                scheduler.detach(seat, ending)

    def _report(self) -> None:
        self.tried.set()
        self._home.changed(self)
