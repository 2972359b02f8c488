"""A runner: serves one model to a hub that it dials, for a machine that nobody can dial."""

import asyncio
import contextlib
import dataclasses
import functools
import random
import uuid
from collections.abc import AsyncIterator
from typing import Any

from inferry.client.transport import Target
from inferry.compat.clarifai.api import ClarifaiApi
from inferry.compat.clarifai.codec import codes, packed, resources, service
from inferry.compat.clarifai.replica import BEAT_S
from inferry.compat.clarifai.routes import SERVICE
from inferry.core.errors import Error, InvalidInput, NotFound, Unavailable, show
from inferry.core.logs import logger
from inferry.engine.engine import Engine

_FIRST_PAUSE_S, _MAX_PAUSE_S = 0.1, 10.0
#: A hub ends each idle poll long before this, so one that has lasted so long is to a hub that has gone.
_SILENCE_S = 90.0
#: Streams that are open at one time, beyond one a poll.
_MAX_STREAMS = 256
_MAX_WHOLE = 1 << 19
_KEEPALIVE = [
    ("grpc.keepalive_time_ms", 30_000),
    ("grpc.keepalive_timeout_ms", 20_000),
    ("grpc.http2.max_pings_without_data", 0),
]


@dataclasses.dataclass(frozen=True)
class Identity:
    runner_id: str
    user_id: str = ""
    compute_cluster_id: str = ""
    nodepool_id: str = ""
    #: One of the two.
    key: str = dataclasses.field(default="", repr=False)
    token: str = dataclasses.field(default="", repr=False)


class _Refused(Exception):
    """The hub has answered with a status that gives no work."""


class Runner:
    def __init__(self, engine: Engine, model: str, hub: Target, identity: Identity, polls: int) -> None:
        import grpc  # The extra has brought it, if this module could be imported.

        from inferry.client.grpc import open_channel

        self._api = ClarifaiApi(engine, only=model)
        self._engine, self._model, self._hub, self._identity, self._polls = engine, model, hub, identity, polls
        self._failures: tuple[type[BaseException], ...] = (
            grpc.RpcError,
            asyncio.InvalidStateError,
            TimeoutError,
            _Refused,
        )
        self._channel = open_channel(hub, blocking=False, options=_KEEPALIVE)
        self._open = self._channel.stream_stream(
            f"{SERVICE}ProcessRunnerItems",
            service.PostRunnerItemOutputsRequest.SerializeToString,
            service.MultiRunnerItemResponse.FromString,
        )
        self._replica = uuid.uuid4().hex
        self._metadata = [
            ("authorization", f"Key {identity.key}") if identity.key else ("x-clarifai-session-token", identity.token)
        ]
        #: The tasks that wait for the hub, and those that work on an item, each with its id.
        self._waiting: set[asyncio.Task[None]] = set()
        self._working: dict[asyncio.Task[None], str] = {}
        self._listening: asyncio.Task[None] | None = None
        #: The causes that have been logged since all was last well.
        self._complaints: set[str] = set()
        self._hub_is_inferry = False
        self._is_leaving = False

    @property
    def is_ready(self) -> bool:
        connected = self._channel.get_state().name == "READY" and not self._complaints
        return connected and bool(self._waiting) and not self._is_leaving and self._engine.is_ready(self._model)

    async def check_exists(self) -> None:
        ask = self._channel.unary_unary(
            f"{SERVICE}GetRunner", service.GetRunnerRequest.SerializeToString, service.SingleRunnerResponse.FromString
        )
        try:
            status = (
                await ask(
                    service.GetRunnerRequest(**self._ids(self._identity.runner_id)), timeout=30, metadata=self._metadata
                )
            ).status
        except self._failures as error:
            raise Unavailable(f"cannot ask {self._hub} about the runner: {_cause(error)}") from None
        if status.code != codes.SUCCESS:
            raise NotFound(f"{self._hub} does not take the runner {show(self._identity.runner_id)}: {_said(status)}")

    def start(self) -> None:
        self._waiting = {asyncio.create_task(self._keep(self._poll)) for _ in range(self._polls)}
        self._listening = asyncio.create_task(self._keep(self._listen_for_cancellations))

    async def stop(self) -> None:
        """Take no more work, and finish what has been taken."""
        self._is_leaving = True
        if self._working:
            logger.info("stopping once the accepted work is done; signal again to stop now")
        try:
            if self._hub_is_inferry:
                await self._take_leave()
            for task in self._waiting:
                task.cancel()
            if unfinished := [*self._waiting, *self._working]:
                await asyncio.wait(unfinished)
        finally:
            for task in (*self._waiting, *self._working, *filter(None, [self._listening])):
                task.cancel()
            await self._channel.close()

    async def _take_leave(self) -> None:
        """The hub ends this call when it has no more work for this runner. Until then the polls go on."""
        with contextlib.ExitStack() as ending, contextlib.suppress(*self._failures):
            await _next(await self._call(self._identity.runner_id, ending, codes.RUNNER_STREAM_END))

    async def _keep(self, attempt: Any) -> None:
        """Again and again: at once after a call that went well, and else after growing pauses."""
        pause = _FIRST_PAUSE_S
        while True:
            try:
                await attempt()
                pause = _FIRST_PAUSE_S
                continue
            except self._failures as error:
                if attempt == self._poll:
                    self._complain(_cause(error))
            await asyncio.sleep(pause * random.uniform(0.5, 1))
            pause = min(2 * pause, _MAX_PAUSE_S)

    async def _poll(self) -> None:
        while not self._engine.is_ready(self._model):  # The hub then gives its work to others.
            await asyncio.sleep(_FIRST_PAUSE_S)
        with contextlib.ExitStack() as ending:
            call = await self._call(self._identity.runner_id, ending)
            accepted = asyncio.get_running_loop().call_later(1, self._complain, "")
            try:
                async with asyncio.timeout(_SILENCE_S):
                    message = await _next(call)
            finally:
                accepted.cancel()
            if message is None or message.status.code not in (codes.SUCCESS, codes.RUNNER_NEEDS_RETRY):
                raise _Refused("it ended the call" if message is None else _said(message.status))
            self._complain("")
            if not message.runner_items:
                return
            item = message.runner_items[0]
            self._hub_is_inferry = item.description == packed.PACKED
            self._working[task := asyncio.create_task(self._work(call, item))] = item.id
            task.add_done_callback(functools.partial(self._finished, call))
            call.add_done_callback(lambda _: task.cancel())
            ending.pop_all()
        plain = item.processing_info.runner_method_type == resources.UNARY_UNARY
        if (
            plain or len(self._working) > _MAX_STREAMS + self._polls
        ):  # A stream may go on for hours, and frees its poll.
            await asyncio.wait([task])

    async def _listen_for_cancellations(self) -> None:
        with contextlib.ExitStack() as ending:
            call = await self._call(f"control-{self._identity.runner_id}", ending)
            ending.callback(asyncio.create_task(self._beat(call)).cancel)
            while (message := await _next(call)) is not None:
                for item in message.runner_items:
                    for task, id in self._working.items():
                        if id == item.id and item.processing_info.status.code == codes.RUNNER_ITEM_CANCELLED:
                            task.cancel()
        raise _Refused

    async def _beat(self, call: Any) -> None:
        """So that the hub can tell a runner that is busy from one that is cut off."""
        beat = service.PostRunnerItemOutputsRequest(status={"code": codes.SUCCESS, "description": packed.PACKED})
        with contextlib.suppress(*self._failures):
            while True:
                if self._hub_is_inferry:
                    await call.write(beat)
                await asyncio.sleep(BEAT_S if self._hub_is_inferry else _FIRST_PAUSE_S)

    async def _call(self, runner_id: str, ending: contextlib.ExitStack, code: int = codes.RUNNER_STREAM_START) -> Any:
        call = self._open(metadata=self._metadata)
        ending.callback(call.cancel)
        hello = self._message(runner_id, code)
        with contextlib.suppress(*self._failures):  # Reading gives the hub's own reason.
            await call.write(hello)
        return call

    async def _work(self, call: Any, item: Any) -> None:
        async def send(response: Any) -> None:
            message = self._message(self._identity.runner_id, codes.SUCCESS)
            message.runner_item_id = item.id
            message.runner_item_outputs.add().multi_output_response.CopyFrom(response)
            await call.write(message)

        request, kind = item.post_model_outputs_request, item.processing_info.runner_method_type
        with contextlib.suppress(*self._failures):  # The hub has gone, and gives the item to another.
            try:
                if kind == resources.UNARY_UNARY:
                    for part in self._parts(await self._api.predict(request, (None, None))):
                        await send(part)
                elif kind == resources.UNARY_STREAMING:
                    await self._api.generate(request, send, (None, None))
                elif kind == resources.STREAMING_STREAMING:
                    await self._api.stream(_requests(call, request), send, (None, None))
                else:
                    raise InvalidInput(f"the item's method type is {kind}, which no model has")
            except Error as error:
                await send(self._api.refusal(error))
            await call.done_writing()
            async with asyncio.timeout(_SILENCE_S):
                await call.code()

    def _parts(self, response: Any) -> list[Any]:
        """The hub limits the size of a message, and no caller is to fail for what the others in its batch get."""
        if not self._hub_is_inferry or len(response.outputs) < 2 or response.ByteSize() < _MAX_WHOLE:
            return [response]
        return [service.MultiOutputResponse(status=response.status, outputs=[each]) for each in response.outputs]

    def _finished(self, call: Any, task: asyncio.Task[None]) -> None:
        del self._working[task]
        call.cancel()
        if not task.cancelled() and task.exception() is not None:
            logger.error("internal error", exc_info=task.exception())

    def _message(self, runner_id: str, code: int) -> Any:
        return service.PostRunnerItemOutputsRequest(
            **self._ids(runner_id), runner_replica_id=self._replica, status={"code": code}
        )

    def _ids(self, runner_id: str) -> dict[str, Any]:
        identity = self._identity
        places = {"compute_cluster_id": identity.compute_cluster_id, "nodepool_id": identity.nodepool_id}
        return {"user_app_id": {"user_id": identity.user_id}, "runner_id": runner_id, **places}

    def _complain(self, cause: str) -> None:
        """No cause: all is well."""
        if cause and cause not in self._complaints and len(self._complaints) < 16:
            logger.warning("no work from %s: %s; trying again", self._hub, cause)
            self._complaints.add(cause)
        elif self._complaints and not cause:
            logger.info("attached to %s again", self._hub)
            self._complaints.clear()


async def _next(call: Any) -> Any:
    """`None` after the last message."""
    message = await call.read()
    return message if isinstance(message, service.MultiRunnerItemResponse) else None


async def _requests(call: Any, first: Any) -> AsyncIterator[Any]:
    yield first
    with contextlib.suppress(Exception):  # A call that has broken cancels its work.
        while (message := await _next(call)) is not None and message.status.code == codes.SUCCESS:
            for item in message.runner_items:
                yield item.post_model_outputs_request


def _cause(error: BaseException) -> str:
    details: str = error.details() if hasattr(error, "details") else str(error)
    if details == "Internal error from Core":  # grpcio's word for a write that came after the hub's refusal.
        return "it ended the call at once"
    return details.rpartition("last error: ")[2] or "it has been silent for too long"


def _said(status: Any) -> str:
    return show(status.details or status.description or f"status {status.code}", 300)
