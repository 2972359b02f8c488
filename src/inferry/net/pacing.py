"""Keeps the handlers of large bodies from running back to back.

Parsing a few megabytes of JSON blocks the event loop for tens of milliseconds. A flood of such requests would put
dozens of parses into each iteration of the loop, while probes and other requests need several iterations each.
"""

import asyncio
import time
from collections import deque

#: The time that the handlers of large bodies may take in one round, not counting the last handler.
_ROUND_BUDGET_S = 0.005
#: The pause between rounds. It is long enough for a small request to reach its worker and return.
_PAUSE_S = 0.003


class Pacer:
    """Runs the handlers of large bodies in short rounds, with a pause between rounds."""

    def __init__(self) -> None:
        self._round_started_at: float | None = None
        self._waiting: deque[asyncio.Future[None]] = deque()
        self._pause_timer: asyncio.TimerHandle | None = None

    async def wait_for_turn(self) -> None:
        """Wait until the calling handler may run. Fast handlers, such as those of binary tensors, seldom wait."""
        loop = asyncio.get_running_loop()
        if self._waiting or self._is_over_budget():
            self._waiting.append(turn := loop.create_future())
            try:
                await turn
            finally:
                loop.call_soon(self._wake_next)
        elif self._round_started_at is None:
            self._round_started_at = time.monotonic()
            loop.call_soon(self._wake_next)

    def _is_over_budget(self) -> bool:
        return self._round_started_at is not None and time.monotonic() - self._round_started_at > _ROUND_BUDGET_S

    def _wake_next(self) -> None:
        """After a handler has had its turn, wake the next handler or start the pause."""
        if self._pause_timer is not None:
            return
        if self._waiting and self._is_over_budget():
            self._pause_timer = asyncio.get_running_loop().call_later(_PAUSE_S, self._start_round)
            return
        while self._waiting:
            if not (turn := self._waiting.popleft()).done():
                turn.set_result(None)
                self._round_started_at = self._round_started_at or time.monotonic()
                return
        self._round_started_at = None

    def _start_round(self) -> None:
        self._pause_timer = self._round_started_at = None
        self._wake_next()
