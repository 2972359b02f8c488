"""A streamed call as its caller sees it: a `core.link.Flow`."""

import asyncio
import time
from collections import deque
from collections.abc import Awaitable, Callable

from inferry.core.errors import DeadlineExceeded, Error
from inferry.core.link import run_now
from inferry.core.request import Request, Response
from inferry.core.tensors import RawTensor
from inferry.core.worker import WINDOW, Credit, Failure, Input, Worker, cost
from inferry.engine.call import Call

#: Checks one more piece of a stream's input.
Accept = Callable[[Request], Awaitable[dict[str, RawTensor]]]
_LATE = "the call's deadline has passed"


class Stream:
    """Holds at most a window of chunks for its reader, and of input for its worker."""

    #: The response with no outputs that marks a good end, once that has been read.
    ending: Response

    def __init__(self, call: Call, accept: Accept | None) -> None:
        self._call = call
        self._accept = accept
        self._worker: Worker | None = None
        self._chunks: deque[tuple[Response, int]] = deque()
        self._read = 0
        #: Input that came while the call was queued.
        self._early: list[Input] = []
        self._credit = WINDOW
        self._closed = False
        self._changed = asyncio.Event()
        self._timer: asyncio.TimerHandle | None = None
        #: Whether the call can no longer start afresh elsewhere.
        self.committed = False
        call.stream = self
        call.add_done_callback(self._ended)
        if call.deadline is not None:
            late = DeadlineExceeded(_LATE)
            self._timer = call.get_loop().call_later(call.deadline - time.monotonic(), self.abort, late)

    # The caller's side.

    @property
    def has_chunk(self) -> bool:
        """Whether `receive` has a response to give with no waiting."""
        return bool(self._chunks)

    @property
    def ended(self) -> bool:
        return self._call.ended

    @property
    def is_backed_up(self) -> bool:
        """Whether `send` would wait for the call to leave the queue."""
        return self._worker is None and self._credit <= 0

    async def receive(self) -> Response | None:
        while not (self._chunks or self._call.ended):
            await self._change()
        return self.take()

    def take(self) -> Response | None:
        """`receive`, once there is a chunk or the call has ended."""
        if not self._chunks:
            if not self._closed:
                self.ending = self._call.result()
            return None
        response, size = self._chunks.popleft()
        self._read += size
        if self._read >= WINDOW // 2 and self._worker is not None and not self._call.ended:
            self._worker.tell(Credit(self._call.id, self._read))
            self._read = 0
        return response

    async def send(self, request: Request | None) -> None:
        """A piece that breaks the signature is raised where the model reads it, and so after the earlier answers."""
        if self._accept is None or self._call.ended:
            return
        message = Input(self._call.id)
        if request is not None:
            try:
                message.inputs = await self._accept(request)
            except Error as error:
                message.failure = Failure.of(error)
        await self._pass_on(message)

    async def fail_input(self, error: Error) -> None:
        """End the input with an error, which is raised where the model reads on."""
        if self._accept is not None and not self._call.ended:
            await self._pass_on(Input(self._call.id, failure=Failure.of(error)))

    async def _pass_on(self, message: Input) -> None:
        if message.inputs is None:
            self._accept = None
        else:
            while self._credit <= 0 and not self._call.ended:
                await self._change()
            self._credit -= cost(message.inputs)
        if self._worker is None:
            self._early.append(message)
        elif not self._call.ended:
            self._worker.tell(message)

    def close(self) -> None:
        self._closed = True
        self._chunks.clear()
        self._call.cancel()
        self._changed.set()

    def abort(self, error: Error) -> None:
        """End the call with `error`, which its reader gets after the chunks that have come."""
        self._call.abort(error)

    # The scheduler's side.

    def seated(self, worker: Worker) -> None:
        self._worker = worker
        self.committed = self._call.form.method == "stream"  # What it has read is kept nowhere.
        while self._early:
            worker.tell(self._early.pop(0))

    def received(self, response: Response) -> None:
        self.committed = True
        if not self._call.ended:
            self._chunks.append((response, cost(response.outputs)))
            self._changed.set()

    def wake_reader(self) -> None:
        """Called as the call ends. Its reader must not wake later than those of chunks that came after its end."""
        self._changed.set()

    def credited(self, amount: int) -> None:
        self._credit += amount
        self._changed.set()

    def _ended(self, _: Call) -> None:
        self._call.stream = self._worker = None  # The call's inputs are freed with no wait for the collector.
        if self._timer is not None:
            self._timer.cancel()
        self._changed.set()

    def _change(self) -> Awaitable[object]:
        self._changed.clear()
        return self._changed.wait()


class Single:
    """A plain call as a stream of one."""

    has_chunk = False

    def __init__(self, pending: Call | asyncio.Task[Response], deadline: float | None = None) -> None:
        self._pending = pending
        self._done = False
        self._late = False
        self._timer = None
        if deadline is not None:
            self._timer = pending.get_loop().call_later(deadline - time.monotonic(), self._expire)

    async def receive(self) -> Response | None:
        if self._done:
            return None
        try:
            return await self._pending
        except asyncio.CancelledError:
            if self._late:
                raise DeadlineExceeded(_LATE) from None
            if self._done:  # By `close`, and not by whoever cancels the reader.
                return None
            raise
        finally:
            self.close()

    @property
    def ended(self) -> bool:
        return self._done or (self._pending.ended if isinstance(self._pending, Call) else self._pending.done())

    def take(self) -> Response | None:
        """`receive`, once the call has ended."""
        return run_now(self.receive())

    async def send(self, request: Request | None) -> None:
        """It takes no more input."""

    def close(self) -> None:
        self._done = True
        if self._timer is not None:
            self._timer.cancel()
        if not self._pending.cancel() and isinstance(self._pending, asyncio.Task) and not self._pending.cancelled():
            self._pending.exception()  # Unread, it would be logged as lost.

    def _expire(self) -> None:
        self._late = self._pending.cancel()
