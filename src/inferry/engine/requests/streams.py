"""The engine's implementations of `CallStream`, which `Engine.stream` returns."""

import asyncio
import time
from collections import deque
from collections.abc import Awaitable, Callable

from inferry.core.backend import run_sync
from inferry.core.errors import DeadlineExceeded, Error
from inferry.core.failure import Failure
from inferry.core.request import Request, Response
from inferry.core.tensors import RawTensor
from inferry.engine.pool.worker import Worker
from inferry.engine.requests.pending import PendingRequest
from inferry.ipc.messages import STREAM_WINDOW, Credit, StreamInput, window_cost

_DEADLINE_MESSAGE = "the call's deadline has passed"


class ResponseStream:
    """A call of `generate` or `stream`. It buffers at most one window of chunks, and one window of input."""

    #: The response without outputs that marks a successful end. It is set when the reader reaches the end.
    final_response: Response

    def __init__(
        self, pending: PendingRequest, prepare_input: Callable[[Request], Awaitable[dict[str, RawTensor]]] | None
    ) -> None:
        """`prepare_input` validates one streamed input. It is `None` if the method reads no stream."""
        self.is_committed = False
        self._pending = pending
        self._prepare_input = prepare_input
        self._worker: Worker | None = None
        self._chunks: deque[tuple[Response, int]] = deque()
        self._consumed = 0
        #: The input that arrived while the request was queued.
        self._early_input: list[StreamInput] = []
        self._credit = STREAM_WINDOW
        self._is_closed = False
        self._changed = asyncio.Event()
        self._timer: asyncio.TimerHandle | None = None
        pending.sink = self
        pending.add_done_callback(self._release)
        if pending.deadline is not None:
            error = DeadlineExceeded(_DEADLINE_MESSAGE)
            self._timer = pending.get_loop().call_later(pending.deadline - time.monotonic(), self.abort, error)

    @property
    def has_chunk(self) -> bool:
        return bool(self._chunks)

    @property
    def ended(self) -> bool:
        return self._pending.ended

    @property
    def is_blocked_in_queue(self) -> bool:
        """Whether `send` would wait until the request has left the queue."""
        return self._worker is None and self._credit <= 0

    async def receive(self) -> Response | None:
        while not (self._chunks or self._pending.ended):
            await self._next_change()
        return self.receive_nowait()

    def receive_nowait(self) -> Response | None:
        """Like `receive`, for a stream that has a chunk or has ended."""
        if not self._chunks:
            if not self._is_closed:
                self.final_response = self._pending.result()
            return None
        response, size = self._chunks.popleft()
        self._consumed += size
        if self._consumed >= STREAM_WINDOW // 2 and self._worker is not None and not self._pending.ended:
            self._worker.send(Credit(self._pending.id, self._consumed))
            self._consumed = 0
        return response

    async def send(self, request: Request | None) -> None:
        """An invalid input is raised where the model reads it, so the error follows the responses to earlier input."""
        if self._prepare_input is None or self._pending.ended:
            return
        message = StreamInput(self._pending.id)
        if request is not None:
            try:
                message.inputs = await self._prepare_input(request)
            except Error as error:
                message.failure = Failure.of(error)
        await self._forward(message)

    async def fail_input(self, error: Error) -> None:
        """End the input with an error, which is raised where the model next reads."""
        if self._prepare_input is not None and not self._pending.ended:
            await self._forward(StreamInput(self._pending.id, failure=Failure.of(error)))

    def close(self) -> None:
        self._is_closed = True
        self._chunks.clear()
        self._pending.cancel()
        self._changed.set()

    def abort(self, error: Error) -> None:
        """End the call with `error`, which the reader gets after the buffered chunks."""
        self._pending.abort(error)

    # These four methods implement `ChunkSink`.

    def on_dispatch(self, worker: Worker) -> None:
        self._worker = worker
        self.is_committed = self._pending.info.method == "stream"  # Input that the model has read is not kept.
        while self._early_input:
            worker.send(self._early_input.pop(0))

    def on_chunk(self, response: Response) -> None:
        self.is_committed = True
        if not self._pending.ended:
            self._chunks.append((response, window_cost(response.outputs)))
            self._changed.set()

    def on_credit(self, amount: int) -> None:
        self._credit += amount
        self._changed.set()

    def on_end(self) -> None:
        """Wake the reader now, so that this stream's end is delivered before later chunks of other streams."""
        self._changed.set()

    async def _forward(self, message: StreamInput) -> None:
        if message.inputs is None:
            self._prepare_input = None
        else:
            while self._credit <= 0 and not self._pending.ended:
                await self._next_change()
            self._credit -= window_cost(message.inputs)
        if self._worker is None:
            self._early_input.append(message)
        elif not self._pending.ended:
            self._worker.send(message)

    def _release(self, _: PendingRequest) -> None:
        self._pending.sink = self._worker = None  # Breaking the reference cycle frees the request's inputs at once.
        if self._timer is not None:
            self._timer.cancel()
        self._changed.set()

    def _next_change(self) -> Awaitable[object]:
        self._changed.clear()
        return self._changed.wait()


class SingleResponse:
    """A call of `predict`, presented as a stream of one response."""

    has_chunk = False

    def __init__(self, pending: PendingRequest | asyncio.Task[Response], deadline: float | None = None) -> None:
        self._pending = pending
        self._is_closed = self._is_expired = False
        self._timer = None
        if deadline is not None:
            self._timer = pending.get_loop().call_later(deadline - time.monotonic(), self._expire)

    @property
    def ended(self) -> bool:
        pending = self._pending
        return self._is_closed or (pending.ended if isinstance(pending, PendingRequest) else pending.done())

    async def receive(self) -> Response | None:
        if self._is_closed:
            return None
        try:
            return await self._pending
        except asyncio.CancelledError:
            if self._is_expired:
                raise DeadlineExceeded(_DEADLINE_MESSAGE) from None
            if self._is_closed:  # `close` has cancelled the request. The reader's own task has not been cancelled.
                return None
            raise
        finally:
            self.close()

    def receive_nowait(self) -> Response | None:
        """Like `receive`, for a call that has ended."""
        return run_sync(self.receive())

    async def send(self, request: Request | None) -> None:
        """A call of `predict` takes no further input."""

    def close(self) -> None:
        self._is_closed = True
        if self._timer is not None:
            self._timer.cancel()
        if not self._pending.cancel() and isinstance(self._pending, asyncio.Task) and not self._pending.cancelled():
            self._pending.exception()  # Otherwise asyncio would log the exception as never retrieved.

    def _expire(self) -> None:
        self._is_expired = self._pending.cancel()
