"""The runner, which serves one model through a hub. It connects outwards, for machines that accept no connections."""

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
from inferry.compat.clarifai.replica import HEARTBEAT_S
from inferry.compat.clarifai.routes import SERVICE
from inferry.core.errors import Error, InvalidInput, NotFound, Unavailable, show
from inferry.core.logs import logger
from inferry.engine.engine import Engine

_ExceptionTypes = tuple[type[BaseException], ...]
_FIRST_BACKOFF_S, _MAX_BACKOFF_S = 0.1, 10.0
#: A hub ends each idle poll long before this timeout, so a poll that reaches it has lost its hub.
_SILENCE_S = 90.0
#: The most streams that may be open at one time, in addition to one per poll.
_MAX_STREAMS = 256
_MAX_UNSPLIT_BYTES = 1 << 19
_KEEPALIVE = [
    ("grpc.keepalive_time_ms", 30_000),
    ("grpc.keepalive_timeout_ms", 20_000),
    ("grpc.http2.max_pings_without_data", 0),
]


@dataclasses.dataclass(frozen=True)
class Identity:
    """The ids and the credential that a runner presents to its hub."""

    runner_id: str
    user_id: str = ""
    compute_cluster_id: str = ""
    nodepool_id: str = ""
    #: Either `key` or `token` is needed.
    key: str = dataclasses.field(default="", repr=False)
    token: str = dataclasses.field(default="", repr=False)


class _Refused(Exception):
    """The hub has responded with a status that gives no work."""


class Runner:
    """Polls a hub for items, and runs them on the local engine."""

    def __init__(self, engine: Engine, model: str, hub: Target, identity: Identity, polls: int) -> None:
        import grpc  # The `clarifai` extra, which this module needs, installs grpcio.

        from inferry.client.grpc import open_channel

        self._api = ClarifaiApi(engine, only=model)
        self._engine, self._model, self._hub, self._identity, self._polls = engine, model, hub, identity, polls
        self._failures: _ExceptionTypes = (grpc.RpcError, asyncio.InvalidStateError, TimeoutError, _Refused)
        self._channel = open_channel(hub, blocking=False, options=_KEEPALIVE)
        self._open = self._channel.stream_stream(
            f"{SERVICE}ProcessRunnerItems",
            service.PostRunnerItemOutputsRequest.SerializeToString,
            service.MultiRunnerItemResponse.FromString,
        )
        self._replica_id = uuid.uuid4().hex
        self._metadata = [
            ("authorization", f"Key {identity.key}") if identity.key else ("x-clarifai-session-token", identity.token)
        ]
        #: The tasks that poll the hub, and the tasks that work on an item, each with the item's id.
        self._polling: set[asyncio.Task[None]] = set()
        self._working: dict[asyncio.Task[None], str] = {}
        self._listening: asyncio.Task[None] | None = None
        #: The causes of failure that have been logged since the last successful poll.
        self._logged_causes: set[str] = set()
        self._hub_is_inferry = False
        self._is_leaving = False

    @property
    def is_ready(self) -> bool:
        connected = self._channel.get_state().name == "READY" and not self._logged_causes
        return connected and bool(self._polling) and not self._is_leaving and self._engine.is_ready(self._model)

    async def check_exists(self) -> None:
        get_runner = self._channel.unary_unary(
            f"{SERVICE}GetRunner", service.GetRunnerRequest.SerializeToString, service.SingleRunnerResponse.FromString
        )
        request = service.GetRunnerRequest(**self._ids(self._identity.runner_id))
        try:
            status = (await get_runner(request, timeout=30, metadata=self._metadata)).status
        except self._failures as error:
            raise Unavailable(f"cannot ask {self._hub} about the runner: {_cause(error)}") from None
        if status.code != codes.SUCCESS:
            raise NotFound(f"{self._hub} does not take the runner {show(self._identity.runner_id)}: {_explain(status)}")

    def start(self) -> None:
        self._polling = {asyncio.create_task(self._repeat(self._poll)) for _ in range(self._polls)}
        self._listening = asyncio.create_task(self._repeat(self._listen_for_cancellations))

    async def stop(self) -> None:
        """Stop taking work, and finish the work that has been accepted."""
        self._is_leaving = True
        if self._working:
            logger.info("stopping once the accepted work is done; signal again to stop now")
        try:
            if self._hub_is_inferry:
                await self._leave()
            for task in self._polling:
                task.cancel()
            if unfinished := [*self._polling, *self._working]:
                await asyncio.wait(unfinished)
        finally:
            for task in (*self._polling, *self._working, *filter(None, [self._listening])):
                task.cancel()
            await self._channel.close()

    async def _leave(self) -> None:
        """Ask to leave. The hub ends this call when it has no more work for the runner, and polls go on until then."""
        with contextlib.ExitStack() as cleanup, contextlib.suppress(*self._failures):
            await _next(await self._call(self._identity.runner_id, cleanup, codes.RUNNER_STREAM_END))

    async def _repeat(self, attempt: Any) -> None:
        """Repeat `attempt` forever: immediately after a success, and with exponential backoff after a failure."""
        backoff = _FIRST_BACKOFF_S
        while True:
            try:
                await attempt()
                backoff = _FIRST_BACKOFF_S
                continue
            except self._failures as error:
                if attempt == self._poll:
                    self._log_health(_cause(error))
            await asyncio.sleep(backoff * random.uniform(0.5, 1))
            backoff = min(2 * backoff, _MAX_BACKOFF_S)

    async def _poll(self) -> None:
        while not self._engine.is_ready(self._model):  # Meanwhile the hub gives its work to other runners.
            await asyncio.sleep(_FIRST_BACKOFF_S)
        with contextlib.ExitStack() as cleanup:
            call = await self._call(self._identity.runner_id, cleanup)
            accepted = asyncio.get_running_loop().call_later(1, self._log_health, "")
            try:
                async with asyncio.timeout(_SILENCE_S):
                    message = await _next(call)
            finally:
                accepted.cancel()
            if message is None or message.status.code not in (codes.SUCCESS, codes.RUNNER_NEEDS_RETRY):
                raise _Refused("it ended the call" if message is None else _explain(message.status))
            self._log_health("")
            if not message.runner_items:
                return
            item = message.runner_items[0]
            self._hub_is_inferry = item.description == packed.PACKED
            self._working[task := asyncio.create_task(self._work(call, item))] = item.id
            task.add_done_callback(functools.partial(self._finished, call))
            call.add_done_callback(lambda _: task.cancel())
            cleanup.pop_all()
        # A stream may run for hours, so it does not occupy a poll.
        is_unary = item.processing_info.runner_method_type == resources.UNARY_UNARY
        if is_unary or len(self._working) > _MAX_STREAMS + self._polls:
            await asyncio.wait([task])

    async def _listen_for_cancellations(self) -> None:
        with contextlib.ExitStack() as cleanup:
            call = await self._call(f"control-{self._identity.runner_id}", cleanup)
            cleanup.callback(asyncio.create_task(self._send_heartbeats(call)).cancel)
            while (message := await _next(call)) is not None:
                for item in message.runner_items:
                    for task, id in self._working.items():
                        if id == item.id and item.processing_info.status.code == codes.RUNNER_ITEM_CANCELLED:
                            task.cancel()
        raise _Refused

    async def _send_heartbeats(self, call: Any) -> None:
        """Send heartbeats, so that the hub can tell a busy runner from a disconnected one."""
        heartbeat = service.PostRunnerItemOutputsRequest(status={"code": codes.SUCCESS, "description": packed.PACKED})
        with contextlib.suppress(*self._failures):
            while True:
                if self._hub_is_inferry:
                    await call.write(heartbeat)
                await asyncio.sleep(HEARTBEAT_S if self._hub_is_inferry else _FIRST_BACKOFF_S)

    async def _call(self, runner_id: str, cleanup: contextlib.ExitStack, code: int = codes.RUNNER_STREAM_START) -> Any:
        call = self._open(metadata=self._metadata)
        cleanup.callback(call.cancel)
        hello = self._message(runner_id, code)
        with contextlib.suppress(*self._failures):  # The next read reports the hub's own reason.
            await call.write(hello)
        return call

    async def _work(self, call: Any, item: Any) -> None:
        async def send(response: Any) -> None:
            message = self._message(self._identity.runner_id, codes.SUCCESS)
            message.runner_item_id = item.id
            message.runner_item_outputs.add().multi_output_response.CopyFrom(response)
            await call.write(message)

        request, kind = item.post_model_outputs_request, item.processing_info.runner_method_type
        with contextlib.suppress(*self._failures):  # The call has broken, and the hub gives the item to another runner.
            try:
                if kind == resources.UNARY_UNARY:
                    for part in self._split(await self._api.predict(request, (None, None))):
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

    def _split(self, response: Any) -> list[Any]:
        """Split a large response, so that no client hits the hub's message limit because of others in its batch."""
        if not self._hub_is_inferry or len(response.outputs) < 2 or response.ByteSize() < _MAX_UNSPLIT_BYTES:
            return [response]
        return [service.MultiOutputResponse(status=response.status, outputs=[each]) for each in response.outputs]

    def _finished(self, call: Any, task: asyncio.Task[None]) -> None:
        del self._working[task]
        call.cancel()
        if not task.cancelled() and task.exception() is not None:
            logger.error("internal error", exc_info=task.exception())

    def _message(self, runner_id: str, code: int) -> Any:
        ids = self._ids(runner_id)
        return service.PostRunnerItemOutputsRequest(**ids, runner_replica_id=self._replica_id, status={"code": code})

    def _ids(self, runner_id: str) -> dict[str, Any]:
        identity = self._identity
        location = {"compute_cluster_id": identity.compute_cluster_id, "nodepool_id": identity.nodepool_id}
        return {"user_app_id": {"user_id": identity.user_id}, "runner_id": runner_id, **location}

    def _log_health(self, cause: str) -> None:
        """Log each distinct cause of failure once. An empty `cause` means that the hub is working again."""
        if cause and cause not in self._logged_causes and len(self._logged_causes) < 16:
            logger.warning("no work from %s: %s; trying again", self._hub, cause)
            self._logged_causes.add(cause)
        elif self._logged_causes and not cause:
            logger.info("attached to %s again", self._hub)
            self._logged_causes.clear()


async def _next(call: Any) -> Any:
    """Return the call's next message, or `None` after the last."""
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
    if details == "Internal error from Core":  # grpcio says this of a write that follows the hub's rejection.
        return "it ended the call at once"
    return details.rpartition("last error: ")[2] or "it has been silent for too long"


def _explain(status: Any) -> str:
    return show(status.details or status.description or f"status {status.code}", 300)
