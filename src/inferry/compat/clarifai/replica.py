"""One runner process as the hub knows it: its polls, and the items that wait for one."""

import asyncio
import contextlib
import time
import uuid
from collections import deque
from collections.abc import AsyncIterator, Awaitable, Callable
from typing import Any

from inferry.compat.clarifai.codec import codes, packed, service
from inferry.core.errors import Interrupted
from inferry.net.grpc import GrpcCall

#: Clarifai's runner drops a call that is silent for a minute, and so do many proxies.
POLL_S = 20.0
#: How long a runner may take between the end of its last call and its next.
_GRACE_S = 5.0
#: How often Inferry's runner says that it is there, and for how long it may fail to.
BEAT_S, _SILENCE_S = 1.0, 15.0


class Lost(Exception):
    """The runner has gone, and has taken the item with it."""


class Line:
    """The call that one item has been given."""

    def __init__(self, messages: AsyncIterator[Any], call: GrpcCall, method_type: int) -> None:
        self.id = uuid.uuid4().hex
        self._messages, self._call, self._method_type = messages, call, method_type

    async def send(self, request: Any) -> None:
        """`None` ends a stream's input."""
        if request is None:
            await send_status(self._call, codes.RUNNER_STREAM_END)
            return
        message = service.MultiRunnerItemResponse(status={"code": codes.SUCCESS})
        item = message.runner_items.add(id=self.id, processing_info={"runner_method_type": self._method_type})
        item.description = packed.PACKED  # By which Inferry's runner knows its own hub.
        item.post_model_outputs_request.CopyFrom(request)
        await self._call.send([message.SerializeToString()])

    async def responses(self) -> AsyncIterator[Any]:
        async for message in self._messages:
            for output in message.runner_item_outputs:
                yield output.multi_output_response
            if not message.runner_item_outputs and message.status.code not in (codes.SUCCESS, codes.RUNNER_STREAM_END):
                yield service.MultiOutputResponse(status=message.status)
        if self._call.was_cut_off:
            raise Interrupted("the runner dropped its call, so its answer may not be whole")


class Replica:
    """It is lost when an item's call breaks, or when it has no call left. Then all its work ends at once."""

    def __init__(self, on_cancel: Callable[[str], None], on_lost: Callable[[str], None]) -> None:
        self._on_cancel, self._on_lost = on_cancel, on_lost
        #: Whether it has asked to leave, and polls only for the work that it has been given.
        self.is_dismissed = False
        self._ending: asyncio.Future[str] = asyncio.get_running_loop().create_future()
        #: Held by the item that is next for a poll.
        self._turn = asyncio.Lock()
        #: The polls that wait for an item, each with the future that ends it.
        self._free: deque[tuple[AsyncIterator[Any], GrpcCall, asyncio.Future[None]]] = deque()
        self._changed = asyncio.Event()
        self._calls = 0
        #: When an item of its last ended.
        self.finished_at = 0.0
        #: When a poll ended, if no other has come since.
        self._owes_since: float | None = None
        self._beat: asyncio.Future[None] | None = None
        self._silence: asyncio.TimerHandle | None = None
        self._timer: asyncio.TimerHandle | None = None

    @property
    def is_lost(self) -> bool:
        return self._ending.done()

    def beat(self) -> None:
        loop = asyncio.get_running_loop()
        if self._beat is not None and self._silence is not None:
            self._beat.set_result(None)
            self._silence.cancel()
        self._beat, self._silence = loop.create_future(), loop.call_later(_SILENCE_S, self.lose, "has gone silent")

    async def verify(self) -> None:
        """Ends once it is known to be there, or is lost. A network may vanish with nothing to tell of it."""
        if self._beat is not None:
            await asyncio.wait((self._beat, self._ending), return_when=asyncio.FIRST_COMPLETED)
        elif self._owes_since is not None and time.monotonic() - self._owes_since > _GRACE_S:
            self.lose("has gone silent")

    def ended(self) -> Awaitable[str]:
        return asyncio.shield(self._ending)

    def lose(self, ending: str) -> None:
        if not self.is_lost:
            self._ending.set_result(ending)
            self._on_lost(ending)
            self._changed.set()

    async def poll(self, messages: AsyncIterator[Any], call: GrpcCall) -> None:
        """Lends the call to an item, and ends when that has. It is cancelled if the call breaks."""
        self._calls, self._owes_since = self._calls + 1, None
        if self._timer is not None:
            self._timer.cancel()
        done: asyncio.Future[None] = asyncio.get_running_loop().create_future()
        self._free.append(offer := (messages, call, done))
        self._changed.set()
        either, grace = (done, self._ending), _GRACE_S
        try:
            await asyncio.wait(either, timeout=POLL_S, return_when=asyncio.FIRST_COMPLETED)
            if offer in self._free:
                self._free.remove(offer)
                await send_status(call, codes.RUNNER_NEEDS_RETRY)
            else:
                await asyncio.wait(either, return_when=asyncio.FIRST_COMPLETED)
        except asyncio.CancelledError:
            if offer in self._free:
                self._free.remove(offer)
                grace = 0  # A runner that means to stay may drop a call that has had its item, but no other.
            elif not done.done():
                self.lose("was lost")
            raise
        finally:
            self._calls, self._owes_since = self._calls - 1, self._owes_since or time.monotonic()
            if not self._calls:
                self._timer = asyncio.get_running_loop().call_later(grace, self.lose, "has left")

    @contextlib.asynccontextmanager
    async def line(self, method_type: int, *, is_inferry: bool) -> AsyncIterator[Line]:
        """Waits for a poll. An item that is left before its end is cancelled in the runner.

        Clarifai's runner cancels its call right behind its last answer, which that now and then overtakes.
        """
        async with self._turn:
            while not (self._free or self.is_lost):
                self._changed.clear()
                await self._changed.wait()
            if self.is_lost:
                raise Lost
            messages, call, done = self._free.popleft()
        if not is_inferry:
            call.outlast_cancel()
        line = Line(messages, call, method_type)
        try:
            yield line
        except BaseException:
            self._on_cancel(line.id)
            raise
        finally:
            self.finished_at = time.monotonic()
            done.set_result(None)


async def send_status(call: GrpcCall, code: int, details: str = "") -> None:
    await call.send([service.MultiRunnerItemResponse(status={"code": code, "details": details}).SerializeToString()])
