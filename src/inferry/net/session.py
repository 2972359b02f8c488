"""What the two versions of HTTP have in common on one connection."""

import abc
import asyncio
import dataclasses
from collections.abc import Callable

from inferry.core.logs import logger
from inferry.net.exchange import Handler
from inferry.net.limits import BodyMemory, Limits


@dataclasses.dataclass
class ListenerContext:
    """What all of a server's connections share."""

    handler: Handler
    limits: Limits
    memory: BodyMemory
    #: Each read is parsed before the next begins, so one buffer serves every connection. It is small enough
    #: that a read is still in the processor's cache while HTTP/2 copies it out.
    scratch: memoryview = dataclasses.field(default_factory=lambda: memoryview(bytearray(128 * 1024)))
    #: The writes that are due at the end of this turn of the loop. One callback for all costs less than one each.
    flushes: list[Callable[[], None]] = dataclasses.field(default_factory=list)

    def flush(self) -> None:
        due, self.flushes[:] = self.flushes[:], ()
        for flush in due:
            try:
                flush()
            except Exception:  # One connection's fault must not leave the others unanswered.
                logger.exception("internal error")


class Session(abc.ABC):
    """Speaks one version of HTTP on a transport."""

    def __init__(self, site: ListenerContext, transport: asyncio.Transport) -> None:
        self.site = site
        self.transport = transport
        self.loop = asyncio.get_running_loop()
        #: Bytes handed to the transport, sent or not.
        self.written = 0
        #: Set while the client is behind with reading.
        self.congested = False
        #: Set by any traffic. The connection clears it to find idleness with no clock on the hot path.
        self.active = True

    @property
    @abc.abstractmethod
    def busy(self) -> bool:
        """Whether a request is being received or answered."""

    @abc.abstractmethod
    def buffer(self) -> memoryview:
        """Where the socket's next bytes go."""

    @abc.abstractmethod
    def received(self, size: int) -> None:
        """`size` bytes have been read into `buffer()`."""

    @abc.abstractmethod
    def feed(self, data: bytes) -> None: ...

    @abc.abstractmethod
    def writable(self) -> None:
        """The client has caught up."""

    @abc.abstractmethod
    def check_pace(self, now: float) -> None:
        """Give up on whatever the client has stalled."""

    @abc.abstractmethod
    def drain(self) -> None:
        """Tell the client to send its next requests elsewhere. Those already sent are still answered."""

    @abc.abstractmethod
    def lost(self) -> None:
        """The connection has closed."""

    def close(self) -> None:
        if not self.transport.is_closing():  # asyncio's TLS transport is unusable after a second close.
            self.transport.close()
