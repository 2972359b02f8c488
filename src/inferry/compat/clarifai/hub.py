"""The end that runners dial: `ProcessRunnerItems`.

A runner keeps some calls open, its polls. Each is given one item, or else is told after a while to call again. It
answers on the same call and ends by closing its side. One more call, under `control-` and its id, is told which items
have been cancelled. On that one, Inferry's own runner sends a message every second.

Inferry's own runner leaves by a call that begins with RUNNER_STREAM_END, and polls on until that has been ended. Merely
to drop its polls would break an item that was on its way, and strand those that wait for one.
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

_CONTROL = "control-"
#: How soon a runner whose model did not fit is looked at again. The runners that it differed from may have left.
_SECOND_LOOK_S = 5.0


class Hub:
    def __init__(self, engine: Engine) -> None:
        self._engine = engine
        #: By the runner's id and its replica's.
        self._replicas: dict[tuple[str, str], Replica] = {}
        self._controls: dict[asyncio.Queue[str | None], str] = {}
        self._offered: weakref.WeakKeyDictionary[ModelVersion, dict[Replica, RemoteWorker]] = (
            weakref.WeakKeyDictionary()
        )
        self._closed = False

    def workers_for(self, version: ModelVersion) -> list[Worker]:
        """One for each of its runners that it has not been offered, or that it refused a while ago."""
        if RUNNER_KEY_VARIABLE not in os.environ:
            raise LoadError(f"a remote model needs {RUNNER_KEY_VARIABLE}, the key with which its runners dial in")
        id = _runner_id(version.spec)
        offered = self._offered[version] = {
            key: each
            for key, each in self._offered.get(version, {}).items()
            if not (key.is_lost or each.refused_for(_SECOND_LOOK_S if version.supervisors else 0))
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
        await asyncio.create_task(
            self._serve((parse(service.PostRunnerItemOutputsRequest, data) async for data in messages), call)
        )

    async def close(self) -> None:
        """Have the runners finish what was accepted, and then send them away."""
        # An accepted request to another model may yet call a remote one.
        await self._engine.finish_accepted()
        remote = [version for version in self._engine.all_versions() if version.is_remote]
        await asyncio.gather(*(version.drain() for version in remote))
        self._closed = True
        for replica in list(self._replicas.values()):
            replica.lose("was sent away")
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
        if id.startswith(_CONTROL) and not self._versions(id):
            hearing = asyncio.create_task(self._hear((id.removeprefix(_CONTROL), hello.runner_replica_id), messages))
            try:
                await self._control(id.removeprefix(_CONTROL), call)
            finally:
                hearing.cancel()
            return
        if not (versions := self._versions(id)):
            await send_status(call, codes.RUNNER_DOES_NOT_EXIST, _unknown(id))
            return
        if (replica := self._replicas.get(key := (id, hello.runner_replica_id))) is None:
            replica = self._replicas[key] = Replica(
                functools.partial(self._cancel, id), functools.partial(self._lost, key)
            )
            logger.info("runner %s (replica %s) has dialled in", show(id), show(key[1]))
        for version in versions:
            if version in self._offered and not version.is_stopping:  # One that has yet to start will ask.
                for worker in self.workers_for(version):
                    version.attach(worker)
        await replica.poll(messages, call)

    async def _dismiss(self, key: tuple[str, str]) -> None:
        """Ends when the runner has finished its share of what was accepted. The last one's share is all of it."""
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

    async def _hear(self, key: tuple[str, str], messages: AsyncIterator[Any]) -> None:
        with contextlib.suppress(Error):
            async for message in messages:
                if message.status.description == packed.PACKED and (replica := self._replicas.get(key)) is not None:
                    replica.beat()

    async def _control(self, id: str, call: GrpcCall) -> None:
        self._controls[cancelled := asyncio.Queue[str | None]()] = id
        try:
            while (item := await cancelled.get()) is not None:
                notice = {"id": item, "processing_info": {"status": {"code": codes.RUNNER_ITEM_CANCELLED}}}
                await call.send(
                    [
                        service.MultiRunnerItemResponse(
                            status={"code": codes.SUCCESS}, runner_items=[notice]
                        ).SerializeToString()
                    ]
                )
        finally:
            del self._controls[cancelled]

    def _cancel(self, runner: str, item: str) -> None:
        for control, id in self._controls.items():
            if id == runner:
                control.put_nowait(item)

    def _lost(self, key: tuple[str, str], ending: str) -> None:
        replica = self._replicas.pop(key)
        logger.log(
            logging.INFO if self._closed or replica.is_dismissed else logging.WARNING,
            "runner %s (replica %s) %s",
            show(key[0]),
            show(key[1]),
            ending,
        )

    def _versions(self, id: str) -> list[ModelVersion]:
        """Also those that drain, since each item that they still hold needs a poll."""
        return [each for each in self._engine.all_versions() if each.is_remote and _runner_id(each.spec) == id]


def _runner_id(spec: ModelSpec) -> str:
    return str(spec.settings.settings.get("runner_id", spec.name))


def _unknown(id: str) -> str:
    return f'no model with runtime = "remote" has the runner id {show(id)}'
