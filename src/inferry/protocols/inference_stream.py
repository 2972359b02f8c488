"""gRPC's `ModelStreamInfer`, under Triton's rules.

One call carries any number of requests, for any models. Plain answers keep the order of their requests, and the
chunks of streams go as they come. A request that fails gets a message, and the call goes on.

Requests for a `stream` method are the pieces of its input: those of one model and one `sequence_id` make one
stream, which ends at `sequence_end`, or when the client stops sending.
"""

import asyncio
import contextlib
from collections.abc import AsyncIterator, Hashable, Mapping
from typing import Any

from inferry.core.errors import Error, Interrupted, InvalidInput, Unavailable
from inferry.core.request import Request
from inferry.core.tensors import Buffer
from inferry.engine.engine import Engine
from inferry.engine.stream import Single, Stream
from inferry.net.grpc import GrpcCall
from inferry.wire import inference_grpc, raw

#: Past this many unanswered requests, the call is not read until one ends.
_MAX_IN_FLIGHT = 1024


async def serve(engine: Engine, messages: AsyncIterator[Buffer], call: GrpcCall) -> None:
    await asyncio.create_task(_Conversation(engine, call).run(messages))


class _Conversation:
    def __init__(self, engine: Engine, call: GrpcCall) -> None:
        self._engine = engine
        self._call = call
        self._ends_on_error = call.headers.get(b"triton_grpc_error", b"").lower() == b"true"
        self._room = asyncio.Semaphore(_MAX_IN_FLIGHT)
        self._count = 0
        self._tasks = asyncio.TaskGroup()
        self._open: set[Stream | Single] = set()
        self._last_plain: asyncio.Task[None] | None = None
        #: The streams whose input has not ended. `None` for one that has failed, whose later pieces are dropped.
        self._fed: dict[Hashable, Stream | Single | None] = {}

    async def run(self, messages: AsyncIterator[Buffer]) -> None:
        try:
            async with self._tasks:
                cut_short = await self._read(messages)
        except ExceptionGroup as group:
            raise group.exceptions[0] from None
        finally:
            for flow in self._open:
                flow.close()
        if cut_short is not None:
            raise cut_short

    async def _read(self, messages: AsyncIterator[Buffer]) -> Error | None:
        """The error that ends the call once the accepted requests are answered, if there is one."""
        try:
            async for data in messages:
                await self._room.acquire()
                self._count += 1
                await self._accept(data)
                self._call.hold(any(flow in self._open for flow in self._fed.values()))
        except Error as error:
            if self._fed:
                raise
            # Requests of this call have run, so the client must not take it for one that it may send again.
            return Interrupted(*error.args) if isinstance(error, Unavailable) else error
        for flow in self._fed.values():
            if flow is not None:
                await flow.send(None)
        return None

    async def _accept(self, data: Buffer) -> None:
        request: Request | None = None
        try:
            name, version, request = inference_grpc.decode_request(data)
            request.deadline = self._call.deadline
            model, parameters = self._engine.model(name, version), request.parameters or {}
            key = (name, version, parameters.get("sequence_id") or 0)
            follows = key in self._fed and not parameters.get("sequence_start")
            if not (follows and key[2]) and model.description.choose(parameters, streamed=True).method != "stream":
                self._answer(await model.open(request), request)
                return
            if follows:
                self._room.release()
                if (flow := self._fed[key]) is not None and request.inputs:
                    await flow.send(request)
            else:
                await self._end_input(key)
                if len(self._fed) >= _MAX_IN_FLIGHT:
                    raise InvalidInput(f"this call has {len(self._fed)} streams with no sequence_end")
                self._fed[key] = None
                try:
                    flow = self._fed[key] = await model.open(request)
                    self._answer(flow, request)
                except Error as error:
                    self._refuse(error, request.id)
            if parameters.get("sequence_end"):
                await self._end_input(key)
        except Error as error:
            self._refuse(error, inference_grpc.request_id(data) if request is None else request.id)

    async def _end_input(self, key: Hashable) -> None:
        if (flow := self._fed.pop(key, None)) is not None:
            await flow.send(None)

    def _answer(self, flow: Stream | Single, request: Request) -> None:
        parameters = request.parameters or {}
        self._open.add(flow)
        if isinstance(flow, Single):
            self._last_plain = self._tasks.create_task(self._relay(flow, request.id, parameters, self._last_plain))
        else:
            self._tasks.create_task(self._relay(flow, request.id, parameters, None))

    def _refuse(self, error: Error, label: str) -> None:
        async def in_turn(previous: asyncio.Task[None] | None) -> None:
            if previous is not None:
                await asyncio.wait([previous])
            await self._report(error, label)
            self._room.release()

        self._last_plain = self._tasks.create_task(in_turn(self._last_plain))

    async def _relay(
        self, flow: Stream | Single, label: str, parameters: Mapping[str, Any], previous: asyncio.Task[None] | None
    ) -> None:
        exact, plain = raw.EXACT in parameters, isinstance(flow, Single)
        if previous is not None:
            await asyncio.wait([previous])
        try:
            with contextlib.closing(flow):
                while (response := await flow.receive()) is not None:
                    await self._call.send(inference_grpc.encode_stream_response(response, final=plain, exact=exact))
            if isinstance(flow, Stream) and parameters.get("triton_enable_empty_final_response"):
                await self._call.send(inference_grpc.encode_stream_response(flow.ending, final=True, exact=False))
        except Error as error:
            await self._report(error, label)
        self._open.discard(flow)
        self._call.hold(any(each in self._open for each in self._fed.values()))
        self._room.release()

    async def _report(self, error: Error, label: str) -> None:
        if self._ends_on_error:
            # It ends the call's other requests too, and those may have started.
            raise Interrupted(*error.args) if isinstance(error, Unavailable) and self._count > 1 else error
        await self._call.send([inference_grpc.encode_stream_error(str(error), label)])
