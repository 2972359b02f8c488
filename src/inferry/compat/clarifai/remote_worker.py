"""A runner as one of a version's workers. A batch becomes an item, and the item's outputs become its answers."""

import asyncio
import contextlib
import functools
import re
import time
import traceback
from collections.abc import AsyncIterator, Coroutine
from typing import Any

from msgspec.structs import replace

from inferry.compat.clarifai.codec import codes, packed, service, signatures, statuses
from inferry.compat.clarifai.codec.calls import METHOD_KEY, Calls
from inferry.compat.clarifai.replica import Line, Lost, Replica
from inferry.core.errors import DeadlineExceeded, Error, Interrupted, LoadError, ModelError, TooLarge
from inferry.core.failure import Failure
from inferry.core.settings import ModelSpec
from inferry.core.signature import Description, Signature
from inferry.core.tensors import RawTensor
from inferry.engine.pool.worker import OnEvent, OnResults, WorkerDied
from inferry.ipc.messages import (
    CANCELLED,
    STREAM_WINDOW,
    Batch,
    Chunk,
    Credit,
    Heartbeat,
    NestedCallReply,
    StreamInput,
    WorkItem,
    WorkResult,
    window_cost,
)

#: The batches that a version keeps open in one worker, less one.
_MAX_AHEAD = 3


class _Item:
    def __init__(self, batch: Batch) -> None:
        self.batch = batch
        self.wanted = {work.id for work in batch.work}
        self.pieces: asyncio.Queue[StreamInput] = asyncio.Queue()
        self.window = STREAM_WINDOW
        self.credited = asyncio.Event()
        self.task: asyncio.Task[list[WorkResult]]


class RemoteWorker:
    """All its work overlaps, as that of an async model does. It keeps `timeout_s` itself, an item at a time."""

    pid = None

    def __init__(self, replica: Replica, spec: ModelSpec) -> None:
        self._replica = replica
        self._timeout_s = min(spec.settings.timeout_s, 1e9)
        self._items: dict[int, _Item] = {}
        #: By method, for a runner that is not Inferry's.
        self._calls: dict[str, Calls] = {}
        self._is_inferry = False
        self._repeatable = spec.settings.repeatable
        self._stopped = asyncio.Event()
        self._stopped_at = 0.0
        self._has_served = False

    def refused_for(self, seconds: float) -> bool:
        """Whether its version turned it away that long ago."""
        return self._stopped.is_set() and not self._has_served and time.monotonic() - self._stopped_at > seconds

    async def start(self, on_results: OnResults, on_event: OnEvent) -> Description:
        self._on_results, self._on_event = on_results, on_event
        request = service.PostModelOutputsRequest()
        data = request.inputs.add().data
        data.parts.add()
        data.metadata[METHOD_KEY] = signatures.GET_SIGNATURES
        try:
            [listing] = _results(await self._exchange(request, again=True), 1)
            if listing.string_value == packed.PACKED:
                found, self._is_inferry = packed.decode(listing.bytes_value, Description), True
            else:
                found = signatures.from_json(listing.text.raw, "remote")
                self._calls = {name: Calls(signature) for name, signature in found.signatures.items()}
        except Lost:
            raise WorkerDied("was lost before it had described its model") from None
        except Error as error:
            raise LoadError(f"its runner did not describe a model: {error}") from None
        self._signatures = {
            name: replace(each, is_async=True, separate=False) for name, each in found.signatures.items()
        }
        if not self._signatures:
            raise LoadError("its runner's model has no method")
        self._beat()
        return Description("remote", self._signatures)

    def run(self, batches: list[Batch]) -> None:
        self._has_served = True
        for batch in batches:
            item, signature = _Item(batch), self._signatures[batch.method]
            item.task = asyncio.create_task(
                self._predict(batch) if signature.method == "predict" else self._stream(item, signature)
            )
            item.task.add_done_callback(functools.partial(self._finished, item))
            self._items |= dict.fromkeys(item.wanted, item)

    def send(self, message: StreamInput | Credit | NestedCallReply) -> None:
        if (item := self._items.get(message.id)) is None:
            return
        if isinstance(message, StreamInput):
            item.pieces.put_nowait(message)
        elif isinstance(message, Credit):
            item.window += message.amount
            item.credited.set()

    def cancel(self, work_id: int) -> None:
        if (item := self._items.get(work_id)) is not None:
            item.wanted.discard(work_id)
            if not item.wanted:
                item.task.cancel()

    async def ended(self) -> str:
        lost, stopped = asyncio.ensure_future(self._replica.ended()), asyncio.create_task(self._stopped.wait())
        try:
            await asyncio.wait((lost, stopped), return_when=asyncio.FIRST_COMPLETED)
            return lost.result() if lost.done() else "was stopped"
        finally:
            lost.cancel()
            stopped.cancel()

    def stop(self) -> None:
        self._has_served = True
        self.kill()

    def kill(self, *, is_hung: bool = False) -> None:
        self._stopped.set()
        self._stopped_at = time.monotonic()
        for item in self._items.values():
            item.task.cancel()

    def _beat(self) -> None:
        if not self._stopped.is_set():
            self._on_event(Heartbeat())
            asyncio.get_running_loop().call_later(min(self._timeout_s / 4, 5), self._beat)

    def _finished(self, item: _Item, task: asyncio.Task[list[WorkResult]]) -> None:
        """The work of a runner that is lost gets no answer, and so the scheduler gives it to another."""
        for work in item.batch.work:
            del self._items[work.id]
        error = None if task.cancelled() else task.exception()
        if self._stopped.is_set() or self._replica.is_lost:
            return
        if task.cancelled() or error is not None:
            failure = CANCELLED if error is None else _failure(error)
            self._on_results([WorkResult(work.id, failure=failure) for work in item.batch.work])
        else:
            self._on_results(task.result())

    async def _predict(self, batch: Batch) -> list[WorkResult]:
        request = service.PostModelOutputsRequest()
        if (calls := self._calls.get(batch.method)) is not None:
            [work] = batch.work
            calls.write_arguments(work.inputs, batch.options, work.rows, request)
            results = _results(await self._exchange(request, again=self._repeatable), work.rows) if work.rows else []
            return [WorkResult(work.id, _chosen(calls.read_results(results), work))]
        for work in batch.work:
            _add_packed(request, work.inputs, batch, work)
        try:
            response = await self._exchange(request)
        except TooLarge:
            if len(batch.work) == 1 or not self._repeatable:
                raise
            return [await self._alone(replace(batch, work=[work])) for work in batch.work]
        if len(response.outputs) != len(batch.work):
            raise _Failed(_from_runner(response.status))
        answers = []
        for work, output in zip(batch.work, response.outputs, strict=True):
            if output.status.code == codes.SUCCESS:
                outputs, parameters, _ = _unpack(output.data)
                answers.append(WorkResult(work.id, outputs, None, parameters))
            else:
                answers.append(WorkResult(work.id, failure=_from_runner(output.status)))
        return answers

    async def _alone(self, batch: Batch) -> WorkResult:
        try:
            return (await self._predict(batch))[0]
        except Error as error:
            return WorkResult(batch.work[0].id, failure=_failure(error))

    def _line(self, kind: str) -> contextlib.AbstractAsyncContextManager[Line]:
        return self._replica.line(signatures.METHOD_TYPES[kind], is_inferry=self._is_inferry)

    async def _exchange(self, request: Any, *, again: bool = False) -> Any:
        """With `again`, an item whose call is dropped with no answer is sent once more."""
        responses = []
        async with self._line("predict") as line, self._in_time():
            await line.send(request)
            try:
                async for response in line.responses():
                    responses.append(response)
            except Interrupted:
                if not (responses or again):
                    raise
        if again and not responses:
            return await self._exchange(request)
        while self._is_inferry and len(responses) > 1:  # It sends a large answer an output at a time.
            responses[0].outputs.extend(responses.pop(1).outputs)
        if len(responses) != 1:
            raise ModelError(f"the runner ended its call with {len(responses)} answers")
        return responses[0]

    async def _stream(self, item: _Item, signature: Signature) -> list[WorkResult]:
        [work] = item.batch.work
        requests = self._requests(item, signature)
        if (first := await anext(requests, None)) is None:
            return [WorkResult(work.id)]
        async with self._line(signature.method) as line:
            await line.send(first)
            reading = self._read(line, item, timed=signature.streamed is None)
            await (reading if signature.streamed is None else _while_feeding(reading, line, requests))
        return [WorkResult(work.id)]

    async def _requests(self, item: _Item, signature: Signature) -> AsyncIterator[Any]:
        batch, [work], calls = item.batch, item.batch.work, self._calls.get(item.batch.method)
        inputs, options = work.inputs, batch.options
        if calls is None:
            yield _add_packed(service.PostModelOutputsRequest(), inputs, batch, work)
        elif signature.streamed is None:
            yield next(calls.requests(inputs, options, [{}]))
        while signature.streamed is not None and (piece := await item.pieces.get()).inputs is not None:
            if calls is None:
                yield _add_packed(service.PostModelOutputsRequest(), piece.inputs, batch, work)
            for request in () if calls is None else calls.requests(inputs, options, [piece.inputs]):
                inputs, options = {}, {}
                yield request
            self._on_event(Credit(work.id, window_cost(piece.inputs)))
        if signature.streamed is not None and piece.failure is not None:
            raise piece.failure.exception()

    async def _read(self, line: Line, item: _Item, *, timed: bool) -> None:
        """A stream that waits for its input may be silent for any time."""
        [work], calls, responses = item.batch.work, self._calls.get(item.batch.method), line.responses()
        while True:
            async with self._in_time() if timed else contextlib.nullcontext():
                if (response := await anext(responses, None)) is None:
                    return
            if results := _results(response, len(response.outputs)):
                outputs, parameters, _ = (
                    _unpack(results[0]) if calls is None else (_chosen(calls.read_results(results), work), None, ())
                )
                while item.window <= 0:
                    item.credited.clear()
                    await item.credited.wait()
                item.window -= window_cost(outputs)
                self._on_event(Chunk(work.id, outputs, parameters))

    @contextlib.asynccontextmanager
    async def _in_time(self) -> AsyncIterator[None]:
        try:
            async with asyncio.timeout(None) as limit:
                watching = asyncio.create_task(self._watch(limit))
                try:
                    yield
                finally:
                    watching.cancel()
        except TimeoutError:
            raise DeadlineExceeded(f"the model ran past {self._timeout_s:g} s (timeout_s, on the hub)") from None

    async def _watch(self, limit: asyncio.Timeout) -> None:
        """An item may wait in the runner behind others, so its time starts anew when one of those ends."""
        since = time.monotonic()
        for _ in range(_MAX_AHEAD + 1):
            await asyncio.sleep(since + self._timeout_s - time.monotonic())
            if self._replica.finished_at <= since:
                break
            since = self._replica.finished_at
        await self._replica.verify()
        limit.reschedule(0)


class _Failed(Error):
    """Keeps a runner's traceback, for the log."""

    def __init__(self, failure: Failure) -> None:
        super().__init__(failure.message)
        self.failure = failure


def _from_runner(status: Any) -> Failure:
    """A runner adds its own request id to a model error. Clients get the hub's id, and the log keeps both."""
    failure = statuses.to_failure(status)
    message = (
        re.sub(r" \(request '[^()]*'\)$", "", failure.message) if failure.error == "ModelError" else failure.message
    )
    return replace(
        failure, message=message, traceback=failure.traceback or failure.message * (message != failure.message)
    )


def _failure(error: BaseException) -> Failure:
    if isinstance(error, TooLarge):
        return Failure("ModelError", f"the runner's answer is too large for the hub: {error}")
    if isinstance(error, Error):
        return error.failure if isinstance(error, _Failed) else Failure.of(error)
    return Failure("ModelError", "internal error", "".join(traceback.format_exception(error)))


async def _while_feeding(reading: Coroutine[Any, Any, None], line: Line, requests: AsyncIterator[Any]) -> None:
    """A fault in the input ends that, and is raised after the answers to what came before it."""

    async def feed() -> Error | None:
        fault = None
        try:
            async for request in requests:
                await line.send(request)
        except Error as error:
            fault = error
        await line.send(None)
        return fault

    feeding = asyncio.create_task(feed())
    try:
        await reading
        if feeding.done() and (fault := feeding.result()) is not None:
            raise fault
    finally:
        feeding.cancel()


def _results(response: Any, count: int) -> list[Any]:
    for status in (*(output.status for output in response.outputs), response.status):
        if status.code != codes.SUCCESS:
            raise _Failed(_from_runner(status))
    if len(response.outputs) != count:
        raise ModelError(f"the runner gave {len(response.outputs)} outputs for {count} inputs")
    return [output.data for output in response.outputs]


def _add_packed(request: Any, inputs: dict[str, RawTensor], batch: Batch, work: WorkItem) -> Any:
    data = request.inputs.add().data
    data.metadata[METHOD_KEY] = packed.PACKED
    data.bytes_value = packed.pack(inputs, batch.options | {"method": batch.method}, work.outputs)
    return request


def _unpack(data: Any) -> tuple[dict[str, RawTensor], dict[str, Any] | None, tuple[str, ...]]:
    try:
        return packed.unpack(data.bytes_value)
    except Error as error:
        raise ModelError(f"the runner's answer cannot be read: {error}") from None


def _chosen(outputs: dict[str, RawTensor], work: WorkItem) -> dict[str, RawTensor]:
    return {name: outputs[name] for name in work.outputs}
