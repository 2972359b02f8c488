"""A TCP or TLS connection for synchronous code or for asyncio. The two modes differ only in how they wait."""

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
#: An address family and a socket address, as `getaddrinfo` returns them.
Address = tuple[socket.AddressFamily, Any]

_READ_SIZE = 256 * 1024
_MAX_JOINED_BYTES = 64 * 1024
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
    """Connect to the first address that accepts. `host` is the name that the server's certificate must have."""
    for index, (family, address) in enumerate(addresses, 1):
        connection = Connection(socket.socket(family), blocking=blocking)
        limit = time.monotonic() + _CONNECT_TIMEOUT_S
        try:
            await connection.establish(address, host, tls, min(deadline or limit, limit))
            return connection
        except BaseException as error:
            connection.close()
            timed_out = isinstance(error, DeadlineExceeded) and (deadline is None or deadline > limit)
            if index < len(addresses) and (timed_out or isinstance(error, OSError)):
                continue
            if timed_out:
                raise TimeoutError(errno.ETIMEDOUT, f"no answer in {_CONNECT_TIMEOUT_S:g} s") from None
            raise
    raise OSError(errno.EHOSTUNREACH, "it has no address")


class Connection:
    """A socket on which one thread or task may send while another receives. Any may close it. I/O raises `OSError`."""

    def __init__(self, sock: socket.socket, *, blocking: bool) -> None:
        sock.setblocking(False)
        sock.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        sock.setsockopt(socket.SOL_SOCKET, socket.SO_KEEPALIVE, 1)
        self._socket = sock
        self._blocking = blocking
        #: OpenSSL allows one thread at a time. The lock is reentrant because garbage collection may close a stream.
        self._lock = threading.RLock()
        self._waiter_count = 0
        self._waiters: dict[bool, set[asyncio.Future[None]]] = {False: set(), True: set()}
        self._closed = False

    @property
    def is_reusable(self) -> bool:
        """Whether an idle connection can be reused. The socket becomes readable when the server closes its end."""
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
        for part in [b"".join(parts)] if sum(map(len, parts)) <= _MAX_JOINED_BYTES else parts:
            view = memoryview(part)
            while view:
                view = view[await self._when_ready(functools.partial(self._socket.send, view), True, deadline) :]

    async def receive(self, deadline: float | None) -> bytes:
        """Return the next bytes, or empty bytes if the peer has closed the connection."""
        if type(self._socket) is socket.socket:  # Data is seldom ready, so wait first. TLS may buffer unseen data.
            await self._wait(False, deadline)
        elif deadline is not None and time.monotonic() >= deadline:
            raise DeadlineExceeded("the call's deadline has passed")
        return await self._when_ready(functools.partial(self._socket.recv, _READ_SIZE), False, deadline)

    def close(self) -> None:
        with self._lock:
            self._closed = True
            if not self._waiter_count:
                self._socket.close()
                return
            with contextlib.suppress(OSError):  # The shutdown wakes the waiters, and the last one closes the socket.
                socket.socket.shutdown(self._socket, socket.SHUT_RDWR)

    async def _when_ready(self, operation: Callable[[], _T], writing: bool, deadline: float | None) -> _T:
        while True:
            try:
                with self._lock:
                    self._require_open()
                    return operation()
            except BlockingIOError:
                wants_to_write = writing
            except (ssl.SSLWantReadError, ssl.SSLWantWriteError) as error:
                wants_to_write = isinstance(error, ssl.SSLWantWriteError)
            await self._wait(wants_to_write, deadline)

    async def _wait(self, writing: bool, deadline: float | None) -> None:
        remaining_s = None if deadline is None else deadline - time.monotonic()
        if remaining_s is not None and remaining_s <= 0:
            raise DeadlineExceeded("the call's deadline has passed")
        with self._lock:
            self._require_open()
            self._waiter_count += 1
        try:
            if self._blocking:
                self._poll(writing, None if remaining_s is None else min(remaining_s * 1000 + 1, 2**31 - 1))
            else:
                await self._suspend(writing, remaining_s)
        finally:
            with self._lock:
                self._waiter_count -= 1
                if self._closed and not self._waiter_count:
                    self._socket.close()
        if deadline is not None and time.monotonic() >= deadline:
            raise DeadlineExceeded("the call's deadline has passed")

    def _poll(self, writing: bool, timeout_ms: float | None) -> bool:
        poller = select.poll()
        poller.register(self._socket, select.POLLOUT if writing else select.POLLIN)
        return bool(poller.poll(timeout_ms))

    async def _suspend(self, writing: bool, remaining_s: float | None) -> None:
        loop, descriptor, waiters = asyncio.get_running_loop(), self._socket.fileno(), self._waiters[writing]
        if not waiters:
            (loop.add_writer if writing else loop.add_reader)(descriptor, _wake, waiters)
        waiter = loop.create_future()
        waiters.add(waiter)
        # The loop's clock may be coarser than `time.monotonic`, and must not wake the waiter before the deadline.
        timer = None if remaining_s is None else loop.call_later(remaining_s + 0.002, _wake, [waiter])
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
