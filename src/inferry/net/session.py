"""The base class of the HTTP/1.1 and HTTP/2 sessions, and the state that connections share."""

import abc
import asyncio
import dataclasses
from collections.abc import Callable

from inferry.core.logs import logger
from inferry.net.exchange import Handler
from inferry.net.http1_parsing import HeaderParser
from inferry.net.limits import BodyMemory, Limits


@dataclasses.dataclass
class ListenerContext:
    """The state that all of a server's connections share."""

    handler: Handler
    limits: Limits
    memory: BodyMemory
    #: Each read is parsed before the next begins, so one buffer serves every connection. The buffer is small enough
    #: that a read is still in the processor's cache while HTTP/2 copies it out.
    scratch: memoryview = dataclasses.field(default_factory=lambda: memoryview(bytearray(128 * 1024)))
    header_parser: HeaderParser = dataclasses.field(default_factory=HeaderParser)
    #: The writes that are due after this iteration of the event loop. One callback for all is cheaper than one each.
    flushes: list[Callable[[], None]] = dataclasses.field(default_factory=list)

    def flush(self) -> None:
        due, self.flushes[:] = self.flushes[:], ()
        for flush in due:
            try:
                flush()
            except Exception:  # One connection's failure must not block the responses of the others.
                logger.exception("internal error")


class Session(abc.ABC):
    """Implements one version of HTTP on a transport."""

    def __init__(self, context: ListenerContext, transport: asyncio.Transport) -> None:
        self.context = context
        self.transport = transport
        self.loop = asyncio.get_running_loop()
        #: The number of bytes passed to the transport, whether or not they have been sent.
        self.written = 0
        #: Whether the client has fallen behind in reading.
        self.congested = False
        #: Any traffic sets this. The connection clears it, and so detects idleness with no clock on the hot path.
        self.active = True

    @property
    @abc.abstractmethod
    def busy(self) -> bool:
        """Whether a request is being received or handled."""

    @abc.abstractmethod
    def buffer(self, size_hint: int = -1) -> memoryview:
        """Return the buffer for the socket's next bytes. The event loop passes `size_hint`, which is not used."""

    @abc.abstractmethod
    def received(self, size: int) -> None:
        """Process the `size` bytes that have been read into `buffer()`."""

    @abc.abstractmethod
    def feed(self, data: bytes) -> None: ...

    @abc.abstractmethod
    def writable(self) -> None:
        """Resume writing, since the client has caught up."""

    @abc.abstractmethod
    def check_stalls(self, now: float) -> None:
        """Time out any transfer that the client has stalled."""

    @abc.abstractmethod
    def drain(self) -> None:
        """Tell the client to send its next requests elsewhere. Requests that it has already sent are still served."""

    @abc.abstractmethod
    def lost(self) -> None:
        """Clean up after the connection has closed."""

    def close(self) -> None:
        if not self.transport.is_closing():  # asyncio's TLS transport is unusable after a second close.
            self.transport.close()
