"""Shares the process's file descriptors between clients' connections and everything else.

Connections may have what is left of the limit after all other open descriptors and a reserve. The others are counted
and not estimated, so the result follows the number of workers, and allows for a program that embeds the server.
"""

import asyncio
import errno
import os
import resource
import sys
from collections.abc import Collection
from typing import Protocol

#: The reserve is a quarter of the limit, within these bounds.
_MIN_RESERVE, _MAX_RESERVE = 32, 1024
_MIN_CONNECTIONS = 8
#: Starting a worker briefly takes about ten descriptors, and the rest are for files.
_FREE_AT_WORKER_START = 24
_CLOSE_DELAY_S = 0.01


class ConnectionOwner(Protocol):
    """A listener, as the budget sees it."""

    @property
    def loop(self) -> asyncio.AbstractEventLoop: ...

    @property
    def connections(self) -> Collection[object]: ...

    def close_idle(self, count: int) -> int:
        """Start closing up to `count` idle connections, and return how many are closing."""


class DescriptorBudget:
    """Works out how many connections the process can afford, and closes idle ones when a worker needs descriptors."""

    def __init__(self) -> None:
        self.owners: set[ConnectionOwner] = set()
        #: This limit is for all listeners together, as of the last `measure`.
        self.max_connections = sys.maxsize
        self.reserve = _MAX_RESERVE

    @property
    def connections(self) -> int:
        return sum(len(owner.connections) for owner in list(self.owners))

    def measure(self) -> int:
        """Update `max_connections`, and return the number of free descriptors."""
        limit, _ = resource.getrlimit(resource.RLIMIT_NOFILE)
        if limit == resource.RLIM_INFINITY:
            limit = sys.maxsize
        free = limit - _count_open(limit, otherwise=self.connections)
        self.reserve = min(max(limit // 4, _MIN_RESERVE), _MAX_RESERVE)
        self.max_connections = max(self.connections + free - self.reserve, _MIN_CONNECTIONS)
        return free

    async def make_room_for_worker(self) -> None:
        """Close idle connections if earlier workers have used up the reserve. Otherwise return without suspending."""
        loop = asyncio.get_running_loop()
        while self.connections and (free := self.measure()) < _FREE_AT_WORKER_START:
            closed = 0
            for owner in list(self.owners):
                if owner.loop is loop:
                    closed += owner.close_idle(self.reserve - free - closed)
            await asyncio.sleep(_CLOSE_DELAY_S)  # A descriptor is released in a later turn of the event loop.
            if not closed and self.measure() <= free:
                return


def _count_open(limit: int, otherwise: int) -> int:
    try:
        return len(os.listdir("/proc/self/fd" if sys.platform == "linux" else "/dev/fd"))  # noqa: PTH208
    except OSError as error:  # The listing takes a descriptor too.
        return limit if error.errno == errno.EMFILE else otherwise


budget = DescriptorBudget()
