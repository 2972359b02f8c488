"""One TCP or TLS connection, for ordinary code or for asyncio. The two differ only in how they wait."""

import asyncio
import contextlib
import errno
import functools
import os
import select
import socket
import ssl
import threading
import time
from collections.abc import Callable, Sequence
from typing import Any, TypeVar

from inferry.core.errors import DeadlineExceeded
from inferry.core.tensors import Buffer

_T = TypeVar("_T")
#: A family and an address, as `getaddrinfo` gives them.
Address = tuple[socket.AddressFamily, Any]

_READ_SIZE = 256 * 1024
_JOIN_UP_TO = 64 * 1024
_CONNECT_TIMEOUT_S = 10.0


async def resolve(host: str, port: int, *, blocking: bool = False) -> list[Address]:
    if blocking:
        found = socket.getaddrinfo(host, port, type=socket.SOCK_STREAM)
    else:
        found = await asyncio.get_running_loop().getaddrinfo(host, port, type=socket.SOCK_STREAM)
    return [(entry[0], entry[4]) for entry in found]


async def connect(
    addresses: Sequence[Address], host: str, tls: ssl.SSLContext | None, deadline: float | None, *, blocking: bool
) -> "Connection":
    """To the first address that answers. `host` is the name that its certificate must bear."""
    for index, (family, address) in enumerate(addresses, 1):
        connection = Connection(socket.socket(family), blocking=blocking)
        limit = time.monotonic() + _CONNECT_TIMEOUT_S
        try:
            await connection.establish(address, host, tls, min(deadline or limit, limit))
            return connection
        except BaseException as error:
            connection.close()
            slow = isinstance(error, DeadlineExceeded) and (deadline is None or deadline > limit)
            if index < len(addresses) and (slow or isinstance(error, OSError)):
                continue
            if slow:
                raise TimeoutError(errno.ETIMEDOUT, f"no answer in {_CONNECT_TIMEOUT_S:g} s") from None
            raise
    raise OSError(errno.EHOSTUNREACH, "it has no address")


class Connection:
    """One thread or task may send while another receives, and any may close it. Failures are `OSError`s."""

    def __init__(self, sock: socket.socket, *, blocking: bool) -> None:
        sock.setblocking(False)
        sock.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        sock.setsockopt(socket.SOL_SOCKET, socket.SO_KEEPALIVE, 1)
        self._socket = sock
        self._blocking = blocking
        #: OpenSSL allows one thread at a time. Reentrant, since the collector may close a stream at any point.
        self._lock = threading.RLock()
        self._waiting = 0
        self._waiters: dict[bool, set[asyncio.Future[None]]] = {False: set(), True: set()}
        self._closed = False

    @property
    def is_quiet(self) -> bool:
        """Whether an idle connection is still of use: a server that has closed it makes it readable."""
        with self._lock:
            return not self._closed and not self._poll(writing=False, timeout_ms=0)

    async def establish(self, address: Any, host: str, tls: ssl.SSLContext | None, deadline: float) -> None:
        if (code := self._socket.connect_ex(address)) == errno.EINPROGRESS:
            await self._wait(True, deadline)
            code = self._socket.getsockopt(socket.SOL_SOCKET, socket.SO_ERROR)
        if code:
            raise OSError(code, os.strerror(code))
        if tls is not None:
            secured = self._socket = tls.wrap_socket(self._socket, server_hostname=host, do_handshake_on_connect=False)
            await self._when_ready(secured.do_handshake, False, deadline)

    async def send(self, parts: Sequence[Buffer], deadline: float | None) -> None:
        for part in [b"".join(parts)] if sum(map(len, parts)) <= _JOIN_UP_TO else parts:
            view = memoryview(part)
            while view:
                view = view[await self._when_ready(functools.partial(self._socket.send, view), True, deadline) :]

    async def receive(self, deadline: float | None) -> bytes:
        """No bytes: the other side has closed."""
        if type(self._socket) is socket.socket:  # An answer is seldom there already. Under TLS it may be, unseen.
            await self._wait(False, deadline)
        elif deadline is not None and time.monotonic() >= deadline:
            raise DeadlineExceeded("the call's deadline has passed")
        return await self._when_ready(functools.partial(self._socket.recv, _READ_SIZE), False, deadline)

    def close(self) -> None:
        with self._lock:
            self._closed = True
            if not self._waiting:
                self._socket.close()
                return
            with contextlib.suppress(OSError):  # That wakes those who wait, and the last of them closes it.
                socket.socket.shutdown(self._socket, socket.SHUT_RDWR)

    async def _when_ready(self, step: Callable[[], _T], writing: bool, deadline: float | None) -> _T:
        while True:
            try:
                with self._lock:
                    self._require_open()
                    return step()
            except BlockingIOError:
                wants_to_write = writing
            except (ssl.SSLWantReadError, ssl.SSLWantWriteError) as error:
                wants_to_write = isinstance(error, ssl.SSLWantWriteError)
            await self._wait(wants_to_write, deadline)

    async def _wait(self, writing: bool, deadline: float | None) -> None:
        left = None if deadline is None else deadline - time.monotonic()
        if left is not None and left <= 0:
            raise DeadlineExceeded("the call's deadline has passed")
        with self._lock:
            self._require_open()
            self._waiting += 1
        try:
            if self._blocking:
                self._poll(writing, None if left is None else min(left * 1000 + 1, 2**31 - 1))
            else:
                await self._suspend(writing, left)
        finally:
            with self._lock:
                self._waiting -= 1
                if self._closed and not self._waiting:
                    self._socket.close()
        if deadline is not None and time.monotonic() >= deadline:
            raise DeadlineExceeded("the call's deadline has passed")

    def _poll(self, writing: bool, timeout_ms: float | None) -> bool:
        poller = select.poll()
        poller.register(self._socket, select.POLLOUT if writing else select.POLLIN)
        return bool(poller.poll(timeout_ms))

    async def _suspend(self, writing: bool, left: float | None) -> None:
        loop, descriptor, waiters = asyncio.get_running_loop(), self._socket.fileno(), self._waiters[writing]
        if not waiters:
            (loop.add_writer if writing else loop.add_reader)(descriptor, _wake, waiters)
        waiter = loop.create_future()
        waiters.add(waiter)
        # The loop's clock may be coarser than ours, and must not wake the waiter short of its deadline.
        timer = None if left is None else loop.call_later(left + 0.002, _wake, [waiter])
        try:
            await waiter
        finally:
            waiters.discard(waiter)
            if timer is not None:
                timer.cancel()
            if not waiters:
                (loop.remove_writer if writing else loop.remove_reader)(descriptor)

    def _require_open(self) -> None:
        if self._closed:
            raise ConnectionAbortedError(errno.ECONNABORTED, "the connection has been closed")


def _wake(waiters: "Sequence[asyncio.Future[None]] | set[asyncio.Future[None]]") -> None:
    for waiter in waiters:
        if not waiter.done():
            waiter.set_result(None)
