"""The limits that a listener puts on its clients, and the memory that request bodies are read into."""

import dataclasses
from collections.abc import Callable

from inferry.net.pacing import Pacer

MAX_HEADER_BYTES = 64 * 1024
MAX_HEADER_COUNT = 128
MAX_STREAMS = 1024
#: This exceeds the idle timeouts of common proxies and load balancers, which must be the side that closes.
IDLE_TIMEOUT_S = 620.0
#: A client that transfers less than this within one `client_timeout_s` has stalled.
MIN_PROGRESS_BYTES = 1024


@dataclasses.dataclass(frozen=True)
class Limits:
    """The limits that a user can configure."""

    #: This applies to each body or gRPC message, both as sent and after decompression.
    max_request_bytes: int = 256 << 20
    max_connections: int = 10_000
    client_timeout_s: float = 60.0


class BodyMemory:
    """The memory for request bodies. A server's listeners share it, so that one limit covers all bodies being read."""

    def __init__(self, allocate: Callable[[int], memoryview], capacity: int) -> None:
        self.allocate = allocate
        self.capacity = capacity
        #: The bytes received and not yet passed to a handler. A size that a client has only announced does not count.
        self.used = 0
        self.pacer = Pacer()


class StallDetector:
    """Detects that a count of transferred bytes has stopped growing."""

    __slots__ = ("_count", "_since")

    def __init__(self, count: int, now: float) -> None:
        self._count = count
        self._since = now

    def stalled(self, count: int, now: float, timeout: float) -> bool:
        if count - self._count >= MIN_PROGRESS_BYTES:
            self._count, self._since = count, now
        return now - self._since > timeout
