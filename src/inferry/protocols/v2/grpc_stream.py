"""gRPC's `ModelStreamInfer`, under Triton's rules.

One call carries any number of requests, for any models. Single responses are sent in the order of their requests, and
the chunks of streams as they arrive. A request that fails gets an error message, and the call continues.

Requests for a `stream` method are the chunks of its input. The requests with the same model and `sequence_id` form one
stream, which ends at `sequence_end` or when the client stops sending.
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

#: While this many requests are unfinished, no more messages are read from the call.
_MAX_IN_FLIGHT = 1024
#: A model's name, its version and a `sequence_id`.
_Key: TypeAlias = tuple[str, str, Hashable]
_Responses: TypeAlias = ResponseStream | SingleResponse


async def serve(engine: Engine, routes: Routes, messages: AsyncIterator[Buffer], call: GrpcCall) -> None:
    await asyncio.create_task(_StreamInferCall(engine, routes, call).run(messages))


class _StreamInferCall:
    """The state of one `ModelStreamInfer` call."""

    def __init__(self, engine: Engine, routes: Routes, call: GrpcCall) -> None:
        self._routes = routes
        self._engine = engine
        self._call = call
        self._ends_on_error = call.headers.get(b"triton_grpc_error", b"").lower() == b"true"
        #: The margin makes the call end with its own status, rather than with an error message followed by OK.
        self._deadline = None if call.deadline is None else call.deadline + 0.005
        self._in_flight = 0
        self._request_finished = asyncio.Event()
        self._request_count = 0
        self._tasks = asyncio.TaskGroup()
        self._open: set[_Responses] = set()
        self._last_single: asyncio.Task[None] | None = None
        #: The streams whose input has not ended. A failed stream is `None`, and its later chunks are discarded.
        self._input_streams: dict[_Key, _Responses | None] = {}
        self._descriptions: dict[_Key, Description] = {}

    @property
    def _expects_input(self) -> bool:
        return any(stream in self._open for stream in self._input_streams.values())

    async def run(self, messages: AsyncIterator[Buffer]) -> None:
        try:
            async with self._tasks:
                final_error = await self._read(messages)
        except ExceptionGroup as group:
            raise group.exceptions[0] from None
        finally:
            for stream in self._open:
                stream.close()
        if final_error is not None:
            raise final_error

    async def _read(self, messages: AsyncIterator[Buffer]) -> Error | None:
        """Accept every request, and return any error that must end the call once the accepted requests finish."""
        try:
            async for data in messages:
                if self._in_flight >= _MAX_IN_FLIGHT:
                    await self._wait_for_room()
                self._request_count += 1
                await self._accept(data)
                self._call.hold(self._expects_input)
        except Error as error:
            # Some requests of this call have run, so the client must not conclude that it may retry the call.
            final_error = Interrupted(*error.args) if isinstance(error, Unavailable) else error
            for stream in self._input_streams.values():
                if isinstance(stream, ResponseStream):
                    stream.abort(final_error)
            return final_error
        for stream in self._input_streams.values():
            if stream is not None:
                await stream.send(None)
        return None

    async def _wait_for_room(self) -> None:
        """Do not wait if only streams are left, since they may all be waiting for chunks that are still unread."""
        while self._in_flight >= _MAX_IN_FLIGHT:
            if self._expects_input and (self._last_single is None or self._last_single.done()):
                return
            self._request_finished.clear()
            await self._request_finished.wait()

    async def _accept(self, data: Buffer) -> None:
        try:
            is_costly, offload = costs.is_costly_grpc(data), self._engine.offload
            name, version, request = await offload.decode_if(is_costly, inference_grpc.decode_request, data)
            request.deadline, request.context = self._deadline, self._call.context
            parameters = request.parameters or {}
            key = (name, version, parameters.get("sequence_id") or 0)
            continues = key in self._input_streams and not parameters.get("sequence_start")
            if continues:
                self._call.team.require(name)
            else:
                self._call.team.admit(name)
                await self._engine.ensure_loaded(name)
            # A stream keeps its version, even if that version has been replaced since.
            description = self._descriptions[key] if continues else self._engine.describe(name, version).description
            is_whole = not (continues and key[2]) and description.choose(parameters, streamed=True).method != "stream"
        except Error as error:
            name, version, request_id = inference_grpc.identify(data)
            self._engine.record_rejection(name, version, error, self._call.context, request_id)
            self._refuse(error, request_id)
            return
        try:
            if is_whole:
                await self._begin(name, version, description, request)
                return
            if continues:
                await self._feed(key, request)
            else:
                await self._end_input(key)
                if len(self._input_streams) >= _MAX_IN_FLIGHT:
                    raise InvalidInput(f"this call has {len(self._input_streams)} streams with no sequence_end")
                self._input_streams[key], self._descriptions[key] = None, description
                try:
                    self._input_streams[key] = await self._begin(name, version, description, request)
                except Error as error:
                    self._refuse(error, request.id)
            if parameters.get("sequence_end"):
                await self._end_input(key)
        except Error as error:
            self._refuse(error, request.id)

    async def _feed(self, key: _Key, request: Request) -> None:
        if request.tensor_extensions is not None and request.tensor_extensions.inputs:
            raise Unsupported("the later pieces of a stream cannot be in shared memory")
        if not isinstance(stream := self._input_streams[key], ResponseStream) or not request.inputs:
            return
        if stream.is_blocked_in_queue:
            await asyncio.sleep(0)  # The stream may have been queued in this iteration of the event loop.
        # Waiting would block the chunks of the streams that this one is queued behind, and so would deadlock.
        others = (other for each, other in self._input_streams.items() if each[0] == key[0] and other is not stream)
        if stream.is_blocked_in_queue and any(other in self._open for other in others):
            stream.abort(Unavailable(f"model {show(key[0])} has no room for another stream of this call (max_streams)"))
        await stream.send(request)

    async def _end_input(self, key: _Key) -> None:
        self._descriptions.pop(key, None)
        if (stream := self._input_streams.pop(key, None)) is not None:
            await stream.send(None)

    async def _begin(self, name: str, version: str, description: Description, request: Request) -> _Responses:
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
            self._last_single = self._spawn(self._forward(stream, request.id, parameters, filters, self._last_single))
        else:
            self._spawn(self._forward(stream, request.id, parameters, filters, None))
        return stream

    def _spawn(self, responding: Coroutine[Any, Any, None]) -> asyncio.Task[None]:
        self._in_flight += 1
        return self._tasks.create_task(responding)

    def _finish_request(self) -> None:
        self._in_flight -= 1
        self._request_finished.set()

    def _refuse(self, error: Error, request_id: str) -> None:
        async def report_in_order(previous: asyncio.Task[None] | None) -> None:
            if previous is not None:
                await asyncio.wait([previous])
            await self._report(error, request_id)
            self._finish_request()

        self._last_single = self._spawn(report_in_order(self._last_single))

    async def _forward(
        self,
        stream: _Responses,
        request_id: str,
        parameters: Mapping[str, Any],
        filters: list[ResponseFilter],
        previous: asyncio.Task[None] | None,
    ) -> None:
        exact, is_single = EXACT in parameters, isinstance(stream, SingleResponse)
        marks_end = not is_single and parameters.get("triton_enable_empty_final_response")
        if previous is not None:
            await asyncio.wait([previous])
        try:
            with contextlib.closing(stream):
                while (response := await stream.receive()) is not None:
                    for response_filter in filters:
                        response = await response_filter(response)
                    final = is_single or (response.last and not marks_end)
                    if costs.is_costly_as_raw(response):
                        encode = functools.partial(inference_grpc.encode_stream_response, final=final, exact=exact)
                        parts = await self._engine.offload.encode(costs.size_of(response), encode, response)
                    else:
                        parts = inference_grpc.encode_stream_response(response, final=final, exact=exact)
                    await self._call.send(parts)
            if isinstance(stream, ResponseStream) and marks_end:
                parts = inference_grpc.encode_stream_response(stream.final_response, final=True, exact=False)
                await self._call.send(parts)
        except Error as error:
            await self._report(error, request_id)
        self._open.discard(stream)
        self._call.hold(self._expects_input)
        self._finish_request()

    async def _report(self, error: Error, request_id: str) -> None:
        if self._ends_on_error:
            # The error ends the call's other requests too, and they may have started.
            raise Interrupted(*error.args) if isinstance(error, Unavailable) and self._request_count > 1 else error
        await self._call.send([inference_grpc.encode_stream_error(str(error), request_id)])
