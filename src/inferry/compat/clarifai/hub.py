"""The hub, which serves `ProcessRunnerItems` to the runners that connect to this server.

A runner keeps several calls open, which are its *polls*. Each poll gets one item, or is told after a while to retry.
The runner responds on the same call and then closes its side. A *control* call, whose runner id has the prefix
`control-`, is told which items have been cancelled. Inferry's own runner sends a heartbeat on that call every second.

Inferry's own runner leaves with a call that begins with RUNNER_STREAM_END, and keeps polling until the hub ends that
call. Just dropping the polls would break an item in transit, and strand the items that wait for a poll.
"""

import asyncio
import contextlib
import functools
import logging
import os
import weakref
from collections.abc import AsyncIterator
from typing import Any

from inferry.compat.clarifai.codec import codes, packed, service, statuses
from inferry.compat.clarifai.remote_worker import RemoteWorker
from inferry.compat.clarifai.replica import Replica, send_status
from inferry.core.errors import Error, InvalidInput, LoadError, Unavailable, show
from inferry.core.logs import logger
from inferry.core.settings import RUNNER_KEY_VARIABLE, ModelSpec
from inferry.core.tensors import Buffer
from inferry.engine.engine import Engine
from inferry.engine.models.version import ModelVersion
from inferry.engine.pool.worker import Worker
from inferry.net.grpc import GrpcCall
from inferry.wire.protobuf import parse

_CONTROL_PREFIX = "control-"
#: The delay before a runner whose model did not match is offered again. The runners it differed from may have left.
_REOFFER_DELAY_S = 5.0


class Hub:
    """Tracks the connected runners, and offers them to remote model versions as workers."""

    def __init__(self, engine: Engine) -> None:
        self._engine = engine
        #: The connected replicas, by runner id and replica id.
        self._replicas: dict[tuple[str, str], Replica] = {}
        self._controls: dict[asyncio.Queue[str | None], str] = {}
        self._offered = weakref.WeakKeyDictionary[ModelVersion, dict[Replica, RemoteWorker]]()
        self._closed = False

    def workers_for(self, version: ModelVersion) -> list[Worker]:
        """Return a worker for each of a version's runners that it has not been offered, or rejected a while ago."""
        if RUNNER_KEY_VARIABLE not in os.environ:
            raise LoadError(f"a remote model needs {RUNNER_KEY_VARIABLE}, the key with which its runners dial in")
        id = _runner_id(version.spec)
        offered = self._offered[version] = {
            key: each
            for key, each in self._offered.get(version, {}).items()
            if not (key.is_lost or each.rejected_for(_REOFFER_DELAY_S if version.supervisors else 0))
        }
        fresh = {
            each: RemoteWorker(each, version.spec)
            for (runner, _), each in self._replicas.items()
            if runner == id and each not in offered and not each.is_dismissed
        }
        offered |= fresh
        return list(fresh.values())

    def look_up(self, request: Any) -> Any:
        response = service.SingleRunnerResponse(runner={"id": request.runner_id})
        statuses.succeed(response.status)
        if not self._versions(request.runner_id):
            response.status.code, response.status.details = codes.RUNNER_DOES_NOT_EXIST, _unknown(request.runner_id)
        return response

    async def serve(self, messages: AsyncIterator[Buffer], call: GrpcCall) -> None:
        requests = (parse(service.PostRunnerItemOutputsRequest, data) async for data in messages)
        await asyncio.create_task(self._serve(requests, call))

    async def close(self) -> None:
        """Let the runners finish the accepted requests, and then disconnect the runners."""
        # An accepted request to another model may yet call a remote one.
        await self._engine.finish_accepted()
        remote = [version for version in self._engine.all_versions() if version.is_remote]
        await asyncio.gather(*(version.drain() for version in remote))
        self._closed = True
        for replica in list(self._replicas.values()):
            replica.mark_lost("was sent away")
        for control in self._controls:
            control.put_nowait(None)

    async def _serve(self, messages: AsyncIterator[Any], call: GrpcCall) -> None:
        if (hello := await anext(messages, None)) is not None and hello.status.code == codes.RUNNER_STREAM_END:
            await self._dismiss((hello.runner_id, hello.runner_replica_id))
            return
        if hello is None or hello.status.code != codes.RUNNER_STREAM_START:
            raise InvalidInput("a runner's call begins with the status RUNNER_STREAM_START")
        id: str = hello.runner_id
        if self._closed:
            raise Unavailable("the server is stopping")
        if id.startswith(_CONTROL_PREFIX) and not self._versions(id):
            id = id.removeprefix(_CONTROL_PREFIX)
            heartbeats = asyncio.create_task(self._receive_heartbeats((id, hello.runner_replica_id), messages))
            try:
                await self._send_cancellations(id, call)
            finally:
                heartbeats.cancel()
            return
        if not (versions := self._versions(id)):
            await send_status(call, codes.RUNNER_DOES_NOT_EXIST, _unknown(id))
            return
        if (replica := self._replicas.get(key := (id, hello.runner_replica_id))) is None:
            replica = Replica(functools.partial(self._cancel, id), functools.partial(self._on_lost, key))
            self._replicas[key] = replica
            logger.info("runner %s (replica %s) has dialled in", show(id), show(key[1]))
        for version in versions:
            if version in self._offered and not version.is_stopping:  # A version that has not started asks later.
                for worker in self.workers_for(version):
                    version.attach(worker)
        await replica.poll(messages, call)

    async def _dismiss(self, key: tuple[str, str]) -> None:
        """Wait until a runner has finished its share of the accepted requests. The last runner finishes them all."""
        if (replica := self._replicas.get(key)) is None:
            return
        replica.is_dismissed = True
        leaving = [
            version.stop_worker(supervisor)
            for version, offered in self._offered.items()
            for supervisor in version.supervisors
            if supervisor.current is not None and supervisor.current.worker is offered.get(replica)
        ]
        if leaving:
            await asyncio.wait(leaving)

    async def _receive_heartbeats(self, key: tuple[str, str], messages: AsyncIterator[Any]) -> None:
        with contextlib.suppress(Error):
            async for message in messages:
                if message.status.description == packed.PACKED and (replica := self._replicas.get(key)) is not None:
                    replica.record_heartbeat()

    async def _send_cancellations(self, id: str, call: GrpcCall) -> None:
        self._controls[cancelled := asyncio.Queue[str | None]()] = id
        try:
            while (item := await cancelled.get()) is not None:
                notice = {"id": item, "processing_info": {"status": {"code": codes.RUNNER_ITEM_CANCELLED}}}
                message = service.MultiRunnerItemResponse(status={"code": codes.SUCCESS}, runner_items=[notice])
                await call.send([message.SerializeToString()])
        finally:
            del self._controls[cancelled]

    def _cancel(self, runner: str, item: str) -> None:
        for control, id in self._controls.items():
            if id == runner:
                control.put_nowait(item)

    def _on_lost(self, key: tuple[str, str], reason: str) -> None:
        replica = self._replicas.pop(key)
        level = logging.INFO if self._closed or replica.is_dismissed else logging.WARNING
        logger.log(level, "runner %s (replica %s) %s", show(key[0]), show(key[1]), reason)

    def _versions(self, id: str) -> list[ModelVersion]:
        """Return a runner id's versions, including draining ones, since each item that they still hold needs a poll."""
        return [each for each in self._engine.all_versions() if each.is_remote and _runner_id(each.spec) == id]


def _runner_id(spec: ModelSpec) -> str:
    return str(spec.settings.settings.get("runner_id", spec.name))


def _unknown(id: str) -> str:
    return f'no model with runtime = "remote" has the runner id {show(id)}'
