"""One served version of a model: takes its requests, and keeps its workers alive."""

import asyncio
import contextlib
import functools
import logging
import time
from collections.abc import Callable

import msgspec
from msgspec.structs import replace

from inferry.core.errors import Interrupted, InvalidInput, LoadError, Unavailable, show
from inferry.core.link import Served
from inferry.core.request import Request, Response
from inferry.core.settings import ModelSpec
from inferry.core.signature import Description, Signature
from inferry.core.tensors import RawTensor, byte_size
from inferry.core.worker import Ask, Event, Worker, WorkerDied
from inferry.engine import media
from inferry.engine.call import Call
from inferry.engine.checks import Checker, Form
from inferry.engine.relay import Peers, Relay
from inferry.engine.scheduler import Scheduler
from inferry.engine.seat import Seat
from inferry.engine.stream import Single, Stream

logger = logging.getLogger("inferry")

#: Deaths in a row that no request explains, before a worker's place counts as failing.
_DEATHS_TO_FAIL = 3
#: A worker that lived this long was healthy, even if it never got a request.
_HEALTHY_S = 10.0
#: How long a version with no worker still reports ready.
_VACANCY_S = 5.0
_FIRST_BACKOFF_S = 0.5
_MAX_BACKOFF_S = 30.0
_CLOSE_TIMEOUT_S = 30.0
_STOPPING = "the server is stopping"


class ModelVersion:
    """Ready from its first load until every worker's place is failing, and again when one recovers.

    While a worker is merely being replaced the version still takes requests, which wait and are then served.
    """

    def __init__(
        self, spec: ModelSpec, make_worker: Callable[[ModelSpec], Worker], peers: Peers, fetcher: media.Fetcher
    ) -> None:
        self.spec = spec
        #: Why requests are refused, or `None` while the version is ready.
        self.not_ready: str | None = "it is loading"
        self._make_worker = make_worker
        self._peers = peers
        self._fetcher = fetcher
        self._scheduler = Scheduler(spec)
        self._description: Description | None = None
        self._checkers: dict[str, Checker] = {}
        #: The checker of the commonest request, which then needs no choosing.
        self._plain: Checker | None = None
        #: For what a `stream` method reads after its start.
        self._piece_checker: Checker | None = None
        self._tried = [asyncio.Event() for _ in range(spec.settings.workers)]
        self._keepers: list[asyncio.Task[None]] = []
        self._failing: set[int] = set()
        self._vacated_at = 0.0
        self._stopping = False

    @property
    def description(self) -> Description:
        self._require_ready()
        assert self._description is not None
        return self._description

    @property
    def is_ready(self) -> bool:
        """For probes. If a replacement is slow to load, balancers had better send their requests elsewhere."""
        vacant = not self._scheduler.seats and time.monotonic() - self._vacated_at > _VACANCY_S
        return self.not_ready is None and not vacant

    @property
    def served(self) -> Served:
        return Served(self.spec.version, self.description)

    def submit(self, request: Request) -> Call | asyncio.Task[Response]:
        """Check and queue a plain call. Whatever this raises, the request has not run."""
        if self._plain is not None and not request.parameters and self.not_ready is None:
            inputs, form = self._plain.check(request)
            return self._scheduler.submit(request, inputs, form, None)
        checker = self._checkers[self.description.choose(request.parameters, streamed=False).method]
        inputs, form = checker.check(request)
        if not checker.media:
            return self._queue(request, inputs, form)

        async def with_media() -> Response:
            return await self._queue(request, await self._resolve(inputs, checker), form)

        return asyncio.create_task(with_media())

    async def open(self, request: Request) -> Stream | Single:
        """Check and queue a streamed call. The request to a `stream` method may hold its first piece of input."""
        signature = self.description.choose(request.parameters, streamed=True)
        if signature.method == "predict":
            return Single(self.submit(request))
        first = None
        if signature.streamed is not None and (name := signature.streamed.name) in request.inputs:
            first = Request({name: request.inputs[name]})
            request = replace(request, inputs={key: tensor for key, tensor in request.inputs.items() if key != name})
        checker = self._checkers[signature.method]
        inputs, form = checker.check(request)
        call = self._queue(request, await self._resolve(inputs, checker), form)
        stream = Stream(call, None if signature.streamed is None else self._accept_piece)
        try:
            if first is not None:
                await stream.send(first)
        except BaseException:
            stream.close()
            raise
        return stream

    async def start(self) -> None:
        """Start the workers, and wait until each has loaded or failed once."""
        self._keepers = [asyncio.create_task(self._keep(place, event)) for place, event in enumerate(self._tried)]
        await self.wait_until_tried()

    async def wait_until_tried(self) -> None:
        for event in self._tried:
            await event.wait()

    async def finish_accepted(self) -> None:
        await self._scheduler.finish_accepted()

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
        self._scheduler.fail_waiting(Unavailable("the server stopped before this request was run"))
        self._scheduler.fail_running(Interrupted("the server stopped before this request was answered"))
        for keeper in self._keepers:
            keeper.cancel()
        await asyncio.gather(*self._keepers, return_exceptions=True)

    def _require_ready(self) -> None:
        if self.not_ready is not None:
            raise Unavailable(f"model {show(self.spec.name)} is not ready: {self.not_ready}")

    def _queue(self, request: Request, inputs: dict[str, RawTensor], form: Form) -> Call:
        self._require_ready()  # It may have stopped being so during a download.
        if self._checkers[form.method].media:
            form = replace(form, size=sum(map(byte_size, inputs.values())))
        timeout = _queue_timeout((request.parameters or {}).get("timeout", 0))
        return self._scheduler.submit(request, inputs, form, timeout)

    async def _resolve(self, inputs: dict[str, RawTensor], checker: Checker) -> dict[str, RawTensor]:
        if checker.media:
            inputs, urls = media.decode(inputs, checker.media)
            if urls:
                await asyncio.create_task(media.download(inputs, urls, self._fetcher))
        return inputs

    async def _accept_piece(self, request: Request) -> dict[str, RawTensor]:
        checker = self._piece_checker
        assert checker is not None
        return await self._resolve(checker.check(Request(request.inputs))[0], checker)

    def _on_event(self, seat: Seat, event: Event) -> None:
        if isinstance(event, Ask):
            seat.relay = seat.relay or Relay(self.spec.name, seat, self._peers)
            seat.relay.asked(event)
        else:
            self._scheduler.heard(seat, event)

    async def _keep(self, place: int, tried: asyncio.Event) -> None:
        """Keep one worker running, replacing it at once at first, and then with growing pauses."""
        deaths, backoff = 0, _FIRST_BACKOFF_S
        while not self._stopping or self._scheduler.has_waiting:
            seat = Seat(self._make_worker(replace(self.spec, place=place)))
            try:
                await self._load(seat)
                self._failing.discard(place)
                tried.set()
                loaded_at = time.monotonic()
                self._scheduler.attach(seat)
                ending = await seat.worker.ended()
                explained, self._vacated_at = self._scheduler.detach(seat, ending), time.monotonic()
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
                if seat.relay is not None:
                    seat.relay.close()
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
                description = await seat.worker.start(
                    functools.partial(self._scheduler.answered, seat), functools.partial(self._on_event, seat)
                )
        except TimeoutError:
            raise LoadError(f"its worker did not load the model within {limit:g} s (load_timeout_s)") from None
        if msgspec.msgpack.encode(description) != msgspec.msgpack.encode(self._description):
            if self._scheduler.seats:
                raise LoadError("its files have changed, and give another signature than its other workers serve")
            self._scheduler.fail_waiting(Unavailable(f"the signature of model {show(self.spec.name)} has changed"))
            self._adopt(description)
        if not self._stopping:
            if len(self._failing) == self.spec.settings.workers:
                logger.info("model %s has recovered", show(self.spec.name))
            self.not_ready = None

    def _adopt(self, description: Description) -> None:
        self._description = description
        self._checkers = {method: Checker(signature) for method, signature in description.signatures.items()}
        plain = self._checkers.get("predict")
        self._plain = None if plain is None or plain.media else plain
        if (stream := description.signatures.get("stream")) is not None and stream.streamed is not None:
            self._piece_checker = Checker(Signature("predict", (stream.streamed,), ()))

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
