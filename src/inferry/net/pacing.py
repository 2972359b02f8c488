"""Keeps the handlers of large bodies from running back to back.

Parsing a few megabytes of JSON takes tens of milliseconds, on the loop. A flood of such requests would put dozens of
those into each turn of the loop, and probes and other models' requests need several turns each.
"""

import asyncio
import time
from collections import deque

#: The time that such handlers may take in one turn, not counting the last of them.
_SHARE_S = 0.005
#: How long everything else then has the loop to itself: enough for a small request to reach its worker and return.
_GAP_S = 0.003


class Pacer:
    def __init__(self) -> None:
        #: When the first of them began in this turn.
        self._since: float | None = None
        self._waiting: deque[asyncio.Future[None]] = deque()
        self._gap: asyncio.TimerHandle | None = None

    async def wait_for_turn(self) -> None:
        """Handlers that are quick, as those of binary tensors are, seldom wait at all."""
        loop = asyncio.get_running_loop()
        if self._waiting or self._share_is_used():
            self._waiting.append(turn := loop.create_future())
            try:
                await turn
            finally:
                loop.call_soon(self._pass_on)
        elif self._since is None:
            self._since = time.monotonic()
            loop.call_soon(self._pass_on)

    def _share_is_used(self) -> bool:
        return self._since is not None and time.monotonic() - self._since > _SHARE_S

    def _pass_on(self) -> None:
        """Runs after a handler has had its turn."""
        if self._gap is not None:
            return
        if self._waiting and self._share_is_used():
            self._gap = asyncio.get_running_loop().call_later(_GAP_S, self._begin_anew)
            return
        while self._waiting:
            if not (turn := self._waiting.popleft()).done():
                turn.set_result(None)
                self._since = self._since or time.monotonic()
                return
        self._since = None

    def _begin_anew(self) -> None:
        self._gap = self._since = None
        self._pass_on()
