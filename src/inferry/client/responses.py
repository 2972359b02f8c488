"""The iterators of a call's responses. Closing one, or dropping it, withdraws what is left of the call."""

import asyncio
import contextlib
import contextvars
import threading
from collections.abc import AsyncGenerator, AsyncIterable, Callable, Coroutine, Iterable
from typing import Any, Generic, Self, TypeAlias, TypeVar

from inferry.core.backend import CallStream, run_sync
from inferry.core.errors import Error
from inferry.core.request import Request, Response

_T = TypeVar("_T")

#: A call that has been opened, and the way to make a request of each further piece of its input.
Opened: TypeAlias = tuple[CallStream, Callable[[Any], Request]]
Pieces: TypeAlias = Iterable[Any] | AsyncIterable[Any]


class _Reading:
    """The state of one call. Whatever feeds the call holds this and not the iterator, which can so be collected."""

    def __init__(self) -> None:
        self.flow: CallStream | None = None
        self.failure: BaseException | None = None
        self.closed = False

    async def open(self, opening: Coroutine[Any, Any, Opened]) -> Callable[[Any], Request] | None:
        """A refusal is kept for the reader, which is where a remote one would arrive."""
        try:
            flow, to_request = await opening
        except Error as error:
            self.fail(error)
            return None
        self.flow = flow
        if self.closed:
            self.close()
        return to_request

    async def feed(self, pieces: AsyncGenerator[Any, None], to_request: Callable[[Any], Request]) -> None:
        if (flow := self.flow) is None:
            return
        try:
            async with contextlib.aclosing(pieces):
                async for piece in pieces:
                    if self.closed or not await self._send(flow, to_request(piece)):
                        return
            await self._send(flow, None)
        except BaseException as error:  # The caller's own iterator raised it, or gave what cannot be sent.
            self.fail(error)

    async def next(self) -> Response | None:
        try:
            response = None if (flow := self.flow) is None else await flow.receive()
        except BaseException as error:
            closed_elsewhere = self.closed and isinstance(error, Error)
            self.close()
            if not closed_elsewhere:
                raise
            response = None
        if response is None:
            self.close()
            failure, self.failure = self.failure, None
            if failure is not None:
                raise failure
        return response

    def fail(self, error: BaseException) -> None:
        if not self.closed:
            self.failure = error
            self.close()

    def close(self) -> None:
        self.closed = True
        if (flow := self.flow) is not None:
            self.flow = None  # grpcio keeps a connection for as long as any of its calls is held.
            flow.close()

    @staticmethod
    async def _send(flow: CallStream, request: Request | None) -> bool:
        with contextlib.suppress(Error):  # The call has ended, and its reader is told why.
            await flow.send(request)
            return not flow.ended
        return False


class _Responses(Generic[_T]):
    def __init__(self, convert: Callable[[Response], _T]) -> None:
        self._reading = _Reading()
        self._convert = convert

    def close(self) -> None:
        """Withdraw what is left of the call. A generator that is serving it is closed."""
        self._reading.failure = None
        self._reading.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def __del__(self) -> None:
        self.close()


class Responses(_Responses[_T]):
    def __init__(
        self, opening: Coroutine[Any, Any, Opened], convert: Callable[[Response], _T], pieces: Iterable[Any] | None
    ) -> None:
        super().__init__(convert)
        reading = self._reading
        to_request = run_sync(reading.open(opening))
        if pieces is not None and to_request is not None:
            arguments = (run_sync, reading.feed(_each(pieces), to_request))
            threading.Thread(target=contextvars.copy_context().run, args=arguments, daemon=True).start()

    def __iter__(self) -> Self:
        return self

    def __next__(self) -> _T:
        if (response := run_sync(self._reading.next())) is None:
            raise StopIteration
        return self._convert(response)


class AsyncResponses(_Responses[_T]):
    _task: asyncio.Task[None] | None = None

    def __init__(
        self, opening: Coroutine[Any, Any, Opened], convert: Callable[[Response], _T], pieces: Pieces | None
    ) -> None:
        super().__init__(convert)
        reading = self._reading
        opened = self._opened = asyncio.Event()
        self._thread = threading.get_ident()

        async def run() -> None:
            try:
                to_request = await reading.open(opening)
            except Exception as error:
                reading.fail(error)
                return
            opened.set()
            if pieces is not None and to_request is not None:
                await reading.feed(_in_turns(pieces), to_request)

        def finished(_: object) -> None:
            opening.close()  # In case it was cancelled before it began.
            opened.set()

        self._task = asyncio.get_running_loop().create_task(run())
        self._task.add_done_callback(finished)

    def close(self) -> None:
        """Withdraw what is left of the call. A generator that is serving it is closed."""
        if self._task is None:
            return
        loop = self._task.get_loop()
        with contextlib.suppress(RuntimeError):  # Its loop has closed.
            if threading.get_ident() != self._thread and loop.is_running():  # The collector runs on any thread.
                loop.call_soon_threadsafe(self.close)
                return
            super().close()
            self._task.cancel()

    async def aclose(self) -> None:
        self.close()

    def __aiter__(self) -> Self:
        return self

    async def __anext__(self) -> _T:
        try:
            await self._opened.wait()
            if (response := await self._reading.next()) is None:
                raise StopAsyncIteration
        except BaseException:
            self.close()
            raise
        return self._convert(response)

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *exception: object) -> None:
        self.close()


async def _each(pieces: Iterable[Any]) -> AsyncGenerator[Any, None]:
    for piece in pieces:
        yield piece


async def _in_turns(pieces: Pieces) -> AsyncGenerator[Any, None]:
    """Neither the pieces nor their sending need ever wait, and the reader must still get to run."""
    async for piece in pieces if isinstance(pieces, AsyncIterable) else _each(pieces):
        yield piece
        await asyncio.sleep(0)
