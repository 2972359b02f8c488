"""The side of a version that takes requests: checks each, fetches its media, and queues it. It knows no worker."""

import abc
import asyncio
import functools
from typing import TypeAlias

from msgspec.structs import replace

from inferry.core.caller import Caller
from inferry.core.errors import Error, Unavailable, Unsupported, show
from inferry.core.link import Served
from inferry.core.logs import Named, logger
from inferry.core.request import WIRE_CONTROLS, Request, Response
from inferry.core.settings import ModelSpec, Settings
from inferry.core.signature import Description, Signature
from inferry.core.tensors import RawTensor, byte_size
from inferry.engine import journal, media
from inferry.engine.admission import Admission
from inferry.engine.cache import ResponseCache
from inferry.engine.call import Call
from inferry.engine.checks import SMALL_REQUEST_BYTES, Checker, Form
from inferry.engine.labels import Labels
from inferry.engine.scheduler import Scheduler
from inferry.engine.sequences import Sequences
from inferry.engine.stream import Single, Stream
from inferry.workers.offload import Offload

_Checked: TypeAlias = tuple[dict[str, RawTensor], Form]

ACROSS_REPLICAS = "which cannot work across replicas, since each request may reach another; use inferry serve"


class Intake(abc.ABC):
    def __init__(self, spec: ModelSpec, fetcher: media.Fetcher) -> None:
        self.spec = spec
        #: Why requests are refused, or `None` while the version is ready.
        self.not_ready: str | None = "it is loading"
        self.scheduler = Scheduler(spec)
        self.cache: ResponseCache | None = None
        self.offload: Offload | None = None
        self.logs_requests = False
        #: Whether a caller's next request may go to another server.
        self.is_replica = False
        self._admission: Admission | None = None
        self._fetcher = fetcher
        #: As the workers gave it, and as callers see it.
        self._loaded: Description | None = None
        self._description: Description | None = None
        self._checkers: dict[str, Checker] = {}
        #: The checker of the commonest request, which then needs no choosing.
        self._plain: Checker | None = None
        #: For what a `stream` method reads after its start.
        self._piece_checkers: dict[str, Checker] = {}
        #: The requests that were accepted, and that are still being checked or whose media are being fetched.
        self._fetching: set[asyncio.Future[None]] = set()

    @property
    def description(self) -> Description:
        self._require_ready()
        assert self._description is not None
        return self._description

    @property
    def served(self) -> Served:
        return Served(self.spec.version, self.description, repeatable=self.spec.settings.repeatable)

    @property
    def sequences(self) -> Sequences | None:
        return None if self._admission is None else self._admission.sequences

    def submit(self, request: Request) -> Call | asyncio.Task[Response]:
        """Check and queue a plain call. Whatever this raises, the request has not run."""
        try:
            asks_nothing = not request.parameters or request.parameters.keys() <= WIRE_CONTROLS
            plain = self._plain if asks_nothing and self.not_ready is None else None
            if plain is not None and (request.size <= SMALL_REQUEST_BYTES or not plain.is_costly(request)):
                inputs, form = plain.check(request)
                return self.scheduler.submit(request, inputs, form, None)
            return self._submit(request)
        except Error as error:
            self.turned_away(error, request.caller, request.id)
            raise

    def turned_away(self, error: Error, caller: Caller | None, label: str = "") -> None:
        """Count a request that never became a call. A protocol tells of those that it could not read."""
        self.scheduler.statistics.turned_away(error)
        if self.logs_requests:
            journal.turned_away(self.spec, label, caller, error)

    def _submit(self, request: Request) -> Call | asyncio.Task[Response]:
        if (holder := self._holder(request)) is not None:
            return holder._submit(request)
        checker = self._checkers[self.description.choose(request.parameters, streamed=False).name]
        checked = None if checker.is_costly(request) else checker.check(request)
        if checked is not None and not checker.media:
            return self._queue(request, *checked)

        async def when_prepared() -> Response:
            try:
                call = self._queue(request, *await self._prepare(request, checker, checked))
            except Error as error:
                self.turned_away(error, request.caller, request.id)
                raise
            return await call

        task, fetching = asyncio.create_task(when_prepared()), self._begin_fetching()
        task.add_done_callback(lambda _: self._end_fetching(fetching))
        return task

    async def check(self, request: Request) -> None:
        """Raise what `submit` would for a mistake in the request."""
        checker = self._checkers[self.description.choose(request.parameters, streamed=False).name]
        await self._check_and_decode(request, checker, None)

    async def open(self, request: Request) -> Stream | Single:
        """Check and queue a streamed call. The request to a `stream` method may hold its first piece of input."""
        try:
            return await self._open(request)
        except Error as error:
            self.turned_away(error, request.caller, request.id)
            raise

    async def _open(self, request: Request) -> Stream | Single:
        if (holder := self._holder(request)) is not None:
            return await holder._open(request)
        signature = self.description.choose(request.parameters, streamed=True)
        if signature.method == "predict":
            return Single(self._submit(request))
        first = None
        if signature.streamed is not None and (name := signature.streamed.name) in request.inputs:
            first = Request({name: request.inputs[name]})
            request = replace(request, inputs={key: tensor for key, tensor in request.inputs.items() if key != name})
        checker = self._checkers[signature.name]
        fetching = self._begin_fetching()
        try:
            call = self._queue(request, *await self._prepare(request, checker, None))
        finally:
            self._end_fetching(fetching)
        pieces = self._piece_checkers.get(signature.name)
        stream = Stream(call, None if pieces is None else functools.partial(self._accept_piece, pieces))
        try:
            if first is not None:
                await stream.send(first)
        except BaseException:
            stream.close()
            raise
        return stream

    def labels_for(self, settings: Settings) -> Labels | None:
        return None if self._loaded is None else Labels(self._loaded, settings)

    def tune(self, settings: Settings) -> None:
        """Take over the thresholds and the renaming, from the next answer on."""
        tables = {"thresholds": settings.thresholds, "rename": settings.rename}
        self.spec = replace(self.spec, settings=replace(self.spec.settings, **tables))
        if (labels := self.labels_for(settings)) is not None:
            self._description = labels.description
            assert self._admission is not None
            self._admission.forget_answers()
            self.scheduler.relabel = labels.apply if any(tables.values()) else None
            if labels.idle:
                logger.warning("model %s: %s", Named(self.spec.name), labels.idle)

    @abc.abstractmethod
    def _holder(self, request: Request) -> "Intake | None":
        """The version that has been swapped out, if the request belongs to a sequence that goes on there."""

    @abc.abstractmethod
    def _queued(self) -> None:
        """A call has been queued, perhaps after the last worker has gone."""

    def _require_ready(self) -> None:
        if self.not_ready is not None:
            raise Unavailable(f"model {show(self.spec.name)} is not ready: {self.not_ready}")

    def _queue(self, request: Request, inputs: dict[str, RawTensor], form: Form) -> Call:
        self._require_ready()  # It may have stopped being so during a download.
        if self.is_replica and self.sequences is not None:
            raise Unsupported(f"model {show(self.spec.name)} keeps sequences, {ACROSS_REPLICAS}")
        if self._checkers[form.name].media:
            form = replace(form, size=sum(map(byte_size, inputs.values())))
        assert self._admission is not None
        call = self._admission.admit(request, inputs, form)
        self._queued()
        return call

    def _begin_fetching(self) -> asyncio.Future[None]:
        self._fetching.add(fetching := asyncio.get_running_loop().create_future())
        return fetching

    def _end_fetching(self, fetching: asyncio.Future[None]) -> None:
        self._fetching.remove(fetching)
        fetching.set_result(None)

    async def _prepare(self, request: Request, checker: Checker, checked: _Checked | None) -> _Checked:
        """The request's inputs, checked unless they have been, and with their media fetched."""
        inputs, form, urls = await self._check_and_decode(request, checker, checked)
        if urls:
            await asyncio.create_task(media.download(inputs, urls, self._fetcher))
        return inputs, form

    async def _check_and_decode(
        self, request: Request, checker: Checker, checked: _Checked | None
    ) -> tuple[dict[str, RawTensor], Form, list[tuple[str, int]]]:
        if checked is None and self.offload is not None and checker.is_costly(request):
            bare = Request(request.inputs, request.parameters, request.outputs, size=request.size)
            return await self.offload.decode(request.size, media.check_and_decode, checker.signature, bare)
        inputs, form = checked or checker.check(request)
        inputs, urls = media.decode(inputs, checker.media) if checker.media else (inputs, [])
        return inputs, form, urls

    async def _accept_piece(self, checker: Checker, request: Request) -> dict[str, RawTensor]:
        return (await self._prepare(Request(request.inputs, size=request.size), checker, None))[0]

    def _adopt(self, description: Description) -> None:
        self._admission = Admission(self.spec, description, self.scheduler, self.cache)
        self._loaded = description
        self._checkers = {method: Checker(signature) for method, signature in description.signatures.items()}
        plain = self._checkers[description.main.name] if description.main.method == "predict" else None
        self._plain = None if plain is None or plain.media or not self._admission.is_plain else plain
        streamed = {name: each.streamed for name, each in description.signatures.items() if each.streamed}
        self._piece_checkers = {name: Checker(Signature("predict", (field,), ())) for name, field in streamed.items()}
        self.tune(self.spec.settings)
