"""The iterators over a call's responses. Closing or dropping an iterator cancels the rest of the call."""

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

#: An open call, and the function that builds a request from each further piece of its input.
Opened: TypeAlias = tuple[CallStream, Callable[[Any], Request]]
Pieces: TypeAlias = Iterable[Any] | AsyncIterable[Any]


class _CallState:
    """The state of one call. The input feeder holds this and not the iterator, so the iterator can be collected."""

    def __init__(self) -> None:
        self.stream: CallStream | None = None
        self.failure: BaseException | None = None
        self.closed = False

    async def open(self, opening: Coroutine[Any, Any, Opened]) -> Callable[[Any], Request] | None:
        """Open the call. A rejection is stored for the reader, which is where a remote rejection would arrive."""
        try:
            stream, to_request = await opening
        except Error as error:
            self.fail(error)
            return None
        self.stream = stream
        if self.closed:
            self.close()
        return to_request

    async def feed(self, pieces: AsyncGenerator[Any, None], to_request: Callable[[Any], Request]) -> None:
        if (stream := self.stream) is None:
            return
        try:
            async with contextlib.aclosing(pieces):
                async for piece in pieces:
                    if self.closed or not await self._send(stream, to_request(piece)):
                        return
            await self._send(stream, None)
        except BaseException as error:  # The input iterator raised, or yielded a piece that cannot be sent.
            self.fail(error)

    async def next(self) -> Response | None:
        try:
            response = None if (stream := self.stream) is None else await stream.receive()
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
        if (stream := self.stream) is not None:
            self.stream = None  # grpcio keeps a connection open while any of its calls is referenced.
            stream.close()

    @staticmethod
    async def _send(stream: CallStream, request: Request | None) -> bool:
        with contextlib.suppress(Error):  # The call has ended, and its reader gets the cause.
            await stream.send(request)
            return not stream.ended
        return False


class _Responses(Generic[_T]):
    """The base of both iterators, which cancels the call when it is closed or collected."""

    def __init__(self, convert: Callable[[Response], _T]) -> None:
        self._call = _CallState()
        self._convert = convert

    def close(self) -> None:
        """Cancel the rest of the call. If a generator is serving the call, the generator is closed."""
        self._call.failure = None
        self._call.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def __del__(self) -> None:
        self.close()


class Responses(_Responses[_T]):
    """Iterates over a call's responses in synchronous code. A thread sends the pieces of input, if there are any."""

    def __init__(
        self, opening: Coroutine[Any, Any, Opened], convert: Callable[[Response], _T], pieces: Iterable[Any] | None
    ) -> None:
        super().__init__(convert)
        call = self._call
        to_request = run_sync(call.open(opening))
        if pieces is not None and to_request is not None:
            arguments = (run_sync, call.feed(_as_async(pieces), to_request))
            threading.Thread(target=contextvars.copy_context().run, args=arguments, daemon=True).start()

    def __iter__(self) -> Self:
        return self

    def __next__(self) -> _T:
        if (response := run_sync(self._call.next())) is None:
            raise StopIteration
        return self._convert(response)


class AsyncResponses(_Responses[_T]):
    """Iterates over a call's responses with `async for`. A task opens the call and sends the pieces of input."""

    _task: asyncio.Task[None] | None = None

    def __init__(
        self, opening: Coroutine[Any, Any, Opened], convert: Callable[[Response], _T], pieces: Pieces | None
    ) -> None:
        super().__init__(convert)
        call = self._call
        opened = self._opened = asyncio.Event()
        self._thread = threading.get_ident()

        async def run() -> None:
            try:
                to_request = await call.open(opening)
            except Exception as error:
                call.fail(error)
                return
            opened.set()
            if pieces is not None and to_request is not None:
                await call.feed(_cooperatively(pieces), to_request)

        def finished(_: object) -> None:
            opening.close()  # The task may have been cancelled before it started.
            opened.set()

        self._task = asyncio.get_running_loop().create_task(run())
        self._task.add_done_callback(finished)

    def close(self) -> None:
        """Cancel the rest of the call. If a generator is serving the call, the generator is closed."""
        if self._task is None:
            return
        loop = self._task.get_loop()
        with contextlib.suppress(RuntimeError):  # The task's loop has closed.
            if threading.get_ident() != self._thread and loop.is_running():  # Garbage collection runs on any thread.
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
            if (response := await self._call.next()) is None:
                raise StopAsyncIteration
        except BaseException:
            self.close()
            raise
        return self._convert(response)

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *exception: object) -> None:
        self.close()


async def _as_async(pieces: Iterable[Any]) -> AsyncGenerator[Any, None]:
    for piece in pieces:
        yield piece


async def _cooperatively(pieces: Pieces) -> AsyncGenerator[Any, None]:
    """Yield to the event loop after each piece, so that the reader runs even if producing and sending never wait."""
    async for piece in pieces if isinstance(pieces, AsyncIterable) else _as_async(pieces):
        yield piece
        await asyncio.sleep(0)
