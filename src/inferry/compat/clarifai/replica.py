"""The hub's record of one runner process: its polls, and the items that wait for a poll."""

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
#: The interval between the heartbeats of Inferry's runner, and the silence after which the runner counts as lost.
HEARTBEAT_S, _SILENCE_S = 1.0, 15.0


class ReplicaLost(Exception):
    """The runner has disconnected, and the item is lost with it."""


class ItemCall:
    """The poll that has been assigned to one item."""

    def __init__(self, messages: AsyncIterator[Any], call: GrpcCall, method_type: int) -> None:
        self.id = uuid.uuid4().hex
        self._messages, self._call, self._method_type = messages, call, method_type

    async def send(self, request: Any) -> None:
        """Send a request to the runner, or `None` to end a stream's input."""
        if request is None:
            await send_status(self._call, codes.RUNNER_STREAM_END)
            return
        message = service.MultiRunnerItemResponse(status={"code": codes.SUCCESS})
        item = message.runner_items.add(id=self.id, processing_info={"runner_method_type": self._method_type})
        item.description = packed.PACKED  # This tells Inferry's runner that the hub is also Inferry.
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
    """One runner process. It is lost when an item's call breaks or when no call is left, and all its work then ends."""

    def __init__(self, on_cancel: Callable[[str], None], on_lost: Callable[[str], None]) -> None:
        self._on_cancel, self._on_lost = on_cancel, on_lost
        #: Whether the runner has asked to leave, and polls only for the work that it has already been given.
        self.is_dismissed = False
        self._lost_reason: asyncio.Future[str] = asyncio.get_running_loop().create_future()
        #: The item that is next in line for a poll holds this lock.
        self._next_in_line = asyncio.Lock()
        #: The polls that wait for an item, each with the future that ends it.
        self._idle_polls: deque[tuple[AsyncIterator[Any], GrpcCall, asyncio.Future[None]]] = deque()
        self._changed = asyncio.Event()
        self._poll_count = 0
        #: When this runner last finished an item.
        self.finished_at = 0.0
        #: When a poll ended, if no new poll has arrived since.
        self._poll_ended_at: float | None = None
        self._next_heartbeat: asyncio.Future[None] | None = None
        self._silence_timer: asyncio.TimerHandle | None = None
        self._grace_timer: asyncio.TimerHandle | None = None

    @property
    def is_lost(self) -> bool:
        return self._lost_reason.done()

    def record_heartbeat(self) -> None:
        loop = asyncio.get_running_loop()
        if self._next_heartbeat is not None and self._silence_timer is not None:
            self._next_heartbeat.set_result(None)
            self._silence_timer.cancel()
        self._next_heartbeat = loop.create_future()
        self._silence_timer = loop.call_later(_SILENCE_S, self.mark_lost, "has gone silent")

    async def check_alive(self) -> None:
        """Wait until the runner is known to be alive or lost. A network can fail without any notification."""
        if self._next_heartbeat is not None:
            await asyncio.wait((self._next_heartbeat, self._lost_reason), return_when=asyncio.FIRST_COMPLETED)
        elif self._poll_ended_at is not None and time.monotonic() - self._poll_ended_at > _GRACE_S:
            self.mark_lost("has gone silent")

    def ended(self) -> Awaitable[str]:
        return asyncio.shield(self._lost_reason)

    def mark_lost(self, reason: str) -> None:
        if not self.is_lost:
            self._lost_reason.set_result(reason)
            self._on_lost(reason)
            self._changed.set()

    async def poll(self, messages: AsyncIterator[Any], call: GrpcCall) -> None:
        """Offer the call to an item, and return when that item has ended. This is cancelled if the call breaks."""
        self._poll_count, self._poll_ended_at = self._poll_count + 1, None
        if self._grace_timer is not None:
            self._grace_timer.cancel()
        done: asyncio.Future[None] = asyncio.get_running_loop().create_future()
        self._idle_polls.append(offer := (messages, call, done))
        self._changed.set()
        done_or_lost, grace = (done, self._lost_reason), _GRACE_S
        try:
            await asyncio.wait(done_or_lost, timeout=POLL_S, return_when=asyncio.FIRST_COMPLETED)
            if offer in self._idle_polls:
                self._idle_polls.remove(offer)
                await send_status(call, codes.RUNNER_NEEDS_RETRY)
            else:
                await asyncio.wait(done_or_lost, return_when=asyncio.FIRST_COMPLETED)
        except asyncio.CancelledError:
            if offer in self._idle_polls:
                self._idle_polls.remove(offer)
                grace = 0  # A runner that is staying drops only calls that have had an item.
            elif not done.done():
                self.mark_lost("was lost")
            raise
        finally:
            self._poll_count, self._poll_ended_at = self._poll_count - 1, self._poll_ended_at or time.monotonic()
            if not self._poll_count:
                self._grace_timer = asyncio.get_running_loop().call_later(grace, self.mark_lost, "has left")

    @contextlib.asynccontextmanager
    async def acquire_call(self, method_type: int, *, is_inferry: bool) -> AsyncIterator[ItemCall]:
        """Wait for a poll. If the block exits with an exception, the item is cancelled in the runner.

        Clarifai's runner cancels its call right after its last response, and the cancellation sometimes arrives first.
        """
        async with self._next_in_line:
            while not (self._idle_polls or self.is_lost):
                self._changed.clear()
                await self._changed.wait()
            if self.is_lost:
                raise ReplicaLost
            messages, call, done = self._idle_polls.popleft()
        if not is_inferry:
            call.continue_after_cancel()
        item_call = ItemCall(messages, call, method_type)
        try:
            yield item_call
        except BaseException:
            self._on_cancel(item_call.id)
            raise
        finally:
            self.finished_at = time.monotonic()
            done.set_result(None)


async def send_status(call: GrpcCall, code: int, details: str = "") -> None:
    await call.send([service.MultiRunnerItemResponse(status={"code": code, "details": details}).SerializeToString()])
