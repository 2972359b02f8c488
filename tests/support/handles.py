"""Lets one test, written as ordinary code, drive the async classes too."""

import asyncio
import contextlib
import inspect
import queue
import socket
import threading
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import inferry


def lists(outputs):
    return {name: array.tolist() for name, array in outputs.items()}


def values(chunks):
    return [chunk["output"].item() for chunk in chunks]


def sockets_to(url):
    """The local ports of this process's connections to a server."""
    port, found = int(url.rpartition(":")[2]), set()
    for entry in list(Path("/dev/fd").iterdir()):  # The system's table of sockets skips some while others change.
        with contextlib.suppress(OSError):
            each = socket.socket(fileno=int(entry.name))
            try:
                found |= {each.getsockname()[1]} if each.getpeername()[1:2] == (port,) else set()
            finally:
                each.detach()
    return found


@contextlib.contextmanager
def running_loop():
    """A loop on another thread. Leaving fails if it had to report an error that nobody took."""
    loop, faults = asyncio.new_event_loop(), []
    loop.set_exception_handler(lambda _, context: faults.append(context))
    loop.set_default_executor(ThreadPoolExecutor(8, "loop"))
    thread = threading.Thread(target=loop.run_forever, daemon=True)
    thread.start()
    try:
        yield loop
    finally:
        asyncio.run_coroutine_threadsafe(loop.shutdown_default_executor(), loop).result(60)
        loop.call_soon_threadsafe(loop.stop)
        thread.join()
        loop.close()
    assert not faults


class Awaited:
    """An async client, server, handle or iterator, whose every method is called and awaited on `loop`."""

    def __init__(self, inner, loop):
        self.inner, self._loop = inner, loop

    def __getattr__(self, name):
        found = getattr(self.inner, name)
        return (lambda *args, **keywords: self._run(found, args, keywords)) if inspect.ismethod(found) else found

    def __iter__(self):
        return self

    def __next__(self):
        with contextlib.suppress(StopAsyncIteration):
            return self.__anext__()
        raise StopIteration

    def __enter__(self):
        return self.__aenter__()

    def __exit__(self, *exception):
        self.__aexit__(*exception)

    def _run(self, method, args, keywords):
        async def call():
            result = method(*args, **keywords)
            return await result if inspect.isawaitable(result) else result

        result = asyncio.run_coroutine_threadsafe(call(), self._loop).result(90)
        return Awaited(result, self._loop) if type(result).__name__.startswith("Async") else result


def client_of(url, loop, **settings):
    """With a loop, an `AsyncClient`."""
    return Awaited(inferry.AsyncClient(url, **settings), loop) if loop else inferry.Client(url, **settings)


class Pieces(queue.SimpleQueue):
    """A stream's input, of either kind, that comes as the test puts it. `None` ends it, and an error is raised."""

    def __iter__(self):
        return iter(self._next, None)

    async def __aiter__(self):
        while (piece := await asyncio.to_thread(self._next)) is not None:
            yield piece

    def _next(self):
        if isinstance(piece := self.get(timeout=60), Exception):
            raise piece
        return piece
