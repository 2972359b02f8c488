"""What a listener allows its clients, and the memory that request bodies are read into."""

import dataclasses
from collections.abc import Callable

from inferry.net.pacing import Pacer

MAX_HEADER_BYTES = 64 * 1024
MAX_HEADER_COUNT = 128
MAX_STREAMS = 1024
#: Longer than the idle timeouts of common proxies and balancers, which must be the side that closes.
IDLE_TIMEOUT_S = 620.0
#: A client that moves less than this within one `client_timeout_s` has stalled.
MIN_PROGRESS = 1024


@dataclasses.dataclass(frozen=True)
class Limits:
    #: Of one body or gRPC message, both as sent and decompressed.
    max_request_bytes: int = 256 << 20
    max_connections: int = 10_000
    client_timeout_s: float = 60.0


class BodyMemory:
    """Shared by a server's listeners, so that the bodies being read at one time have one bound."""

    def __init__(self, allocate: Callable[[int], memoryview], capacity: int) -> None:
        self.allocate = allocate
        self.capacity = capacity
        #: Bytes received and not yet handed to a handler. What a client only announces costs nothing.
        self.used = 0
        self.pacer = Pacer()


class StallWatch:
    """Tells when a count of bytes has stopped growing."""

    __slots__ = ("_count", "_since")

    def __init__(self, count: int, now: float) -> None:
        self._count = count
        self._since = now

    def stalled(self, count: int, now: float, timeout: float) -> bool:
        if count - self._count >= MIN_PROGRESS:
            self._count, self._since = count, now
        return now - self._since > timeout
