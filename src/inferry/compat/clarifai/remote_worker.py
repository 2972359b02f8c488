"""Makes a runner act as a worker of a model version. A batch becomes an item, whose outputs become the results."""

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
from inferry.compat.clarifai.codec.calls import METHOD_KEY, MethodCodec
from inferry.compat.clarifai.replica import ItemCall, Replica, ReplicaLost
from inferry.core.errors import DeadlineExceeded, Error, Interrupted, LoadError, ModelError, TooLarge
from inferry.core.failure import Failure
from inferry.core.settings import ModelSpec
from inferry.core.signature import Description, Signature
from inferry.core.tensors import RawTensor
from inferry.engine.pool.worker import OnEvent, OnResults, WorkerDied
from inferry.ipc.messages import (
    CANCELLED,
    STREAM_WINDOW,
    AnyBatch,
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

#: The most items that can be ahead of one item, which is one less than the batches a version keeps open in a worker.
_MAX_AHEAD = 3


class _Item:
    """A batch that is running on the runner, with the flow control state of its stream."""

    def __init__(self, batch: Batch) -> None:
        self.batch = batch
        self.live_ids = {work.id for work in batch.work}
        self.pieces: asyncio.Queue[StreamInput] = asyncio.Queue()
        self.window = STREAM_WINDOW
        self.credited = asyncio.Event()
        self.task: asyncio.Task[list[WorkResult]]


class RemoteWorker:
    """A `Worker` whose work items overlap, as an async model's do. It enforces `timeout_s` itself, for each item."""

    pid = None

    def __init__(self, replica: Replica, spec: ModelSpec) -> None:
        self._replica = replica
        self._timeout_s = min(spec.settings.timeout_s, 1e9)
        self._items: dict[int, _Item] = {}
        #: The codec of each method, if the runner is not Inferry's.
        self._calls: dict[str, MethodCodec] = {}
        self._is_inferry = False
        self._repeatable = spec.settings.repeatable
        self._stopped = asyncio.Event()
        self._stopped_at = 0.0
        self._has_served = False

    def rejected_for(self, seconds: float) -> bool:
        """Return whether the version rejected this worker more than `seconds` ago."""
        return self._stopped.is_set() and not self._has_served and time.monotonic() - self._stopped_at > seconds

    async def start(self, on_results: OnResults, on_event: OnEvent) -> Description:
        self._on_results, self._on_event = on_results, on_event
        request = service.PostModelOutputsRequest()
        data = request.inputs.add().data
        data.parts.add()
        data.metadata[METHOD_KEY] = signatures.GET_SIGNATURES
        try:
            [listing] = _results(await self._exchange(request, retry=True), 1)
            if listing.string_value == packed.PACKED:
                found, self._is_inferry = packed.decode(listing.bytes_value, Description), True
            else:
                found = signatures.from_json(listing.text.raw, "remote")
                self._calls = {name: MethodCodec(signature) for name, signature in found.signatures.items()}
        except ReplicaLost:
            raise WorkerDied("was lost before it had described its model") from None
        except Error as error:
            raise LoadError(f"its runner did not describe a model: {error}") from None
        methods = found.signatures
        self._signatures = {name: replace(each, is_async=True, separate=False) for name, each in methods.items()}
        if not self._signatures:
            raise LoadError("its runner's model has no method")
        self._send_heartbeat()
        return Description("remote", self._signatures)

    def run(self, batches: list[AnyBatch]) -> None:
        self._has_served = True
        for batch in (each.separated() for each in batches):
            item, signature = _Item(batch), self._signatures[batch.method]
            running = self._predict(batch) if signature.method == "predict" else self._stream(item, signature)
            item.task = asyncio.create_task(running)
            item.task.add_done_callback(functools.partial(self._finished, item))
            self._items |= dict.fromkeys(item.live_ids, item)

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
            item.live_ids.discard(work_id)
            if not item.live_ids:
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

    def _send_heartbeat(self) -> None:
        if not self._stopped.is_set():
            self._on_event(Heartbeat())
            asyncio.get_running_loop().call_later(min(self._timeout_s / 4, 5), self._send_heartbeat)

    def _finished(self, item: _Item, task: asyncio.Task[list[WorkResult]]) -> None:
        """Report an item's results. A lost runner reports none, so the scheduler gives its work to another worker."""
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
            results = _results(await self._exchange(request, retry=self._repeatable), work.rows) if work.rows else []
            return [WorkResult(work.id, _requested_outputs(calls.read_results(results), work))]
        for work in batch.work:
            _add_packed(request, work.inputs, batch, work)
        try:
            response = await self._exchange(request)
        except TooLarge:
            if len(batch.work) == 1 or not self._repeatable:
                raise
            return [await self._predict_alone(replace(batch, work=[work])) for work in batch.work]
        if len(response.outputs) != len(batch.work):
            raise _RunnerError(_from_runner(response.status))
        work_results = []
        for work, output in zip(batch.work, response.outputs, strict=True):
            if output.status.code == codes.SUCCESS:
                outputs, parameters, _ = _unpack(output.data)
                work_results.append(WorkResult(work.id, outputs, None, parameters))
            else:
                work_results.append(WorkResult(work.id, failure=_from_runner(output.status)))
        return work_results

    async def _predict_alone(self, batch: Batch) -> WorkResult:
        try:
            return (await self._predict(batch))[0]
        except Error as error:
            return WorkResult(batch.work[0].id, failure=_failure(error))

    def _acquire_call(self, kind: str) -> contextlib.AbstractAsyncContextManager[ItemCall]:
        return self._replica.acquire_call(signatures.METHOD_TYPES[kind], is_inferry=self._is_inferry)

    async def _exchange(self, request: Any, *, retry: bool = False) -> Any:
        """Send a unary item. With `retry`, the item is sent once more if its call is dropped with no response."""
        responses = []
        async with self._acquire_call("predict") as call, self._timeout():
            await call.send(request)
            try:
                async for response in call.responses():
                    responses.append(response)
            except Interrupted:
                if not (responses or retry):
                    raise
        if retry and not responses:
            return await self._exchange(request)
        while self._is_inferry and len(responses) > 1:  # A large response is sent one output at a time.
            responses[0].outputs.extend(responses.pop(1).outputs)
        if len(responses) != 1:
            raise ModelError(f"the runner ended its call with {len(responses)} answers")
        return responses[0]

    async def _stream(self, item: _Item, signature: Signature) -> list[WorkResult]:
        [work] = item.batch.work
        requests = self._requests(item, signature)
        if (first := await anext(requests, None)) is None:
            return [WorkResult(work.id)]
        async with self._acquire_call(signature.method) as call:
            await call.send(first)
            reading = self._read(call, item, timed=signature.streamed is None)
            await (reading if signature.streamed is None else _while_feeding(reading, call, requests))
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

    async def _read(self, call: ItemCall, item: _Item, *, timed: bool) -> None:
        """Forward a stream's chunks. A stream that waits for input is not `timed`, as it may be silent for any time."""
        [work], calls, responses = item.batch.work, self._calls.get(item.batch.method), call.responses()
        while True:
            async with self._timeout() if timed else contextlib.nullcontext():
                if (response := await anext(responses, None)) is None:
                    return
            if results := _results(response, len(response.outputs)):
                if calls is None:
                    outputs, parameters, _ = _unpack(results[0])
                else:
                    outputs, parameters = _requested_outputs(calls.read_results(results), work), None
                while item.window <= 0:
                    item.credited.clear()
                    await item.credited.wait()
                item.window -= window_cost(outputs)
                self._on_event(Chunk(work.id, outputs, parameters))

    @contextlib.asynccontextmanager
    async def _timeout(self) -> AsyncIterator[None]:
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
        """Expire `limit`. An item may wait in the runner behind others, so its timer restarts when one of them ends."""
        since = time.monotonic()
        for _ in range(_MAX_AHEAD + 1):
            await asyncio.sleep(since + self._timeout_s - time.monotonic())
            if self._replica.finished_at <= since:
                break
            since = self._replica.finished_at
        await self._replica.check_alive()
        limit.reschedule(0)


class _RunnerError(Error):
    """An error that keeps a runner's traceback for the log."""

    def __init__(self, failure: Failure) -> None:
        super().__init__(failure.message)
        self.failure = failure


def _from_runner(status: Any) -> Failure:
    """A runner adds its own request id to a model error. Clients get the hub's id, and the log keeps both."""
    failure = statuses.to_failure(status)
    if failure.error != "ModelError" or not (id_suffix := re.search(r" \(request '[^()]*'\)$", failure.message)):
        return failure
    return replace(
        failure, message=failure.message[: id_suffix.start()], traceback=failure.traceback or failure.message
    )


def _failure(error: BaseException) -> Failure:
    if isinstance(error, TooLarge):
        return Failure("ModelError", f"the runner's answer is too large for the hub: {error}")
    if isinstance(error, Error):
        return error.failure if isinstance(error, _RunnerError) else Failure.of(error)
    return Failure("ModelError", "internal error", "".join(traceback.format_exception(error)))


async def _while_feeding(reading: Coroutine[Any, Any, None], call: ItemCall, requests: AsyncIterator[Any]) -> None:
    """Send the input while `reading` runs. An input error ends the input, and is raised after the earlier responses."""

    async def feed() -> Error | None:
        input_error = None
        try:
            async for request in requests:
                await call.send(request)
        except Error as error:
            input_error = error
        await call.send(None)
        return input_error

    feeding = asyncio.create_task(feed())
    try:
        await reading
        if feeding.done() and (input_error := feeding.result()) is not None:
            raise input_error
    finally:
        feeding.cancel()


def _results(response: Any, count: int) -> list[Any]:
    for status in (*(output.status for output in response.outputs), response.status):
        if status.code != codes.SUCCESS:
            raise _RunnerError(_from_runner(status))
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


def _requested_outputs(outputs: dict[str, RawTensor], work: WorkItem) -> dict[str, RawTensor]:
    return {name: outputs[name] for name in work.outputs}
