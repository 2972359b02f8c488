"""One served version of a model: takes its requests, and keeps its workers alive."""

import asyncio
import contextlib
import functools
import logging
import time
from collections.abc import Callable, Mapping
from typing import Any

import msgspec

from inferry.core.errors import InvalidInput, LoadError, Unavailable, show, suggest
from inferry.core.request import Request
from inferry.core.settings import ModelSpec
from inferry.core.signature import Description, Signature
from inferry.core.worker import Worker, WorkerDied
from inferry.engine.call import Call
from inferry.engine.checks import Checker
from inferry.engine.scheduler import Scheduler, Seat

logger = logging.getLogger("inferry")

#: Deaths in a row that no request explains, before a worker's place counts as failing.
_DEATHS_TO_FAIL = 3
#: A worker that lived this long was healthy, even if it never got a request.
_HEALTHY_S = 10.0
_FIRST_BACKOFF_S = 0.5
_MAX_BACKOFF_S = 30.0
_CLOSE_TIMEOUT_S = 30.0
_STOPPING = "the server is stopping"


class ModelVersion:
    """Ready from its first load until every worker's place is failing, and again when one recovers.

    While a worker is merely being replaced the version stays ready: requests wait, and are then served.
    """

    def __init__(self, spec: ModelSpec, make_worker: Callable[[ModelSpec], Worker]) -> None:
        self.spec = spec
        #: Why requests are refused, or `None` while the version is ready.
        self.not_ready: str | None = "it is loading"
        self._make_worker = make_worker
        self._scheduler = Scheduler(spec)
        self._description: Description | None = None
        self._checkers: dict[str, Checker] = {}
        self._keepers: list[asyncio.Task[None]] = []
        self._failing: set[int] = set()
        self._stopping = False

    @property
    def description(self) -> Description:
        if self.not_ready is not None or self._description is None:
            raise Unavailable(f"model {show(self.spec.name)} is not ready: {self.not_ready}")
        return self._description

    def signature(self, parameters: Mapping[str, Any] | None = None) -> Signature:
        """The signature of the method that a request with these parameters calls."""
        signatures = self.description.signatures
        method = parameters.get("method", "predict") if parameters else "predict"
        if not isinstance(method, str) or method not in signatures:
            raise InvalidInput(f"unknown method {show(method)}; {suggest(str(method), signatures)}")
        return signatures[method]

    def submit(self, request: Request) -> Call:
        """Check and queue a request. Whatever this raises, the request has not run."""
        parameters = request.parameters
        if not parameters and self.not_ready is None:
            inputs, form = self._checkers["predict"].check(request)
            return self._scheduler.submit(request, inputs, form, None)
        inputs, form = self._checkers[self.signature(parameters).method].check(request)
        return self._scheduler.submit(request, inputs, form, _queue_timeout((parameters or {}).get("timeout", 0)))

    async def start(self) -> None:
        """Start the workers, and wait until each has loaded or failed once."""
        tried = [asyncio.Event() for _ in range(self.spec.settings.workers)]
        self._keepers = [asyncio.create_task(self._keep(place, event)) for place, event in enumerate(tried)]
        for event in tried:
            await event.wait()

    async def drain(self) -> None:
        """Refuse new requests, finish the accepted ones, and let the model close."""
        self._stopping, self.not_ready = True, _STOPPING
        await self._scheduler.drain()
        workers = [seat.worker for seat in self._scheduler.seats]
        for worker in workers:
            worker.stop()
        with contextlib.suppress(TimeoutError):
            async with asyncio.timeout(_CLOSE_TIMEOUT_S):
                for worker in workers:
                    await worker.ended()

    async def kill(self) -> None:
        """Fail the requests that are left, and end the workers."""
        self._stopping, self.not_ready = True, _STOPPING
        error = Unavailable("the server stopped before this request was answered")
        self._scheduler.fail_waiting(error)
        self._scheduler.fail_running(error)
        for keeper in self._keepers:
            keeper.cancel()
        await asyncio.gather(*self._keepers, return_exceptions=True)

    async def _keep(self, place: int, tried: asyncio.Event) -> None:
        """Keep one worker running, replacing it at once at first, and then with growing pauses."""
        deaths, backoff = 0, _FIRST_BACKOFF_S
        while not self._stopping or self._scheduler.has_waiting:
            seat = Seat(self._make_worker(self.spec))
            try:
                await self._load(seat)
                self._failing.discard(place)
                tried.set()
                loaded_at = time.monotonic()
                self._scheduler.attach(seat)
                ending = await seat.worker.ended()
                explained = self._scheduler.detach(seat, ending)
                if self._stopping and not self._scheduler.has_waiting:
                    break
                if seat.has_answered or time.monotonic() - loaded_at > _HEALTHY_S:
                    deaths, backoff = 0, _FIRST_BACKOFF_S
                deaths += not explained
                reason, failing = f"its worker {ending}", deaths >= _DEATHS_TO_FAIL
            except WorkerDied as error:
                deaths += 1
                reason, failing = f"its worker {error}", deaths >= _DEATHS_TO_FAIL or not tried.is_set()
            except LoadError as error:
                reason, failing = str(error), True
                if backoff == _FIRST_BACKOFF_S and (notes := getattr(error, "__notes__", ())):
                    logger.error("model %s raised while loading:\n%s", show(self.spec.name), notes[0].rstrip())
            finally:
                seat.worker.kill()
                await seat.worker.ended()
                tried.set()
            if not failing:
                logger.warning("model %s: %s; starting another", show(self.spec.name), reason)
                continue
            self._fail(place, reason)
            await asyncio.sleep(backoff)
            backoff = min(2 * backoff, _MAX_BACKOFF_S)
        self._failing.add(place)  # It stays empty, so no request may be left to wait for it.

    async def _load(self, seat: Seat) -> None:
        limit = self.spec.settings.load_timeout_s
        try:
            async with asyncio.timeout(min(limit, 1e9)):
                description = await seat.worker.start(functools.partial(self._scheduler.answered, seat))
        except TimeoutError:
            raise LoadError(f"its worker did not load the model within {limit:g} s (load_timeout_s)") from None
        if msgspec.msgpack.encode(description) != msgspec.msgpack.encode(self._description):
            if self._scheduler.seats:
                raise LoadError("its files have changed, and give another signature than its other workers serve")
            self._scheduler.fail_waiting(Unavailable(f"the signature of model {show(self.spec.name)} has changed"))
            self._description = description
            self._checkers = {method: Checker(signature) for method, signature in description.signatures.items()}
        if not self._stopping:
            if len(self._failing) == self.spec.settings.workers:
                logger.info("model %s has recovered", show(self.spec.name))
            self.not_ready = None

    def _fail(self, place: int, reason: str) -> None:
        self._failing.add(place)
        if reason != self.not_ready:
            logger.error("model %s failed: %s", show(self.spec.name), reason)
        if len(self._failing) == self.spec.settings.workers:
            self.not_ready = reason
            self._scheduler.fail_waiting(Unavailable(f"model {show(self.spec.name)} is not ready: {reason}"))


def _queue_timeout(microseconds: object) -> float | None:
    if type(microseconds) is not int or not 0 <= microseconds < 2**64:
        raise InvalidInput(f"parameter 'timeout': expected a whole number of microseconds, got {show(microseconds)}")
    return min(microseconds / 1e6, 1e9) or None
