"""One served version of a model: has workers for its requests, and says whether it can take them."""

import asyncio
import contextlib
import functools
import itertools
import time
from collections.abc import Callable, Coroutine, Iterator
from typing import Any, Protocol

import msgspec
from msgspec.structs import replace

from inferry.core.errors import Error, Interrupted, LoadError, Unavailable, show
from inferry.core.logs import Named, logger
from inferry.core.request import Request
from inferry.core.settings import ModelSpec
from inferry.core.worker import Ask, Event, Health, Log, Measured, Quit, Worker, WorkerDied
from inferry.engine import journal, media
from inferry.engine.call import Call
from inferry.engine.ensemble_plan import steps_of
from inferry.engine.intake import Intake
from inferry.engine.keeper import Keeper
from inferry.engine.relay import Peers, Relay
from inferry.engine.seat import Seat
from inferry.engine.warmup import warm_up

#: How long a version with no worker still reports ready.
_VACANCY_S = 5.0
#: Below the 30 s after which Kubernetes kills a pod by default.
DRAIN_TIMEOUT_S = 25.0
_STOPPING = "the server is stopping"
_NO_WORKERS = "its workers have been stopped"
NO_RUNNER = "no runner is attached"


class Origin(Protocol):
    """Knows the files that a version was loaded from."""

    async def require_whole(self, version: "ModelVersion") -> None:
        """Raises `LoadError` if a worker that has just loaded may have read a mixture of old and new files."""

    async def successor(self, version: "ModelVersion") -> "ModelVersion | None":
        """`None` while its files are as they were. Otherwise the version that they now make, or `LoadError`.

        It is also `None` if the version has been moved to the last good copy of its files.
        """

    def holder_of(self, sequence_id: object) -> "ModelVersion | None":
        """The version that has been swapped out, and in which that sequence goes on."""


class ModelVersion(Intake):
    """Ready from its first load until every worker has failed or been stopped, and again when one recovers.

    While a worker is merely being replaced the version still takes requests, which wait and are then served.
    """

    def __init__(
        self,
        spec: ModelSpec,
        make_worker: Callable[[ModelSpec], Worker],
        peers: Peers,
        fetcher: media.Fetcher,
        origin: Origin | None = None,
        worker_ids: Iterator[int] | None = None,
    ) -> None:
        super().__init__(spec, fetcher)
        self._make_worker = make_worker
        self._peers = peers
        self._origin = origin
        self._worker_ids = worker_ids or itertools.count(1)
        #: A remote version starts no workers. It has those that dial in, for as long as they stay.
        self.is_remote = spec.runtime == "remote"
        self.runners: Callable[[], list[Worker]] = list
        self._vacant = NO_RUNNER if self.is_remote else _NO_WORKERS
        self.keepers = [
            Keeper(self, next(self._worker_ids), place)
            for place in range(0 if self.is_remote else spec.settings.workers)
        ]
        #: The version that runs this one's waiting requests, once no worker can be started for them here.
        self._heir: ModelVersion | None = None
        self.is_stopping = False
        #: Whether it has ever been ready.
        self.has_loaded = False
        #: How long its streams may go on once it, or one of their workers, has begun to drain.
        self.drain_timeout_s = DRAIN_TIMEOUT_S
        self._drain_timer: asyncio.TimerHandle | None = None

    @property
    def is_ready(self) -> bool:
        """For probes. If a replacement is slow to load, balancers had better send their requests elsewhere."""
        if self.not_ready is not None:
            return False
        if self.spec.config is not None and not (
            all(seat.healthy for seat in self.scheduler.seats)
            and all(self._peers.engine.is_ready(*step) for step in steps_of(self.spec))
        ):
            return False
        staffed = any(seat.open for seat in self.scheduler.seats)
        return staffed or time.monotonic() - self.scheduler.vacated_at <= _VACANCY_S

    @property
    def restarting_at(self) -> float:
        """The last moment at which its requests had to wait for a worker to load."""
        is_vacant = not any(seat.open for seat in self.scheduler.seats)
        is_loading = is_vacant and any(keeper.state == "loading" for keeper in self.keepers)
        return time.monotonic() if is_loading else self.scheduler.staffed_at

    @property
    def staff(self) -> list[Keeper]:
        """The workers that have not been told to stop."""
        return [keeper for keeper in self.keepers if keeper.is_staying]

    async def start(self) -> None:
        """Start the workers, and wait until each has loaded or failed once."""
        for keeper in self.keepers:
            keeper.start()
        if self.is_remote:
            self._seek_runners()
        await self.wait_until_tried()

    def take_on(self, runner: Worker) -> Keeper:
        self.keepers = [*self.keepers, keeper := Keeper(self, next(self._worker_ids), 0, given=runner)]
        keeper.start()
        return keeper

    def _seek_runners(self) -> None:
        try:
            self.not_ready = NO_RUNNER
            for runner in self.runners():
                self.take_on(runner)
        except Error as error:
            self.not_ready = str(error)
            logger.error("model %s failed: %s", Named(self.spec.name), error)

    async def wait_until_tried(self) -> None:
        for keeper in list(self.keepers):
            await keeper.tried.wait()

    async def hire(self, like: Keeper | None = None) -> Keeper:
        """One more worker, once it is ready. It takes the id and the place of `like`, or of one that has stopped."""
        like = like or next((keeper for keeper in self.keepers if keeper.state == "stopped"), None)
        if like is None:
            keeper = Keeper(self, next(self._worker_ids), 1 + max(each.place for each in self.keepers))
        else:
            keeper = Keeper(self, like.id, like.place, like.restarts + 1)
        self.keepers = [*(each for each in self.keepers if each is not like or each.state != "stopped"), keeper]
        keeper.start()
        await keeper.tried.wait()
        if keeper.state != "ready":
            await keeper.kill()
            self.changed(keeper)
            raise LoadError(keeper.failure or "the worker ended as soon as it had loaded")
        return keeper

    def dismiss(self, keeper: Keeper) -> asyncio.Task[None]:
        """Stop a worker once it has drained. With the last one, new requests are refused from now on."""
        if self.staff == [keeper] and not self.is_stopping:
            self.not_ready = self._vacant
            if self.sequences is not None:
                self.sequences.close()

        def end_streams() -> None:
            seats = None if not self.staff else [keeper.seat] if keeper.seat else []
            self.scheduler.end_streams(self._drain_message("its worker is being stopped"), seats)

        timer = asyncio.get_running_loop().call_later(self.drain_timeout_s, end_streams)
        (stopping := keeper.stop()).add_done_callback(lambda _: timer.cancel())
        return stopping

    def wind_down(self, reason: str) -> None:
        """Clients can no longer reach it, so nothing is to wait for long on a sequence that is idle."""
        if self.sequences is not None:
            self.sequences.hurry()
        self.limit_drain(reason)

    def limit_drain(self, reason: str) -> None:
        """Streams and sequences need never end, so they are ended `drain_timeout_s` from now."""

        def end_streams() -> None:
            self.scheduler.end_streams(self._drain_message(reason))
            if self.sequences is not None:
                self.sequences.close()
            # A connection that is still open may begin another.
            self._drain_timer = asyncio.get_running_loop().call_later(1, end_streams)

        if self._drain_timer is None:
            self._drain_timer = asyncio.get_running_loop().call_later(self.drain_timeout_s, end_streams)

    def _drain_message(self, reason: str) -> str:
        return f"{reason}, and this stream did not end within {self.drain_timeout_s:g} s (--drain-timeout-s)"

    def move_to(self, copy: ModelSpec) -> None:
        """Start its workers from a copy of its files from now on."""
        self.spec = replace(self.spec, file=copy.file, folder=copy.folder)

    def take_over(self, call: Call) -> None:
        """Queue a call that another version has accepted. Raises an `Error` if this one cannot answer it."""
        if call.version not in ("", self.spec.version):
            raise Unavailable(f"version {call.version} is no longer served")
        name = self.description.choose({"method": call.form.name}, streamed=True).name
        call.inputs, call.form = self._checkers[name].check(call.as_request())
        self.scheduler.adopt(call)

    def hand_over_to(self, heir: "ModelVersion") -> None:
        """Give its waiting calls to the version that has taken its place, and start no more workers."""
        self._heir = heir
        self._bequeath(heir)

    async def retire(self) -> None:
        """For a version that nobody can find any more: finish all that it has accepted, and end."""
        try:
            self.limit_drain(f"version {self.spec.version} of model {show(self.spec.name)} is no longer served")
            while self._fetching:
                await asyncio.wait(self._fetching)
            await self.scheduler.wait_until(lambda: self.sequences is None or not self.sequences.live)
            await self.drain()
        finally:
            await self.kill()

    async def drain(self) -> None:
        """Refuse new requests, finish the accepted ones, and let the model close."""
        self.is_stopping, self.not_ready = True, _STOPPING
        if self.sequences is not None:
            self.sequences.close()
        if self.keepers:
            await asyncio.wait([keeper.stop() for keeper in self.keepers])

    async def kill(self) -> None:
        """Fail the requests that are left, and end the workers."""
        self.is_stopping, self.not_ready = True, _STOPPING
        if self._drain_timer is not None:
            self._drain_timer.cancel()
        self.scheduler.fail_waiting(Unavailable("the server stopped before this request was run"))
        self.scheduler.fail_running(Interrupted("the server stopped before this request was answered"))
        await asyncio.gather(*(keeper.kill() for keeper in self.keepers))

    # What its keepers ask of it.

    def new_seat(self, place: int) -> Seat:
        return Seat(self._make_worker(replace(self.spec, place=place)))

    async def load(self, seat: Seat) -> None:
        limit = self.spec.settings.load_timeout_s
        try:
            async with asyncio.timeout(min(limit, 1e9)):
                description = await seat.worker.start(
                    functools.partial(self.scheduler.answered, seat), functools.partial(self._on_event, seat)
                )
        except TimeoutError:
            seat.worker.kill(is_hung=True)
            raise LoadError(f"its worker did not load the model within {limit:g} s (load_timeout_s)") from None
        if self._origin is not None and not self.is_remote:
            await self._origin.require_whole(self)
        if msgspec.msgpack.encode(description) != msgspec.msgpack.encode(self._loaded):
            if self.scheduler.seats:
                raise LoadError(f"a new worker gives another signature than those that serve: {description.main}")
            self.scheduler.fail_waiting(Unavailable(f"the signature of model {show(self.spec.name)} has changed"))
            self._adopt(description)
        self.scheduler.attach(seat)
        if self.spec.settings.warmup or (description.config or {}).get("model_warmup"):
            await _unless_it_ends(seat.worker, warm_up(self.scheduler, seat, self.spec, description))

    async def is_superseded(self) -> bool:
        if self._origin is not None and self._heir is None:
            self._heir = await self._origin.successor(self)
        return self._heir is not None

    def changed(self, keeper: Keeper) -> None:
        if self.sequences is not None:
            self.sequences.review()
        if keeper.state == "ready":
            self.has_loaded = True
            if self.not_ready is not None and not self.is_stopping:
                if keeper.restarts and self.not_ready != _NO_WORKERS:
                    logger.info("model %s has recovered", Named(self.spec.name))
                self.not_ready = None
            return
        replaced = any(each.id == keeper.id and each is not keeper for each in self.keepers)
        if keeper.state == "stopped" and (replaced or self.is_remote):
            self.keepers = [each for each in self.keepers if each is not keeper]
        if any(each.state != "stopped" and each.failure is None for each in self.keepers):
            return
        if self._heir is not None:
            self._bequeath(self._heir)
            return
        reason = next((each.failure for each in (keeper, *self.keepers) if each.state == "failed"), None)
        if reason and self.scheduler.probation is not None and self.scheduler.probation.cannot_serve(reason):
            return
        if not self.is_stopping:
            self.not_ready = reason or self._vacant
        cause = reason or keeper.failure or self._vacant
        self.scheduler.fail_waiting(Unavailable(f"model {show(self.spec.name)} is not ready: {cause}"))
        if self.is_remote and keeper.failure is None and not self.is_stopping:
            self._seek_runners()  # One that differed from those which have left may serve now.

    def _bequeath(self, heir: "ModelVersion") -> None:
        """No part of these requests has been answered, so each is still answered by one whole version."""
        while heir._heir is not None:
            heir = heir._heir
        for call in self.scheduler.take_waiting():
            try:
                heir.take_over(call)
            except Error as error:
                call.end(Unavailable(f"model {show(self.spec.name)} has changed since this request came: {error}"))
        self.scheduler.fail_waiting(
            Unavailable(f"model {show(self.spec.name)} has been reloaded; start the sequence again")
        )

    def _holder(self, request: Request) -> "ModelVersion | None":
        if self._origin is None or self.sequences is None or not request.parameters:
            return None
        id = request.parameters.get("sequence_id")
        return (
            None if request.parameters.get("sequence_start") or self.sequences.knows(id) else self._origin.holder_of(id)
        )

    def _queued(self) -> None:
        if self._heir is not None:
            self.changed(self.keepers[0])

    def _on_event(self, seat: Seat, event: Event) -> None:
        if isinstance(event, Ask):
            seat.relay = seat.relay or Relay(self.spec.name, seat, self._peers)
            seat.relay.asked(event)
        elif isinstance(event, Quit):
            seat.quit = event
        elif isinstance(event, Health):
            seat.healthy = event.ready
        elif isinstance(event, Log):
            journal.said(self.spec, event, seat.find(event.during))
        elif isinstance(event, Measured):
            with contextlib.suppress(ValueError):  # The model was told so when it made the metric.
                self._peers.engine.metrics.apply(event.change)
        else:
            self.scheduler.heard(seat, event)


async def _unless_it_ends(worker: Worker, warming: Coroutine[Any, Any, None]) -> None:
    work, ending = asyncio.create_task(warming), asyncio.create_task(worker.ended())
    try:
        await asyncio.wait((work, ending), return_when=asyncio.FIRST_COMPLETED)
        if not work.done():
            raise WorkerDied(f"{ending.result()} while warming up")
        work.result()
    finally:
        work.cancel()
        ending.cancel()
