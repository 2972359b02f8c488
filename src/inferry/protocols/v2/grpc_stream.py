"""gRPC's `ModelStreamInfer`, under Triton's rules.

One call carries any number of requests, for any models. Plain answers keep the order of their requests, and the
chunks of streams go as they come. A request that fails gets a message, and the call goes on.

Requests for a `stream` method are the pieces of its input: those of one model and one `sequence_id` make one
stream, which ends at `sequence_end`, or when the client stops sending.
"""

import asyncio
import contextlib
import functools
from collections.abc import AsyncIterator, Coroutine, Hashable, Mapping
from typing import Any, TypeAlias

from inferry.core.errors import Error, Interrupted, InvalidInput, Unavailable, Unsupported, show
from inferry.core.request import EXACT, Request
from inferry.core.signature import Description
from inferry.core.tensors import Buffer
from inferry.engine.engine import Engine
from inferry.engine.requests.streams import ResponseStream, SingleResponse
from inferry.net.grpc import GrpcCall
from inferry.protocols import costs
from inferry.routing.middleware import RequestHeaders, ResponseFilter
from inferry.routing.routes import Routes
from inferry.wire import inference_grpc

#: Past this many unanswered requests, the call is not read until one ends.
_MAX_IN_FLIGHT = 1024
#: A model's name, its version and a `sequence_id`.
_Key: TypeAlias = tuple[str, str, Hashable]


async def serve(engine: Engine, routes: Routes, messages: AsyncIterator[Buffer], call: GrpcCall) -> None:
    await asyncio.create_task(_Conversation(engine, routes, call).run(messages))


class _Conversation:
    def __init__(self, engine: Engine, routes: Routes, call: GrpcCall) -> None:
        self._routes = routes
        self._engine = engine
        self._call = call
        self._ends_on_error = call.headers.get(b"triton_grpc_error", b"").lower() == b"true"
        #: A moment late, so that the call ends with its own status, and not with an error message and then OK.
        self._deadline = None if call.deadline is None else call.deadline + 0.005
        self._in_flight = 0
        self._answered = asyncio.Event()
        self._count = 0
        self._tasks = asyncio.TaskGroup()
        self._open: set[ResponseStream | SingleResponse] = set()
        self._last_plain: asyncio.Task[None] | None = None
        #: The streams whose input has not ended. `None` for one that has failed, whose later pieces are dropped.
        self._fed: dict[_Key, ResponseStream | SingleResponse | None] = {}
        self._described: dict[_Key, Description] = {}

    @property
    def _is_feeding(self) -> bool:
        return any(stream in self._open for stream in self._fed.values())

    async def run(self, messages: AsyncIterator[Buffer]) -> None:
        try:
            async with self._tasks:
                cut_short = await self._read(messages)
        except ExceptionGroup as group:
            raise group.exceptions[0] from None
        finally:
            for stream in self._open:
                stream.close()
        if cut_short is not None:
            raise cut_short

    async def _read(self, messages: AsyncIterator[Buffer]) -> Error | None:
        """The error that ends the call once the accepted requests are answered, if there is one."""
        try:
            async for data in messages:
                if self._in_flight >= _MAX_IN_FLIGHT:
                    await self._wait_for_room()
                self._count += 1
                await self._accept(data)
                self._call.hold(self._is_feeding)
        except Error as error:
            # Requests of this call have run, so the client must not take it for one that it may send again.
            ending = Interrupted(*error.args) if isinstance(error, Unavailable) else error
            for stream in self._fed.values():
                if isinstance(stream, ResponseStream):
                    stream.abort(ending)
            return ending
        for stream in self._fed.values():
            if stream is not None:
                await stream.send(None)
        return None

    async def _wait_for_room(self) -> None:
        """Not where only streams are left, which may all be waiting for pieces that have yet to be read."""
        while self._in_flight >= _MAX_IN_FLIGHT:
            if self._is_feeding and (self._last_plain is None or self._last_plain.done()):
                return
            self._answered.clear()
            await self._answered.wait()

    async def _accept(self, data: Buffer) -> None:
        try:
            is_costly = costs.is_costly_grpc(data)
            name, version, request = await self._engine.offload.decode_if(
                is_costly, inference_grpc.decode_request, data
            )
            request.deadline, request.context = self._deadline, self._call.context
            parameters = request.parameters or {}
            key = (name, version, parameters.get("sequence_id") or 0)
            follows = key in self._fed and not parameters.get("sequence_start")
            # A stream keeps its version, which may have been swapped out since.
            description = self._described[key] if follows else self._engine.describe(name, version).description
            is_whole = not (follows and key[2]) and description.choose(parameters, streamed=True).method != "stream"
        except Error as error:
            name, version, request_id = inference_grpc.identify(data)
            self._engine.record_rejection(name, version, error, self._call.context, request_id)
            self._refuse(error, request_id)
            return
        try:
            if is_whole:
                await self._begin(name, version, description, request)
                return
            if follows:
                await self._feed(key, request)
            else:
                await self._end_input(key)
                if len(self._fed) >= _MAX_IN_FLIGHT:
                    raise InvalidInput(f"this call has {len(self._fed)} streams with no sequence_end")
                self._fed[key], self._described[key] = None, description
                try:
                    self._fed[key] = await self._begin(name, version, description, request)
                except Error as error:
                    self._refuse(error, request.id)
            if parameters.get("sequence_end"):
                await self._end_input(key)
        except Error as error:
            self._refuse(error, request.id)

    async def _feed(self, key: _Key, request: Request) -> None:
        if request.tensor_extensions is not None and request.tensor_extensions.inputs:
            raise Unsupported("the later pieces of a stream cannot be in shared memory")
        if not isinstance(stream := self._fed[key], ResponseStream) or not request.inputs:
            return
        if stream.is_blocked_in_queue:
            await asyncio.sleep(0)  # It may have been queued in this very turn of the loop.
        # To wait would hold up the pieces of the streams that it is queued behind, and so for ever.
        others = (other for each, other in self._fed.items() if each[0] == key[0] and other is not stream)
        if stream.is_blocked_in_queue and any(other in self._open for other in others):
            stream.abort(Unavailable(f"model {show(key[0])} has no room for another stream of this call (max_streams)"))
        await stream.send(request)

    async def _end_input(self, key: _Key) -> None:
        self._described.pop(key, None)
        if (stream := self._fed.pop(key, None)) is not None:
            await stream.send(None)

    async def _begin(
        self, name: str, version: str, description: Description, request: Request
    ) -> ResponseStream | SingleResponse:
        if self._in_flight >= _MAX_IN_FLIGHT:
            raise Unavailable(f"this call has its limit of {_MAX_IN_FLIGHT} open streams")
        try:
            filters = self._routes.prepare(request, description, RequestHeaders("grpc", self._call.headers))
        except Error as error:
            self._engine.record_rejection(name, version, error, request.context, request.id)
            raise
        stream, parameters = await self._engine.stream(name, version, request), request.parameters or {}
        self._open.add(stream)
        if isinstance(stream, SingleResponse):
            self._last_plain = self._spawn(self._relay(stream, request.id, parameters, filters, self._last_plain))
        else:
            self._spawn(self._relay(stream, request.id, parameters, filters, None))
        return stream

    def _spawn(self, answering: Coroutine[Any, Any, None]) -> asyncio.Task[None]:
        self._in_flight += 1
        return self._tasks.create_task(answering)

    def _make_room(self) -> None:
        self._in_flight -= 1
        self._answered.set()

    def _refuse(self, error: Error, request_id: str) -> None:
        async def in_turn(previous: asyncio.Task[None] | None) -> None:
            if previous is not None:
                await asyncio.wait([previous])
            await self._report(error, request_id)
            self._make_room()

        self._last_plain = self._spawn(in_turn(self._last_plain))

    async def _relay(
        self,
        stream: ResponseStream | SingleResponse,
        request_id: str,
        parameters: Mapping[str, Any],
        filters: list[ResponseFilter],
        previous: asyncio.Task[None] | None,
    ) -> None:
        exact, plain = EXACT in parameters, isinstance(stream, SingleResponse)
        marks_end = not plain and parameters.get("triton_enable_empty_final_response")
        if previous is not None:
            await asyncio.wait([previous])
        try:
            with contextlib.closing(stream):
                while (response := await stream.receive()) is not None:
                    for response_filter in filters:
                        response = await response_filter(response)
                    final = plain or (response.last and not marks_end)
                    if costs.is_costly_as_raw(response):
                        encode = functools.partial(inference_grpc.encode_stream_response, final=final, exact=exact)
                        parts = await self._engine.offload.encode(costs.size_of(response), encode, response)
                    else:
                        parts = inference_grpc.encode_stream_response(response, final=final, exact=exact)
                    await self._call.send(parts)
            if isinstance(stream, ResponseStream) and marks_end:
                await self._call.send(
                    inference_grpc.encode_stream_response(stream.final_response, final=True, exact=False)
                )
        except Error as error:
            await self._report(error, request_id)
        self._open.discard(stream)
        self._call.hold(self._is_feeding)
        self._make_room()

    async def _report(self, error: Error, request_id: str) -> None:
        if self._ends_on_error:
            # It ends the call's other requests too, and those may have started.
            raise Interrupted(*error.args) if isinstance(error, Unavailable) and self._count > 1 else error
        await self._call.send([inference_grpc.encode_stream_error(str(error), request_id)])
